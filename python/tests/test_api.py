"""Loading, generating and logits."""

import base64
import json
import logging
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorweld
from conftest import FIXTURES, FLOAT_MODE, LLAMA, token_ids

TOKENS = token_ids(LLAMA.with_suffix(".tokens"))
# From transformers.
LOGITS = np.load(LLAMA.with_suffix(".logits.npy"))
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def test_logits_are_those_of_transformers_in_an_array_that_outlives_the_model():
    with tensorweld.load(LLAMA, batch=7, **FLOAT_MODE) as model:
        logits = model.logits(np.array(TOKENS))
        assert np.array_equal(model.logits("Hello"), model.logits(model.tokenize("Hello")))
    assert logits.dtype == np.float32
    logits -= LOGITS
    assert np.abs(logits).max() < 1e-3
    with pytest.raises(tensorweld.Error, match="closed"):
        model.logits(TOKENS)


def test_greedy_tokens_and_log_probabilities_follow_those_logits(llama):
    reply = llama.generate(TOKENS, temperature=0, max_tokens=1, logprobs=3)
    expected = LOGITS[-1] - np.logaddexp.reduce(LOGITS[-1])
    best = np.argsort(-expected)[:3].tolist()
    assert (reply.tokens, reply.finish, reply.prompt_tokens) == (best[:1], "length", len(TOKENS))
    assert reply.logprobs == pytest.approx([expected.max()], abs=1e-3)
    assert dict(reply.top_logprobs[0]) == pytest.approx({token: expected[token] for token in best}, abs=1e-3)
    assert llama.generate(TOKENS, temperature=0, max_tokens=1, logit_bias={best[0]: -100}).tokens == best[1:2]
    assert llama.generate(TOKENS, temperature=9, top_k=1, max_tokens=1, seed=None).tokens == best[:1]


def test_threads_get_the_replies_that_they_would_get_alone(llama):
    def reply(seed):
        return tuple(llama.generate("Hello", seed=seed, temperature=1, max_tokens=20, ignore_eos=True).tokens)

    alone = [reply(seed) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(reply, range(8))) == alone
    assert len(set(alone)) == 8


def test_a_hub_model_streams_its_answer_and_goes_on_with_the_conversation(smollm):
    stream = smollm.stream(QUESTION, temperature=0, max_tokens=12)
    texts = list(stream)
    reply = stream.wait()
    assert len(texts) > 3
    assert "Paris" in "".join(texts) == str(reply)
    assert smollm.generate(QUESTION, temperature=0, stop="Paris").answer == reply.answer.partition("Paris")[0]

    turns = [*QUESTION, reply.message(), {"role": "user", "content": [{"type": "text", "text": "And of Italy?"}]}]
    second = smollm.generate(turns, temperature=0, max_tokens=12)
    assert "Rome" in second.answer
    assert second.cached_tokens >= reply.prompt_tokens
    assert smollm.detokenize(smollm.tokenize("盆栽<|im_end|>")) == "盆栽<|im_end|>"


def test_answers_and_calls_keep_to_their_forms(smollm):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    assert json.loads(smollm.generate(QUESTION, temperature=0, json_schema=schema).answer) == {"city": "Oslo"}
    assert smollm.generate(QUESTION, choices=["Lima"]).answer == "Lima"
    assert smollm.generate(QUESTION, regex="[0-9]{3}").answer.isdigit()

    tools = [{"type": "function", "function": {"name": "visit", "parameters": schema, "strict": True}}]
    stream = smollm.stream(QUESTION, temperature=0, tools=tools, tool_choice="visit")
    first, *rest = stream.pieces()
    [call] = stream.wait().calls
    assert first == ("call", "visit")
    assert json.loads("".join(piece.text for piece in rest)) == json.loads(call.arguments) == {"city": "Oslo"}
    turns = [*QUESTION, stream.wait().message(), {"role": "tool", "tool_call_id": call.id, "content": "Done"}]
    assert smollm.generate(turns, tools=tools, max_tokens=1).prompt_tokens > stream.wait().prompt_tokens + 10


def test_an_image_may_be_a_path_bytes_or_a_data_url():
    images = FIXTURES / "images"
    model = tensorweld.load(
        FIXTURES / "models/bonsai2-tied.gguf", mmproj=images / "bonsai2-tied.mmproj.gguf", **FLOAT_MODE
    )
    wide = (images / "wide.png").read_bytes()
    logits = model.logits(token_ids(images / "bonsai2-tied.tokens"), images=[wide, images / "tall.png"])
    expected = np.load(images / "bonsai2-tied.logits.npy")
    assert np.abs(logits[-1] - expected[-1]).max() < 1e-3

    def reply(part):
        return model.generate([{"role": "user", "content": [part]}], temperature=0, max_tokens=1, logprobs=0).logprobs

    url = f"data:image/png;base64,{base64.b64encode(wide).decode()}"
    by_path = reply({"type": "image", "image": str(images / "wide.png")})
    assert by_path == reply({"type": "image", "image": wide}) == reply({"type": "image_url", "image_url": {"url": url}})
    assert by_path != reply({"type": "image", "image": images / "tall.png"})


