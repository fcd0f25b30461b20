#!/usr/bin/env python3
"""Makes tests/fixtures/packings: tiny random models whose layers are packed by their publishers' own libraries.

The expected logits are those of transformers, in float32, on the matrices that the same library unpacks. There are
two exceptions: mlx-vlm runs `bonsai2-mlx` itself, and `fp8.gguf` follows a description of its type, which llama.cpp's
converter lacks.
"""

import argparse
import re
import shutil
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from make_checkpoints import Quantised, nvfp4
from packing import Array
from published import llama_cpp_tools, packers, rotated_mlx
from published import model as models
from published.cases import EXPERTS, WIDE, Case, Settings
from published.packers import gptq, scheme

FIXTURES = Path(__file__).parents[1] / "tests/fixtures/packings"
SIZES = WIDE | {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
DENSE = Case("dense", "qwen2", SIZES)
SPARSE = Case("sparse", "qwen3_moe", SIZES | EXPERTS | {"moe_intermediate_size": 64, "norm_topk_prob": True})
#: GGUF's type id of F8_E4M3.
F8_E4M3 = 43


@dataclass(frozen=True)
class Packing:
    model: Case
    #: How to pack the modules whose names match each pattern.
    layers: dict[str, Callable[[Tensor], Quantised]]
    quantization_config: Settings | None


def compressed_tensors(model: Case, schemes: dict[str, Settings], layout: str) -> Packing:
    groups = {f"group_{i}": each | {"targets": [f"re:.*{name}"]} for i, (name, each) in enumerate(schemes.items())}
    layers: dict[str, Callable[[Tensor], Quantised]] = {
        name: partial(packers.compressed_tensors, settings=each) for name, each in schemes.items()
    }
    return Packing(model, layers, {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups})


def fp8_codes(w: Tensor) -> tuple[Tensor, Tensor]:
    """The codes of a matrix or of a stack of them, and a scale for each matrix."""
    scales = w.abs().amax((-2, -1), keepdim=True) / 448
    return (w / scales).to(torch.float8_e4m3fn), scales


def on_fp8_grid(w: Tensor) -> Quantised:
    codes, scales = fp8_codes(w)
    return {"weight": codes.float() * scales}, codes.float() * scales


def store_as_fp8(writer: Any) -> None:  # noqa: ANN401 (it is patched)
    """Makes a GGUF writer store the layers that are on FP8's grid as bare codes, with tensors for their scales."""
    add_tensor = writer.add_tensor

    def add(name: str, tensor: Array, **others: Any) -> None:  # noqa: ANN401 (they are only passed on)
        if not re.search(r"(attn_[qkv]|attn_output|_exps)\.weight", name):
            add_tensor(name, tensor, **others)
            return
        codes, scales = fp8_codes(torch.tensor(tensor))
        add_tensor(name, codes.view(torch.int8).numpy())
        writer.tensors[-1][name].dtype = F8_E4M3
        add_tensor(name.replace(".weight", ".scale"), scales.flatten().numpy())
        add_tensor(name.replace(".weight", ".input_scale"), 3 * scales.flatten().numpy())

    writer.add_tensor = add


PACKINGS = {
    "awq": Packing(
        SPARSE,
        {"_proj": partial(packers.awq, group=64)},
        {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm", "zero_point": True},
    ),
    "gptq": Packing(
        DENSE,
        {
            "q_proj": partial(gptq, bits=3, group=32),
            "k_proj": partial(gptq, bits=2, group=64),
            "v_proj": partial(gptq, bits=8, group=128),
            "_proj": partial(gptq, bits=4, group=32, is_reordered=True),
        },
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True, "sym": False},
    ),
    "gptq-symmetric": Packing(
        SPARSE,
        {
            "self_attn.*_proj": partial(gptq, bits=8, group=128, is_symmetric=True),
            "_proj": partial(gptq, bits=4, group=64, is_symmetric=True),
        },
        {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": False, "sym": True},
    ),
    "compressed-tensors": compressed_tensors(
        DENSE,
        {
            "q_proj": scheme(3, 32, False),
            "k_proj": scheme(8, None, True, "int-quantized"),
            "v_proj": scheme(8, 64, False),
            "o_proj": scheme(4, None, False),
            "(gate|up)_proj": scheme(4, 64, False),
            "down_proj": scheme(8, 128, True),
        },
        "mixed-precision",
    ),
    "compressed-tensors-w4a16": compressed_tensors(SPARSE, {"_proj": scheme(4, 32, True)}, "pack-quantized"),
    "nvfp4.gguf": Packing(
        SPARSE, {"_proj": partial(nvfp4, divides=False)}, {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    ),
    "fp8.gguf": Packing(SPARSE, {"_proj": on_fp8_grid}, None),
}


def make(packing: Packing, folder: Path, tokens: Tensor) -> Tensor:
    """Writes the folder, and returns its last logits."""
    model = models.new_model(packing.model)
    models.randomise(model)
    unpacked = models.save(model, folder)
    stored: dict[str, Tensor] = {}
    for name, tensor in unpacked.items():
        module = name.removesuffix(".weight")
        pack = next((pack for pattern, pack in packing.layers.items() if re.search(f"{pattern}$", module)), None)
        if pack is None:
            stored[name] = tensor
            continue
        parts, unpacked[name] = pack(tensor.float())
        stored |= {f"{module}.{part}": each for part, each in parts.items()}
    models.save_tensors(folder, {name: tensor.float() for name, tensor in unpacked.items()})
    logits = models.last_logits(models.load(packing.model, folder), tokens)
    models.save_tensors(folder, stored)
    models.edit_config(folder, {"quantization_config": packing.quantization_config})
    return logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="a checkout of llama.cpp, for its converter")
    checkout = parser.parse_args().llama_cpp
    torch.set_grad_enabled(False)
    shutil.rmtree(FIXTURES, ignore_errors=True)
    for name, packing in PACKINGS.items():
        torch.manual_seed(zlib.crc32(name.encode()))
        folder = FIXTURES / name.removesuffix(".gguf")
        tokens = models.random_tokens()
        models.write_expected(folder, tokens, make(packing, folder, tokens))
        if name == "fp8.gguf":
            llama_cpp_tools.convert(checkout, folder, FIXTURES / name, "ALL_F32", store_as_fp8)
        elif name.endswith(".gguf"):
            llama_cpp_tools.convert(checkout, folder, FIXTURES / name, "MOSTLY_BF16")
        if name.endswith(".gguf"):
            shutil.rmtree(folder)

    folder = FIXTURES / "bonsai2-mlx"
    folder.mkdir()
    tokens = models.random_tokens()
    logits = rotated_mlx.make(folder, tokens[0].tolist())
    models.write_expected(folder, tokens, torch.tensor(logits[-models.ROWS :]))


if __name__ == "__main__":
    main()
