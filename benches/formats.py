#!/usr/bin/env python3
"""Races each weight format on the CPU, at 1 to 512 rows, and prints a Markdown table with the worst gap first.

    formats.py --ik ik_llama.cpp/build/bin/llama-bench [FORMAT...]

Each format is eight layers of Llama 3 8B, which are written to a temporary folder, raced and removed in turn. One row
is a decode step, and more rows are a prompt of that length. The entrants are tensorweld, llama.cpp, and the better of
ik_llama.cpp with and without `-rtr 1`. The ceiling is the lower of what the read rate and the arithmetic allow.

A gap is the speed over what is aimed at: the faster peer's, or the ceiling if no peer reads the format. Leave the
machine otherwise idle. It needs the packages of oracle/requirements.txt, and a C compiler.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from race import HERE, RELEASE, measure_ceilings, run

ROWS = [1, 4, 16, 64, 512]
DECODED_TOKENS = 16
GGUF_TYPES = """f32 f16 bf16 q8_0 q4_0 q4_1 q5_0 q5_1 q2_k q3_k q4_k q5_k q6_k iq1_s iq1_m iq2_xxs iq2_xs iq2_s iq3_xxs
iq3_s iq4_nl iq4_xs tq1_0 tq2_0 mxfp4 nvfp4 q1_0 q2_0 pq2_0 ptq1_0"""
FORMATS = [*(f"{name}.gguf" for name in GGUF_TYPES.split()), "mlx4", "nvfp4", "fp8", "exl3"]
#: The ceiling of each format whose products are not in int8.
ARITHMETIC = {"f32.gguf": "float", "f16.gguf": "float", "exl3": "float", "bf16.gguf": "bf16", "fp8": "bf16"}

#: Tokens a second for each of ROWS.
Speeds = list[float]


class Result(NamedTuple):
    format: str
    rows: int
    ours: float
    ceiling: float
    #: A peer's speed is zero if it does not read the format.
    llama_cpp: float
    ik: float

    def gap(self) -> float:
        return self.ours / (max(self.llama_cpp, self.ik) or self.ceiling)

    def cells(self) -> list[str]:
        ratios = [f"{self.ours / peer:.2f}" if peer else "" for peer in (self.ik, self.llama_cpp)]
        return [self.format, str(self.rows), f"{self.ours:.1f}", *ratios, f"{self.ours / self.ceiling:.0%}"]


def ours(args: argparse.Namespace, model: Path) -> Speeds:
    def bench(prompt: int, decoded: int) -> dict[str, float]:
        sizes = ["-p", str(prompt), "-n", str(decoded), "-r", str(args.r), "--threads", str(args.threads)]
        return dict(run([args.bin, "bench", model, *sizes, "--device", "cpu", "--json"]).report)

    last = bench(ROWS[-1], DECODED_TOKENS)
    return [last["decode_tok_s"], *(bench(rows, 0)["prefill_tok_s"] for rows in ROWS[1:-1]), last["prefill_tok_s"]]


def llama_cpp(args: argparse.Namespace, model: Path) -> Speeds:
    sizes = ["-p", str(ROWS[-1]), "-n", str(DECODED_TOKENS), "-r", str(args.r), "--threads", str(args.threads)]
    report = run([args.llama_python, HERE / "peer_bench.py", model, *sizes, "--rows", *map(str, ROWS[1:-1])]).report
    return [report["decode_tok_s"], *report["rows_tok_s"], report["prefill_tok_s"]]


def ik(args: argparse.Namespace, model: Path) -> Speeds:
    def with_repack(repack: int) -> Speeds:
        sizes = ["-p", ",".join(map(str, ROWS[1:])), "-n", str(DECODED_TOKENS), "-r", str(args.r)]
        tests = run([args.ik, "-m", model, *sizes, "-t", str(args.threads), "-rtr", str(repack), "-o", "json"]).report
        return [statistics.median(test["samples_ts"]) for test in sorted(tests, key=lambda test: test["n_prompt"])]

    return list(map(max, with_repack(0), with_repack(1)))


def if_it_reads(peer: Callable[[argparse.Namespace, Path], Speeds], args: argparse.Namespace, model: Path) -> Speeds:
    """A peer's speeds, which are zero if it fails on the model."""
    try:
        return peer(args, model) if model.is_file() else [0] * len(ROWS)
    except SystemExit as failure:
        print(f"{model.name}: {failure}", file=sys.stderr)
        return [0] * len(ROWS)


def race(args: argparse.Namespace, model: Path, ceilings: dict[str, float]) -> Iterator[Result]:
    cost = run([args.bin, "info", model, "--json"]).report
    by_arithmetic = 1e9 * ceilings[f"{ARITHMETIC.get(model.name, 'int8')}_gmacs"] / cost["prefill_macs_per_token"]
    passes_a_second = 1e9 * ceilings["read_gbs"] / cost["decode_bytes_per_token"]
    speeds = [ours(args, model), if_it_reads(llama_cpp, args, model), if_it_reads(ik, args, model)]
    for rows, own, first_peer, second_peer in zip(ROWS, *speeds, strict=True):
        yield Result(model.name, rows, own, min(by_arithmetic, rows * passes_a_second), first_peer, second_peer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("formats", nargs="*", default=FORMATS, metavar="FORMAT", help=f"of {', '.join(FORMATS)}")
    parser.add_argument("--ik", type=Path, required=True, metavar="PROGRAM", help="ik_llama.cpp's llama-bench")
    parser.add_argument("--llama-python", default=sys.executable, help="a Python that has llama-cpp-python")
    parser.add_argument("--march", default="native", help="the ceilings' CPU, such as haswell beside a cap at AVX2")
    parser.add_argument("-r", type=int, default=3, help="repeats")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--bin", type=Path, default=RELEASE)
    args = parser.parse_args()
    ceilings = measure_ceilings(args.threads, args.march) or sys.exit(1)
    print(f"Ceilings: {ceilings}.\n")

    results: list[Result] = []
    with tempfile.TemporaryDirectory() as folder:
        for name in args.formats:
            writer = HERE.parent / "oracle/make_benchmark_formats.py"
            subprocess.run([sys.executable, writer, "--out", folder, name], check=True)
            model = Path(folder, name)
            results += race(args, model, ceilings)
            print(*(result.cells() for result in results[-len(ROWS) :]), sep="\n", file=sys.stderr)
            shutil.rmtree(model) if model.is_dir() else model.unlink()

    print("| Format | Rows | Tokens a second | × ik_llama.cpp | × llama.cpp | Of the ceiling |")
    print("|---" * 6 + "|")
    for result in sorted(results, key=Result.gap):
        print(f"| {' | '.join(result.cells())} |")


if __name__ == "__main__":
    main()
