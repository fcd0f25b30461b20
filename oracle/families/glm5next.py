"""GLM-5.3-Flash. A layer is Kimi delta attention (K), or latent attention over chosen pools of tokens (A)."""

from dataclasses import dataclass, replace
from typing import Self

from families import base
from families.base import UNLIMITED, Family, Settings
from packing import Array, Stored
from spec import CONV, ROUTED_SCALE, Architecture, Latents, Tensor
from tensors import gated_mlp, latent_attention, residual_gain

POOL = 4
GATE_BOUND = -5.0


@dataclass(frozen=True)
class Glm5Next(Family):
    architecture: Architecture = "glm-dsa"  # whose attention and vocabulary it has
    pattern: str = "KA"
    layers: int = 4
    heads: int = 3
    eps: float = 1e-5
    latents: Latents = Latents(32, 64, 0, 4, 32, top_k=16)
    clamp: float = 1.5
    unsloth: bool = False  # the name and keys of unsloth's files, which llama.cpp does not load
    has_streams: bool = True

    model_class = "Glm5NextForConditionalGeneration"

    @property
    def family(self) -> str:
        return "glm5next" if self.unsloth else "glm5-next"

    def uses_indexer(self, layer: int) -> bool:
        return True

    def keys(self) -> Settings:
        a, kinds = self.latents, self.kinds + "A" * self.mtp
        keys = base.HYPER_CONNECTION_KEYS | {
            "vocab_size": self.vocab,
            "feed_forward_length": self.ffn,
            "attention.head_count_kv": [int(kind == "A") for kind in kinds],
            "attention.layer_norm_rms_epsilon": self.eps,
            "attention.layer_norm_epsilon": 1e-6,
            "attention.q_lora_rank": a.query_rank,
            "attention.kv_lora_rank": a.width,
            "attention.key_length": a.width,
            "attention.value_length": a.width,
            "attention.key_length_mla": self.head_dim,
            "attention.value_length_mla": self.head_dim,
            "attention.indexer.head_count": a.index_heads,
            "attention.indexer.key_length": a.index_dim,
            "attention.indexer.top_k": a.top_k,
            "attention.indexer.kpool": POOL,
            "rope.dimension_count": 0,
            "ssm.conv_kernel": CONV,
            "kda.head_dim": self.state,
            "kda.gate_lower_bound": GATE_BOUND,
            "leading_dense_block_count": self.experts.dense_layers,
            "expert_group_count": 1,
            "expert_group_used_count": 1,
            "expert_gating_func": 2,  # sigmoid
            "expert_shared_count": 1,
            "expert_weights_scale": ROUTED_SCALE,
            "expert_weights_norm": True,
            "swiglu_clamp_exp": [self.clamp] * len(kinds),
            "swiglu_clamp_shexp": [self.clamp] * len(kinds),
        }
        if self.unsloth:
            return keys | {"expert_shared_feed_forward_length": self.experts.width}
        return keys | {"attention.indexer.kpool_select_tail": True, "attention.indexer.types": [True] * self.layers}

    def config(self) -> Settings:
        a = self.latents
        return {
            "num_hidden_layers": self.layers,
            "layer_types": ["linear_attention" if kind == "K" else "indexed_attention" for kind in self.kinds],
            "mlp_layer_types": ["dense" if i < self.experts.dense_layers else "sparse" for i in range(self.layers)],
            "indexer_types": ["full"] * self.layers,
            "intermediate_size": self.ffn,
            "num_key_value_heads": self.heads,
            "q_lora_rank": a.query_rank,
            "kv_lora_rank": a.width,
            "qk_nope_head_dim": self.head_dim,
            "qk_rope_head_dim": 0,
            "v_head_dim": self.head_dim,
            "index_n_heads": a.index_heads,
            "index_head_dim": a.index_dim,
            "index_topk": a.top_k,
            "index_kpool": POOL,
            "linear_num_heads": self.heads,
            "linear_head_dim": self.state,
            "linear_lower_bound": GATE_BOUND,
            "n_routed_experts": self.experts.routed,
            "num_experts_per_tok": self.experts.used,
            "routed_scaling_factor": ROUTED_SCALE,
            "swiglu_limit": self.clamp,
            "rms_norm_eps": self.eps,
        }

    def full_config(self) -> Settings:
        """The model with a vision tower, since transformers has no class without one."""
        sizes = ("hidden_size", "out_hidden_size", "intermediate_size", "projection_intermediate_size")
        vision = {"depth": 1, "num_heads": 1} | dict.fromkeys(sizes, 16)
        return {"text_config": super().full_config(), "vision_config": vision}

    def delta_attention(self) -> list[Tensor]:
        d, inner, gate = self.hidden, self.heads * self.state, "self_attn.forget_gate"
        return [
            *(Tensor(f"attn_{c}", f"self_attn.{c}_proj", (inner, d), "matrix") for c in "qkv"),
            *(Tensor(f"ssm_conv1d_{c}", "self_attn.conv1d", (1, inner, 1, CONV), "floats", 0.5) for c in "qkv"),
            Tensor("ssm_a", f"{gate}.A_log", (self.heads,), "scale", -1.0),
            Tensor("ssm_dt.bias", f"{gate}.dt_bias", (inner,), "scale", -4.0),  # memories of a few tokens to hundreds
            Tensor("ssm_f_a", f"{gate}.f_a_proj", (self.state, d), "matrix"),
            Tensor("ssm_f_b", f"{gate}.f_b_proj", (inner, self.state), "matrix"),
            Tensor("ssm_g_a", "self_attn.g_a_proj", (self.state, d), "matrix"),
            Tensor("ssm_g_b", "self_attn.g_b_proj", (inner, self.state), "matrix"),
            Tensor("ssm_beta", "self_attn.b_proj", (self.heads, d), "matrix"),
            Tensor("ssm_norm", "self_attn.o_norm", (self.state,), "norm"),
            Tensor("attn_output", "self_attn.o_proj", (d, inner), "matrix", residual_gain(self)),
        ]

    def pooled_attention(self) -> list[Tensor]:
        module, width = "self_attn.indexer.index_kpool_compress", self.latents.index_dim
        return [
            *(
                t._replace(parameter="self_attn.kv_b_proj") if t.name in ("attn_k_b", "attn_v_b") else t
                for t in latent_attention(self, self.latents, 0)
            ),
            Tensor("indexer_compressor_gate", f"{module}_gate", (width, self.hidden), "matrix"),
            Tensor("indexer_compressor_ape", f"{module}_ape", (POOL, width), "floats"),
        ]

    def feed_forward(self, index: int) -> list[Tensor]:
        if index < self.experts.dense_layers:
            return gated_mlp(self, "", "mlp", self.ffn)
        shared = gated_mlp(self, "_shexp", "mlp.shared_experts", self.experts.width)
        return [base.router_bias(self, "mlp.gate"), *base.gated_experts(self, 1 / ROUTED_SCALE), *shared]

    def layer(self, index: int, kind: str) -> list[Tensor]:
        return [
            *(base.hyper_connections(self) if self.has_streams else []),
            *base.input_norms(self),
            *(self.delta_attention() if kind == "K" else self.pooled_attention()),
            *self.feed_forward(index),
        ]

    def convert(self, t: Tensor, stored: Stored) -> Array:
        values = super().convert(t, stored)
        if t.kind.startswith("ssm_conv1d"):
            return values.reshape(-1, CONV)
        return values.swapaxes(1, 2) if t.kind == "attn_k_b" else values

    def drafter(self) -> Self:
        experts = self.experts._replace(dense_layers=0)
        return replace(self, pattern="A", layers=1, experts=experts, has_streams=False, mtp=False)

    def shortened(self, layers: int) -> Self:
        return replace(super().shortened(layers), experts=self.experts._replace(dense_layers=1))

    def mistakes(self) -> dict[str, Self]:
        return {
            "the indexer": replace(self, latents=self.latents._replace(top_k=UNLIMITED)),
            "the clamp": replace(self, clamp=float(UNLIMITED)),
        }
