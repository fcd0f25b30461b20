#!/usr/bin/env python3
"""Compares `tensorweld logits --mtp` on each NAME.gguf and NAME.tokens with NAME.mtp.npy, in float mode."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

LIMIT = 2e-4  # on the relative L2 error of a position


def largest_error(binary: Path, device: str, model: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "logits.npy")
        flags = ["--mtp", "--device", device, "--activations", "f32", "--kv-dtype", "f32"]
        subprocess.run(
            [binary, "logits", model, "--tokens", model.with_suffix(".tokens"), "--out", out, *flags], check=True
        )
        got, want = np.load(out), np.load(model.with_suffix(".mtp.npy"))
    return float(np.max(np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--bin", type=Path, default=Path("target/release/tensorweld"))
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    errors = {model: largest_error(args.bin, args.device, model) for model in args.models}
    print(*(f"the draft block of {model.name}: {error:.1e}" for model, error in errors.items()), sep="\n")
    sys.exit(not all(error <= LIMIT for error in errors.values()))


if __name__ == "__main__":
    main()
