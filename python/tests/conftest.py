"""The tests of an installed wheel, which .ci/check-wheel runs."""

import os
import signal
import sys
from pathlib import Path

import pytest

import tensorweld

FIXTURES = Path(__file__).parents[2] / "tests/fixtures"
LLAMA = FIXTURES / "models/llama-f16.gguf"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMAND = Path(sys.executable).with_name("tensorweld")
FLOAT_MODE = {"device": "cpu", "activations": "f32", "kv_dtype": "f32"}

os.environ["TENSORWELD_DEVICE"] = "cpu"
# A script's background jobs ignore Ctrl-C, and would pass that on to the processes that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def token_ids(path):
    return [int(word) for word in path.read_text().split()]


@pytest.fixture(scope="session")
def llama():
    return tensorweld.load(LLAMA, **FLOAT_MODE)


@pytest.fixture(scope="session")
def smollm():
    return tensorweld.load(SMOLLM, device="cpu")
