#!/usr/bin/env python3
"""Regenerates the fixtures of quantised safetensors, in the form that `make_fixtures.py` describes.

qwen35moe-mlx     Converted, quantised and run by mlx-lm.
qwen35moe-scaled  FP8 and NVFP4 in each publisher's layout, in two shards. transformers runs the dequantised weights.
qwen35moe-exl3    EXL3 in every codebook, with padding. Like the last, it has a tensor for each expert.
mlx-blocks        One small matrix in each of MLX's formats, beside what MLX dequantises it to.
"""

import argparse
import itertools
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
import numpy as np
import torch

import exl3
import reference
import vocabulary
import weights
from make_fixtures import PROMPT, QWEN35
from packing import Array
from spec import Experts, Spec
from tensors import tensor_table

# Every expert is used, so that rounding cannot flip a choice.
SPEC = replace(QWEN35, packing="bf16", hidden=128, ffn=64, experts=Experts(2, 2, 64), shards=1)
POSITIONS = 66
BLOCK = [48, 64]  # cuts rows short, and differs between the axes
MLX_LAYERS: dict[str, dict[str, Any]] = {
    "embed_tokens": {"bits": 3, "group_size": 32},
    "in_proj_qkv": {"bits": 5, "group_size": 128},
    "in_proj_z": {"bits": 4, "group_size": 32, "mode": "mxfp4"},
    "q_proj": {"bits": 8, "group_size": 32, "mode": "mxfp8"},
    "k_proj": {"bits": 4, "group_size": 16, "mode": "nvfp4"},
    "v_proj": {"bits": 2, "group_size": 64},
    "gate": {"bits": 8, "group_size": 64},
    "lm_head": {"bits": 6, "group_size": 64},
}

#: A layer's tensors by the ends of their names, and the matrix that they stand for.
Quantised = tuple[dict[str, torch.Tensor], torch.Tensor]


def fp8(w: torch.Tensor, name: str, cell: list[int], dtype: torch.dtype = torch.float32) -> Quantised:
    """Quantises to FP8 with a scale for each `cell`, in which 0 stands for a whole axis."""
    height, width = (size or whole for size, whole in zip(cell, w.shape, strict=True))
    peaks = torch.max_pool2d(w.abs()[None], (height, width), ceil_mode=True)[0]
    scales = (peaks / 200).to(dtype)
    spread = scales.float().repeat_interleave(height, 0).repeat_interleave(width, 1)[: w.shape[0], : w.shape[1]]
    codes = (w / spread).to(torch.float8_e4m3fn)
    stored = scales if any(cell) else scales.reshape([])
    return {"weight": codes, name: stored, "input_scale": torch.tensor(3.0)}, codes.float() * spread


def nvfp4(w: torch.Tensor, divides: bool) -> Quantised:
    """Quantises to NVFP4: as compressed-tensors does if it `divides` by the global scale, else as ModelOpt does."""
    unit = w.abs().max() / 2688
    words, scales = mx.quantize(mx.array((w / unit).numpy()), mode="nvfp4")
    values = torch.tensor(np.array(mx.dequantize(words, scales, mode="nvfp4", dtype=mx.float32)))
    codes = torch.tensor(np.array(words).view(np.uint8))
    shared = {"weight_scale": torch.tensor(np.array(scales)).view(torch.float8_e4m3fn)}
    if divides:
        return shared | {"weight_packed": codes, "weight_global_scale": 1 / unit[None]}, values * unit
    return shared | {"weight": codes, "weight_scale_2": unit}, values * unit


def smoothed(w: torch.Tensor) -> Quantised:
    """Quantises to NVFP4 after AWQ, which scales the inputs."""
    scales = torch.linspace(0.5, 2, w.shape[1])
    tensors, values = nvfp4(w / scales, divides=False)
    return tensors | {"pre_quant_scale": scales}, values * scales


SCALED_LAYERS: dict[str, Callable[[torch.Tensor], Quantised]] = {
    "in_proj_qkv": partial(fp8, name="weight_scale_inv", cell=BLOCK),
    "q_proj": partial(fp8, name="weight_scale_inv", cell=BLOCK, dtype=torch.float8_e8m0fnu),
    "in_proj_z": partial(fp8, name="weight_scale", cell=[1, 0], dtype=torch.bfloat16),
    "k_proj": partial(fp8, name="weight_scale", cell=[0, 0]),
    "v_proj": smoothed,
    "down_proj": partial(fp8, name="weight_scale_inv", cell=BLOCK),
    **dict.fromkeys(["out_proj", "gate_proj", "lm_head"], partial(nvfp4, divides=False)),
    **dict.fromkeys(["o_proj", "up_proj"], partial(nvfp4, divides=True)),
}


def exl3_layers() -> dict[str, Callable[[torch.Tensor], Quantised]]:
    rng = np.random.default_rng(2)
    kinds: dict[str, tuple[float, str, bool]] = {
        "in_proj_qkv": (1.5, "mul1", False),
        "in_proj_z": (1, "mcg", True),
        "out_proj": (2, "3inst", False),
        "q_proj": (1, "3inst", False),
        "k_proj": (5, "mul1", False),
        "gate_proj": (2, "3inst", False),
        "up_proj": (1, "mcg", False),
        "down_proj": (1.5, "mul1", False),
        "lm_head": (3, "mcg", False),
    }
    return {name: partial(exl3.layer, rng, *kind) for name, kind in kinds.items()}


