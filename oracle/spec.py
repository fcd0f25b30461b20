"""The description of a synthetic model, and the tensors that follow from it."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

CONV = 4  # taps of the delta net's convolution
EMBEDDING = "token_embd.weight"


@dataclass(frozen=True)
class Rotation:
    """The `prism.hadamard.*` transform."""

    block: int
    signed: bool = True
    v_grouped: bool = True
    spared: tuple[str, ...] = ()  # kinds of matrix that are left unrotated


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


@dataclass(frozen=True)
class Spec:
    architecture: Literal["llama", "qwen3", "qwen35"]
    packing: str  # of the large matrices; a key of `PACKINGS`
    layers: int = 2
    hidden: int = 64
    ffn: int = 96
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 32
    vocab: int = 300
    padding: int = 0  # unused ids at the end of the vocabulary
    context: int = 4096
    eps: float = 1e-6
    rope_base: float = 1e4
    rope_scaling: Llama3Scaling | KeyedScaling | None = None
    tied: bool = False
    biases: bool = False
    rotation: Rotation | None = None
    shards: int = 0  # safetensors files; none means GGUF
    # The rest concern qwen35 alone.
    interval: int = 2  # every interval-th layer is attention
    recurrent: tuple[bool, ...] = ()  # overrides the interval
    key_heads: int = 2
    value_heads: int = 6
    state: int = 32  # the width of a delta net's heads
    fused: bool = False  # projections that share an input are one tensor
    mtp: bool = False  # a draft block follows the trunk

    def is_recurrent(self, layer: int) -> bool:
        if self.architecture != "qwen35":
            return False
        return self.recurrent[layer] if self.recurrent else (layer + 1) % self.interval != 0

    @property
    def rope_dims(self) -> int:
        return self.head_dim // 4 if self.architecture == "qwen35" else self.head_dim

    @property
    def rope_sections(self) -> list[int]:
        """How many pairs follow time, row and column."""
        return [len(range(axis, self.rope_dims // 2, 3)) for axis in range(3)]


class Tensor(NamedTuple):
    name: str  # in GGUF
    parameter: str  # in transformers; empty if it has no such parameter
    shape: tuple[int, ...]  # outermost first: (outputs, inputs)
    role: Literal["matrix", "small matrix", "norm", "decay", "floats"]
    gain: float = 1.0  # a matrix's output on unit input, a norm's mean, and the size of anything else
    value_rows: int = 0  # how many trailing rows are indexed by the delta net's value head

    @property
    def kind(self) -> str:
        """`attn_q` for `blk.3.attn_q.weight`."""
        return self.name.split(".")[2 if self.name.startswith("blk.") else 0]

    def packing(self, spec: Spec) -> str:
        if self.role == "small matrix":  # Bonsai 2 keeps these out of the ternary format
            return "bf16" if spec.rotation else spec.packing
        return spec.packing if self.role == "matrix" else "f32"

    def is_rotated(self, spec: Spec) -> bool:
        return spec.rotation is not None and self.role == "matrix" and self.kind not in spec.rotation.spared


def residual_gain(s: Spec) -> float:
    """Keeps what a layer adds near the size of an embedding, so that every layer shows in the logits."""
    return 2.25 / math.sqrt(s.hidden)


def attention(s: Spec) -> list[Tensor]:
    q, kv = s.heads * s.head_dim, s.kv_heads * s.head_dim
    sharpness = 1.3  # scores wide enough for positions to matter, yet not so wide that rounding flips them
    tensors = [
        Tensor("attn_q", "self_attn.q_proj", (2 * q if s.architecture == "qwen35" else q, s.hidden), "matrix"),
        Tensor("attn_k", "self_attn.k_proj", (kv, s.hidden), "matrix"),
        Tensor("attn_v", "self_attn.v_proj", (kv, s.hidden), "matrix"),
    ]
    if s.architecture == "llama":
        tensors[:2] = [t._replace(gain=sharpness) for t in tensors[:2]]
    else:
        tensors += [Tensor(f"attn_{c}_norm", f"self_attn.{c}_norm", (s.head_dim,), "norm", sharpness) for c in "qk"]
    gain = residual_gain(s) * (3 if s.architecture == "qwen35" else 1.5)  # its gate halves the output
    return [*tensors, Tensor("attn_output", "self_attn.o_proj", (s.hidden, q), "matrix", gain)]


def delta_net(s: Spec) -> list[Tensor]:
    heads, v = s.value_heads, s.value_heads * s.state
    qkv = 2 * s.key_heads * s.state + v
    return [
        Tensor("attn_qkv", "linear_attn.in_proj_qkv", (qkv, s.hidden), "matrix", value_rows=v),
        Tensor("attn_gate", "linear_attn.in_proj_z", (v, s.hidden), "matrix", value_rows=v),
        Tensor("ssm_alpha", "linear_attn.in_proj_a", (heads, s.hidden), "small matrix", value_rows=heads),
        Tensor("ssm_beta", "linear_attn.in_proj_b", (heads, s.hidden), "small matrix", value_rows=heads),
        Tensor("ssm_a", "linear_attn.A_log", (heads,), "decay", value_rows=heads),
        Tensor("ssm_dt.bias", "linear_attn.dt_bias", (heads,), "floats", value_rows=heads),
        Tensor("ssm_conv1d", "linear_attn.conv1d", (qkv, CONV), "floats", 0.5, value_rows=v),
        Tensor("ssm_norm", "linear_attn.norm", (s.state,), "norm"),
        Tensor("ssm_out", "linear_attn.out_proj", (s.hidden, v), "matrix", residual_gain(s)),
    ]


def layer(s: Spec, index: int, mixer: list[Tensor]) -> list[Tensor]:
    mlp_norm = "post_attention_norm" if s.architecture == "qwen35" else "ffn_norm"
    rest = [
        Tensor("attn_norm", "input_layernorm", (s.hidden,), "norm"),
        Tensor(mlp_norm, "post_attention_layernorm", (s.hidden,), "norm"),
        Tensor("ffn_gate", "mlp.gate_proj", (s.ffn, s.hidden), "matrix"),
        Tensor("ffn_up", "mlp.up_proj", (s.ffn, s.hidden), "matrix"),
        Tensor("ffn_down", "mlp.down_proj", (s.hidden, s.ffn), "matrix", residual_gain(s)),
    ]
    tensors = []
    for t in sorted(mixer + rest):
        name, parameter = f"blk.{index}.{t.name}", f"model.layers.{index}.{t.parameter}"
        suffix = "" if t.name in ("ssm_a", "ssm_dt.bias") else ".weight"
        tensors.append(t._replace(name=name + suffix, parameter=parameter + suffix))
        if s.biases and t.role == "matrix":
            tensors.append(Tensor(f"{name}.bias", f"{parameter}.bias", t.shape[:1], "floats", 0.3 * t.gain))
    return tensors


def draft_block(s: Spec) -> list[Tensor]:
    norms = [Tensor(f"nextn.{name}", "", (s.hidden,), "norm") for name in ("enorm", "hnorm", "shared_head_norm")]
    join = Tensor("nextn.eh_proj", "", (s.hidden, 2 * s.hidden), "matrix")
    return [t._replace(parameter="") for t in layer(s, s.layers, [*attention(s), *norms, join])]


def tensor_table(s: Spec) -> list[Tensor]:
    """Every tensor, in the order of the published Bonsai 2 files."""
    table = [] if s.tied else [Tensor("output.weight", "lm_head.weight", (s.vocab, s.hidden), "matrix", 2.5)]
    table.append(Tensor("output_norm.weight", "model.norm.weight", (s.hidden,), "norm"))
    table.append(Tensor(EMBEDDING, "model.embed_tokens.weight", (s.vocab, s.hidden), "matrix", 2.5))
    for index in range(s.layers):
        table += layer(s, index, delta_net(s) if s.is_recurrent(index) else attention(s))
    return table + draft_block(s) if s.mtp else table
