#!/usr/bin/env python3
"""Times what a race from an empty context leaves out, on the CPU. Each command prints a Markdown table.

    latency.py depth MODEL [--peer FILE]     what a long context adds to each token, beside llama.cpp
    latency.py start MODEL [--peer FILE]     from starting the program to its first token, beside llama.cpp
    latency.py rows MODEL                    steps of 2 to 16 tokens, beside one token and the prefill rate
    latency.py crowd MODEL                   more threads than cores
    latency.py scaling MODEL                 barriers, the serial share, and a prediction for more cores

Leave the machine otherwise idle. Needs a Unix; `depth` and `start` need llama-cpp-python.
"""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from race import HERE, RELEASE, run

Report = dict[str, Any]
Table = Iterator[list[str]]
PHASES = {"Prefill": "prefill_tok_s", "Decode": "decode_tok_s"}
#: The machines of the prediction: cores, memory's bytes per second, and seconds for a barrier. All are assumed.
MACHINES = [(16, 90e9, 2e-6), (64, 400e9, 5e-6)]


def ours(args: argparse.Namespace, command: str, *flags: object, threads: int | None = None) -> Report:
    common = ["--device", "cpu", "--threads", str(threads or args.threads), "--json"]
    return dict(run([args.bin, command, args.model, *map(str, flags), *common]).report)


def peer(args: argparse.Namespace, *flags: object) -> Report:
    program: list[str | Path] = [sys.executable, HERE / "peer_bench.py", args.peer or args.model]
    return dict(run([*program, *map(str, flags), "--threads", str(args.threads)]).report)


def depth(args: argparse.Namespace) -> Table:
    yield ["Engine", *(f"{phase}: {what}" for phase in PHASES for what in ["ms a token", f"added at {args.depth:,}"])]
    engines: dict[str, Callable[..., Report]] = {"tensorweld": lambda args, *flags: ours(args, "bench", *flags)}
    for engine, bench in (engines | {"llama.cpp": peer}).items():
        runs = [bench(args, "-p", 256, "-n", 32, "-r", args.r, "--depth", tokens) for tokens in [0, args.depth]]
        times = [[1e3 / report[speed] for report in runs] for speed in PHASES.values()]
        yield [engine, *(f"{ms:.1f}" for empty, full in times for ms in [empty, full - empty])]


def start(args: argparse.Namespace) -> Table:
    """Our time is the whole process's. llama.cpp's leaves out Python's start and its own end."""

    def pair(prompt: str) -> tuple[int, float, float]:
        began = time.perf_counter()
        tokens = ours(args, "run", "--raw", "-p", prompt, "-n", 1, "--no-drafts")["prompt_tokens"]
        return tokens, time.perf_counter() - began, peer(args, "--first-token", "-p", tokens)["first_token_seconds"]

    yield ["Prompt tokens", "tensorweld, s", "llama.cpp, s"]
    pair("a")  # Warms the page cache.
    for prompt in ["a", "Why is the sky blue?"]:
        tokens, *seconds = zip(*(pair(prompt) for _ in range(args.r)), strict=True)
        yield [str(tokens[0]), *(f"{statistics.median(each):.2f}" for each in seconds)]


def rows(args: argparse.Namespace) -> Table:
    def step(tokens: int, repeats: int) -> float:
        return float(ours(args, "profile", "-p", tokens, "-r", repeats)["wall_seconds"])

    one, prefill = step(1, 2 * args.r), step(128, 1) / 128
    yield ["Rows", "Step, ms", "Larger of one row and the prefill rate, ms", "Ratio"]
    for tokens in [2, 3, 4, 5, 6, 8, 12, 16]:
        seconds, bound = step(tokens, args.r), max(one, tokens * prefill)
        yield [str(tokens), f"{1e3 * seconds:.0f}", f"{1e3 * bound:.0f}", f"{seconds / bound:.2f}"]


def crowd(args: argparse.Namespace) -> Table:
    yield ["Threads", *(f"{phase}, of {args.threads} threads' speed" for phase in PHASES)]
    for threads in [args.threads + 1, 2 * args.threads, 8 * args.threads]:
        counts = [threads, args.threads]
        pairs = [[ours(args, "bench", "-p", 256, "-n", 64, "-r", 1, threads=n) for n in counts] for _ in range(args.r)]
        ratios = [statistics.median(more[speed] / few[speed] for more, few in pairs) for speed in PHASES.values()]
        yield [str(threads), *(f"{ratio:.2f}" for ratio in ratios)]


def predict(step: dict[str, float], threads: int, machine: tuple[int, float, float]) -> float:
    """A step's seconds. Its pieces are dealt to cores as quick as these, unless the memory is slower than that."""
    cores, bandwidth, barrier = machine
    work, pieces = (step["seconds"] - step["serial_seconds"]) * threads, max(step["pieces"], 1)
    shared = max(work * math.ceil(pieces / cores) / pieces, step["bytes"] / bandwidth if step["barriers"] else 0)
    return step["serial_seconds"] + shared + step["barriers"] * barrier


def scaling(args: argparse.Namespace) -> Table:
    predicted = [f"Predicted: {cores} cores, {bandwidth / 1e9:.0f} GB/s" for cores, bandwidth, _ in MACHINES]
    yield ["Rows", "Barriers", "Serial share", f"tok/s on {args.threads} threads", *predicted]
    for tokens, repeats in [(1, 2 * args.r), (128, 1)]:
        steps = ours(args, "profile", "-p", tokens, "-r", repeats)["steps"]
        barriers, serial, seconds = (
            sum(step[key] for step in steps) for key in ["barriers", "serial_seconds", "seconds"]
        )
        times = [seconds, *(sum(predict(step, args.threads, machine) for step in steps) for machine in MACHINES)]
        yield [str(tokens), str(barriers), f"{serial / seconds:.2%}", *(f"{tokens / each:.1f}" for each in times)]


def main() -> None:
    commands = {command.__name__: command for command in [depth, start, rows, crowd, scaling]}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("model", type=Path)
    parser.add_argument("--peer", type=Path, help="the file for llama.cpp; by default the model")
    parser.add_argument("--depth", type=int, default=8192)
    parser.add_argument("-r", type=int, default=3, help="repeats")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--bin", type=Path, default=RELEASE)
    args = parser.parse_args()
    head, *body = commands[args.command](args)
    for cells in [head, ["---:"] * len(head), *body]:
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
