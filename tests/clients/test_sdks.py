"""The official `openai` and `anthropic` packages, against SmolLM2 on every route."""

import json
from typing import Literal

import anthropic
import numpy as np
import openai
import pydantic
import pytest

from conftest import KEY, SMOLLM

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ASKING = [{"role": "user", "content": "What is the weather in Paris?"}]
RESULT = "Sunny, 23 degrees."
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 20}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Gives a city's weather."}


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    is_large: bool


@pytest.fixture
def gpt(smollm):
    # Strict validation holds every reply and event to the package's own types.
    return openai.OpenAI(base_url=f"{smollm.url}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True)


@pytest.fixture
def claude(smollm):
    return anthropic.Anthropic(base_url=smollm.url, api_key=KEY, max_retries=0, _strict_response_validation=True)


def test_models(gpt, claude):
    assert [model.id for model in gpt.models.list()] == [model.id for model in claude.models.list()] == [SMOLLM]
    assert gpt.models.retrieve(SMOLLM).context_length == 8192


def test_chat(gpt):
    request = {"model": "any", "messages": QUESTION, "max_tokens": 12, "logprobs": True, "top_logprobs": 2}
    whole = gpt.chat.completions.create(**request).choices[0]
    assert "Paris" in whole.message.content
    assert "".join(token.token for token in whole.logprobs.content) == whole.message.content
    with gpt.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    assert (streamed.choices[0].message.content, streamed.choices[0].logprobs) == (
        whole.message.content,
        whole.logprobs,
    )
    assert streamed.usage.prompt_tokens_details.cached_tokens == streamed.usage.prompt_tokens - 1
    parsed = gpt.chat.completions.parse(model="any", messages=QUESTION, response_format=Capital, max_tokens=60)
    assert parsed.choices[0].message.parsed.city == "Paris"


def test_chat_tools(gpt):
    tools = [{"type": "function", "function": {**WEATHER, "parameters": SCHEMA}}]
    request = {"model": "any", "tools": tools, "max_tokens": 80}
    forced = {"messages": ASKING, "tool_choice": "required", "parallel_tool_calls": False}
    choice = gpt.chat.completions.create(**request, **forced).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, list(json.loads(call.function.arguments))) == ("tool_calls", ["city"])
    with gpt.chat.completions.stream(**request, **forced) as stream:
        assert (
            stream.get_final_completion().choices[0].message.tool_calls[0].function.arguments == call.function.arguments
        )
    history = [*ASKING, choice.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    answer = gpt.chat.completions.create(**{**request, "max_tokens": 24}, messages=history, tool_choice="none")
    assert "sunny" in answer.choices[0].message.content.lower()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions(smollm):
    # The package's own types forbid the nulls that this route is documented to have.
    gpt = openai.OpenAI(base_url=f"{smollm.url}/v1", api_key=KEY, max_retries=0)
    request = {"model": "any", "prompt": "One, two, three,", "max_tokens": 6, "echo": True, "logprobs": 1}
    whole = gpt.completions.create(**request).choices[0]
    assert whole.text.startswith("One, two, three, four")
    assert [
        whole.text[at:].startswith(token)
        for at, token in zip(whole.logprobs.text_offset, whole.logprobs.tokens, strict=True)
    ] == [True] * 12
    assert "".join(chunk.choices[0].text for chunk in gpt.completions.create(**request, stream=True)) == whole.text


def test_responses(gpt):
    request = {"model": "any", "input": QUESTION[0]["content"], "max_output_tokens": 60}
    whole = gpt.responses.create(**request)
    assert "Paris" in whole.output_text
    events = list(gpt.responses.create(**request, stream=True))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == whole.output_text
    assert gpt.responses.parse(**request, text_format=Capital).output_parsed.city == "Paris"


def test_responses_tools(gpt):
    request = {"model": "any", "tools": [{"type": "function", **WEATHER, "parameters": SCHEMA, "strict": False}]}
    with gpt.responses.stream(
        **request, input=ASKING, tool_choice={"type": "function", "name": "get_weather"}
    ) as stream:
        first = stream.get_final_response()
    (call,) = first.output
    assert (call.name, list(json.loads(call.arguments))) == ("get_weather", ["city"])
    result = [{"type": "function_call_output", "call_id": call.call_id, "output": RESULT}]
    answer = gpt.responses.create(
        **request, input=result, previous_response_id=first.id, tool_choice="none", max_output_tokens=24
    )
    assert "sunny" in answer.output_text.lower()


def test_messages(claude):
    request = {"model": "any", "system": "Be brief.", "messages": QUESTION}
    whole = claude.messages.create(**request, max_tokens=12)
    assert "Paris" in whole.content[0].text
    with claude.messages.stream(**request, max_tokens=12) as stream:
        streamed = stream.get_final_message()
    assert (streamed.content[0].text, streamed.stop_reason) == (whole.content[0].text, whole.stop_reason)
    prompt = streamed.usage.input_tokens + streamed.usage.cache_read_input_tokens
    assert claude.messages.count_tokens(**request).input_tokens == prompt


def test_messages_tools(claude):
    request = {"model": "any", "tools": [{**WEATHER, "input_schema": SCHEMA}]}
    forced = {"messages": ASKING, "max_tokens": 80, "tool_choice": {"type": "tool", "name": "get_weather"}}
    first = claude.messages.create(**request, **forced)
    (call,) = first.content
    assert (first.stop_reason, list(call.input)) == ("tool_use", ["city"])
    with claude.messages.stream(**request, **forced) as stream:
        assert stream.get_final_message().content[0].input == call.input
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    history = [*ASKING, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    answer = claude.messages.create(**request, messages=history, max_tokens=24, tool_choice={"type": "none"})
    assert "sunny" in answer.content[0].text.lower()


def test_errors(gpt, claude):
    long = {"model": "any", "messages": [{"role": "user", "content": "tree " * 9000}], "max_tokens": 1}
    with pytest.raises(openai.BadRequestError) as raised:
        gpt.chat.completions.create(**long)
    assert raised.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 90\d\d tokens > 8192 maximum"):
        claude.messages.create(**long)
    with pytest.raises(openai.AuthenticationError):
        gpt.with_options(api_key="wrong").models.list()


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings(embedder, options):
    server, texts, vectors = embedder
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)
    reply = client.embeddings.create(model="bert", input=texts, **options)
    np.testing.assert_allclose([item.embedding for item in reply.data], vectors, atol=1e-4)
    assert [item.index for item in reply.data] == [0, 1]
    with pytest.raises(openai.BadRequestError):
        client.embeddings.create(model="bert", input=texts[0] * 100, **options)
