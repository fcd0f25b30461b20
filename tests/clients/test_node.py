"""Runs the tests of OpenAI's and Anthropic's Node SDKs. They need `npm ci --prefix tests/clients/node`."""

import os
import subprocess
from pathlib import Path

from conftest import KEY, serving
from scripted import scripted_model

SCRIPTS = [
    ["<0x54>", "<think>Look it", " up.</think>On", " it."],
    [
        "<0x43>",
        "<think>Call.</think><tool_call>\n<function=weather>\n<parameter=city>\nOs",
        "lo\n</parameter>\n</function>\n</tool_call>",
    ],
    ["<0x50>", "<tool_call>\n<function=patch>\n<parameter=input>\na ", '"b"\n</parameter>\n</function>\n</tool_call>'],
]


def test_node_sdks(tmp_path: Path) -> None:
    with serving(scripted_model(tmp_path / "model.gguf", SCRIPTS), "--keep-alive", "0.01") as server:
        environment = {"PATH": os.environ["PATH"], "TENSORWELD_URL": server.url, "TENSORWELD_API_KEY": KEY}
        tests = Path(__file__).parent / "node/sdks.test.mjs"
        subprocess.run(["node", "--test", tests], env=environment, check=True, timeout=300)
