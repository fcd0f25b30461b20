"""DeepSeek-V4. A layer has a sliding window alone (W), or also compressed rows of ratio 4 (S) or 128 (H)."""

from dataclasses import dataclass, replace
from typing import Self

from families import base
from families.base import STREAMS, UNLIMITED, Family, Settings
from spec import Architecture, Tensor
from tensors import gated_mlp, residual_gain

RATIOS = {"W": 0, "S": 4, "H": 128}
ROUTED_SCALE = 1.5
COMPRESSED_ROPE_BASE = 160000.0


@dataclass(frozen=True)
class DeepSeek4(Family):
    architecture: Architecture = "deepseek4"
    pattern: str = "WSH"
    layers: int = 3
    heads: int = 4
    head_dim: int = 64
    rope: int = 32
    query_rank: int = 32
    groups: int = 2
    output_rank: int = 32
    window: int = 24
    index_heads: int = 4
    index_dim: int = 128  # llama.cpp crashes if it equals `head_dim`
    top_k: int = 6
    hash_layers: int = 1
    clamp: float = 1.5
    yarn_factor: float = 16.0

    model_class = "DeepseekV4ForCausalLM"
    drafts_from_streams = True

    @property
    def ratios(self) -> list[int]:
        return [RATIOS[kind] for kind in self.kinds]

    def keys(self) -> Settings:
        clamps = [self.clamp] * (self.layers + self.mtp)
        return base.HYPER_CONNECTION_KEYS | {
            "attention.head_count_kv": 1,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": self.eps,
            "attention.q_lora_rank": self.query_rank,
            "attention.sliding_window": self.window,
            "attention.output_group_count": self.groups,
            "attention.output_lora_rank": self.output_rank,
            "attention.compress_ratios": [*self.ratios, 0],  # the MTP head's, even in a file without one
            "attention.compress_rope_freq_base": COMPRESSED_ROPE_BASE,
            "attention.indexer.head_count": self.index_heads,
            "attention.indexer.key_length": self.index_dim,
            "attention.indexer.top_k": self.top_k,
            "rope.dimension_count": self.rope,
            "rope.freq_base": self.rope_base,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": self.yarn_factor,
            "rope.scaling.original_context_length": int(self.context / self.yarn_factor),
            "rope.scaling.yarn_beta_fast": 32.0,
            "rope.scaling.yarn_beta_slow": 1.0,
            "expert_gating_func": 4,  # the square root of softplus
            "expert_shared_count": 1,
            "expert_weights_scale": ROUTED_SCALE,
            "expert_weights_norm": True,
            "swiglu_clamp_exp": clamps,
            "swiglu_clamp_shexp": clamps,
            "hash_layer_count": self.hash_layers,
            "embedding_length_out": STREAMS * self.hidden,
        }

    def config(self) -> Settings:
        return {
            "num_hidden_layers": self.layers,
            "compress_ratios": self.ratios,
            "num_hash_layers": self.hash_layers,
            "head_dim": self.head_dim,
            "qk_rope_head_dim": self.rope,
            "q_lora_rank": self.query_rank,
            "o_groups": self.groups,
            "o_lora_rank": self.output_rank,
            "sliding_window": self.window,
            "index_n_heads": self.index_heads,
            "index_head_dim": self.index_dim,
            "index_topk": self.top_k,
            "n_routed_experts": self.experts.routed,
            "num_experts_per_tok": self.experts.used,
            "routed_scaling_factor": ROUTED_SCALE,
            "swiglu_limit": self.clamp,
            "rms_norm_eps": self.eps,
            "rope_theta": self.rope_base,
            "compress_rope_theta": COMPRESSED_ROPE_BASE,
            "rope_scaling": {
                "type": "yarn",
                "factor": self.yarn_factor,
                "original_max_position_embeddings": int(self.context / self.yarn_factor),
            },
        }

    def compressor(self, name: str, module: str, size: int, ratio: int) -> list[Tensor]:
        width = 2 * size if ratio == 4 else size  # blocks of 4 overlap
        return [
            Tensor(f"{name}_compressor_kv", f"{module}.kv_proj", (width, self.hidden), "matrix"),
            Tensor(f"{name}_compressor_gate", f"{module}.gate_proj", (width, self.hidden), "matrix"),
            Tensor(f"{name}_compressor_ape", f"{module}.position_bias", (ratio, width), "floats"),
            Tensor(f"{name}_compressor_norm", f"{module}.kv_norm", (size,), "norm"),
        ]

    def indexer(self) -> list[Tensor]:
        module, heads, d = "self_attn.compressor.indexer", self.index_heads, self.hidden
        return [
            *self.compressor("indexer", module, self.index_dim, 4),
            Tensor("indexer.attn_q_b", f"{module}.q_b_proj", (heads * self.index_dim, self.query_rank), "matrix"),
            Tensor("indexer.proj", f"{module}.scorer.weights_proj", (heads, d), "floats", d**-0.5),
        ]

    def attention(self) -> list[Tensor]:
        d, q, middle = self.hidden, self.heads * self.head_dim, self.groups * self.output_rank
        return [
            Tensor("attn_sinks", "self_attn.sinks", (self.heads,), "scale", 2.0),
            Tensor("attn_q_a", "self_attn.q_a_proj", (self.query_rank, d), "matrix"),
            Tensor("attn_q_a_norm", "self_attn.q_a_norm", (self.query_rank,), "norm"),
            Tensor("attn_q_b", "self_attn.q_b_proj", (q, self.query_rank), "matrix"),
            Tensor("attn_kv", "self_attn.kv_proj", (self.head_dim, d), "matrix"),
            Tensor("attn_kv_a_norm", "self_attn.kv_norm", (self.head_dim,), "norm"),
            Tensor("attn_output_a", "self_attn.o_a_proj", (middle, q // self.groups), "matrix"),
            Tensor("attn_output_b", "self_attn.o_b_proj", (d, middle), "matrix", 2 * residual_gain(self)),
        ]

    def layer(self, index: int, kind: str) -> list[Tensor]:
        table = Tensor("ffn_gate_tid2eid", "mlp.gate.tid2eid", (self.vocab, self.experts.used), "expert table")
        return [
            *base.hyper_connections(self),
            *base.input_norms(self),
            *self.attention(),
            *(self.compressor("attn", "self_attn.compressor", self.head_dim, RATIOS[kind]) if kind != "W" else []),
            *(self.indexer() if kind == "S" else []),
            table if index < self.hash_layers else base.router_bias(self, "mlp.gate"),
            *base.gated_experts(self),
            *gated_mlp(self, "_shexp", "mlp.shared_experts", self.experts.width),
        ]

    def last_norm(self) -> list[Tensor]:
        return [
            Tensor("output_hc_fn", "hc_head.hc_fn", (STREAMS, STREAMS * self.hidden), "matrix"),
            Tensor("output_hc_base", "hc_head.hc_base", (STREAMS,), "floats"),
            Tensor("output_hc_scale", "hc_head.hc_scale", (1,), "scale", 0.7),
            *super().last_norm(),
        ]

    def drafter(self) -> Self:
        return replace(self, pattern="W", layers=1, hash_layers=0, mtp=False)

    def shortened(self, layers: int) -> Self:
        return replace(super().shortened(layers), pattern="SH", hash_layers=1)

    def mistakes(self) -> dict[str, Self]:
        return {
            "the window": replace(self, window=self.window + 1),
            "the indexer": replace(self, top_k=UNLIMITED),
            "the clamp": replace(self, clamp=float(UNLIMITED)),
            "YaRN": replace(self, yarn_factor=1.0),
        }