def matrices(name: str, value: Array) -> dict[str, Array]:
    """The modules that a parameter is stored as, each with its view of it. Experts come one by one."""
    module, _, end = name.rpartition(".")
    if not module.endswith(".experts"):
        return {module: value} if end == "weight" else {}
    projections = ["gate_proj", "up_proj"] if end == "gate_up_proj" else [end]
    cut = (zip(projections, np.split(expert, len(projections)), strict=True) for expert in value)
    return {f"{module}.{index}.{own}": part for index, parts in enumerate(cut) for own, part in parts}


def make_quantised(
    s: Spec,
    layers: dict[str, Callable[[torch.Tensor], Quantised]],
    settings: dict[str, Any],
    folder: Path,
    tokens: list[int],
) -> Array:
    rounded = reference.write_folder(folder, s, draw_parameters(s))
    tensors: dict[str, torch.Tensor] = {}
    for name, value in rounded.items():
        quantised = {
            module: view for module, view in matrices(name, value).items() if module.rpartition(".")[2] in layers
        }
        for module, view in quantised.items():
            parts, view[:] = layers[module.rpartition(".")[2]](torch.tensor(view))
            tensors |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
        if not quantised:
            tensors[name] = torch.tensor(value).bfloat16()
    (folder / "model.safetensors").unlink()
    reference.write_shards(folder, 2, tensors)
    reference.write_json(folder / "config.json", reference.text_config(s) | {"quantization_config": settings})
    return reference.logits(s, rounded, tokens)


def draw_parameters(s: Spec) -> dict[str, Array]:
    rng = np.random.default_rng(1)
    return weights.parameters(s, {t: weights.draw(rng, s, t) for t in tensor_table(s)})


def make_mlx(folder: Path, tokens: list[int]) -> Array:
    with tempfile.TemporaryDirectory() as scratch:
        plain, converted = Path(scratch) / "plain", Path(scratch) / "converted"
        reference.write_folder(plain, SPEC, draw_parameters(SPEC))
        mlx_lm.convert(
            str(plain),
            str(converted),
            quantize=True,
            quant_predicate=lambda path, _: MLX_LAYERS.get(path.rpartition(".")[2], True),
        )
        folder.mkdir(exist_ok=True)
        kept = [converted / "config.json", converted / "model.safetensors", *plain.glob("tokenizer*")]
        for path in kept:
            (folder / path.name).write_bytes(path.read_bytes())
    model, _ = mlx_lm.utils.load_model(folder)
    model.set_dtype(mx.float32)
    return np.array(model(mx.array([tokens]))[0])


def make_blocks(folder: Path) -> None:
    rng, settings = np.random.default_rng(1), {}
    tensors: dict[str, mx.array] = {}
    affine = itertools.product(["affine"], [1, 2, 3, 4, 5, 6, 8], [32, 64, 128], ["bfloat16", "float16", "float32"])
    floats = [("mxfp4", 4, 32, "float32"), ("mxfp8", 8, 32, "float32"), ("nvfp4", 4, 16, "float32")]
    for mode, bits, group, dtype in [*affine, *floats]:
        name, own = f"{mode}-{bits}-{group}-{dtype}", {"mode": mode, "bits": bits, "group_size": group}
        words, *terms = mx.quantize(mx.array(rng.normal(size=(2, 128))).astype(getattr(mx, dtype)), **own)
        widened = [term.astype(mx.float32) for term in terms] if mode == "affine" else terms
        parts = {"weight": words, "values": mx.dequantize(words, *widened, dtype=mx.float32, **own)}
        parts |= dict(zip(["scales", "biases"], terms, strict=False))
        tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
        settings[name] = own
    folder.mkdir(exist_ok=True)
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    reference.write_json(folder / "config.json", {"model_type": "none", "quantization": settings})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path(__file__).resolve().parents[1] / "tests" / "fixtures")
    args = parser.parse_args()
    make_blocks(args.out / "mlx-blocks")
    fp8_settings, narrow = {"quant_method": "fp8", "weight_block_size": BLOCK}, replace(SPEC, hidden=48, value_heads=4)
    makers: dict[str, Callable[[Path, list[int]], Array]] = {
        "qwen35moe-mlx": make_mlx,
        "qwen35moe-scaled": partial(make_quantised, SPEC, SCALED_LAYERS, fp8_settings),
        "qwen35moe-exl3": partial(make_quantised, narrow, exl3_layers(), {"quant_method": "exl3"}),
    }
    for name, make in makers.items():
        folder, tokens = args.out / "models" / name, vocabulary.tokenizer(SPEC).encode(PROMPT).ids
        tokens += np.random.default_rng(2).integers(0, SPEC.vocab - SPEC.padding, POSITIONS - len(tokens)).tolist()
        np.save(folder.with_suffix(".logits.npy"), make(folder, tokens))
        folder.with_suffix(".tokens").write_text(" ".join(map(str, tokens)) + "\n")


if __name__ == "__main__":
    main()
