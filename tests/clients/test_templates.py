"""Publishers' chat templates give the bytes and the token ids that transformers gives.

With `-s`, each template's line names the documented differences that it needed.
"""

import json
import os
import urllib.request
from pathlib import Path

import jinja2.sandbox
import pytest
from transformers import PreTrainedTokenizerFast

from conftest import KEY, ROOT, serving
from reshaping import Oracle

TEMPLATES = sorted(Path(os.environ.get("TENSORWELD_TEMPLATES", ROOT / "../shared/templates")).glob("*.jinja"))
MODEL = ROOT / "tests/fixtures/models/qwen3-sharded"
PROPERTIES = {
    "path": {"type": "string", "description": 'Où <est> le "fichier" & 盆栽'},
    "limit": {"type": ["number", "null"], "default": 1e-7, "minimum": 0.5},
    "mode": {"enum": ["r", "w"], "type": "string"},
    "rows": {"type": "array", "items": {"type": "object", "properties": {"b": {"type": "boolean"}}, "required": ["b"]}},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["path"], "additionalProperties": False}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "read", "description": " Reads.\n", "parameters": PARAMETERS, "strict": False},
    },
    {"type": "function", "function": {"description": "Waits.", "name": "wait"}},
]
ARGUMENTS = {"path": "a\n'b' é", "rows": [{"b": True, "a": None}], "limit": 2.0, "flag": False, "none": None}


def call(number, name, arguments):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


MESSAGES = [
    {"role": "system", "content": "Be brief.\n"},
    {"role": "user", "content": " First?"},
    {"role": "assistant", "content": "One.", "reasoning_content": "Easy."},
    {"role": "user", "content": "Read it, and wait."},
    {
        "role": "assistant",
        "content": None,
        "reasoning_content": "Two\ncalls.",
        "tool_calls": [call(1, "read", ARGUMENTS), call(2, "wait", {})],
    },
    {"role": "tool", "tool_call_id": "call00001", "content": '{"text": "盆栽"}'},
    {"role": "tool", "tool_call_id": "call00002", "content": ""},
    {"role": "assistant", "content": "Again.", "tool_calls": [call(3, "read", {"path": "c"})]},
    {"role": "tool", "tool_call_id": "call00003", "content": "done\n"},
    {"role": "assistant", "content": "Read.", "reasoning_content": "Enough."},
    {"role": "user", "content": "Thanks."},
]


def render(server, **body):
    body = json.loads(json.dumps(body))
    for made in (made for message in body["messages"] for made in message.get("tool_calls", [])):
        made["function"]["arguments"] = json.dumps(made["function"]["arguments"])
    request = urllib.request.Request(
        f"{server.url}/v1/chat/completions/render", json.dumps(body).encode(), {"x-api-key": KEY}
    )
    return json.load(urllib.request.urlopen(request))


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda path: path.stem)
def test_a_template_renders_as_in_transformers(template, monkeypatch):
    # transformers refuses a template that changes a list, as two of Kimi K2's do.
    monkeypatch.setattr(jinja2.sandbox, "modifies_known_mutable", lambda value, name: False)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(MODEL)
    tokenizer.chat_template = template.read_text()
    oracle = Oracle(tokenizer)
    with serving(MODEL, "--chat-template", template) as server:
        assert "no known format" not in server.log.read_text()
        for length, tools in [(2, None), (4, None), (4, TOOLS), (7, TOOLS), (9, TOOLS), (11, TOOLS)]:
            for variables in [{}, {"enable_thinking": False}, {"enable_thinking": True, "reasoning_effort": "high"}]:
                want = oracle.prompt(MESSAGES[:length], tools, variables)
                got = render(server, messages=MESSAGES[:length], tools=tools, chat_template_kwargs=variables)
                assert got["prompt"] == want
                assert got["tokens"] == tokenizer.encode(want, add_special_tokens=False)

        # Whatever the template does with them, later instructions are neither lost nor moved.
        later = [
            {"role": "developer", "content": "#0"},
            {"role": "user", "content": "#1"},
            {"role": "developer", "content": "#2"},
        ]
        prompt = render(
            server, messages=[*later, {"role": "assistant", "content": "#3"}, {"role": "system", "content": "#4"}]
        )["prompt"]
        places = [prompt.index(f"#{number}") for number in range(oracle.shows_system_only_last, 5)]
        assert places == sorted(places) and "#0" in prompt

        # An agent's long history, as it is and once it has been compacted to leave no message of the user.
        history = [*MESSAGES[:2], *MESSAGES[7:9] * 20]
        want = oracle.prompt(history, TOOLS, {})
        assert render(server, messages=history, tools=TOOLS)["prompt"] == want
        texts = ["done", "Again."] if "Again." in want else ["done"]
        long = render(server, messages=[*MESSAGES[:2], *MESSAGES[7:9] * 750], tools=TOOLS)["prompt"]
        assert all(long.count(text) == 750 for text in texts)
        compacted = render(server, messages=[MESSAGES[0], *MESSAGES[7:9]], tools=TOOLS)["prompt"]
        assert all(text in compacted for text in ["Be brief.", *texts])
    print(f"{template.stem}: {', '.join(sorted(oracle.differences)) or 'no difference'}")
