"""The description of a synthetic model."""

from dataclasses import dataclass
from fnmatch import fnmatch
from typing import Literal, NamedTuple

CONV = 4  # taps of the delta net's convolution
ROUTED_SCALE = 2.5  # what GLM multiplies its experts' weights by
EMBEDDING = "token_embd.weight"
Architecture = Literal[
    "llama", "qwen3", "qwen3moe", "qwen35", "glm-dsa", "deepseek4", "nemotron_h_moe", "gemma3", "gemma4", "gpt-oss"
]


@dataclass(frozen=True)
class Rotation:
    """The `prism.hadamard.*` transform."""

    block: int
    signed: bool = True
    v_grouped: bool = True
    spared: tuple[str, ...] = ()  # kinds of matrix that are left unrotated
    controls: str = "bf16"  # the packing of the delta net's `ssm_alpha` and `ssm_beta`


class Llama3Scaling(NamedTuple):
    """Llama 3's RoPE scaling, with the field names of `config.json`."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


class KeyedScaling(NamedTuple):
    """A RoPE scaling that GGUF describes with keys, with the field names of `config.json`."""

    rope_type: Literal["linear", "yarn"]
    factor: float
    original_max_position_embeddings: int


class Experts(NamedTuple):
    """Routed experts, beside one shared expert of the same width."""

    routed: int
    used: int
    width: int
    dense_layers: int = 0


class Latents(NamedTuple):
    """GLM's latent attention (MLA). A head has `head_dim` values, and RoPE rotates the last `rope` of a query."""

    query_rank: int
    width: int
    rope: int
    index_heads: int
    index_dim: int
    top_k: int


@dataclass(frozen=True)
class Spec:
    architecture: Architecture
    packing: str  # of the large matrices; a key of `PACKINGS`
    exceptions: tuple[tuple[str, str], ...] = ()  # patterns of tensor names, and their packings; the first match counts
    layers: int = 2
    hidden: int = 64
    ffn: int = 96
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 32
    vocab: int = 300
    padding: int = 0  # unused ids at the end of the vocabulary
    sees_images: bool = False  # the last three of those mark images
    context: int = 4096
    eps: float = 1e-6
    rope_base: float = 1e4
    rope_scaling: Llama3Scaling | KeyedScaling | None = None
    tied: bool = False
    biases: bool = False
    rotation: Rotation | None = None
    shards: int = 0  # safetensors files; none means GGUF
    experts: Experts | None = None
    latents: Latents | None = None
    mtp: bool = False  # an MTP head follows the last layer
    # The rest concern qwen35 alone.
    interval: int = 2  # every interval-th layer is attention
    recurrent: tuple[bool, ...] = ()  # overrides the interval
    key_heads: int = 2
    value_heads: int = 6
    state: int = 32  # the width of a delta net's heads
    fused: bool = False  # projections that share an input are one tensor

    @property
    def family(self) -> str:
        """The model's `general.architecture`."""
        return "qwen35moe" if self.architecture == "qwen35" and self.experts else self.architecture

    def uses_indexer(self, layer: int) -> bool:
        """Whether a layer runs its indexer. Models with GLM-5.2's context share one choice among four layers."""
        return layer < self.layers and (self.context < 1 << 20 or layer < 3 or layer % 4 == 2)

    def is_recurrent(self, layer: int) -> bool:
        if self.architecture != "qwen35":
            return False
        return self.recurrent[layer] if self.recurrent else (layer + 1) % self.interval != 0

    @property
    def rope_dims(self) -> int:
        if self.latents:
            return self.latents.rope
        return self.head_dim // 4 if self.architecture == "qwen35" else self.head_dim

    @property
    def rope_sections(self) -> list[int]:
        """The M-RoPE sections: how many pairs follow time, row and column."""
        return [len(range(axis, self.rope_dims // 2, 3)) for axis in range(3)]


class Tensor(NamedTuple):
    name: str  # in GGUF
    parameter: str  # in transformers; empty if it has no such parameter
    shape: tuple[int, ...]  # outermost first: (outputs, inputs), after any count of experts or heads
    role: Literal["matrix", "small matrix", "norm", "scale", "decay", "floats", "expert table", "rope divisors"]
    gain: float = 1.0  # a matrix's output on unit input, a norm's or scale's mean, and the size of anything else
    value_rows: int = 0  # how many trailing rows are indexed by the delta net's value head

    @property
    def kind(self) -> str:
        """The name without its layer and suffix, such as `attn_q` for `blk.3.attn_q.weight`."""
        return self.name.split(".")[2 if self.name.startswith("blk.") else 0]

    def packing(self, spec: Spec) -> str:
        if self.role == "small matrix":  # Bonsai 2 keeps these out of the ternary format
            return spec.rotation.controls if spec.rotation else spec.packing
        if self.role == "expert table":
            return "i32"
        exceptions = (packing for pattern, packing in spec.exceptions if fnmatch(self.name, pattern))
        return next(exceptions, spec.packing) if self.role == "matrix" else "f32"

    def is_rotated(self, spec: Spec) -> bool:
        if spec.mtp and self.name.startswith(f"blk.{spec.layers}."):  # the published MTP heads are not rotated
            return False
        return spec.rotation is not None and self.role == "matrix" and self.kind not in spec.rotation.spared
