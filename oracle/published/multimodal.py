"""The models that take images. Each has a decoder of `cases`, and the smallest tower in which every part matters."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import transformers

from .cases import DENSE, EXPERTS, GEMMA3, GEMMA4, MROPE, VOCABULARY, Settings

#: The last three ids: the token before an image, its placeholder, and the token after it.
START, PLACEHOLDER, END = range(VOCABULARY - 3, VOCABULARY)
#: Gemma 4 looks its per-layer embeddings up with this token at an image's positions.
PADDING = 5
#: The most tokens in an image of Gemma 4's. GGUF has no key for it, so the tests pass it as an option.
IMAGE_TOKENS = 70


@dataclass(frozen=True)
class Multimodal:
    name: str
    model_type: str
    #: The arguments of the model's config class.
    settings: Settings
    processor: Callable[[], Any]
    #: The spellings of `START`, `PLACEHOLDER` and `END`.
    markers: list[str]
    #: Changes to the objects in `settings` that a careless reader might assume. Each must change the logits.
    traps: list[dict[str, Settings]] = field(default_factory=list)
    #: Whether an image's tokens see each other both ways. The logits must then change if they do not.
    is_bidirectional: bool = False
    #: Fields of `text_config` as the publisher writes them, where transformers saves others. `None` removes one.
    published: Settings = field(default_factory=dict)
    #: The markers of the GGUF file, if they are not the folder's.
    gguf_markers: list[str] | None = None
    #: Fields of the saved processor's settings, where the publisher's differ from those of `processor`.
    published_processor: Settings = field(default_factory=dict)
    has_gguf: bool = True


def qwen_processor() -> transformers.BaseImageProcessor:
    size = {"shortest_edge": 64 * 64, "longest_edge": 16384 * 64}
    colours = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    return transformers.Qwen2VLImageProcessorPil(size=size, patch_size=4, merge_size=2, **colours)


def qwen(model_type: str, text: Settings, deepstack_layers: list[int]) -> Multimodal:
    tower: Settings = {"depth": 3, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "patch_size": 4}
    tower |= {"num_position_embeddings": 25, "out_hidden_size": 32, "deepstack_visual_indexes": deepstack_layers}
    settings = {"text_config": text, "vision_config": tower, "image_token_id": PLACEHOLDER}
    markers = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
    traps = [{"vision_config": {"deepstack_visual_indexes": layers}} for layers in [[], deepstack_layers[:-1]]]
    return Multimodal(
        model_type, model_type, settings, qwen_processor, markers, traps, has_gguf="moe" not in model_type
    )


def gemma4_processor() -> transformers.BaseImageProcessor:
    return transformers.Gemma4ImageProcessorPil(patch_size=2, max_soft_tokens=IMAGE_TOKENS)


def unified_processor() -> transformers.BaseImageProcessor:
    """The unified models' own processor needs torchvision. This one cuts the same patches, and resizes with Pillow."""
    return transformers.Gemma4ImageProcessorPil(patch_size=6, pooling_kernel_size=1, max_soft_tokens=IMAGE_TOKENS)


GEMMA4_MARKERS = ["<|image>", "<|image|>", "<image|>"]
GEMMA4_TEXT = GEMMA4 | {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "max_position_embeddings": 1024,
    "hidden_size_per_layer_input": 0,
    "pad_token_id": PADDING,
}
GEMMA4_PUBLISHED: Settings = {"global_head_dim": 32, "per_layer_config": None}
GEMMA4_TOWER: Settings = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "patch_size": 2,
    "position_embedding_size": 3 * 280,
}
BIDIRECTIONAL: Settings = {"use_bidirectional_attention": "vision"}

MULTIMODAL = [
    qwen("qwen3_vl", DENSE | MROPE | {"num_hidden_layers": 3, "intermediate_size": 32}, [0, 2]),
    qwen("qwen3_vl_moe", DENSE | EXPERTS | MROPE | {"num_experts": 3, "moe_intermediate_size": 24}, [1]),
    Multimodal(
        "gemma3",
        "gemma3",
        {
            # The window is shorter than an image. The sixth layer is global, and the seventh shows what that saw.
            "text_config": GEMMA3
            | {"num_hidden_layers": 7, "query_pre_attn_scalar": 16, "sliding_window": 7}
            | {"num_attention_heads": 2, "num_key_value_heads": 1},
            "vision_config": {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2}
            | {"num_attention_heads": 2, "image_size": 24, "patch_size": 4, "vision_use_head": False},
            "mm_tokens_per_image": 9,
            "image_token_index": PLACEHOLDER,
        },
        lambda: transformers.Gemma3ImageProcessorPil(size={"height": 24, "width": 24}),
        ["<start_of_image>", "<image_soft_token>", "<end_of_image>"],
        is_bidirectional=True,
        gguf_markers=["<start_of_image>", "<pad>", "<end_of_image>"],
        published_processor={"image_seq_length": 9},
    ),
    Multimodal(
        "gemma4-e2b",
        "gemma4",
        {
            "text_config": GEMMA4_TEXT | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCABULARY},
            "vision_config": GEMMA4_TOWER | {"use_clipped_linears": True},
            "image_token_id": PLACEHOLDER,
        },
        gemma4_processor,
        GEMMA4_MARKERS,
        traps=[
            {"vision_config": {"use_clipped_linears": False}},
            {"text_config": BIDIRECTIONAL},
            {"text_config": {"pad_token_id": PLACEHOLDER}},
        ],
        published=GEMMA4_PUBLISHED,
    ),
    Multimodal(
        "gemma4",
        "gemma4",
        {
            # The global layer comes first, where it would show if it were not causal.
            "text_config": (GEMMA4_TEXT | BIDIRECTIONAL)
            | {"num_hidden_layers": 3, "layer_types": ["full_attention", "sliding_attention", "full_attention"]}
            | {"num_attention_heads": 2, "num_key_value_heads": 1},
            "vision_config": GEMMA4_TOWER | {"standardize": True, "num_key_value_heads": 1, "head_dim": 12},
            "image_token_id": PLACEHOLDER,
        },
        gemma4_processor,
        GEMMA4_MARKERS,
        traps=[{"vision_config": {"standardize": False}}],
        is_bidirectional=True,
        published=GEMMA4_PUBLISHED,
    ),
    Multimodal(
        "gemma4_unified",
        "gemma4_unified",
        {
            # As in the published model, an image fits the window. transformers lets a larger one's tokens see past it.
            "text_config": GEMMA4_TEXT | {"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 80},
            "vision_config": {"patch_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 280},
            # llama.cpp's converter requires this.
            "audio_config": {"audio_embed_dim": 8},
            "image_token_id": PLACEHOLDER,
        },
        unified_processor,
        GEMMA4_MARKERS,
        is_bidirectional=True,
        published=GEMMA4_PUBLISHED,
        published_processor={
            "image_processor_type": "Gemma4UnifiedImageProcessor",
            "patch_size": 2,
            "pooling_kernel_size": 3,
        },
    ),
]
