"""Nemotron-H with experts. A layer is one sublayer: Mamba-2 (M), experts (E) or attention (*)."""

from dataclasses import dataclass, replace
from typing import Self

from families import base
from families.base import Family, Settings
from spec import CONV, EMBEDDING, ROUTED_SCALE, Architecture, Tensor
from tensors import residual_gain


@dataclass(frozen=True)
class Nemotron(Family):
    architecture: Architecture = "nemotron_h_moe"
    pattern: str = "MEM*E"
    layers: int = 5
    eps: float = 1e-5
    mamba_heads: int = 6
    mamba_dim: int = 32
    groups: int = 2
    state: int = 64
    routed_scale: float = ROUTED_SCALE

    model_class = "NemotronHForCausalLM"

    def keys(self) -> Settings:
        blocks = [*self.kinds, *["*E"] * self.mtp]
        return {
            "vocab_size": self.vocab,
            "feed_forward_length": [self.experts.width * ("E" in block) for block in blocks],
            "attention.head_count_kv": [self.kv_heads * ("*" in block) for block in blocks],
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_epsilon": self.eps,
            "rope.dimension_count": self.hidden // self.heads,  # published files have these two, but no RoPE
            "rope.scaling.finetuned": False,
            "ssm.conv_kernel": CONV,
            "ssm.state_size": self.state,
            "ssm.group_count": self.groups,
            "ssm.inner_size": self.mamba_heads * self.mamba_dim,
            "ssm.time_step_rank": self.mamba_heads,
            "expert_group_count": 1,
            "expert_group_used_count": 1,
            "expert_shared_count": 1,
            "expert_shared_feed_forward_length": self.ffn,
            "expert_weights_norm": True,
            "expert_weights_scale": self.routed_scale,
        }

    def config(self) -> Settings:
        return {
            "hybrid_override_pattern": self.kinds,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "layer_norm_epsilon": self.eps,
            "mamba_num_heads": self.mamba_heads,
            "mamba_head_dim": self.mamba_dim,
            "n_groups": self.groups,
            "ssm_state_size": self.state,
            "chunk_size": 32,
            "moe_shared_expert_intermediate_size": self.ffn,
            "n_routed_experts": self.experts.routed,
            "num_experts_per_tok": self.experts.used,
            "routed_scaling_factor": self.routed_scale,
        }

    def mamba(self) -> list[Tensor]:
        heads, inner = self.mamba_heads, self.mamba_heads * self.mamba_dim
        convolved = inner + 2 * self.groups * self.state
        return [
            Tensor("ssm_in", "mixer.in_proj", (inner + convolved + heads, self.hidden), "matrix"),
            Tensor("ssm_conv1d", "mixer.conv1d", (convolved, CONV), "floats", 0.5),
            Tensor("ssm_conv1d.bias", "mixer.conv1d.bias", (convolved,), "floats", 0.3),
            # The time steps are small, or the state would outweigh the current token.
            Tensor("ssm_dt.bias", "mixer.dt_bias", (heads,), "scale", -3.5),
            Tensor("ssm_a", "mixer.A_log", (heads, 1), "decay", 20.0),
            Tensor("ssm_d", "mixer.D", (heads, 1), "scale"),
            Tensor("ssm_norm", "mixer.norm", (self.groups, inner // self.groups), "norm"),
            Tensor("ssm_out", "mixer.out_proj", (self.hidden, inner), "matrix", 0.7 * residual_gain(self)),
        ]

    def attention(self) -> list[Tensor]:
        d, q, kv = self.hidden, self.heads * self.head_dim, self.kv_heads * self.head_dim
        return [
            Tensor("attn_q", "mixer.q_proj", (q, d), "matrix", 1.3),
            Tensor("attn_k", "mixer.k_proj", (kv, d), "matrix", 1.3),
            Tensor("attn_v", "mixer.v_proj", (kv, d), "matrix"),
            Tensor("attn_output", "mixer.o_proj", (d, q), "matrix", 1.5 * residual_gain(self)),
        ]

    def feed_forward(self) -> list[Tensor]:
        d, count, width, gain = self.hidden, self.experts.routed, self.experts.width, 0.4 * residual_gain(self)
        return [
            base.router(self, "mixer.gate"),
            base.router_bias(self, "mixer.gate"),
            Tensor("ffn_up_exps", "mixer.experts.up_proj", (count, width, d), "matrix"),
            Tensor("ffn_down_exps", "mixer.experts.down_proj", (count, d, width), "matrix", gain / 2),
            Tensor("ffn_up_shexp", "mixer.shared_experts.up_proj", (self.ffn, d), "matrix"),
            Tensor("ffn_down_shexp", "mixer.shared_experts.down_proj", (d, self.ffn), "matrix", gain),
        ]

    def layer(self, index: int, kind: str) -> list[Tensor]:
        sublayer = {"M": self.mamba, "E": self.feed_forward, "*": self.attention}[kind]
        return [Tensor("attn_norm", "norm", (self.hidden,), "norm"), *sublayer()]

    def outside_layers(self) -> list[Tensor]:
        parameters = {EMBEDDING: "embeddings", "output_norm": "norm_f"}
        return [t._replace(parameter=parameters.get(t.name, t.parameter)) for t in super().outside_layers()]

    def drafter(self) -> Self:
        return replace(self, pattern="*E", layers=2, mtp=False)

    def draft_name(self, name: str) -> str:
        """The GGUF name of a tensor of the MTP head, whose two sublayers are stored as one layer."""
        return super().draft_name(name.replace("blk.1.attn_norm", "blk.1.post_attention_norm"))

    def mistakes(self) -> dict[str, Self]:
        return {"the experts' scale": replace(self, routed_scale=1.0)}
