"""lm-eval's `local-completions`, with the server's own tokenizer. Only .ci/slow installs the package."""

import importlib.util
import json
import os
import subprocess
import sys

import numpy as np
import pytest

from conftest import BINARY, KEY, SMOLLM

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("lm_eval"), reason="lm-eval is not installed")

QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Paris", "a purple 盆栽"], "label": 0, "answer": "Paris"},
    {"text": "Monday, Tuesday, Wednesday,", "choices": ["soup", "Thursday"], "label": 1, "answer": "Thursday"},
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": [",", "."], "max_gen_toks": 8},
        "metric_list": [{"metric": "exact_match", "regexes_to_ignore": [" "]}],
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "text",
        "metric_list": [{"metric": "word_perplexity"}],
    },
}


def evaluate(server, folder, *flags):
    """Runs every task, and returns the scores and each task's samples."""
    (folder / "questions.jsonl").write_text("".join(json.dumps(question) + "\n" for question in QUESTIONS))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}}}
    for name, task in TASKS.items():
        whole = {"task": name, "test_split": "test", "doc_to_text": "text"} | data | task
        (folder / f"{name}.yaml").write_text(json.dumps(whole))
    model = f"model={SMOLLM},base_url={server.url}/v1/completions,tokenizer_backend=remote,auth_token={KEY}"
    command = [sys.executable, "-m", "lm_eval", "--model", "local-completions", "--model_args", model, *flags]
    command += ["--include_path", folder, "--tasks", ",".join(TASKS), "--log_samples", "--output_path", folder / "out"]
    variables = {"OPENAI_API_KEY": KEY, "HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache")}
    subprocess.run(command, env=os.environ | variables, cwd=folder, check=True)

    def read(pattern):
        return next(folder.glob(f"out/*/{pattern}")).read_text()

    samples = {name: [json.loads(line) for line in read(f"samples_{name}_*").splitlines()] for name in TASKS}
    return json.loads(read("results_*"))["results"], samples


def log_likelihood(folder, context, continuation):
    """That of a continuation, from the rows of `tensorweld logits`."""

    def tokenize(text):
        printed = subprocess.run([BINARY, "tokenize", SMOLLM], input=text, capture_output=True, text=True, check=True)
        return [int(word) for word in printed.stdout.split()]

    tokens = tokenize(context + continuation)
    (folder / "tokens").write_text(" ".join(map(str, tokens)))
    files = ["--tokens", folder / "tokens", "--out", folder / "logits.npy"]
    subprocess.run([BINARY, "logits", SMOLLM, "--device", "cpu", *files], check=True)
    rows = np.load(folder / "logits.npy").astype(np.float64)
    scored = range(len(tokenize(context)), len(tokens))
    return sum(rows[at - 1, tokens[at]] - np.logaddexp.reduce(rows[at - 1]) for at in scored)


@pytest.mark.parametrize("batch_size", ["1", "4"])
def test_likelihoods_and_generations_are_the_models(smollm, tmp_path, batch_size):
    scores, samples = evaluate(smollm, tmp_path, "--batch_size", batch_size)
    assert (scores["choose"]["acc,none"], scores["write"]["exact_match,none"]) == (1, 1)

    [likely, unlikely] = samples["choose"][0]["filtered_resps"]
    assert [str(is_greedy) for _, is_greedy in (likely, unlikely)] == ["True", "False"]
    text = QUESTIONS[0]["text"]
    assert float(unlikely[0]) == pytest.approx(log_likelihood(tmp_path, text, " a purple 盆栽"), abs=1e-3)
    # With no BOS, the suite puts the end token in front of a whole text.
    whole = float(samples["read"][0]["filtered_resps"][0])
    assert whole == pytest.approx(log_likelihood(tmp_path, "<|im_end|>", text), abs=1e-3)
