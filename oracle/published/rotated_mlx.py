"""Bonsai 2 for MLX: a tiny random model, built, saved and run by mlx-vlm."""

import json
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_vlm.models.prism_hadamard_qwen35 import Model, ModelConfig, TextConfig, VisionConfig
from mlx_vlm.models.prism_hadamard_qwen35.prism_hadamard_qwen35 import hadamard_transform

from packing import Array

from .cases import COMMON, Settings, rope

#: The smallest block that mlx-vlm takes. It is also the width of every rotated input.
BLOCK = 512
TEXT: Settings = (COMMON | rope(partial_rotary_factor=0.25, mrope_section=[6, 5, 5], mrope_interleaved=True)) | {
    "model_type": "qwen3_5_text",
    "hidden_size": BLOCK,
    "intermediate_size": 128,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "rms_norm_eps": 1e-6,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
    "linear_conv_kernel_dim": 4,
    "tie_word_embeddings": False,
}
EMBEDDING = "model.embed_tokens"
PACKED = [
    EMBEDDING,
    "lm_head",
    *(f"model.layers.0.linear_attn.{name}" for name in ["in_proj_qkv", "in_proj_z", "out_proj"]),
    *(f"model.layers.1.self_attn.{name}_proj" for name in "qkvo"),
    *(f"model.layers.{layer}.mlp.{name}_proj" for layer in range(2) for name in ["gate", "up", "down"]),
]
ROTATED = [path for path in PACKED if not path.endswith("down_proj")]
CONFIG: Settings = {
    "schema_version": 2,
    "model_type": "prism_hadamard_qwen35",
    "gdn_activation_layout": "grouped",
    "quantization": {"bits": 2, "group_size": 128, "mode": "affine"},
    "text_config": TEXT,
    "modules": [
        {"path": path, "block": BLOCK * (path in ROTATED), "embedding": path == EMBEDDING, "dtype": "float16"}
        for path in PACKED
    ],
}


def draw(model: Model, signs: Array) -> dict[str, mx.array]:
    """Draws ternary matrices, whose bias is minus their scale, and everything else."""
    rng = np.random.default_rng(1)
    tensors: dict[str, Any] = {}
    for name, like in dict(tree_flatten({"language_model": model.language_model.parameters()})).items():
        if like.dtype == mx.uint32:
            codes = rng.integers(0, 3, (*like.shape, 16)) << 2 * np.arange(16)
            tensors[name] = codes.sum(-1).astype(np.uint32)
        elif name.endswith("scales"):
            tensors[name] = rng.uniform(0.03, 0.07, like.shape).astype(np.float16)
            tensors[name.removesuffix("scales") + "biases"] = -tensors[name]
        elif name.endswith("signs"):
            tensors[name] = signs
        elif "norm" in name:
            tensors[name] = rng.uniform(0.5, 1.5, like.shape).astype(np.float32)
        elif not name.endswith("biases"):
            tensors[name] = rng.normal(0, 0.05 if "proj" in name else 0.4, like.shape).astype(np.float32)
    return {name: mx.array(tensor) for name, tensor in tensors.items()}


def hadamard_file(signs: Array) -> Settings:
    names = [f"language_model.{path}.weight" for path in ROTATED]
    fields = {
        "version": 1,
        "block_size": BLOCK,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit",
        "weight_names": names[1:],
        "inverse_weight_names": names[:1],
        "sign_widths": [BLOCK],
        "sign_values": signs.tolist(),
        "gdn_v_grouped": True,
    }
    return {f"prism.hadamard.{name}": value for name, value in fields.items()}


def make(folder: Path, tokens: list[int]) -> Array:
    """Writes the folder, and returns its logits in float32."""
    tower = VisionConfig(depth=1, hidden_size=16, intermediate_size=16, num_heads=1, out_hidden_size=BLOCK)
    model = Model(ModelConfig(**CONFIG | {"text_config": TextConfig.from_dict(TEXT), "vision_config": tower}))
    signs = np.random.default_rng(2).choice(np.array([-1, 1], np.float32), BLOCK)
    tensors = draw(model, signs)
    mx.save_safetensors(str(folder / "model.safetensors"), tensors, {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(CONFIG) + "\n")
    (folder / "hadamard.json").write_text(json.dumps(hadamard_file(signs)) + "\n")

    model.load_weights(list(model.sanitize(tensors).items()), strict=False)
    model.set_dtype(mx.float32)
    model.eval()
    # The embedding layer would round its rotated rows to 16 bits.
    table = model.language_model.model.embed_tokens
    rows = mx.dequantize(table.weight, table.scales, table.biases, group_size=128, bits=2)[mx.array([tokens])]
    embedded = hadamard_transform(rows, BLOCK, table.signs, inverse=True)
    return np.array(model.language_model(mx.array([tokens]), inputs_embeds=embedded).logits[0])
