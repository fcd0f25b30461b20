"""Starts real servers for tests that use other people's clients, and a browser."""

import base64
import contextlib
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
from selenium import webdriver

ROOT = Path(__file__).parents[2]
BINARY = Path(os.environ.get("TENSORWELD_BIN", ROOT / "target/debug/tensorweld")).resolve()
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "dummy-key"


class Server:
    def __init__(self, url, log):
        self.url, self.log = url, log

    def settings(self, agent):
        command = [BINARY, "settings", agent, "--url", self.url, "--api-key", KEY]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@contextlib.contextmanager
def serving(model, *flags):
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder) / "log").open("w") as stderr:
        command = [BINARY, "serve", model, "--device", "cpu", "--port", "0", "--api-key", KEY, *flags]
        process = subprocess.Popen(command, stderr=stderr)
        try:
            while "\nserving " not in log.read_text():
                assert process.poll() is None, log.read_text()
                time.sleep(0.05)
            yield Server(re.search(r"listening on (\S+)", log.read_text())[1], log)
        finally:
            process.terminate()
            assert process.wait() == 0, log.read_text()


@pytest.fixture(scope="session")
def smollm():
    with serving(SMOLLM, "--temperature", "0") as server:
        yield server


@pytest.fixture(scope="module")
def embedder():
    """A server whose model `bert` embeds, and two texts with their vectors from transformers."""
    fixtures = ROOT / "tests/fixtures/retrieval"
    expected = json.loads((fixtures / "expected.json").read_text())
    vectors = np.array([np.frombuffer(base64.b64decode(row), np.float32) for row in expected["rows"]["bert"]])
    with serving(fixtures / "bert", "--activations", "f32", "--kv-dtype", "f32") as server:
        yield server, expected["texts"][:2], vectors[:2]


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = ["--headless", "--window-size=1300,900", "--disable-background-networking", "--disable-component-update"]
    # Chromium's sandbox does not start as root.
    for flag in flags + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver
