#!/usr/bin/env python3
"""Regenerates tests/fixtures/folders: the frontier families as safetensors, in their publishers' names and settings.

transformers saves each, and then loads what is stored, with quantised layers as floats, to give the logits. They are
too small to keep choices of experts and keys apart, so they serve only in float32.
"""

import argparse
import json
import re
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np
import torch
import transformers
from safetensors.torch import load_file

import fixture_models
import folder_drafts
import reference
from families.base import Family, Settings
from families.deepseek4 import DeepSeek4
from families.gemma4 import Gemma4
from families.glm5next import Glm5Next
from families.nemotron import Nemotron
from families.qwen4exp import Qwen4Exp
from make_checkpoints import Quantised, fp8, nvfp4
from make_fixtures import GLM, QWEN35
from packing import Array
from spec import Experts, Latents, Spec

BLOCK = [24, 32]  # a block spans heads
TINY: Settings = {"hidden": 32, "heads": 2, "ffn": 32, "layers": 2, "experts": Experts(3, 2, 32), "mtp": True}
DENSE_FIRST: Settings = TINY | {"experts": Experts(3, 2, 32, dense_layers=1)}
MODELS: dict[str, Spec] = {
    "glm_moe_dsa": replace(GLM, **DENSE_FIRST, tied=True, head_dim=32, latents=Latents(32, 32, 16, 16, 16, top_k=24)),
    "glm5_next": Glm5Next(**DENSE_FIRST, head_dim=16, state=16, latents=Latents(16, 32, 0, 16, 16, top_k=16)),
    "deepseek_v4": DeepSeek4(**TINY, pattern="WS", head_dim=32, rope=16, index_heads=2, index_dim=16, output_rank=16),
    "nemotron_h": replace(Nemotron(**TINY, pattern="M*E", mamba_heads=2, mamba_dim=16, state=16), hidden=64, layers=3),
    "gemma4": replace(Gemma4(**TINY, pattern="WG", head_dim=16, global_dim=32), mtp=False),
    "qwen3_5_moe": replace(QWEN35, **TINY, head_dim=32, state=16, tied=True),
    "qwen4_exp": replace(
        Qwen4Exp(**TINY, pattern="ADD", head_dim=16, state=16, value_heads=2, rank=8, index_dim=16), layers=3, tied=True
    ),
}
POSITIONS, KEPT = 48, 8


def mxfp4(w: torch.Tensor) -> Quantised:
    """Quantises to MXFP4, in the layout in which DeepSeek stores its experts."""
    words, scales = mx.quantize(mx.array(w.numpy()), mode="mxfp4")
    values = torch.tensor(np.array(mx.dequantize(words, scales, mode="mxfp4", dtype=mx.float32)))
    exponents = torch.tensor(np.array(scales)).view(torch.float8_e8m0fnu)
    return {"weight": torch.tensor(np.array(words).view(np.int8)), "scale": exponents}, values


#: Patterns of modules, for each model.
LAYERS: dict[str, dict[str, Callable[[torch.Tensor], Quantised]]] = {
    "glm_moe_dsa": {r"_b_proj|experts\.\d": partial(fp8, name="weight_scale_inv", cell=BLOCK)},
    "deepseek_v4": {
        r"experts\.\d": mxfp4,
        r"attn\.w[qo]": partial(fp8, name="scale", cell=BLOCK, dtype=torch.float8_e8m0fnu),
    },
    "nemotron_h": {"(in|up)_proj": partial(nvfp4, divides=False)},
}
DEEPSEEK_NAMES = {"model.": "", "embed_tokens": "embed", "hc_head.hc_": "hc_head_", "attn.norm": "attn.kv_norm"}


def published_name(model_type: str, name: str) -> str:
    for saved, published in DEEPSEEK_NAMES.items() if model_type == "deepseek_v4" else []:
        name = name.replace(saved, published)
    return name


def published_config(s: Spec, saved: Settings) -> Settings:
    """The settings as their publisher spells them, since transformers saves newer spellings."""
    if not isinstance(s, DeepSeek4 | Gemma4 | Nemotron):
        return saved
    newer = ("rope_parameters", "layer_types", "mlp_layer_types", "layers_block_type", "per_layer_config")
    older = {"num_hidden_layers": s.layers} | s.full_config()
    limit = {"time_step_limit": [0.0, float("inf")]} if isinstance(s, Nemotron) else {}
    return {key: value for key, value in saved.items() if key not in newer} | older | limit


def draw(model_type: str, s: Spec, floats: Path) -> tuple[Settings, dict[str, torch.Tensor]]:
    """Returns the settings and the tensors to store. Writes the same model to `floats`, with no layer quantised."""
    model, plain = fixture_models.draw(s), {}
    stored: dict[str, torch.Tensor] = {}
    if isinstance(s, Qwen4Exp):
        model.config.split_ngram_parts = 3  # the last is shorter
    layers = LAYERS.get(model_type, {})
    model.save_pretrained(floats)
    config = published_config(s, json.loads((floats / "config.json").read_text()))
    for saved, tensor in load_file(floats / "model.safetensors").items():
        name = published_name(model_type, saved)
        module = name.removesuffix(".weight")
        if quantise := next((each for pattern, each in layers.items() if re.search(pattern, module)), None):
            parts, plain[name] = quantise(tensor)
            stored |= {f"{module}.{part}": each for part, each in parts.items()}
        elif "visual" not in name:
            stored[name] = tensor.bfloat16() if tensor.is_floating_point() else tensor
            plain[name] = stored[name].to(tensor.dtype)
    reference.write_shards(floats, 1, plain)
    reference.write_json(floats / "config.json", config)
    return config, stored


def make(folder: Path, s: Spec, tokens: list[int]) -> dict[str, Array]:
    """Returns the logits of the model and of any MTP head."""
    with tempfile.TemporaryDirectory() as scratch:
        config, stored = draw(folder.name, s, Path(scratch))
        kind = getattr(transformers, s.model_class) if isinstance(s, Family) else transformers.AutoModelForCausalLM
        loaded = kind.from_pretrained(scratch, attn_implementation="eager", experts_implementation="eager")
    logits = {"logits": reference.run(loaded, tokens)}
    if s.mtp:
        block, logits["mtp"] = folder_drafts.make(folder.name, s, loaded, tokens)
        stored |= {published_name(folder.name, name): each for name, each in block.items()}
    folder.mkdir(parents=True, exist_ok=True)
    reference.write_shards(folder, 1, stored)
    quantised = (
        {"quantization_config": {"quant_method": "fp8", "weight_block_size": BLOCK}} if folder.name in LAYERS else {}
    )
    reference.write_json(folder / "config.json", config | quantised)
    return logits


def write_expected(folder: Path, tokens: list[int], logits: dict[str, Array]) -> None:
    for kind, rows in logits.items():
        np.save(folder.with_suffix(f".{kind}.npy"), rows[-KEPT:])
    folder.with_suffix(".tokens").write_text(" ".join(map(str, tokens)) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path(__file__).resolve().parents[1] / "tests/fixtures/folders")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for name, s in MODELS.items():
        tokens = np.random.default_rng(2).integers(0, s.vocab, POSITIONS).tolist()
        write_expected(args.out / name, tokens, make(args.out / name, s, tokens))


if __name__ == "__main__":
    main()
