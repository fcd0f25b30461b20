#!/usr/bin/env python3
"""Compiles a model's CUDA kernels with NVRTC, which needs no GPU, and checks what comes out.

Every kernel must compile for an H100 and fit its shared memory. The tensor-core kernels (GEMM, GEMV and flash
attention) must use the instructions that they were written for, with no spills and no serialised wgmma. Those that are
made for other architectures must compile and fit too. The kernels must be the same at the model's full context as at
8,192 tokens.
"""

import argparse
import json
import os
import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cuda_kernels import HOPPER, Compiled, Kernel, Nvrtc, dump, emit

#: The most shared memory that a cube can ask for, from "Compute Capabilities" in NVIDIA's programming guide.
SHARED_KIB = {HOPPER: 227, "sm_80": 163, "sm_89": 99, "sm_120": 99}
MULTIPROCESSOR_REGISTERS = 65536
#: How the names of tensor-core kernels begin, and what their PTX must have on an H100.
TUNED = {
    "gemm": ("wgmma.mma_async", "cp.async.bulk"),
    "gemv": ("mma.sync", "cp.async.bulk"),
    # Chosen keys are gathered by cp.async, and all others come by bulk copies.
    "flash": ("wgmma.mma_async", "cp.async"),
}
#: What it must have on other cards.
WITHOUT_WGMMA = ("mma.sync", "cp.async.cg")
SHORT_CONTEXT = 8192


def family_of(kernel: Kernel) -> str | None:
    return next((prefix for prefix in TUNED if kernel.name.startswith(prefix)), None)


def check_kernel(title: str, kernel: Kernel, architecture: str, compiled: Compiled, is_strict: bool) -> list[str]:
    """Prints the kernel's figures, and returns its problems. Only an H100's spills are problems."""
    if not compiled.ptx:
        return [f"{title} does not compile:\n{compiled.log}"]
    units, shared_bytes = kernel.launch()
    shared_bytes += sum(map(int, re.findall(r"(\d+) bytes smem", compiled.log)))
    registers = compiled.figure(r"Used (\d+) registers")
    stack = compiled.figure(r"(\d+) bytes stack frame")
    spills = compiled.figure(r"(\d+) bytes spill")
    figures = f"{units:4} units {registers:3} registers {stack:4} stack {spills:4} spilled {shared_bytes:6} shared"
    print(f"{title:56} {figures}", flush=True)

    problems = []
    if shared_bytes > SHARED_KIB[architecture] << 10:
        problems.append(f"takes {shared_bytes} bytes of shared memory")
    if units * registers > MULTIPROCESSOR_REGISTERS:
        problems.append(f"takes {registers} registers for each of {units} units")
    # A warp that asks for registers which its cube was never given waits for ever.
    if "setmaxnreg" in compiled.ptx and registers != MULTIPROCESSOR_REGISTERS // units // 8 * 8:
        problems.append(f"trades registers, and starts with only {registers}")
    if is_strict and (family := family_of(kernel)):
        wanted = TUNED[family] if architecture == HOPPER else WITHOUT_WGMMA
        problems += [f"has no {name}" for name in wanted if name not in compiled.ptx]
        problems += [f"makes ptxas warn: {line}" for line in re.findall(r"Potential Performance Loss.*", compiled.log)]
        if spills and architecture == HOPPER:
            problems.append(f"spills {spills} bytes")
    return [f"{title} {problem}" for problem in problems]


def check_launches(binary: Path, model: Path, allowed: int | None) -> list[str]:
    plan = json.loads(dump(binary, model, "--device", "cuda", "--stage", "plan", "--shape", "decode", "--json"))
    most = plan["most_launches_per_layer"]
    summary = f"a decode step of {model.name} takes {plan['launches']} launches, at most {most} in a layer"
    print(summary, flush=True)
    return [] if allowed is None or 0 < most <= allowed else [f"{summary}, and {allowed} are allowed"]


def check_plans(binary: Path, model: Path, kernels: list[Kernel]) -> list[str]:
    problems = [f"{model.name} has no {family} kernel" for family in TUNED if family not in map(family_of, kernels)]
    short = emit(binary, model, HOPPER, "--context", str(SHORT_CONTEXT))
    differing = {kernel.identity: kernel.kind for kernel in kernels + short}
    for identity in {kernel.identity for kernel in kernels} & {kernel.identity for kernel in short}:
        del differing[identity]
    if differing:
        kinds = ", ".join(sorted(set(differing.values())))
        problems.append(f"{model.name} has other kernels at its full context than at {SHORT_CONTEXT}: {kinds}")
    return problems


def sampled(kernels: list[Kernel], count: int | None) -> list[Kernel]:
    """All the other kernels, and `count` of each kind of tensor-core kernel, evenly spaced from its last."""
    if count is None:
        return kernels
    totals = Counter(kernel.kind for kernel in kernels)
    later: Counter[str] = Counter()
    chosen = []
    for kernel in reversed(kernels):
        if not family_of(kernel) or later[kernel.kind] * count % totals[kernel.kind] < count:
            chosen.append(kernel)
        later[kernel.kind] += 1
    return chosen[::-1]


def model_and_limit(text: str) -> tuple[Path, int | None]:
    path, _, limit = text.rpartition("=")
    return (Path(path), int(limit)) if path and limit.isdigit() else (Path(text), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "models",
        nargs="+",
        type=model_and_limit,
        metavar="MODEL[=N]",
        help="as from `oracle/make_benchmark.py --hollow`, with the launches that a decode layer may take",
    )
    parser.add_argument("--bin", type=Path, default=Path("target/release/tensorweld"))
    parser.add_argument("--architectures", nargs="+", choices=SHARED_KIB, default=list(SHARED_KIB))
    parser.add_argument(
        "--sample",
        type=int,
        metavar="N",
        help="compile only N of each kind of tensor-core kernel for an H100, and one for each other architecture",
    )
    parser.add_argument("--only-compile", action="store_true", help="it is enough that kernels compile and fit an H100")
    args = parser.parse_args()
    nvrtc = Nvrtc()
    problems = []
    seen: set[tuple[str, str]] = set()

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for model, allowed_launches in args.models:
            jobs = []
            for architecture in [HOPPER] if args.only_compile else args.architectures:
                kernels = emit(args.bin, model, architecture)
                if not kernels:
                    problems.append(f"{model.name} has no kernels")
                if architecture != HOPPER:
                    kernels = sampled([kernel for kernel in kernels if family_of(kernel)], args.sample and 1)
                else:
                    if not args.only_compile:
                        problems += check_launches(args.bin, model, allowed_launches)
                        problems += check_plans(args.bin, model, kernels)
                    kernels = sampled(kernels, args.sample)
                # Models that differ only in their weights' format share most kernels.
                for kernel in kernels:
                    if (architecture, kernel.identity) not in seen:
                        seen.add((architecture, kernel.identity))
                        jobs.append((kernel, architecture, pool.submit(nvrtc.compile, kernel, architecture)))
            for kernel, architecture, job in jobs:
                title = f"{model.stem}: {kernel.name} for {architecture}"
                problems += check_kernel(title, kernel, architecture, job.result(), not args.only_compile)

    print(*problems, f"{len(seen)} kernels, {len(problems)} problems", sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
