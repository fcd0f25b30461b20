"""The prompts of transformers, with the differences that docs/templates.md lists.

A difference applies only where a trial shows that transformers would lose or refuse something without it.
"""

import copy
import json
import re

import jinja2

QUESTION = {"role": "user", "content": "?"}
KEY = {"type": "string", "description": "A key."}
PARAMETERS = {"type": "object", "properties": {"parameter_name": KEY}}
TOOL = {"type": "function", "function": {"name": "function_name", "description": "#purpose#", "parameters": PARAMETERS}}
KIMI_ARGUMENTS = "<|tool_call_argument_begin|>"
HERMES_EXAMPLE = '<tool_call>\n{"name": "function name", "arguments": {"parameter name": "value"}}\n</tool_call>'
CORRECTIONS = {
    # Gemma 4's template may close the model's turn and go on without a new one.
    "reopened_turns": (r"(?<=<turn\|>\n)(?!<\|turn>)", "<|turn>model\n"),
    # That of R1's distillation into Qwen adds an empty reply to calls, unless their content is `None`, which
    # transformers never passes on.
    "no_empty_reply": ("(?<=<｜tool▁calls▁end｜><｜end▁of▁sentence｜>)<｜Assistant｜><｜end▁of▁sentence｜>", ""),
}


def exchange(*values, first=0):
    """A reply with a call for each value, and their results."""
    ids = [f"call0000{first + index}" for index in range(len(values))]
    functions = [{"name": "function_name", "arguments": {"parameter_name": value}} for value in values]
    calls = [{"id": id, "type": "function", "function": function} for id, function in zip(ids, functions, strict=True)]
    results = [{"role": "tool", "tool_call_id": id, "content": "#result#"} for id in ids]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


