#!/usr/bin/env python3
"""Times decoding with and without drafts, on a rewritten file and on prose, and checks that the replies agree.

    drafts.py smol360-q8_0.gguf [FLAG...]

Further flags go to `tensorweld run`. The two take turns at going first, and each ratio is the median over the pairs.
"""

import argparse
import json
import statistics
import subprocess
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
SOURCE = '''\
import csv
from collections import defaultdict


def read_orders(path):
    """Returns one dictionary for each row of the file."""
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def totals_by_customer(orders):
    totals = defaultdict(float)
    for order in orders:
        totals[order["customer"]] += float(order["price"]) * int(order["quantity"])
    return dict(totals)


def report(path, limit=10):
    totals = totals_by_customer(read_orders(path))
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    for rank, (customer, total) in enumerate(ranked[:limit], start=1):
        print(f"{rank:3} {customer:30} {total:10.2f}")
'''
TASKS = {
    "rewrite": f"```python\n{SOURCE}```\n\nRename `read_orders` to `load_orders`, and show the whole file again.",
    "prose": "Write a long story about a lighthouse keeper who finds a letter in a bottle.",
}


def reply(binary: Path, model: Path, prompt: str, *flags: str) -> dict[str, Any]:
    command: list[str | Path] = [binary, "run", model, "-p", prompt, "-n", "200", "--seed", "1", "--json", *flags]
    return dict(json.loads(subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("-r", type=int, default=5, help="pairs of runs")
    parser.add_argument("--bin", type=Path, default=HERE.parent / "target" / "release" / "tensorweld")
    args, flags = parser.parse_known_args()
    for name, prompt in TASKS.items():
        pairs = []
        for nth in range(args.r):
            order = [("--no-drafts",), ()][:: -1 if nth % 2 else 1]
            replies = {own: reply(args.bin, args.model, prompt, *flags, *own) for own in order}
            pairs.append((replies[("--no-drafts",)], replies[()]))
        if any(plain["tokens"] != drafted["tokens"] for plain, drafted in pairs):
            raise SystemExit(f"drafts changed the reply to {name}")
        ratios = sorted(drafted["decode_tok_s"] / plain["decode_tok_s"] for plain, drafted in pairs)
        plain, drafted = pairs[-1]
        print(
            f"{name}: {statistics.median(ratios):.2f} times the speed ({ratios[0]:.2f} to {ratios[-1]:.2f}); last",
            f"{plain['decode_tok_s']:.1f} and {drafted['decode_tok_s']:.1f} tok/s over {len(plain['tokens'])} tokens,",
            f"{drafted['accepted']} of {drafted['drafted']} drafts right",
        )


if __name__ == "__main__":
    main()
