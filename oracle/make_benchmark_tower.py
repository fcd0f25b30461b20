#!/usr/bin/env python3
"""Writes the 27B's vision tower with random weights, as q8_0.mmproj.gguf and f16.mmproj.gguf.

text.gguf is a stub of a model as wide as the 27B, since neither engine loads a tower alone.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import transformers

import make_benchmark
import parts
from make_fixtures import QWEN35
from towers import QWEN_27B

TEXT = replace(QWEN35, packing="q8_0", hidden=make_benchmark.SHAPES["27b"].hidden, sees_images=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    make_benchmark.write(args.out / "text.gguf", TEXT)
    module = transformers.Qwen3_5VisionModel(transformers.Qwen3_5VisionConfig(**QWEN_27B.config(TEXT.hidden)))
    for tower in (QWEN_27B, replace(QWEN_27B, packing="f16")):
        drawn = parts.randomise(np.random.default_rng(1), module, tower.packing_of, {})
        tower.write_gguf(args.out / f"{tower.packing}.mmproj.gguf", module, drawn)


if __name__ == "__main__":
    main()
