"""The command that the wheel installs."""

import json
import subprocess
import sys

import tensorweld
from conftest import COMMAND, LLAMA


def run(*arguments):
    return subprocess.run([COMMAND, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True)


def test_it_gives_the_reply_that_python_gets():
    printed = run("run", LLAMA, "Hello 盆栽", "--seed", "3", "-n", "9", "--json")
    model = tensorweld.load(LLAMA, device="cpu")
    reply = model.generate([{"role": "user", "content": "Hello 盆栽"}], seed=3, max_tokens=9)
    assert (printed.returncode, json.loads(printed.stdout)["tokens"]) == (0, reply.tokens)


def test_it_has_the_binarys_name_and_exit_statuses():
    assert run("--version").stdout == f"tensorweld {tensorweld.__version__}\n"
    assert "complete -c tensorweld " in run("completions", "fish").stdout
    assert [run(*words).returncode for words in [("run", "--nonsense"), ("info", "missing.gguf")]] == [2, 1]


def test_a_service_starts_it_in_this_environment():
    unit = run("service", "install", "--manager", "systemd", "--print", LLAMA).stdout
    assert f"ExecStart={sys.executable} -m tensorweld serve " in unit.replace('"', "")
    assert subprocess.run([sys.executable, "-m", "tensorweld", "info", LLAMA], capture_output=True).returncode == 0
