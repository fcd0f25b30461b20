"""DeepSeek-V4 and its MTP head in two files, as llama.cpp's converter and mlx-vlm split them.

The model and its tokens are those of tests/fixtures/folders/deepseek_v4.
"""

import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor

import fixture_models
import folder_drafts
import make_folders
import mlx_vlm_tools
import reference
from families.deepseek4 import DeepSeek4
from packing import quantized
from published import llama_cpp_tools

from .common import DRAFTERS, write_expected

SPEC = make_folders.MODELS["deepseek_v4"]
PROJECTIONS = {"ffn_gate_exps": "w1", "ffn_down_exps": "w2", "ffn_up_exps": "w3"}
POSITIONS = [1, 2, 24, 25, 40]


def mtp_head(trunk: torch.nn.Module, tokens: list[int]) -> tuple[dict[str, Tensor], Tensor]:
    """The head's tensors and logits. Its weights survive the converter, which makes MXFP4 and Q8_0 of some."""
    stored = fixture_models.draw_weights(SPEC)
    exact: dict[str, Tensor] = {}
    for tensor, drawn in list(stored.items()):
        values = drawn.values.reshape(tensor.shape).astype(np.float32)
        name = tensor.name.removeprefix(f"blk.{SPEC.layers}.").removesuffix(".weight")
        if name in PROJECTIONS:
            for expert, matrix in enumerate(values):
                parts, rounded = make_folders.mxfp4(torch.tensor(matrix))
                values[expert] = rounded.numpy()
                exact |= {f"mtp.0.ffn.experts.{expert}.{PROJECTIONS[name]}.{part}": x for part, x in parts.items()}
        elif name == "nextn.eh_proj":
            values = quantized(values, gguf.GGMLQuantizationType.Q8_0).values.reshape(tensor.shape)
            halves = zip("eh", torch.tensor(values).chunk(2, dim=1), strict=True)
            exact |= {f"mtp.0.{side}_proj.weight": half.contiguous() for side, half in halves}
        stored[tensor] = drawn._replace(values=values.reshape(drawn.values.shape))
    tensors, logits = folder_drafts.make("deepseek_v4", SPEC, trunk, tokens, stored)
    tensors = {make_folders.published_name("deepseek_v4", name): each for name, each in tensors.items()}
    return tensors | exact, torch.tensor(logits)


def make(llama_cpp: Path) -> None:
    assert isinstance(SPEC, DeepSeek4)
    tokens = np.random.default_rng(2).integers(0, SPEC.vocab, make_folders.POSITIONS).tolist()
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch) / "tiny"
        config, stored = make_folders.draw("deepseek_v4", SPEC, source)
        eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
        trunk = transformers.DeepseekV4ForCausalLM.from_pretrained(source, **eager)
        head, logits = mtp_head(trunk, tokens)
        # The converters know only FP8 blocks of 128 by 128, so the smaller ones become BF16, which holds them exactly.
        floats = load_file(source / "model.safetensors")
        for name in [name for name, tensor in stored.items() if tensor.dtype == torch.float8_e4m3fn]:
            stored[name] = floats[name].bfloat16()
            del stored[name.replace(".weight", ".scale")], stored[name.replace(".weight", ".input_scale")]
        reference.write_shards(source, 1, stored | head)
        config |= {"num_nextn_predict_layers": 1, "compress_ratios": [*SPEC.ratios[: SPEC.layers], 0]}
        config["quantization_config"] = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
        reference.write_json(source / "config.json", config)

        pair = DRAFTERS / "deepseek_v4"
        pair.mkdir(exist_ok=True)
        llama_cpp_tools.convert(llama_cpp, source, pair / "tiny-BF16.gguf", "MOSTLY_BF16")
        llama_cpp_tools.convert(llama_cpp, source, pair / "mtp-tiny-BF16.gguf", "MOSTLY_BF16", mtp_only=True)
        mlx_vlm_tools.split_mtp_head(source, DRAFTERS / "deepseek_v4-mlx")
    write_expected(pair, {position: logits[position - 1 : position] for position in POSITIONS})
