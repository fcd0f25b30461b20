"""Every field and every kind of content in the request types of the `openai` and `anthropic` packages is honoured,
refused with a 400 that names it, or listed here as harmless.

The walk sends a sample of each. It counts as honoured if it changes the length of the prompt, or the reply.
"""

import collections.abc
import http.client
import json
import re
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any

import pydantic
import pytest
import typing_extensions
from anthropic.types import beta, message_count_tokens_params, message_create_params
from openai.types import chat, completion_create_params, responses

from conftest import KEY, Server, serving
from scripted import scripted_model

#: What may be ignored, as `field`, `parent.field`, `field=value` or a type. docs/requests.md gives the same list.
HARMLESS = {
    # Any model is served, and the packages send these three as headers.
    *("model", "betas", "user_profile_id", "workspace_id"),
    # Accounts, billing and routing.
    *("metadata", "user", "safety_identifier", "service_tier", "speed", "inference_geo", "billing_policy"),
    *("access_programs", "storage_routing", "server_timeout_minutes", "background_options", "body.store"),
    # Hints that only make a reply quicker or cheaper.
    *("cache_control", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_breakpoint", "diagnostics"),
    *("prompt_cache_options.mode", "ttl", "comparison_response_id", "prediction", "include_obfuscation", "detail"),
    *("eager_input_streaming", "async", "defer_loading"),
    # What happens only after a refusal, or with a tool that the server runs.
    *("fallbacks", "fallback_credit_token", "fallback", "max_tool_calls", "include"),
    # These ask for what the server does anyway.
    *("function_call=none", "function_call=auto", "context_compression=auto", "tool.disable_parallel_tool_use"),
    # Labels and bookkeeping of earlier replies, and reasoning that only its own vendor can read.
    *("id", "status", "phase", "caller", "annotations", "text.citations", "output_text.logprobs", "json_schema.name"),
    *("function_call_output.namespace", "tool_search_call.execution", "tool_search_output.execution"),
    *("signature", "block_binding", "redacted_thinking", "encrypted_content", "encrypted_stdout"),
    # The whole reasoning is given in place of a summary.
    *("reasoning.generate_summary", "reasoning.summary", "display=summarized", "display=updates", "display=titles"),
}
#: These matter only in requests that the walk cannot make up. The tests at the end of this file have them.
TESTED_APART = {"truncation", "json_schema.strict", "tool_reference.name"}
#: These change a reply, and not the length of its prompt.
ONLY_FOR_REPLIES = {"tool_choice", "format", "budget_tokens", "display"}
#: The tools that only their vendor's server can run, and that agents offer unasked. They are left out with a warning.
LEFT_OUT = re.compile(
    r"(web_search|web_fetch|image_generation|code_execution|advisor|tool_search_tool)(_preview|_bm25|_regex)?[\d_]*"
)

CALL = "<tool_call>\n<function=first>\n</function>\n</tool_call>"
SCRIPTS = [
    ["<0x43>", "<think>Hm", ".</think>", "Text.", f"\n\n{CALL}", f"\n{CALL}"],
    ["<0x44>", CALL, f"\n{CALL}\n", "Done."],
    ["<0x45>", "23"],
]
#: Shows what the usual template does not.
PREAMBLE = """{{ reasoning_effort }}{{ enable_thinking }}{{ clear_thinking }}{% set cue = cue or 'C' %}
{% for m in messages %}{{ m.tool_call_id }}{{ (m.tool_calls or [])|map(attribute='id')|join }}{% endfor %}
"""
USER = {"role": "user", "content": "Hi"}
NAMES = ["first", "second_tool"]
RANDOM = {"temperature": 50}
THINKING = {"thinking": {"type": "adaptive"}}
NUMBER = {"chat_template_kwargs": {"cue": "E"}}
THOUGHT = [USER, {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}]}] * 3 + [USER]
#: Two values for each field that cannot take just any of its type. A list's values are for its entries.
SAMPLES: dict[str, list[Any]] = {
    "temperature": [50, 60],
    "top_p": [0.01, 0.9],
    "presence_penalty": [-1000, 1],
    "frequency_penalty": [-1000, 1],
    "logit_bias": [{"120": 100}, {}],
    "stop": ["ext", "t."],
    "stop_sequences": ["ext", "t."],
    "top_logprobs": [1, 2],
    "n": [2, 3],
    "best_of": [2, 3],
    "budget_tokens": [0, 20],
    "body.prompt": ["C", "AC"],
    "schema": [{"const": 1}, {"const": 23}],
    "allowed_tools.tools": [{"type": "function", "name": name} for name in NAMES],
}
#: What a request needs besides, for a field of the body to matter.
CONTEXTS: dict[str, dict[str, Any]] = {
    "seed": RANDOM,
    "top_p": RANDOM,
    "stream_options": {"stream": True},
    "output_config": THINKING | NUMBER,
    "context_management": {"messages": THOUGHT},
    "messages": THINKING,
    "thinking": {"messages": [USER, {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1"}]}]},
    "reasoning": {"input": [USER, {"type": "reasoning", "content": "Hm."}, USER]},
    "tool_choice": {"chat_template_kwargs": {"cue": "D"}},
    "response_format": NUMBER,
    "text": NUMBER,
}

#: Puts a value into its place in a request. With `ABSENT`, it leaves that place empty.
Place = Callable[[Any], dict[str, Any]]
ABSENT = object()


def alternatives(hint: Any) -> Iterator[Any]:
    """The members of a union, in which each value of a `Literal` is one."""
    origin, arguments = typing_extensions.get_origin(hint), typing_extensions.get_args(hint)
    if isinstance(hint, typing_extensions.TypeAliasType):
        yield from alternatives(hint.__value__)
    elif origin in (typing_extensions.Required, typing_extensions.NotRequired, typing.Annotated):
        yield from alternatives(arguments[0])
    elif origin in (typing.Union, types.UnionType):
        for member in arguments:
            yield from alternatives(member)
    elif origin in (typing.Literal, typing_extensions.Literal):
        yield from arguments
    # Anthropic's requests also take the models of its replies, which are the same blocks again.
    elif hint is not type(None) and not (isinstance(hint, type) and issubclass(hint, pydantic.BaseModel)):
        yield hint


def fields(record: Any) -> dict[str, tuple[Any, bool]]:
    """The type of each field of a TypedDict, and whether it is required."""
    hints = typing_extensions.get_type_hints(record, include_extras=True)
    return {
        key: (hint, typing_extensions.get_origin(hint) is typing_extensions.Required) for key, hint in hints.items()
    }


def entry_type(hint: Any) -> Any:
    """The type of a list's entries, or None if it is no list."""
    origin = typing_extensions.get_origin(hint)
    is_list = origin is not None and origin not in (dict, collections.abc.Mapping)
    return typing_extensions.get_args(hint)[0] if is_list else None


def kind_of(record: Any, key: str) -> str:
    """What tells a TypedDict from the others in its place: its `type`, its `role`, or else its key."""
    for tag in ("type", "role"):
        if tag in fields(record) and isinstance(kind := next(alternatives(fields(record)[tag][0])), str):
            return kind
    return key


def samples(hint: Any, names: list[str], path: str) -> list[Any]:
    """Values of one alternative, which has only its required fields. `names` are the field's, as `SAMPLES` has them."""
    if typing_extensions.is_typeddict(hint):
        kind = kind_of(hint, names[0])
        required = {
            key: it
            for key, (it, is_required) in fields(hint).items()
            if is_required or key in ("type", "content", "schema")
        }
        return [{key: samples(next(alternatives(it)), [key, f"{kind}.{key}"], path)[0] for key, it in required.items()}]
    if entry_type(hint):
        return [[value] for value in samples(next(alternatives(entry_type(hint))), names, path)]
    if isinstance(hint, str | bool):
        return [hint]
    if names[0] == "name" and (path.startswith("tool_choice") or "tool_reference.name" in names):
        return NAMES
    given = [SAMPLES[name] for name in names if name in SAMPLES]
    usual = {str: ["sample", "longer_sample"], int: [1, 20], float: [0.5, 0.25], bool: [True, False]}
    return given[0] if given else usual.get(hint, [{"title": "a"}, {"title": "longer"}])


class Walk:
    def __init__(self, server: Server, route: str, base: dict[str, Any], harmless: set[str]) -> None:
        self.connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
        self.route, self.base, self.harmless = route, base, harmless
        self.outcomes: dict[str, tuple[int, str]] = {}
        self.walked: set[Any] = set()
        self.faults: list[str] = []
        self.counts: collections.Counter[str] = collections.Counter()

    def send(self, body: dict[str, Any]) -> tuple[int, str]:
        """The status, and either the error's message or all of the reply that does not vary or repeat the request."""
        text = json.dumps(body)
        if text not in self.outcomes:
            self.connection.request("POST", self.route, text, {"x-api-key": KEY})
            response = self.connection.getresponse()
            reply = response.read().decode()
            if response.status != 200:
                reply = json.loads(reply)["error"]["message"]
            elif body.get("stream"):
                reply = f"a stream with {reply.count('total_tokens')} counts"
            else:
                whole = json.loads(reply)
                usage = whole.get("usage", whole)
                length = sum(usage.get(key, 0) for key in ("prompt_tokens", "input_tokens", "cache_read_input_tokens"))
                reply = json.dumps([length, *map(whole.get, ("choices", "output", "content"))])
                reply = re.sub(r'"(call_)?id": "\w+"', "", reply)
            self.outcomes[text] = (response.status, reply)
        return self.outcomes[text]

    def is_refused(self, body: dict[str, Any], path: str) -> bool:
        status, message = self.send(body)
        if status == 200:
            return False
        named = re.sub(r"\[\d+\]", "", message.split(": ")[0])
        # A complaint about the form of a sample would hide whatever lies within it.
        is_about_form = re.search(r"expected (a string|an? \w+$|true)|is required|is named", message)
        if status != 400 or is_about_form or not (path.startswith(named) or named.startswith(path)):
            self.faults.append(f"{path} gets {status}: {message}")
        self.counts["refused"] += 1
        return True

    def record(self, record: Any, sample: dict[str, Any], place: Place, kind: str, path: str) -> None:
        for key, (hint, is_required) in fields(record).items():
            if key != "type" and (key, kind) != ("role", "additional_tools"):

                def inner(value: Any, key: str = key) -> dict[str, Any]:
                    whole = {**sample, **({} if path else CONTEXTS.get(key, {})), key: value}
                    return place({name: it for name, it in whole.items() if it is not ABSENT})

                self.field(hint, inner, [key, f"{kind}.{key}"], f"{path}.{key}".lstrip("."), is_required)

    def field(self, hint: Any, place: Place, names: list[str], path: str, is_required: bool) -> None:
        """Tries each alternative of a field, or of a list's entry."""
        if self.harmless.intersection(names):
            self.counts["harmless"] += 1
            body = place(samples(next(alternatives(hint)), names, path)[0])
            self.is_refused(body, path)
            return
        outcomes = {}
        for option in alternatives(hint):
            if entry_type(option):
                around = self.base.get(path, [])

                def entry(value: Any, around: Any = around) -> dict[str, Any]:
                    others = around if isinstance(around, list) else []
                    return place([*others[:-1], *([] if value is ABSENT else [value]), *others[-1:]])

                self.field(entry_type(option), entry, names, path, is_required=False)
            elif typing_extensions.is_typeddict(option):
                self.variant(option, place, names, path, is_required)
            else:
                for value in samples(option, names, path):
                    if f"{names[0]}={value}" not in self.harmless:
                        is_refused = self.is_refused(place(value), path)
                        outcomes[repr(value)] = None if is_refused else self.send(place(value))
        # One value may be the default. A required field has none, and must tell some of its values apart.
        served = [outcome for outcome in outcomes.values() if outcome]
        if is_required:
            ignored = list(outcomes) if len(served) == len(outcomes) > 1 and len(set(served)) == 1 else []
        else:
            ignored = [value for value, outcome in outcomes.items() if outcome == self.send(place(ABSENT))]
        if len(ignored) > 1:
            self.faults.append(f"{path} ({names[1]}) is ignored: {', '.join(ignored)}")
        self.counts["honoured"] += bool(served)

    def variant(self, record: Any, place: Place, names: list[str], path: str, is_required: bool) -> None:
        kind = kind_of(record, names[0])
        (sample,) = samples(record, names, path)
        if kind == "tool_search":
            sample["execution"] = "client"
        if self.is_refused(place(sample), path) or record in self.walked:
            return
        if kind in self.harmless - {"user"} or (LEFT_OUT.fullmatch(kind) and names[0] in ("tools", "definition")):
            self.counts["harmless"] += 1
            return
        self.walked.add(record)
        self.record(record, sample, place, kind, path)
        # One that has nothing but its type can only be the default if it changes nothing.
        is_bare = list(fields(record)) == ["type"] and not is_required and kind not in ("text", "disabled")
        if is_bare and self.send(place(sample)) == self.send(place(ABSENT)):
            self.faults.append(f"{path} of type {kind} is ignored")


FUNCTIONS = [{"type": "function", "name": name} for name in NAMES]
CHAT = {"messages": [USER, USER], "tools": [{"type": "function", "function": {"name": name}} for name in NAMES]}
MESSAGES = {"messages": [USER, USER], "tools": [{"name": name} for name in NAMES], "max_tokens": 100}
ROUTES = [
    ("/v1/chat/completions", chat.completion_create_params.CompletionCreateParamsStreaming, CHAT),
    ("/v1/completions", completion_create_params.CompletionCreateParamsStreaming, {"prompt": "C"}),
    (
        "/v1/responses",
        responses.response_create_params.ResponseCreateParamsStreaming,
        {"input": [USER, USER], "tools": FUNCTIONS},
    ),
    ("/v1/messages", message_create_params.MessageCreateParamsStreaming, MESSAGES),
    ("/v1/messages", beta.message_create_params.MessageCreateParamsStreaming, MESSAGES),
    ("/v1/messages/count_tokens", message_count_tokens_params.MessageCountTokensParams, MESSAGES),
    ("/v1/messages/count_tokens", beta.message_count_tokens_params.MessageCountTokensParams, MESSAGES),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    model = scripted_model(tmp_path_factory.mktemp("types") / "model.gguf", SCRIPTS, PREAMBLE)
    with serving(model, "--context", "4096", "--seed", "1", "--min-p", "0") as server:
        yield server


@pytest.mark.parametrize(
    ("route", "request_type", "base"), ROUTES, ids=[f"{it[0]}-{it[1].__module__}" for it in ROUTES]
)
def test_nothing_is_ignored(server: Server, route: str, request_type: Any, base: dict[str, Any]) -> None:
    walk = Walk(
        server, route, base, HARMLESS | TESTED_APART | (ONLY_FOR_REPLIES if route.endswith("count_tokens") else set())
    )
    walk.record(request_type, {**base, "n_predict": 12}, lambda body: body, "body", "")
    print(f"{len(walk.outcomes)} requests: {dict(walk.counts)}")
    assert not walk.faults, "\n".join(dict.fromkeys(walk.faults))


def test_truncation_decides_whether_a_long_conversation_is_served(server: Server) -> None:
    walk = Walk(server, "/v1/responses", {}, set())
    long = {"input": [{"role": "user", "content": "long " * 1000}, USER]}
    assert [walk.send({**long, "truncation": it})[0] for it in ("auto", "disabled")] == [200, 400]


def test_strict_decides_whether_a_schema_that_cannot_be_enforced_is_served(server: Server) -> None:
    for strict, status in [(True, 400), (False, 200)]:
        details = {"name": "answer", "schema": {"type": "string", "pattern": r"(a)\1(?=b)"}, "strict": strict}
        for route, body in [
            ("/v1/chat/completions", {**CHAT, "response_format": {"type": "json_schema", "json_schema": details}}),
            ("/v1/responses", {"input": "Hi", "text": {"format": {"type": "json_schema", **details}}}),
        ]:
            assert Walk(server, route, {}, set()).send({**body, "n_predict": 1})[0] == status


def test_a_tool_is_removed_and_added_again_by_its_name(server: Server) -> None:
    def length(*changes: tuple[str, str]) -> tuple[int, str]:
        blocks = [{"type": kind, "tool": {"type": "tool_reference", "name": name}} for kind, name in changes]
        body = {**MESSAGES, "messages": [USER, {"role": "system", "content": blocks}]}
        return Walk(server, "/v1/messages/count_tokens", {}, set()).send(body)

    removals = [("tool_removal", name) for name in NAMES]
    assert len({length(), length(removals[0]), length(removals[1])}) == 3
    assert length(*removals, ("tool_addition", NAMES[0])) == length(removals[1])
