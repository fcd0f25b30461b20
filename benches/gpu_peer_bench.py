#!/usr/bin/env python3
"""Times llama.cpp on a GPU with its default settings, as `cargo bench --bench gpu` times us.

    gpu_peer_bench.py MODEL.gguf prefill,512,1,0 decode,1,1,16384 decode,1,32,0

A work is its kind, the tokens of each sequence in a step, the sequences, and the tokens that each holds before. It
prints a JSON list of tokens per second, with null for a work that does not fit. Nothing is sampled, which favours
llama.cpp. Needs llama-cpp-python 0.3.38 with a GPU backend.
"""

import argparse
import json
import os
import random
import statistics
import sys
import time
from dataclasses import dataclass

import llama_cpp

MAX_STEP_TOKENS = 2048
PREFILL_RUNS = 3
DECODE_STEPS = 48


@dataclass(frozen=True)
class Work:
    is_prefill: bool
    tokens: int
    sequences: int
    depth: int

    @classmethod
    def parse(cls, text: str) -> "Work":
        kind, tokens, sequences, depth = text.split(",")
        if kind not in ("prefill", "decode"):
            raise ValueError(kind)
        return cls(kind == "prefill", int(tokens), int(sequences), int(depth))


class Context:
    """Sequences of one length."""

    def __init__(self, model: llama_cpp.llama_model_p, sequences: int, max_length: int) -> None:
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = sequences * max_length
        params.n_seq_max = sequences
        params.n_batch = MAX_STEP_TOKENS
        params.n_threads = params.n_threads_batch = os.cpu_count() or 1
        self.raw = llama_cpp.llama_init_from_model(model, params)
        if not self.raw:
            raise MemoryError
        self.batch = llama_cpp.llama_batch_init(MAX_STEP_TOKENS, 0, 1)
        self.sequences = sequences
        self.length = 0

    def close(self) -> None:
        llama_cpp.llama_batch_free(self.batch)
        llama_cpp.llama_free(self.raw)

    def clear(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.raw), True)
        self.length = 0

    def step(self, tokens: int, has_all_logits: bool = False) -> float:
        """The seconds that `tokens` more of every sequence take, not counting Python's own work."""
        self.batch.n_tokens = self.sequences * tokens
        for at in range(self.batch.n_tokens):
            sequence, nth = divmod(at, tokens)
            self.batch.token[at] = random.randrange(256)
            self.batch.pos[at] = self.length + nth
            self.batch.n_seq_id[at] = 1
            self.batch.seq_id[at][0] = sequence
            self.batch.logits[at] = has_all_logits or nth == tokens - 1
        self.length += tokens
        start = time.perf_counter()
        if status := llama_cpp.llama_decode(self.raw, self.batch):
            raise RuntimeError(f"llama_decode returned {status}")
        llama_cpp.llama_synchronize(self.raw)
        return time.perf_counter() - start


def rate(model: llama_cpp.llama_model_p, work: Work) -> float | None:
    """The median after a warm-up. At depth, each run adds to the one before, since recurrent state cannot go back."""
    runs = 1 + (PREFILL_RUNS if work.is_prefill else DECODE_STEPS)
    try:
        context = Context(model, work.sequences, work.depth + runs * work.tokens)
    except MemoryError:
        return None
    while context.length < work.depth:
        context.step(min(MAX_STEP_TOKENS // work.sequences, work.depth - context.length))
    seconds = []
    for _ in range(runs):
        if work.is_prefill and work.depth == 0:
            context.clear()
        seconds.append(context.step(work.tokens, has_all_logits=not work.is_prefill))
    context.close()
    return work.sequences * work.tokens / statistics.median(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("works", nargs="*", type=Work.parse)
    parser.add_argument("--check", action="store_true", help="only exit with 0 if llama.cpp has a GPU")
    args = parser.parse_args()
    llama_cpp.llama_backend_init()
    if args.check:
        sys.exit(not llama_cpp.llama_supports_gpu_offload())
    if not args.works:
        parser.error("give a model and at least one work")
    random.seed(0)
    params = llama_cpp.llama_model_default_params()
    params.n_gpu_layers = -1
    model = llama_cpp.llama_model_load_from_file(os.fsencode(args.model), params)
    if not model:
        sys.exit("llama.cpp refused the file")
    print(json.dumps([rate(model, work) for work in args.works]))


if __name__ == "__main__":
    main()
