"""Families that are described here only for their benchmark files. Their fixtures come from make_published.py."""

from dataclasses import dataclass
from typing import Self

from families.base import Family, Settings
from spec import Architecture, Experts, Tensor


@dataclass(frozen=True)
class Timed(Family):
    """A decoder with grouped-query attention in every layer."""

    pattern: str = "A"
    window: int = 0

    def config(self) -> Settings:
        raise NotImplementedError(f"{self.family} is not run in transformers from here")

    def mistakes(self) -> dict[str, Self]:
        return {}

    def keys(self) -> Settings:
        return {
            "feed_forward_length": self.ffn,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": self.eps,
            "rope.freq_base": self.rope_base,
        } | ({"attention.sliding_window": self.window} if self.window else {})

    def attention(self) -> list[Tensor]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes = {"q": (queries, self.hidden), "k": (keys, self.hidden), "v": (keys, self.hidden)}
        shapes["output"] = (self.hidden, queries)
        return [Tensor(f"attn_{name}", "", shape, "matrix") for name, shape in shapes.items()]

    def mlp(self, width: int, suffix: str = "", stack: tuple[int, ...] = ()) -> list[Tensor]:
        shapes = {"gate": (width, self.hidden), "up": (width, self.hidden), "down": (self.hidden, width)}
        return [Tensor(f"ffn_{name}{suffix}", "", (*stack, *shape), "matrix") for name, shape in shapes.items()]

    def moe(self) -> list[Tensor]:
        router = Tensor("ffn_gate_inp", "", (self.experts.routed, self.hidden), "floats", self.hidden**-0.5)
        return [router, *self.mlp(self.experts.width, "_exps", (self.experts.routed,))]

    def norms(self, *names: str) -> list[Tensor]:
        is_per_head = {"attn_q_norm", "attn_k_norm"}
        return [Tensor(name, "", (self.head_dim if name in is_per_head else self.hidden,), "norm") for name in names]


@dataclass(frozen=True)
class GptOss(Timed):
    architecture: Architecture = "gpt-oss"

    def layer(self, index: int, kind: str) -> list[Tensor]:
        matrices = self.attention() + self.moe()
        biases = [Tensor(f"{matrix.name}.bias", "", matrix.shape[:-1], "floats", 0.05) for matrix in matrices]
        sinks = Tensor("attn_sinks", "", (self.heads,), "floats")
        return [*self.norms("attn_norm", "post_attention_norm"), sinks, *matrices, *biases]


@dataclass(frozen=True)
class Qwen3Moe(Timed):
    architecture: Architecture = "qwen3moe"

    def layer(self, index: int, kind: str) -> list[Tensor]:
        return self.norms("attn_norm", "attn_q_norm", "attn_k_norm", "ffn_norm") + self.attention() + self.moe()


@dataclass(frozen=True)
class Gemma3(Timed):
    architecture: Architecture = "gemma3"
    experts: Experts = Experts(0, 0, 0)
    tied: bool = True

    def layer(self, index: int, kind: str) -> list[Tensor]:
        norms = ["attn_norm", "attn_q_norm", "attn_k_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"]
        return self.norms(*norms) + self.attention() + self.mlp(self.ffn)
