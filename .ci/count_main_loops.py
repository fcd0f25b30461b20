#!/usr/bin/env python3
"""Counts the SASS instructions in the main loops of a model's GEMM and flash attention kernels, for an H100.

A main loop is an innermost loop that has tensor-core instructions. All its instructions count, even those that a branch
skips. Its cost is a warp's instructions for each 2^16 multiply-accumulates. With --trials, a loop is compared with that
of the trial kernel for the same instructions, at the nearest size that the trials have.

Needs `pip install nvidia-cuda-nvrtc nvidia-cuda-nvdisasm`, and for --trials, `nvidia-cuda-runtime`.
"""

import argparse
import json
import math
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from cuda_kernels import HOPPER, Compiled, Kernel, Nvrtc, dump, installed_file

UNIT_MACS = 1 << 16
TRIAL_ROWS = (8, 16, 32, 64, 128, 176)
#: A warp has 16 rows of the 64.
WGMMA = re.compile(r"\b([HIQ])GMMA\.64x(\d+)x(\d+)")
MMA = re.compile(r"\b([HIQ])MMA\.16(8)(\d+)")


@dataclass(frozen=True)
class Product:
    """A tensor-core instruction."""

    is_integer: bool
    columns: int
    depth: int

    def __str__(self) -> str:
        return f"{'int8' if self.is_integer else 'float'} n{self.columns}k{self.depth}"


@dataclass(frozen=True)
class Loop:
    instructions: int
    products: Counter[Product]

    @property
    def cost(self) -> float:
        macs = sum(16 * product.columns * product.depth * count for product, count in self.products.items())
        return self.instructions * UNIT_MACS / macs

    @property
    def widest(self) -> Product:
        return max(self.products, key=lambda product: product.columns)


def disassemble(compiled: Compiled) -> str:
    if not compiled.ptx:
        sys.exit(compiled.log)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.cubin)
        file.flush()
        program = installed_file("nvidia-cuda-nvdisasm", "nvdisasm")
        return subprocess.run([program, "-c", file.name], stdout=subprocess.PIPE, text=True, check=True).stdout


def main_loops(sass: str) -> list[Loop]:
    instructions: list[str] = []
    labels: dict[str, int] = {}
    loops: dict[range, Loop] = {}
    for line in sass.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(instructions)
        elif instruction := re.match(r"\s+/\*[0-9a-f]+\*/\s+(.*?) ?;", line):
            instructions.append(instruction[1])
            branch = re.search(r"\bBRA.*`\((\.L\w+)\)", line)
            if branch and branch[1] in labels:
                body = instructions[labels[branch[1]] :]
                found = (WGMMA.search(each) or MMA.search(each) for each in body)
                products = Counter(Product(it[1] == "I", int(it[2]), int(it[3])) for it in found if it)
                # ptxas puts the retries of a wait after the kernel's end, and they branch back from there.
                if products and "EXIT" not in body:
                    loops[range(labels[branch[1]], len(instructions))] = Loop(len(body), products)
    return [
        loop
        for span, loop in loops.items()
        if not any(other != span and span.start <= other.start and other.stop <= span.stop for other in loops)
    ]


class Trials:
    def __init__(self, nvrtc: Nvrtc, folder: Path, scratch: Path) -> None:
        wrappers = subprocess.run([sys.executable, folder / "wgmma.py"], stdout=subprocess.PIPE, check=True).stdout
        (scratch / "wgmma.cuh").write_bytes(wrappers)
        headers = Path(installed_file("nvidia-cuda-runtime", "cuda_fp16.h")).parent
        flags = ["--std=c++20", "-DINFINITY=__int_as_float(0x7f800000)", "--device-as-default-execution-space"]
        flags += [f"-I{each}" for each in (folder, scratch, headers)]

        def loop_of(text: str) -> Loop:
            return main_loops(disassemble(nvrtc.compile(Kernel("trial", text), HOPPER, flags)))[0]

        self._loop_of = cache(loop_of)

    def counterpart(self, kernel: str, description: str, loop: Loop) -> tuple[str, Loop]:
        """The name and the main loop of the nearest trial."""
        if kernel.startswith("flash"):
            name = f"attend<{256 if loop.widest.columns > 128 else 128}, 2, true>"
            return name, self._loop_of(f'#include "attention.cuh"\ntemplate __global__ void {name}(const Attention);')
        has_floats = re.search(r"; B?F16 ", description)
        weights = "TernaryBytes" if loop.widest.is_integer else "Halves" if has_floats else "NibbleHalves"
        rows = min(TRIAL_ROWS, key=lambda rows: abs(math.log(rows / loop.widest.columns)))
        name = f"Gemm<{weights}, {rows}, 2, 1, 1, false>"
        return name, self._loop_of(f'#include "product.cuh"\ntemplate __global__ void gemm<{name}>(const Product);')


def plan_kernels(binary: Path, model: Path, batch: int) -> list[tuple[Kernel, str]]:
    """The GEMM and flash attention kernels of a prefill step, with their descriptions."""
    flags = ["--device", "cuda", "--stage", "plan", "--shape", "prefill", "--batch", str(batch), "--json"]
    plan = json.loads(dump(binary, model, *flags))
    launches = dict(launch.split(": ", 1) for node in plan["nodes"] for launch in node.get("launches", []))
    return [
        (Kernel(name, plan["sources"][f"{name}.cu"]), description)
        for name, description in launches.items()
        if name.startswith(("gemm", "flash"))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path, help="as from `oracle/make_benchmark.py --hollow`")
    parser.add_argument("--bin", type=Path, default=Path("target/release/tensorweld"))
    parser.add_argument("--batch", type=int, default=512, help="the rows of the step")
    parser.add_argument("--trials", type=Path, metavar="FOLDER", help="has product.cuh and attention.cuh")
    args = parser.parse_args()
    nvrtc = Nvrtc()
    with tempfile.TemporaryDirectory() as scratch:
        trials = args.trials and Trials(nvrtc, args.trials, Path(scratch))
        for model in args.models:
            print(model.name)
            for kernel, description in plan_kernels(args.bin, model, args.batch):
                print(f"  {kernel.name}: {description}")
                for loop in main_loops(disassemble(nvrtc.compile(kernel, HOPPER))):
                    products = " and ".join(f"{count} of {product}" for product, count in loop.products.items())
                    line = f"    {loop.instructions} instructions with {products}: cost {loop.cost:.1f}"
                    if trials:
                        name, theirs = trials.counterpart(kernel.name, description, loop)
                        line += f", {loop.cost / theirs.cost:.2f} times the {theirs.cost:.1f} of {name}"
                    print(line, flush=True)


if __name__ == "__main__":
    main()
