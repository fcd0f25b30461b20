"""Codex and Claude Code complete a tool-using turn, with the settings that `tensorweld settings` prints.

They need `npm install @openai/codex @anthropic-ai/claude-code`, and TENSORWELD_AGENTS naming its `node_modules/.bin`.
Each runs in an empty environment with a scratch home, and knows no address but the server's. The model is scripted.
"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from conftest import KEY, serving
from scripted import scripted_model

AGENTS = os.environ.get("TENSORWELD_AGENTS")
pytestmark = pytest.mark.skipif(not AGENTS, reason="TENSORWELD_AGENTS is not set")
ANSWER = "The file holds the password."
#: The model answers only if the tool's result reached it, and so did the reasoning that came before its call.
CUE = """{% set cue = 'R' if 'swordfish' in messages|selectattr('role', 'eq', 'tool')|string
    and 'Read it' in messages|string
    else 'F' if messages|selectattr('role', 'eq', 'tool')|list or not tools else 'C' %}
"""


def calling_model(path, tool, parameter):
    call = [
        f"<tool_call>\n<function={tool}>\n<parameter={parameter}>\ncat ",
        "note.txt\n</parameter>\n</function>\n</tool_call>",
    ]
    scripts = [
        ["<0x43>", "<think>Read it", " first.</think>", *call],
        ["<0x52>", ANSWER[:9], ANSWER[9:]],
        ["<0x46>", "Nothing."],
    ]
    return scripted_model(path, scripts, CUE)


def run(script, home, timeout=600, **variables):
    (home / "work").mkdir(exist_ok=True)
    (home / "work/note.txt").write_text("swordfish\n")
    path = f"{AGENTS}:{Path(shutil.which('node')).parent}:/usr/bin:/bin"
    environment = {"PATH": path, "HOME": str(home), "TENSORWELD_API_KEY": KEY, **variables}
    return subprocess.run(
        ["sh", "-c", script],
        cwd=home / "work",
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def codex(settings, home, flags=""):
    (home / ".codex").mkdir(exist_ok=True)
    quiet = "\n[analytics]\nenabled = false\n[feedback]\nenabled = false\n"
    quiet += "[features]\nplugins = false\napps = false\ndaemon_updates = false\n"
    (home / ".codex/config.toml").write_text("check_for_update_on_startup = false\n" + settings + quiet)
    return run(f"codex exec --skip-git-repo-check {flags} 'What does note.txt hold?'", home)


def claude(settings, home, **variables):
    quiet = dict.fromkeys(["DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING", "DISABLE_AUTOUPDATER"], "1")
    return run(
        f"{settings}\nexec claude -p 'What does note.txt hold?' --allowedTools 'Bash(cat note.txt)'",
        home,
        **quiet,
        **variables,
    )


def assert_completed(outcome, server, route):
    assert outcome.returncode == 0 and ANSWER in outcome.stdout, f"{outcome}\n{server.log.read_text()}"
    lines = [line for line in server.log.read_text().splitlines() if line.startswith(f"POST {route} ")]
    facts = [dict(word.split("=") for word in line.split()[3:]) for line in lines]
    (calling,) = [at for at, it in enumerate(facts) if it["end"] == "tool_calls"]
    assert all(line.split()[2] == "200" for line in lines)
    # The second turn reads nothing of the first again but its cue.
    assert max(int(it["cached"]) for it in facts[calling + 1 :]) == int(facts[calling]["prompt"]) - 1
    print(server.log.read_text())


def test_codex(tmp_path):
    with serving(calling_model(tmp_path / "model.gguf", "exec_command", "cmd")) as server:
        assert_completed(codex(server.settings("codex"), tmp_path), server, "/v1/responses")


def test_claude_code(tmp_path):
    with serving(calling_model(tmp_path / "model.gguf", "Bash", "command")) as server:
        assert_completed(claude(server.settings("claude-code"), tmp_path), server, "/v1/messages")
