#!/usr/bin/env python3
"""Compares `tensorweld logits --mtp` on NAME.gguf and NAME.tokens with what is expected, in float mode.

That is NAME.mtp.npy or, for each drafter DRAFTER, its DRAFTER.logits.npy and DRAFTER.drafts.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

LIMIT = 2e-4  # on the relative L2 error of a position


def check(binary: Path, device: str, model: Path, drafter: Path | None) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        out, drafts = Path(folder, "logits.npy"), Path(folder, "drafts")
        flags: list[str | Path] = ["--mtp", "--device", device, "--activations", "f32", "--kv-dtype", "f32"]
        flags += ["--drafter", drafter, "--drafts", drafts] if drafter else []
        subprocess.run(
            [binary, "logits", model, "--tokens", model.with_suffix(".tokens"), "--out", out, *flags], check=True
        )
        got, agrees = np.load(out), True
        if drafter:
            lines = np.loadtxt(drafter.with_suffix(".drafts"), int)
            got, agrees = got[lines[:, 0] - 1], np.array_equal(np.loadtxt(drafts, int)[lines[:, 0] - 1], lines)
    want = np.load(drafter.with_suffix(".logits.npy") if drafter else model.with_suffix(".mtp.npy"))
    error = np.max(np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1))
    print(f"the drafts of {(drafter or model).name}: {error:.1e}{'' if agrees else ', and other tokens'}")
    return bool(error <= LIMIT and agrees)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--drafters", nargs="+", type=Path, default=[None])
    parser.add_argument("--bin", type=Path, default=Path("target/release/tensorweld"))
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    passed = [check(args.bin, args.device, model, drafter) for model in args.models for drafter in args.drafters]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
