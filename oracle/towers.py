"""Vision towers: their settings, their processors in transformers, and the files that hold them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

import parts
import reference
from families.base import Settings

BLOCK_NAMES = {
    "blocks.": "v.blk.",
    "norm1": "ln1",
    "norm2": "ln2",
    "attn.proj": "attn_out",
    "attn.": "attn_",
    "patch_embed.proj": "v.patch_embd",
}
QWEN_NAMES = BLOCK_NAMES | {
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
    "pos_embed": "v.position_embd",
    "merger.norm": "v.post_ln",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
}
GLM_NAMES = BLOCK_NAMES | {
    "post_layernorm": "v.post_ln",
    "merger.proj": "mm.model.fc",
    "merger.post_projection_norm": "mm.post_norm",
    "merger.": "mm.",
    "downsample": "mm.patch_merger",
    "mlp.": "ffn_",
    "_proj.": ".",
}


@dataclass(frozen=True)
class Tower:
    model_type: str  # of the whole model, in transformers
    packing: str  # of the blocks' and the merger's matrices
    width: int = 24
    heads: int = 2
    ffn: int = 40
    layers: int = 2
    patch: int = 4
    grid: int = 5  # the side of Qwen's table of positions
    tokens: tuple[int, int] = (4, 12)  # the fewest and the most in an image
    clamp: float = 1.5

    @property
    def is_glm(self) -> bool:
        return self.model_type == "glm5_next"

    @property
    def pixels(self) -> list[int]:
        return [tokens * (2 * self.patch) ** 2 for tokens in self.tokens]

    def config(self, output_width: int) -> Settings:
        sizes = {
            "depth": self.layers,
            "hidden_size": self.width,
            "intermediate_size": self.ffn,
            "patch_size": self.patch,
        }
        glm = {"projection_intermediate_size": self.ffn, "swiglu_limit": self.clamp}
        own = glm if self.is_glm else {"num_position_embeddings": self.grid**2}
        return sizes | own | {"num_heads": self.heads, "out_hidden_size": output_width, "spatial_merge_size": 2}

    def processor(self) -> Any:  # noqa: ANN401
        if self.is_glm:
            limits = dict(zip(["min_image_tokens", "max_image_tokens"], self.tokens, strict=True))
            return transformers.Glm5NextImageProcessorPil(patch_size=self.patch, **limits)
        size = dict(zip(["shortest_edge", "longest_edge"], self.pixels, strict=True))
        colours = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        return transformers.Qwen2VLImageProcessorPil(size=size, patch_size=self.patch, merge_size=2, **colours)

    def packing_of(self, name: str, shape: tuple[int, ...]) -> str:
        if self.packing == "bf16":
            return "bf16"
        if len(shape) != 2 or "pos_embed" in name:
            return "f32" if len(shape) != 4 else "f16"
        return self.packing if shape[1] % 32 == 0 else "f16"

    def write_gguf(self, path: Path, module: torch.nn.Module, drawn: parts.Drawn) -> None:
        tensors = {parts.renamed(name, GLM_NAMES if self.is_glm else QWEN_NAMES): each for name, each in drawn.items()}
        frames = module.patch_embed.proj.weight.detach().numpy()
        for frame, end in enumerate(["weight", "weight.1"]):
            tensors[f"v.patch_embd.{end}"] = (
                frames[:, :, frame].shape,
                "f32",
                np.ascontiguousarray(frames[:, :, frame]),
            )
        processor = self.processor()
        keys = {
            "block_count": self.layers,
            "embedding_length": self.width,
            "feed_forward_length": self.ffn,
            "projection_dim": module.config.out_hidden_size,
            "attention.head_count": self.heads,
            "attention.layer_norm_epsilon": 1e-5 if self.is_glm else 1e-6,
            "image_size": self.grid * self.patch,
            "patch_size": self.patch,
            "spatial_merge_size": 2,
            "image_mean": list(processor.image_mean),
            "image_std": list(processor.image_std),
            **dict(zip(["image_min_pixels", "image_max_pixels"], self.pixels, strict=True)),
            **({"swiglu_clamp": self.clamp} if self.is_glm else {"is_deepstack_layers": [False] * self.layers}),
        }
        kind, activation = ("glm5v", "use_silu") if self.is_glm else ("qwen3vl_merger", "use_gelu")
        general = {"projector_type": kind, "has_vision_encoder": True, activation: True}
        parts.write_gguf(path, "clip", {"clip": general, "clip.vision": keys}, tensors)

    def write_folder(self, folder: Path, module: torch.nn.Module) -> None:
        """Writes a model's folder without its decoder."""
        folder.mkdir(exist_ok=True)
        tensors = {f"model.visual.{name}": x.detach().bfloat16() for name, x in module.named_parameters()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        reference.write_json(
            folder / "config.json", {"model_type": self.model_type, "vision_config": module.config.to_dict()}
        )
        self.processor().save_pretrained(folder)


QWEN_27B = Tower("qwen3_5", "q8_0", width=1152, heads=16, ffn=4304, layers=27, patch=16, grid=48, tokens=(64, 16384))
GLM_FLASH = Tower(
    "glm5_next", "f16", width=1024, heads=16, ffn=4096, layers=24, patch=14, tokens=(16, 8000), clamp=10.0
)