def test_an_adapter_acts_on_everything_or_on_the_replies_that_choose_it():
    base = FIXTURES / "models/qwen35-safetensors"
    adapter = FIXTURES / "adapters/qwen35-safetensors.gguf"
    tokens = token_ids(base.with_suffix(".tokens"))
    cases = map(json.loads, (FIXTURES / "adapters/cases.jsonl").read_text().splitlines())
    # From the weights that PEFT merged.
    expected = next(case["logits"] for case in cases if case["base"] == "models/qwen35-safetensors")
    adapted = tensorweld.load(base, lora=adapter, **FLOAT_MODE)
    assert adapted.logits(tokens)[-1, : len(expected)] == pytest.approx(expected, abs=1e-3)

    choosing = tensorweld.load(base, adapters=[adapter], **FLOAT_MODE)
    options = {"temperature": 0, "max_tokens": 1, "logprobs": 0}
    chosen = choosing.generate(tokens, adapter=adapter.stem, **options).logprobs
    assert chosen == adapted.generate(tokens, **options).logprobs != choosing.generate(tokens, **options).logprobs


def test_leaving_a_stream_cancels_it(smollm):
    with smollm.stream("Once upon a time", ignore_eos=True) as stream:
        first = next(stream)
    assert stream.wait().finish == "cancelled"
    assert stream.wait().answer.startswith(first)


def test_a_load_reports_its_progress_and_its_warnings(caplog):
    reports = []
    with caplog.at_level(logging.WARNING, "tensorweld"):
        tensorweld.load(LLAMA, device="cpu", batch=2, parallel=8, progress=lambda *report: reports.append(report))
    stage, done, total = reports[-1]
    assert (stage, done) == ("weights", total)
    assert [(record.name, record.levelname) for record in caplog.records] == [("tensorweld", "WARNING")]
    with pytest.raises(ZeroDivisionError):
        tensorweld.load(LLAMA, device="cpu", progress=lambda *_: 1 / 0)


@pytest.mark.parametrize(
    ("model", "options", "exception", "message"),
    [
        (FIXTURES / "missing.gguf", {}, tensorweld.ModelError, "missing.gguf"),
        (LLAMA, {"kv_dtype": "int3"}, ValueError, "kv_dtype: .*choose from"),
        (LLAMA, {"threads": -1}, tensorweld.InvalidArgumentError, "threads: "),
        (LLAMA, {"n_ctx": 8}, TypeError, "n_ctx: there is no such option"),
        (LLAMA, {"device": "cuda:99"}, tensorweld.DeviceError, "(?i)cuda"),
        (LLAMA, {"device": "cpu", "memory_limit": 1000}, MemoryError, "kB|MB"),
    ],
)
def test_a_load_that_fails_names_its_cause(model, options, exception, message):
    with pytest.raises(exception, match=message):
        tensorweld.load(model, **options)


@pytest.mark.parametrize(
    ("prompt", "options", "exception", "message"),
    [
        ([], {}, ValueError, "no tokens"),
        ([5, 10**6], {}, ValueError, "outside the model's vocabulary"),
        ([-1], {}, ValueError, "-1 is not a token id"),
        (QUESTION[0], {}, TypeError, "not dict"),
        ([{"role": "oracle", "content": "?"}], {}, ValueError, "oracle"),
        ([{"content": "?"}], {}, ValueError, "lacks 'role'"),
        ([{"role": "user", "text": "?"}], {}, ValueError, "cannot have 'text'"),
        ([{"role": "user", "content": [{"type": "audio"}]}], {}, ValueError, "audio"),
        (
            [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,a"}}]}],
            {},
            tensorweld.InvalidArgumentError,
            "must hold base64",
        ),
        ("Hi", {"temperature": "hot"}, TypeError, "temperature: "),
        ("Hi", {"top_p": 2}, ValueError, "from 0 to 1"),
        ("Hi", {"tool_choice": "none"}, ValueError, "tool_choice: this needs a list of messages"),
        ("Hi", {"regex": "a", "choices": ["a"]}, ValueError, "only one of"),
    ],
)
def test_a_request_that_cannot_be_honoured_names_its_cause(llama, prompt, options, exception, message):
    with pytest.raises(exception, match=message):
        llama.generate(prompt, **options)


def test_an_overflow_tells_its_sizes_even_to_another_process(llama):
    with pytest.raises(tensorweld.ContextOverflowError) as raised:
        llama.logits([5] * (llama.context + 3))
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.needed, error.context) == (llama.context + 3, llama.context)
    assert str(error).startswith("the prompt does not fit")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_is_refused_and_does_not_hang(llama):
    if (child := os.fork()) == 0:
        try:
            llama.generate("Hi")
        except tensorweld.Error as error:
            llama.close()
            os._exit(0 if "fork" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
