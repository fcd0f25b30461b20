"""The types that the wheel ships."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import tensorweld
from conftest import LLAMA

MANUAL = Path(__file__).parents[2] / "docs/python.md"


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True).stdout


def test_the_stub_describes_the_extension_module():
    assert python("-m", "mypy.stubtest", "tensorweld._native").startswith("Success")


def test_the_manuals_programs_pass_mypy_and_a_mistake_does_not(tmp_path):
    programs = re.findall(r"^```python\n(.*?)^```", MANUAL.read_text(), re.M | re.S)
    (tmp_path / "manual.py").write_text("".join(programs) + 'model.generate("Hi", temperature="hot")\n')
    errors = re.findall(r"error: (.*)", python("-m", "mypy", "--strict", tmp_path / "manual.py"))
    assert len(errors) == 1, errors
    assert '"temperature"' in errors[0]


def test_the_engine_reads_every_option_that_the_types_list(llama):
    calls = [
        (tensorweld.LoadOptions, lambda **options: tensorweld.load(LLAMA, **options)),
        (tensorweld.GenerateOptions, lambda **options: llama.generate([{"role": "user"}], **options)),
        (tensorweld.EmbedOptions, lambda **options: llama.embed("", **options)),
        (tensorweld.RerankOptions, lambda **options: llama.rerank("", [], **options)),
    ]
    for options, call in calls:
        for name in options.__annotations__:
            with pytest.raises(TypeError, match=f"^{name}: (?!there is no such)"):
                call(**{name: object()})
