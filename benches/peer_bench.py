#!/usr/bin/env python3
"""Times llama.cpp on the CPU as `tensorweld bench` times itself: random tokens, a warm-up, the median of the repeats.

Prints one JSON object with `prefill_tok_s` and `decode_tok_s`.
"""

import argparse
import json
import random
import statistics
import time

import llama_cpp

BATCH = 512  # llama.cpp's default


def rate(model: llama_cpp.Llama, tokens: int, per_step: int) -> float:
    """Tokens per second, from an empty context."""
    ids = [random.randrange(model.n_vocab()) for _ in range(tokens)]
    model.reset()
    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(model.ctx), True)
    start = time.perf_counter()
    for at in range(0, tokens, per_step):
        model.eval(ids[at : at + per_step])
    llama_cpp.llama_synchronize(model.ctx)
    return tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("-p", type=int, default=512, help="prompt tokens")
    parser.add_argument("-n", type=int, default=128, help="new tokens")
    parser.add_argument("-r", type=int, default=3, help="repeats")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    random.seed(0)
    model = llama_cpp.Llama(
        args.model,
        n_ctx=max(args.p, args.n, BATCH),
        n_threads=args.threads,
        n_threads_batch=args.threads,
        flash_attn=True,
        verbose=False,
    )
    rate(model, min(args.p, 32), BATCH)
    prefill = statistics.median(rate(model, args.p, BATCH) for _ in range(args.r))
    decode = statistics.median(rate(model, args.n, 1) for _ in range(args.r))
    print(json.dumps({"prefill_tok_s": prefill, "decode_tok_s": decode}))


if __name__ == "__main__":
    main()
