#!/usr/bin/env python3
"""Races embeddings and reranking against sentence-transformers on the CPU, and compares their results.

tensorweld is timed through its server, from the request to the parsed reply, with default options. The peer is timed in
this process, with the best of several batch sizes. The two take turns, and each figure is a median. Errors are the
largest of any value, against the peer, which runs transformers in float32.

The texts are runs of words from any plain text file. Leave the machine otherwise idle.
"""

import argparse
import base64
import contextlib
import json
import random
import re
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from sentence_transformers import CrossEncoder, SentenceTransformer

from race import RELEASE

Results = NDArray[np.float32]
QUERY = "how is memory shared between requests?"
#: For each kind of text: how many there are, and their fewest and most words.
WORKLOADS = {"short": (512, 4, 20), "long": (48, 120, 280)}
PEER_BATCHES = [8, 32, 128]
FLOAT_MODE = ["--activations", "f32", "--kv-dtype", "f32"]
#: The most tokens of an input, in both engines.
LIMIT = 512


def draw_texts(words: list[str], count: int, fewest: int, most: int) -> list[str]:
    draw = random.Random(count)
    starts = [draw.randrange(len(words) - most) for _ in range(count)]
    return [" ".join(words[start : start + draw.randint(fewest, most)]) for start in starts]


@contextlib.contextmanager
def served(args: argparse.Namespace, model: Path, *flags: str) -> Iterator[str]:
    """Gives the address of a server that is ready."""
    command = [args.bin, "serve", model, "--port", "0", "--device", "cpu", "--threads", str(args.threads), *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            url = next(line.split()[-1] for line in process.stderr if "listening on" in line)
            while process.poll() is None:
                with contextlib.suppress(OSError):
                    urllib.request.urlopen(f"{url}/health").close()
                    break
                time.sleep(0.1)
            yield url
        finally:
            process.kill()


def ask(url: str, is_reranker: bool, texts: list[str]) -> Results:
    route = "rerank" if is_reranker else "embeddings"
    body = {"query": QUERY, "documents": texts} if is_reranker else {"input": texts, "encoding_format": "base64"}
    data = json.dumps({**body, "truncate_prompt_tokens": LIMIT}).encode()
    with urllib.request.urlopen(f"{url}/v1/{route}", data) as response:
        reply = json.load(response)
    if is_reranker:
        ranked = sorted(reply["results"], key=lambda result: result["index"])
        return np.array([result["relevance_score"] for result in ranked], np.float32)
    return np.stack([np.frombuffer(base64.b64decode(entry["embedding"]), np.float32) for entry in reply["data"]])


def load_peer(model: Path, is_reranker: bool) -> Callable[[list[str], int], Results]:
    if is_reranker:
        reranker = CrossEncoder(str(model), device="cpu", max_length=LIMIT)
        return lambda texts, batch: reranker.predict([(QUERY, text) for text in texts], batch_size=batch)
    embedder = SentenceTransformer(str(model), device="cpu")
    embedder.max_seq_length = LIMIT
    return lambda texts, batch: embedder.encode(texts, batch_size=batch)


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def race(args: argparse.Namespace, model: Path, words: list[str]) -> Iterator[list[str]]:
    is_reranker = "SequenceClassification" in (model / "config.json").read_text()
    peer = load_peer(model, is_reranker)
    for name, shape in WORKLOADS.items():
        texts = draw_texts(words, *shape)
        expected = peer(texts, 32)
        with served(args, model, *FLOAT_MODE) as url:
            float_error = abs(ask(url, is_reranker, texts) - expected).max()
        with served(args, model) as url:
            results = ask(url, is_reranker, texts)
            alone = np.concatenate([ask(url, is_reranker, [text]) for text in texts[:32]])
            assert np.array_equal(alone, results[:32]), "a batch has changed a result"
            runners = [partial(ask, url, is_reranker, texts), *(partial(peer, texts, batch) for batch in PEER_BATCHES)]
            rounds = [[seconds(runner) for runner in runners] for _ in range(args.rounds)]
        ours, *theirs = (len(texts) / statistics.median(times) for times in zip(*rounds, strict=True))
        speeds = [f"{ours:.1f}", f"{max(theirs):.1f}", f"{ours / max(theirs):.2f}"]
        yield [model.name, name, *speeds, f"{float_error:.1e}", f"{abs(results - expected).max():.1e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+", help="safetensors folders")
    parser.add_argument("--text", type=Path, required=True, help="a file of prose")
    parser.add_argument("--bin", type=Path, default=RELEASE)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    words = re.findall(r"\S+", args.text.read_text())

    print("| Model | Texts | Texts a second | sentence-transformers | Ratio | Error in float mode | By default |")
    print("|---" * 7 + "|")
    for model in args.models:
        for row in race(args, model, words):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
