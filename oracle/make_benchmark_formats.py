#!/usr/bin/env python3
"""Writes eight layers of Llama 3 8B with random weights, once in each format that is named.

A format is a GGUF type, such as q4_k.gguf, or one of the safetensors folders mlx4, nvfp4, fp8 and exl3 (4 bits, mcg).
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import make_benchmark
import reference
from packing import PACKINGS
from spec import EMBEDDING
from tensors import tensor_table

SPEC = replace(make_benchmark.shortened(make_benchmark.SHAPES["llama-8b"], 8), exceptions=())
Parts = dict[str, torch.Tensor]


def noise(*shape: int) -> torch.Tensor:
    return torch.randint(0, 256, shape, dtype=torch.uint8)


def mlx4(outputs: int, inputs: int) -> Parts:
    scales = torch.full((outputs, inputs // 64), 0.003, dtype=torch.bfloat16)
    return {"weight": noise(outputs, inputs // 2).view(torch.uint32), "scales": scales, "biases": -7.5 * scales}


def nvfp4(outputs: int, inputs: int) -> Parts:
    scales = torch.ones(outputs, inputs // 16).to(torch.float8_e4m3fn)
    return {"weight": noise(outputs, inputs // 2), "weight_scale": scales, "weight_scale_2": torch.tensor(0.005)}


def fp8(outputs: int, inputs: int) -> Parts:
    codes = (noise(outputs, inputs) & 0xFE).view(torch.float8_e4m3fn)  # none is NaN
    return {"weight": codes, "weight_scale_inv": torch.full((outputs // 128, inputs // 128), 1e-4)}


def exl3(outputs: int, inputs: int) -> Parts:
    scales = {"suh": torch.ones(inputs).half(), "svh": torch.full((outputs,), 0.01).half()}
    trellis = noise(inputs // 16, outputs // 16, 128).view(torch.int16)
    return scales | {"trellis": trellis, "mcg": torch.tensor(1, dtype=torch.int32)}


FOLDERS: dict[Callable[[int, int], Parts], dict[str, Any]] = {
    mlx4: {"quantization": {"bits": 4, "group_size": 64}},
    nvfp4: {"quantization_config": {"quant_method": "modelopt"}},
    fp8: {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
    exl3: {"quantization_config": {"quant_method": "exl3"}},
}
LAYERS = {layer.__name__: layer for layer in FOLDERS}
FORMATS = [*(f"{packing}.gguf" for packing in PACKINGS if packing != "i32"), *LAYERS]


def write_folder(folder: Path, layer: Callable[[int, int], Parts]) -> None:
    tensors: Parts = {}
    for t in tensor_table(SPEC):
        if t.role != "matrix":
            tensors[t.parameter] = torch.ones(t.shape, dtype=torch.bfloat16)
        elif t.name.startswith(EMBEDDING) and layer is not mlx4:
            tensors[t.parameter] = torch.randn(t.shape, dtype=torch.bfloat16)
        else:
            tensors |= {t.parameter.removesuffix("weight") + part: each for part, each in layer(*t.shape).items()}
    folder.mkdir(exist_ok=True)
    reference.write_shards(folder, 1, tensors)
    reference.write_json(folder / "config.json", reference.text_config(SPEC) | FOLDERS[layer])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("formats", nargs="+", choices=FORMATS, metavar="FORMAT")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(1)
    for name in args.formats:
        if name in LAYERS:
            write_folder(args.out / name, LAYERS[name])
        else:
            make_benchmark.write(args.out / name, replace(SPEC, packing=name.removesuffix(".gguf")))


if __name__ == "__main__":
    main()
