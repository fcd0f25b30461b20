#!/usr/bin/env python3
"""Times an installed wheel against the release binary, on the CPU, and prints two Markdown tables.

The first has the speeds of one reply by each way in. The binary calls the Rust API directly, and so is the baseline.
The second has the time from Ctrl-C to the end of the process. Leave the machine otherwise idle. Needs a Unix.
"""

import argparse
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

from race import RELEASE, run

Command = list[str | Path]

#: Takes the model, the prompt, the number of tokens and the method. The clock of `stream` is Python's own.
REPLY = """
import json, sys, time, tensorweld
_, path, prompt, tokens, method = sys.argv
model = tensorweld.load(path, device="cpu", parallel=1, no_drafts=True)
stream = model.stream(prompt, max_tokens=int(tokens), temperature=0, ignore_eos=True)
times = [time.perf_counter() for _ in stream] if method == "stream" else []
reply = stream.wait()
decode = (len(reply.tokens) - 1) / (time.perf_counter() - times[0]) if times else reply.decode_rate
print(json.dumps({"prefill_tok_s": reply.prefill_rate, "decode_tok_s": decode, "tokens": reply.tokens}))
"""


def ways(args: argparse.Namespace, prompt_words: int) -> dict[str, Command]:
    prompt = " ".join(["the", "sea", "was", "calm"][nth % 4] for nth in range(prompt_words))
    flags = ["run", args.model, "--raw", "-p", prompt, "-n", str(args.tokens), "--temperature", "0", "--ignore-eos"]
    flags += ["--device", "cpu", "--no-drafts", "--json"]
    script: Command = [args.python, "-c", REPLY, args.model, prompt, str(args.tokens)]
    return {
        "The binary": [args.bin, *flags],
        "The wheel's command": [args.python.with_name("tensorweld"), *flags],
        "`generate`": [*script, "generate"],
        "`stream`": [*script, "stream"],
    }


def print_speeds(args: argparse.Namespace) -> None:
    commands = ways(args, args.words)
    rounds = [{way: run(command).report for way, command in commands.items()} for _ in range(args.repeats)]
    if len({tuple(report["tokens"]) for reports in rounds for report in reports.values()}) != 1:
        raise SystemExit("the replies differ")

    def median(way: str, phase: str) -> float:
        return float(statistics.median(reports[way][phase] for reports in rounds))

    print("| Way in | Prefill, tok/s | Of the binary's | Decode, tok/s | Of the binary's |\n|---|---|---|---|---|")
    for way in commands:
        phases = [(median(way, phase), median("The binary", phase)) for phase in ("prefill_tok_s", "decode_tok_s")]
        print(f"| {way} |", *(f"{rate:.1f} | {rate / baseline:.2f} |" for rate, baseline in phases))


def seconds_to_stop(command: Command, delay: float) -> str:
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet) as process:
        time.sleep(delay)
        if process.poll() is not None:
            return "it had ended"
        start = time.perf_counter()
        process.send_signal(signal.SIGINT)
        process.wait()
        return f"{time.perf_counter() - start:.2f} s"


def print_interrupts(args: argparse.Namespace) -> None:
    print("\n| Way in |", *(f"Ctrl-C after {delay} s |" for delay in args.delays))
    print("|---" * (1 + len(args.delays)) + "|")
    for way, command in ways(args, args.long_words).items():
        print(f"| {way} |", *(f"{seconds_to_stop(command, delay)} |" for delay in args.delays))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--python", type=Path, default=Path(sys.executable), help="a Python that has the wheel")
    parser.add_argument("--bin", type=Path, default=RELEASE)
    parser.add_argument("--words", type=int, default=512, help="in the prompt")
    parser.add_argument("--tokens", type=int, default=128, help="in the reply")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--long-words", type=int, default=7000, help="in the prompt that is interrupted")
    parser.add_argument(
        "--delays", type=float, nargs="+", default=[0.15, 2.0], help="one in the load, one in the prefill"
    )
    args = parser.parse_args()
    print_speeds(args)
    print_interrupts(args)


if __name__ == "__main__":
    main()
