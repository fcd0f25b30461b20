#!/usr/bin/env python3
"""Races tensorweld against llama.cpp, ik_llama.cpp and the machine's ceilings, and prints a Markdown table.

    race.py bonsai2-pq2_0.gguf bonsai2-ptq1_0.gguf --peer bonsai2-q2_0.gguf
    race.py smol360-q8_0.gguf -p 512 -n 128 --ik ik_llama.cpp/build/bin/llama-bench

The runs follow one another on the CPU, so that they see the same machine; leave it otherwise idle. Prefill is set
against the int8 ceiling, and decode against the read ceiling. Needs a Unix, llama-cpp-python and a C compiler.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

HERE = Path(__file__).resolve().parent
RELEASE = HERE.parent / "target" / "release" / "tensorweld"
COLUMNS = [
    "Engine",
    "Model",
    "Prefill tok/s",
    "× llama.cpp",
    "Of int8 ceiling",
    "Decode tok/s",
    "× llama.cpp",
    "Of read ceiling",
    "Peak RSS, GB",
    "Over file, GB",
]


class Run(NamedTuple):
    """What a command printed as JSON, and its peak resident memory."""

    report: Any
    peak_bytes: int


class Entrant(NamedTuple):
    engine: str
    model: Path
    bench: Run
    cost: dict[str, float]  # from `tensorweld info`


def run(command: Sequence[str | Path], log: TextIO | None = None, **environment: str) -> Run:
    print("running", *command, file=sys.stderr)
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, env=os.environ | environment
    ) as process:
        assert process.stdout
        output = process.stdout.read()
        # Only wait4 gives the usage of one child apart from that of the children before it.
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{command[0]} failed with status {process.returncode}")
    return Run(json.loads(output), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def measure_ceilings(threads: int, architecture: str = "native") -> dict[str, float] | None:
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "ceiling")
        try:
            subprocess.run(
                ["cc", "-O2", f"-march={architecture}", "-fopenmp", HERE / "ceiling.c", "-lm", "-o", program],
                check=True,
            )
        except (OSError, subprocess.CalledProcessError):
            print("no ceilings: they need x86-64 and a C compiler with OpenMP", file=sys.stderr)
            return None
        return dict(run([program], OMP_NUM_THREADS=str(threads)).report)


def run_ik(program: Path, model: Path, sizes: Sequence[str], repack: int) -> Run:
    """Its own defaults have flash attention, fused experts and its quickest latent attention on."""
    tests, peak = run([program, "-m", model, *sizes, "-rtr", str(repack), "-o", "json"])
    names = ["prefill_tok_s" if test["n_prompt"] else "decode_tok_s" for test in tests]
    return Run({name: statistics.median(test["samples_ts"]) for name, test in zip(names, tests, strict=True)}, peak)


def file_bytes(model: Path) -> int:
    return sum(file.stat().st_size for file in (model.glob("*.safetensors") if model.is_dir() else [model]))


def row(entrant: Entrant, peer: Entrant, ceilings: dict[str, float] | None) -> list[str]:
    def phase(speed: str, cost: str, ceiling: str) -> list[str]:
        rate = entrant.bench.report[speed]
        share = f"{rate * entrant.cost[cost] / 1e9 / ceilings[ceiling]:.0%}" if ceilings else ""
        return [f"{rate:.2f}", f"{rate / peer.bench.report[speed]:.2f}", share]

    peak = entrant.bench.peak_bytes
    return [
        entrant.engine,
        entrant.model.name,
        *phase("prefill_tok_s", "prefill_macs_per_token", "int8_gmacs"),
        *phase("decode_tok_s", "decode_bytes_per_token", "read_gbs"),
        f"{peak / 1e9:.2f}",
        f"{(peak - file_bytes(entrant.model)) / 1e9:+.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--peer", type=Path, help="the file for the peers; by default the first model")
    parser.add_argument("--ik", type=Path, metavar="PROGRAM", help="ik_llama.cpp's llama-bench")
    parser.add_argument("-p", type=int, default=128, help="prompt tokens")
    parser.add_argument("-n", type=int, default=16, help="new tokens")
    parser.add_argument("-r", type=int, default=3, help="repeats")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--bin", type=Path, default=RELEASE)
    args = parser.parse_args()
    if not args.bin.exists():
        parser.error(f"{args.bin} is missing; run `cargo build --release`")
    sizes = ["-p", str(args.p), "-n", str(args.n), "-r", str(args.r), "--threads", str(args.threads)]
    peer_model = args.peer or args.models[0]
    # Read every header first, so that a wrong path does not end a race that has run for minutes.
    costs = {model: run([args.bin, "info", model, "--json"]).report for model in [*args.models, peer_model]}

    ours = [
        Entrant("tensorweld", model, run([args.bin, "bench", model, *sizes, "--device", "cpu", "--json"]), costs[model])
        for model in args.models
    ]
    ceilings = measure_ceilings(args.threads)
    peer = Entrant(
        "llama.cpp", peer_model, run([sys.executable, HERE / "peer_bench.py", peer_model, *sizes]), costs[peer_model]
    )
    others = [
        Entrant(f"ik_llama.cpp -rtr {repack}", peer_model, run_ik(args.ik, peer_model, sizes, repack), peer.cost)
        for repack in ([0, 1] if args.ik else [])
    ]

    print(f"{args.threads} threads, {args.p} prompt and {args.n} new tokens, median of {args.r}.")
    if ceilings:
        print(f"Ceilings: {ceilings['int8_gmacs']:.0f} GMAC/s in int8, {ceilings['read_gbs']:.1f} GB/s read.")
    print()
    rule = ["---"] * 2 + ["---:"] * (len(COLUMNS) - 2)
    for cells in [COLUMNS, rule, *(row(entrant, peer, ceilings) for entrant in [*ours, peer, *others])]:
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