class Oracle:
    """Renders with a tokenizer's template, and collects in `differences` the names of those that changed a prompt."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.source = tokenizer.chat_template
        self.differences = set()
        self.trial = self.attempt([QUESTION, *exchange("#value#")], [TOOL])
        self.shows_calls = "#value#" in self.trial
        self.shows_tools = "#purpose#" in self.trial
        system = {"role": "system", "content": "#system#"}
        answered = [system, QUESTION, {"role": "assistant", "content": "!"}]
        self.shows_system_only_last = "#system#" not in self.attempt(answered)

    def render(self, messages, tools=None, **variables):
        return self.tokenizer.apply_chat_template(
            messages, tools=tools, add_generation_prompt=True, tokenize=False, **variables
        )

    def attempt(self, messages, tools=None, **variables):
        """The prompt, or no text if the template refuses."""
        try:
            return self.render(messages, tools, **variables)
        except (jinja2.TemplateError, TypeError):
            return ""

    def prompt(self, messages, tools, variables):
        """The prompt that the server must give."""
        request = {"messages": [copy.deepcopy(it) for it in messages], "tools": copy.deepcopy(tools), **variables}
        for reshape in [
            self.both_names_of_reasoning,
            self.thinking_switch,
            self.empty_content,
            self.own_tool_prompt,
            self.calls_as_text,
            self.results_as_text,
            self.single_calls,
            self.numbered_ids,
            self.system_in_last_question,
            self.missing_tool_fields,
        ]:
            before = self.attempt(**request)
            reshape(request)
            if self.attempt(**request) != before:
                self.differences.add(reshape.__name__)
        text = self.render(**request)
        for name, (pattern, replacement) in CORRECTIONS.items():
            text, count = re.subn(pattern, replacement, text)
            if count:
                self.differences.add(name)
        return text

    def both_names_of_reasoning(self, request):
        for message in request["messages"]:
            if "reasoning_content" in message:
                message["thinking"] = message["reasoning_content"]

    def thinking_switch(self, request):
        if "enable_thinking" in request and "enable_thinking" not in self.source:
            request["thinking"] = request["enable_thinking"]

    def empty_content(self, request):
        """Calls without text have `""`, which a template that refuses `null` needs."""
        calling, result = exchange("#value#")
        with_none = self.attempt([QUESTION, {**calling, "content": None}, result], [TOOL])
        if not (self.shows_calls and 0 < len(with_none) <= len(self.trial)):
            for message in request["messages"]:
                message["content"] = message["content"] or ""

    def own_tool_prompt(self, request):
        if self.shows_tools or not request["tools"]:
            return
        form = f"as JSON between these tags:\n{HERMES_EXAMPLE}"
        if self.shows_calls:
            block = re.search("<｜tool▁calls▁begin｜>.*<｜tool▁calls▁end｜>", self.trial, re.DOTALL)
            assert block, "only DeepSeek's templates are known to write calls without describing tools"
            form = f"in exactly this form:\n{block[0].replace('#value#', 'value')}"
        tools = "\n".join(map(dumps, request["tools"]))
        request["tools"] = None
        request["messages"][0]["content"] += (
            f"\n\nYou can call the functions that are listed here.\n<tools>\n{tools}\n</tools>\n\n"
            f"To call one, write its name and arguments {form}"
        )

    def calls_as_text(self, request):
        for message in request["messages"]:
            if not self.shows_calls and "tool_calls" in message:
                written = self.written([call["function"] for call in message.pop("tool_calls")])
                message["content"] = "\n".join(filter(None, [message["content"], written]))

    def written(self, functions):
        """These calls in the format of a template that leaves them out: LFM2's, Granite 3.3's, or else Hermes's."""
        if "List of tools: " in self.trial:
            arguments = [", ".join(f"{k}={dumps(v)}" for k, v in it["arguments"].items()) for it in functions]
            calls = [f"{it['name']}({text})" for it, text in zip(functions, arguments, strict=True)]
            return f"<|tool_call_start|>[{','.join(calls)}]<|tool_call_end|>"
        if "<|tool_call|>" in self.trial:
            return f"<|tool_call|>[{','.join(map(dumps, functions))}]"
        return "\n".join(f"<tool_call>\n{dumps(function)}\n</tool_call>" for function in functions)

    def results_as_text(self, request):
        if "#result#" in self.trial and (self.shows_calls or self.shows_tools):
            return
        messages = []
        previous_role = None
        for message in request["messages"]:
            text = f"<tool_response>\n{message['content']}\n</tool_response>"
            if message["role"] != "tool":
                messages.append(message)
            elif previous_role == "tool":
                messages[-1]["content"] += f"\n{text}"
            else:
                messages.append({"role": "user", "content": text})
            previous_role = message["role"]
        request["messages"] = messages

    def single_calls(self, request):
        if "#other#" in self.attempt([QUESTION, *exchange("#value#", "#other#")], [TOOL]):
            return
        messages = []
        waiting = []
        for message in request["messages"]:
            messages.append(message)
            if "tool_calls" in message:
                waiting = message["tool_calls"][1:]
                del message["tool_calls"][1:]
            elif waiting:
                messages.append({"role": "assistant", "content": "", "tool_calls": [waiting.pop(0)]})
        request["messages"] = messages

    def numbered_ids(self, request):
        """Kimi's results name their calls as `functions.NAME:N`, which some of its templates count in each message."""
        if KIMI_ARGUMENTS not in self.source:
            return
        two_rounds = self.attempt([QUESTION, *exchange("#value#"), *exchange("#other#", first=1)], [TOOL])
        restarts = two_rounds.count(f":0{KIMI_ARGUMENTS}") == 2
        number = 0
        ids = {}
        for message in request["messages"]:
            number = 0 if restarts else number
            for call in message.get("tool_calls", []):
                ids[call["id"]] = f"functions.{call['function']['name']}:{number}"
                call["id"] = ids[call["id"]]
                number += 1
            if message["role"] == "tool":
                message["tool_call_id"] = ids[message["tool_call_id"]]

    def system_in_last_question(self, request):
        messages = request["messages"]
        if self.shows_system_only_last and messages[-1]["role"] != "user":
            question = [message for message in messages if message["role"] == "user"][-1]
            question["content"] = f"{messages.pop(0)['content']}\n\n{question['content']}"

    def missing_tool_fields(self, request):
        if not self.attempt(**request):
            for tool in request["tools"] or []:
                tool["function"].setdefault("parameters", {"type": "object", "properties": {}})
