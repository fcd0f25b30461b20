#!/usr/bin/env python3
"""Makes more of tests/fixtures/folders: three frontier families as mlx-vlm quantises them, and Flash Next as FP8.

The logits of a quantised folder are mlx-vlm's own, in float32. Those of the FP8 folder are transformers', on the same
weights as floats, and mlx-vlm's reader of that layout must agree.
"""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

import make_folders
import mlx_vlm_tools
import reference
from families.qwen4exp import Qwen4Exp
from make_checkpoints import fp8

FOLDERS = Path(__file__).parents[1] / "tests/fixtures/folders"
TOKENS = np.random.default_rng(2).integers(0, 300, make_folders.POSITIONS).tolist()
NGRAM_SCALE = 2.0**-6  # a power of two, because mlx-vlm multiplies by it in BF16


def make_flash_next_fp8(folder: Path) -> None:
    """Its n-gram rows have 32 values, a whole block. The config is nested and spelt as the publisher's is."""
    s = make_folders.MODELS["qwen4_exp"]
    assert isinstance(s, Qwen4Exp)
    s = replace(s, hidden=64, layers=2, ngram_heads=1, ngram_rows=50, mtp=False)
    with tempfile.TemporaryDirectory() as scratch:
        config, stored = make_folders.draw("qwen4_exp", s, Path(scratch))
        floats = load_file(Path(scratch) / "model.safetensors")
        for name, tensor in floats.items():
            if ".shard_" in name:
                stored[name] = (tensor / NGRAM_SCALE).to(torch.float8_e4m3fn)
                stored[name.partition("shard_")[0] + "weight_scale"] = torch.tensor([NGRAM_SCALE]).bfloat16()
                floats[name] = stored[name].float() * NGRAM_SCALE
            elif ".experts." in name:
                parts, floats[name] = fp8(tensor, "weight_scale_inv", [128, 128], torch.float8_e8m0fnu)
                stored |= {name: parts["weight"], f"{name}_scale_inv": parts["weight_scale_inv"].float()}
        reference.write_shards(Path(scratch), 1, floats)
        eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
        logits = reference.run(transformers.Qwen4ExpForCausalLM.from_pretrained(scratch, **eager), TOKENS)

    folder.mkdir(exist_ok=True)
    reference.write_shards(folder, 1, {n.replace("model.", "model.language_model.", 1): x for n, x in stored.items()})
    config["layer_types"] = [kind.replace("indexed", "qwen_sparse") for kind in config["layer_types"]]
    tower = {"model_type": "qwen4_exp", "depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
    outer = {"model_type": "qwen4_exp", "text_config": config, "vision_config": tower, "tie_word_embeddings": True}
    outer["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (folder / "config.json").write_text(json.dumps(outer) + "\n")
    make_folders.write_expected(folder, TOKENS, {"logits": logits})
    error = np.linalg.norm(mlx_vlm_tools.logits(folder, TOKENS) - logits) / np.linalg.norm(logits)
    assert error < 1e-4, f"mlx-vlm reads the FP8 folder with an error of {error}"


def quantise(source: Path, folder: Path) -> None:
    mlx_vlm_tools.convert(source, folder, quantize=True, q_group_size=32, dtype="bfloat16")
    make_folders.write_expected(folder, TOKENS, {"logits": mlx_vlm_tools.logits(folder, TOKENS)})


def main() -> None:
    torch.set_num_threads(1)
    make_flash_next_fp8(FOLDERS / "qwen4_exp-fp8")
    quantise(FOLDERS / "qwen4_exp-fp8", FOLDERS / "qwen4_exp-mlx")
    quantise(FOLDERS / "glm5_next", FOLDERS / "glm5_next-mlx")
    with tempfile.TemporaryDirectory() as scratch:
        make_folders.draw("deepseek_v4", make_folders.MODELS["deepseek_v4"], Path(scratch))
        quantise(Path(scratch), FOLDERS / "deepseek_v4-mlx")


if __name__ == "__main__":
    main()
