#!/usr/bin/env python3
"""Writes PREFIX-FORMAT.gguf with the real tensor table of Ternary Bonsai 2 and random weights.

The three ternary formats get the same weights, so logits can be compared across them. A full file takes 6 to 7.6 GB.
"""

import argparse
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT
from numpy.random import Generator

import gguf_file
import weights
from packing import PACKINGS, Array
from spec import Rotation, Spec, Tensor, tensor_table

FORMATS = ["pq2_0", "ptq1_0", "q2_0"]
SHAPES = {
    "27b": Spec(
        "qwen35",
        "pq2_0",
        layers=64,
        hidden=5120,
        ffn=17408,
        heads=24,
        kv_heads=4,
        head_dim=256,
        vocab=248320,
        padding=271,
        context=262144,
        rope_base=1e7,
        rotation=Rotation(1024),
        interval=4,
        key_heads=16,
        value_heads=48,
        state=128,
    )
}


def pieces(rng: Generator, s: Spec, t: Tensor) -> Iterator[Array]:
    """A tensor's bytes, a few megabytes at a time. Picking groups from a pool is far quicker than packing each."""
    if t.role != "matrix":
        yield weights.draw(rng, s, t).data
        return
    packing, step = PACKINGS[s.packing], 1 << 17
    pool = packing.draw(rng, 4096, t.gain / math.sqrt(t.shape[1])).data
    count = math.prod(t.shape) // packing.unit_weights
    for done in range(0, count, step):
        yield pool.take(rng.integers(0, len(pool), min(step, count - done)), axis=0)


def write(path: Path, s: Spec) -> None:
    rng, table = np.random.default_rng(1), tensor_table(s)
    gguf_file.stream(path, s, table, (pieces(rng, s, t) for t in table))


def write_hollow(path: Path, s: Spec) -> None:
    table = tensor_table(s)
    gguf_file.stream(path, s, table, [])
    padded = (math.ceil(gguf_file.byte_count(s, t) / GGUF_DEFAULT_ALIGNMENT) * GGUF_DEFAULT_ALIGNMENT for t in table)
    os.truncate(path, path.stat().st_size + sum(padded))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, metavar="PREFIX")
    parser.add_argument("--shape", choices=SHAPES, default="27b")
    parser.add_argument("--layers", type=int, help="fewer layers than the real model has, for quick runs")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--hollow", action="store_true", help="a sparse file with no weights, which is enough for dump")
    args = parser.parse_args()
    shape = SHAPES[args.shape]
    args.out.parent.mkdir(parents=True, exist_ok=True)
    for name in args.formats:
        spec = replace(shape, packing=name, layers=args.layers or shape.layers)
        (write_hollow if args.hollow else write)(Path(f"{args.out}-{name}.gguf"), spec)


if __name__ == "__main__":
    main()
