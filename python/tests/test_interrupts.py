"""Ctrl-C, during work that would otherwise take many minutes."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading

import pytest

from conftest import COMMAND, SMOLLM

# Only a process that ignores the signal meets this limit.
HANG_SECONDS = 60
LONG_PROMPT = "one two three four " * 2000


@contextlib.contextmanager
def running(*command, **variables):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | variables, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def interrupt(process):
    """The exit status after Ctrl-C, as a shell gives it."""
    process.send_signal(signal.SIGINT)
    status = process.wait(HANG_SECONDS)
    return 128 - status if status < 0 else status


@pytest.mark.parametrize(
    "command",
    [
        (COMMAND, "run", "owner/model", "Hi"),
        (sys.executable, "-c", "import tensorweld; tensorweld.load('owner/model')"),
    ],
    ids=["command", "python"],
)
def test_a_load_stops_while_the_hub_is_silent(command, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.settimeout(HANG_SECONDS)
        endpoint = f"http://127.0.0.1:{hub.getsockname()[1]}"
        variables = {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_DOWNLOAD_TIMEOUT": "600"}
        with running(*command, NO_PROXY="127.0.0.1", **variables) as process, hub.accept()[0]:
            assert interrupt(process) == 130


def test_the_command_stops_in_a_reply():
    with running(COMMAND, "run", SMOLLM, "Count.", "--ignore-eos") as process:
        assert process.stdout.read(1)
        assert interrupt(process) == 130


def test_a_long_prefill_stops_and_the_model_goes_on(smollm):
    stream = smollm.stream(LONG_PROMPT, max_tokens=1)
    # This thread runs only if the waiting one has released the GIL.
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        stream.wait()
    assert (stream.wait().finish, stream.wait().tokens) == ("cancelled", [])
    assert smollm.generate("1, 2, 3,", temperature=0, max_tokens=2).answer == " 4"


def test_logits_stop_and_give_the_model_back():
    script = f"""
import os, signal, threading, tensorweld
model = tensorweld.load({SMOLLM!r}, device="cpu", batch=1, threads=1)
tokens = [5] * model.context
threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    model.logits(tokens)
except KeyboardInterrupt:
    print(model.logits([5]).shape)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=HANG_SECONDS)
    assert done.stdout == "(1, 49152)\n", done.stderr
