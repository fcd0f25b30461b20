#!/usr/bin/env python3
"""Times a vision tower on the CPU against llama.cpp's, and measures its memory at several sizes of image.

    oracle/make_benchmark_tower.py --out DIR
    images.py DIR/text.gguf DIR/q8_0.mmproj.gguf 640x480 960x640 1280x960

Our time includes decoding and cutting the image. llama.cpp's is of its graph alone, at the first size, and the better
of its times with and without flash attention. Needs a Unix, llama-cpp-python and Pillow.
"""

import argparse
import ctypes
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

import llama_cpp
from llama_cpp import mtmd_cpp as mtmd
from PIL import Image

from race import RELEASE, run


def ours(args: argparse.Namespace, image: Path) -> tuple[int, float, int]:
    """The image's tokens, the seconds, and the peak bytes of the whole process."""
    log, flags = image.with_suffix(".log"), f"-p Hello -n 1 --json --device cpu --threads {args.threads}".split()
    with log.open("w") as stream:
        command = [args.bin, "run", args.model, "--mmproj", args.projector, "--image", image, *flags]
        peak = run(command, stream, TENSORWELD_LOG="debug").peak_bytes
    [(tokens, seconds)] = re.findall(r"encoded an image as (\d+) tokens in ([\d.]+) s", log.read_text())
    return int(tokens), float(seconds), peak


def peers(args: argparse.Namespace, image: Path, flash_attention: int) -> float:
    model, params = llama_cpp.Llama(str(args.model), verbose=False), mtmd.mtmd_context_params_default()
    params.n_threads, params.use_gpu, params.warmup, params.flash_attn_type = (
        args.threads,
        False,
        False,
        flash_attention,
    )
    tower = mtmd.mtmd_init_from_file(bytes(args.projector), model.model, params)
    bitmaps = (ctypes.c_void_p * 1)(mtmd.mtmd_helper_bitmap_init_from_file(tower, bytes(image), False))
    marker, chunks = mtmd.mtmd_default_marker(), mtmd.mtmd_input_chunks_init()
    if mtmd.mtmd_tokenize(tower, chunks, mtmd.mtmd_input_text(marker, len(marker), False, True), bitmaps, 1):
        raise SystemExit("llama.cpp cannot read the image")

    def encode() -> float:
        start = time.perf_counter()
        if mtmd.mtmd_encode_chunk(tower, mtmd.mtmd_input_chunks_get(chunks, 1)):
            raise SystemExit("llama.cpp cannot encode the image")
        return time.perf_counter() - start

    return statistics.median(encode() for _ in range(args.r))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("projector", type=Path)
    parser.add_argument("sizes", nargs="+", metavar="WIDTHxHEIGHT")
    parser.add_argument("-r", type=int, default=3, help="repeats at the first size")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--bin", type=Path, default=RELEASE)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        images = [Path(folder, f"{size}.png") for size in args.sizes]
        for image in images:
            width, height = map(int, image.stem.split("x"))
            Image.frombytes("RGB", (width, height), os.urandom(3 * width * height)).save(image)
            tokens, seconds, peak = zip(
                *(ours(args, image) for _ in range(args.r if image == images[0] else 1)), strict=True
            )
            print(f"{image.stem}: {tokens[0]} tokens, {statistics.median(seconds):.2f} s, {max(peak) / 1e6:.0f} MB")
        # Last, since a child's peak would count this process's memory.
        print(f"llama.cpp at {images[0].stem}: {min(peers(args, images[0], flash) for flash in (0, 1)):.2f} s")


if __name__ == "__main__":
    main()
