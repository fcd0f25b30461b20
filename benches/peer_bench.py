#!/usr/bin/env python3
"""Times llama.cpp on the CPU as `tensorweld bench` times itself: random tokens, a warm-up, the median of the repeats.

Prints one JSON object with `prefill_tok_s` and `decode_tok_s`, or with `first_token_seconds`. With `--rows`, it also
has `rows_tok_s`, with the prefill speed at each of those lengths.
"""

import argparse
import json
import random
import statistics
import time

import llama_cpp

BATCH = 512  # llama.cpp's default


def feed(model: llama_cpp.Llama, tokens: int, per_step: int) -> float:
    """The seconds that random tokens take."""
    ids = [random.randrange(model.n_vocab()) for _ in range(tokens)]
    start = time.perf_counter()
    for at in range(0, tokens, per_step):
        model.eval(ids[at : at + per_step])
    llama_cpp.llama_synchronize(model.ctx)
    return time.perf_counter() - start


def speeds(model: llama_cpp.Llama, args: argparse.Namespace) -> dict[str, object]:
    def clear() -> None:
        model.reset()
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(model.ctx), True)

    def rate(tokens: int, per_step: int) -> float:
        clear()
        if earlier:
            model.load_state(earlier)
        return tokens / feed(model, tokens, per_step)

    feed(model, args.depth or min(args.p, 32), BATCH)
    earlier = model.save_state() if args.depth else None
    return {
        "rows_tok_s": [statistics.median(rate(rows, BATCH) for _ in range(args.r)) for rows in args.rows],
        "prefill_tok_s": statistics.median(rate(args.p, BATCH) for _ in range(args.r)),
        "decode_tok_s": statistics.median(rate(args.n, 1) for _ in range(args.r)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("-p", type=int, default=512, help="prompt tokens")
    parser.add_argument("-n", type=int, default=128, help="new tokens")
    parser.add_argument("-r", type=int, default=3, help="repeats")
    parser.add_argument("--rows", type=int, nargs="+", default=[], help="further lengths of prompt")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--depth", type=int, default=0, help="tokens already in the context")
    parser.add_argument("--first-token", action="store_true", help="time loading and the prompt instead")
    args = parser.parse_args()
    random.seed(0)
    start = time.perf_counter()
    model = llama_cpp.Llama(
        args.model,
        n_ctx=args.depth + max(args.p, args.n, BATCH),
        n_threads=args.threads,
        n_threads_batch=args.threads,
        flash_attn=True,
        verbose=False,
    )
    if args.first_token:
        feed(model, args.p, BATCH)
        print(json.dumps({"first_token_seconds": time.perf_counter() - start}))
    else:
        print(json.dumps(speeds(model, args)))


if __name__ == "__main__":
    main()
