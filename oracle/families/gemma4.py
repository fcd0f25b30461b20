"""Gemma 4 with experts. A layer attends to a window (W), or to everything with wider heads and no value matrix (G)."""

from dataclasses import dataclass, replace
from typing import Self

from families.base import UNLIMITED, Family, Settings
from spec import Architecture, Tensor
from tensors import gated_mlp

GLOBAL_ROPE_BASE = 1e6
NORMS = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm": "post_feedforward_layernorm",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}


@dataclass(frozen=True)
class Gemma4(Family):
    architecture: Architecture = "gemma4"
    pattern: str = "WWG"  # transformers needs the last layer to be global
    layers: int = 3
    tied: bool = True
    window: int = 24
    global_kv_heads: int = 1
    global_dim: int = 64
    cap: float = 6.0

    model_class = "Gemma4ForCausalLM"

    def keys(self) -> Settings:
        return {
            "feed_forward_length": self.ffn,
            "attention.head_count_kv": [self.kv_heads if kind == "W" else self.global_kv_heads for kind in self.kinds],
            "attention.key_length": self.global_dim,
            "attention.value_length": self.global_dim,
            "attention.key_length_swa": self.head_dim,
            "attention.value_length_swa": self.head_dim,
            "attention.layer_norm_rms_epsilon": self.eps,
            "attention.sliding_window": self.window,
            "attention.sliding_window_pattern": [kind == "W" for kind in self.kinds],
            "attention.shared_kv_layers": 0,
            "rope.dimension_count": self.global_dim,
            "rope.dimension_count_swa": self.head_dim,
            "rope.freq_base": GLOBAL_ROPE_BASE,
            "rope.freq_base_swa": self.rope_base,
            "embedding_length_per_layer_input": 0,
            "final_logit_softcapping": self.cap,
        }

    def config(self) -> Settings:
        return {
            "num_hidden_layers": self.layers,
            "layer_types": ["sliding_attention" if kind == "W" else "full_attention" for kind in self.kinds],
            "sliding_window": self.window,
            "num_key_value_heads": self.kv_heads,
            "num_global_key_value_heads": self.global_kv_heads,
            "head_dim": self.head_dim,
            "global_head_dim": self.global_dim,
            "attention_k_eq_v": True,
            "rms_norm_eps": self.eps,
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": self.rope_base},
                "full_attention": {
                    "rope_type": "proportional",
                    "rope_theta": GLOBAL_ROPE_BASE,
                    "partial_rotary_factor": 0.25,
                },
            },
            "hidden_size_per_layer_input": 0,
            "intermediate_size": self.ffn,
            "enable_moe_block": True,
            "num_experts": self.experts.routed,
            "top_k_experts": self.experts.used,
            "final_logit_softcapping": self.cap,
        }

    def attention(self, kind: str) -> list[Tensor]:
        size, kv_heads = (self.head_dim, self.kv_heads) if kind == "W" else (self.global_dim, self.global_kv_heads)
        d, q, kv = self.hidden, self.heads * size, kv_heads * size
        return [
            Tensor("attn_q", "self_attn.q_proj", (q, d), "matrix"),
            *(Tensor(f"attn_{c}", f"self_attn.{c}_proj", (kv, d), "matrix") for c in ("kv" if kind == "W" else "k")),
            Tensor("attn_q_norm", "self_attn.q_norm", (size,), "norm", 1.5 / size**0.5),  # nothing else scales scores
            Tensor("attn_k_norm", "self_attn.k_norm", (size,), "norm"),
            Tensor("attn_output", "self_attn.o_proj", (d, q), "matrix"),
        ]

    def layer(self, index: int, kind: str) -> list[Tensor]:
        d, count, width = self.hidden, self.experts.routed, self.experts.width
        return [
            *(Tensor(name, parameter, (d,), "norm") for name, parameter in NORMS.items()),
            *self.attention(kind),
            *(t._replace(gain=1.0) for t in gated_mlp(self, "", "mlp", self.ffn)),
            Tensor("ffn_gate_inp", "router.proj", (count, d), "floats"),
            Tensor("ffn_gate_inp.scale", "router.scale", (d,), "scale"),
            Tensor("ffn_gate_up_exps", "experts.gate_up_proj", (count, 2 * width, d), "matrix"),
            Tensor("ffn_down_exps", "experts.down_proj", (count, d, width), "matrix"),
            Tensor("ffn_down_exps.scale", "router.per_expert_scale", (count,), "scale"),
            Tensor("layer_output_scale", "layer_scalar", (1,), "scale", 0.9),
        ]

    def outside_layers(self) -> list[Tensor]:
        return [Tensor("rope_freqs", "", (self.global_dim // 2,), "rope divisors"), *super().outside_layers()]

    def mistakes(self) -> dict[str, Self]:
        return {"the window": replace(self, window=self.window + 1), "the cap": replace(self, cap=float(UNLIMITED))}
