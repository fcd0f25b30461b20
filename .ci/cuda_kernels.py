"""A model's CUDA kernels, and NVRTC to compile them. Neither needs a GPU."""

import ctypes
import importlib.metadata
import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

HOPPER = "sm_90a"


@dataclass(frozen=True)
class Kernel:
    name: str
    text: str

    @property
    def kind(self) -> str:
        """Its name without its number, such as `gemm`."""
        return self.name.rpartition("_")[0]

    @property
    def identity(self) -> str:
        """What it has in common with the same kernel of another model or plan."""
        return self.text.replace(self.name, self.kind)

    def launch(self) -> tuple[int, int]:
        """The units and the bytes of shared memory of a cube."""
        units, shared_bytes = re.findall(r"A cube has (\d+) units and (\d+) bytes", self.text)[-1]
        return int(units), int(shared_bytes)


def dump(binary: Path, model: Path, *flags: str) -> bytes:
    return subprocess.run([binary, "dump", model, *flags], stdout=subprocess.PIPE, check=True).stdout


def emit(binary: Path, model: Path, architecture: str, *flags: str) -> list[Kernel]:
    """The kernels of all the model's plans, in the order of their numbers."""
    with tempfile.TemporaryDirectory() as folder:
        paths = dump(binary, model, "--emit", "cuda", "--arch", architecture, "--out", folder, *flags)
        return [Kernel(path.stem, path.read_text()) for path in map(Path, paths.decode().splitlines())]


def installed_file(package: str, prefix: str) -> str:
    """The path of the file of a pip package whose name begins so."""
    files = importlib.metadata.files(package) or []
    return str(next(file for file in files if file.name.startswith(prefix)).locate())


@dataclass(frozen=True)
class Compiled:
    """`ptx` is empty if the compilation failed. `log` includes the report of ptxas."""

    ptx: str
    cubin: bytes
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
        # NVRTC asks the loader for this one by name.
        self._builtins = ctypes.CDLL(installed_file("nvidia-cuda-nvrtc", "libnvrtc-builtins.so"))
        self._library = ctypes.CDLL(installed_file("nvidia-cuda-nvrtc", "libnvrtc.so"))

    def compile(self, kernel: Kernel, architecture: str, flags: Sequence[str] = ("--fmad=false",)) -> Compiled:
        """The default `flags` are the engine's."""
        # A compilation that is found in NVRTC's cache has no report.
        words = [f"--gpu-architecture={architecture}", *flags, "--ptxas-options=--verbose", "--no-cache"]
        options = (ctypes.c_char_p * len(words))(*(word.encode() for word in words))
        program = ctypes.c_void_p()
        file = f"{kernel.name}.cu".encode()
        self._library.nvrtcCreateProgram(ctypes.byref(program), kernel.text.encode(), file, 0, None, None)
        failed = self._library.nvrtcCompileProgram(program, len(options), options)
        ptx, cubin = (b"" if failed else self._fetch(program, what) for what in ("PTX", "CUBIN"))
        log = self._fetch(program, "ProgramLog")
        self._library.nvrtcDestroyProgram(ctypes.byref(program))
        return Compiled(ptx.decode().rstrip("\0"), cubin, log.decode().rstrip("\0"))

    def _fetch(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._library[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
        output = ctypes.create_string_buffer(size.value + 1)
        self._library[f"nvrtcGet{what}"](program, output)
        return output.raw[: size.value]
