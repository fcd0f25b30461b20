#!/usr/bin/env python3
"""Compiles a model's CUDA kernels with NVRTC, which needs no GPU, and checks what comes out.

Every kernel must compile for an H100, and the products for three other generations too. Products must use the
instructions that they were written for, and must not spill registers. A decode step must take few enough launches.
With --only-compile, it is enough that every kernel compiles for an H100.
"""

import argparse
import ctypes
import importlib.metadata
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ARCHITECTURE = "sm_90a"
OTHER_ARCHITECTURES = ["sm_80", "sm_89", "sm_120"]
#: How the names of products begin, and the instructions of which their PTX must have one.
PRODUCTS = {"product_few": ("dp4a", "mma.sync"), "product_many": ("mma.sync",), "product_narrow": ("fma.rn",)}
MOST_LAUNCHES_PER_LAYER = 12


@dataclass(frozen=True)
class Compiled:
    """`ptx` is empty if the compilation failed. `log` includes the report of ptxas."""

    ptx: str
    log: str

    def figure(self, pattern: str) -> int:
        """The sum of the numbers in the log that `pattern` captures, of which there must be one."""
        numbers = re.findall(pattern, self.log)
        if not numbers:
            raise ValueError(f"ptxas did not report {pattern!r}:\n{self.log}")
        return sum(map(int, numbers))


class Nvrtc:
    """The library that pip's nvidia-cuda-nvrtc installs."""

    def __init__(self) -> None:
        files = importlib.metadata.files("nvidia-cuda-nvrtc") or []

        def load(prefix: str) -> ctypes.CDLL:
            return ctypes.CDLL(str(next(file for file in files if file.name.startswith(prefix)).locate()))

        # NVRTC asks the loader for this one by name.
        self._builtins = load("libnvrtc-builtins.so")
        self._library = load("libnvrtc.so")

    def compile(self, path: Path, architecture: str) -> Compiled:
        # The engine's own options come first. A compilation that is found in NVRTC's cache has no report.
        words = [f"--gpu-architecture={architecture}", "--fmad=false", "--ptxas-options=--verbose", "--no-cache"]
        options = (ctypes.c_char_p * len(words))(*(word.encode() for word in words))
        program = ctypes.c_void_p()
        self._library.nvrtcCreateProgram(ctypes.byref(program), path.read_bytes(), path.name.encode(), 0, None, None)
        failed = self._library.nvrtcCompileProgram(program, len(options), options)
        compiled = Compiled("" if failed else self._fetch(program, "PTX"), self._fetch(program, "ProgramLog"))
        self._library.nvrtcDestroyProgram(ctypes.byref(program))
        return compiled

    def _fetch(self, program: ctypes.c_void_p, what: str) -> str:
        size = ctypes.c_size_t()
        self._library[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value + 1)
        self._library[f"nvrtcGet{what}"](program, text)
        return text.value.decode()


def instructions_of(kernel: Path) -> tuple[str, ...]:
    """Empty unless it is a product."""
    return next((wanted for prefix, wanted in PRODUCTS.items() if kernel.name.startswith(prefix)), ())


def check_kernel(kernel: Path, architecture: str, compiled: Compiled, wanted: tuple[str, ...]) -> list[str]:
    """Prints the kernel's figures, and returns its problems. `wanted` is as `instructions_of` gives it."""
    title = f"{kernel.stem} for {architecture}"
    if not compiled.ptx:
        return [f"{title} does not compile:\n{compiled.log}"]
    registers, stack = compiled.figure(r"Used (\d+) registers"), compiled.figure(r"(\d+) bytes stack frame")
    spills = compiled.figure(r"(\d+) bytes spill")
    counts = {name: compiled.ptx.count(f"{name}.") for name in ("dp4a", "mma.sync")}
    figures = f"{registers:3} registers {stack:4} stack {spills:4} spilled"
    print(f"{title:32} {figures} {counts['dp4a']:5} dp4a {counts['mma.sync']:4} mma", flush=True)

    problems = []
    if wanted and not any(f"{name}." in compiled.ptx for name in wanted):
        problems.append(f"{title} has no {' or '.join(wanted)}")
    if wanted and spills:
        problems.append(f"{title} spills {spills} bytes")
    return problems


def dump(binary: Path, model: Path, *flags: str) -> bytes:
    return subprocess.run([binary, "dump", model, *flags], stdout=subprocess.PIPE, check=True).stdout


def check_launches(binary: Path, model: Path) -> list[str]:
    plan = json.loads(dump(binary, model, "--device", "cuda", "--stage", "plan", "--shape", "decode", "--json"))
    most = plan["most_launches_per_layer"]
    summary = f"a decode step of {model.name} takes {plan['launches']} launches, at most {most} in a layer"
    print(summary, flush=True)
    return [] if 0 < most <= MOST_LAUNCHES_PER_LAYER else [f"{summary}, and {MOST_LAUNCHES_PER_LAYER} are allowed"]


def emit(binary: Path, model: Path, folder: Path) -> list[Path]:
    dump(binary, model, "--emit", "cuda", "--out", str(folder))
    return sorted(folder.glob("*.cu"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path, help="`oracle/make_benchmark.py --hollow` makes the 27B's")
    parser.add_argument("--bin", type=Path, default=Path("target/release/tensorweld"))
    parser.add_argument("--only-compile", action="store_true")
    args = parser.parse_args()
    nvrtc, problems = Nvrtc(), []
    seen: set[str] = set()

    for model in args.models:
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
            kernels, jobs = emit(args.bin, model, Path(folder)), []
            absent = [prefix for prefix in PRODUCTS if not any(each.name.startswith(prefix) for each in kernels)]
            if not kernels:
                problems.append(f"{model.name} has no kernels")
            if not args.only_compile:
                problems += check_launches(args.bin, model)
                problems += [f"{model.name} has no {prefix} kernel" for prefix in absent]
            for kernel in kernels:
                # Models that differ only in their weights' format share most kernels.
                if (text := kernel.read_text().replace(kernel.stem, "")) not in seen:
                    seen.add(text)
                    wanted = () if args.only_compile else instructions_of(kernel)
                    for each in [ARCHITECTURE, *(OTHER_ARCHITECTURES if wanted else [])]:
                        jobs.append((kernel, each, wanted, pool.submit(nvrtc.compile, kernel, each)))
            for kernel, architecture, wanted, job in jobs:
                problems += check_kernel(kernel, architecture, job.result(), wanted)

    print(*problems, f"{len(seen)} kernels, {len(problems)} problems", sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
