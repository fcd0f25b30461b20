#!/usr/bin/env python3
"""Copies a Llama folder with FP8 layers, in compressed-tensors' layout with a scale for each output."""

import argparse
import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

LARGEST_E4M3 = 448.0
SCHEME = {"weights": {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}, "targets": ["Linear"]}
QUANTISATION = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": SCHEME}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with one model.safetensors")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    tensors = {}
    with safe_open(args.folder / "model.safetensors", "numpy") as file:
        names = file.keys()
        for name in names:
            tensors[name] = file.get_tensor(name)
            if name.endswith("_proj.weight"):
                weights = tensors[name].astype(np.float32)
                scales = np.abs(weights).max(axis=1, keepdims=True) / LARGEST_E4M3
                tensors[name] = (weights / scales).astype(ml_dtypes.float8_e4m3fn)
                tensors[f"{name}_scale"] = scales
    args.out.mkdir(parents=True, exist_ok=True)
    save_file(tensors, args.out / "model.safetensors")
    for path in args.folder.glob("*.json"):
        shutil.copyfile(path, args.out / path.name)
    config = json.loads((args.folder / "config.json").read_text())
    (args.out / "config.json").write_text(json.dumps({**config, "quantization_config": QUANTISATION}, indent=2))


if __name__ == "__main__":
    main()
