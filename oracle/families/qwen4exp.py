"""Qwen3.8 Flash Next. A layer is a delta net (D), or attention over chosen blocks of tokens (A)."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

import vocabulary
import weights
from families import base
from families.base import STREAMS, UNLIMITED, Family, Settings
from packing import Array, Stored
from spec import CONV, Architecture, Tensor
from tensors import attention, delta_net, gated_mlp, residual_gain

BLOCK = 4  # tokens that share an indexer's key
ORDER = 3  # of the longest n-gram
NGRAM_LAYER = 1
SHORTENED_ROWS = 1_390_000  # for each head, which makes the real widths take 2 GB as IQ4_NL


@dataclass(frozen=True)
class Qwen4Exp(Family):
    architecture: Architecture = "qwen35"  # whose mixers, layouts and vocabulary it has
    pattern: str = "DDA"
    layers: int = 3
    hidden: int = 128  # llama.cpp needs it to be the width of all the n-gram heads together
    rope_base: float = 1e7
    rank: int = 32  # of the gated residual
    index_heads: int = 4
    index_dim: int = 32
    top_k: int = 16
    ngram_heads: int = 2  # for each order
    ngram_rows: int = 100  # about how many each head has
    ngram_stop: str = vocabulary.EOS

    model_class = "Qwen4ExpForCausalLM"
    drafts_from_streams = True

    @property
    def family(self) -> str:
        return "qwen4exp"

    @property
    def stop_id(self) -> int:
        first = self.vocab - self.padding - len(vocabulary.CONTROL + vocabulary.USER_DEFINED)
        return first + vocabulary.CONTROL.index(self.ngram_stop)

    def hashes(self) -> tuple[Array, Array, Array]:
        """The multipliers, whose products with an id need up to 63 bits, and each head's row count and first row."""
        multipliers = np.random.default_rng(1).integers(0, (1 << 63) // self.vocab, ORDER) | 1
        primes = (n for n in itertools.count(self.ngram_rows) if all(n % k for k in range(2, math.isqrt(n) + 1)))
        sizes = np.fromiter(primes, np.int64, (ORDER - 1) * self.ngram_heads)
        return multipliers, sizes, sizes.cumsum() - sizes

    def keys(self) -> Settings:
        kinds, (multipliers, sizes, offsets) = self.kinds + "A" * self.mtp, self.hashes()
        return {
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": self.eps,
            "attention.recurrent_layers": [kind == "D" for kind in kinds],
            "attention.compress_ratios": [BLOCK * (kind == "A") for kind in kinds],
            "attention.indexer.head_count": self.index_heads,
            "attention.indexer.key_length": self.index_dim,
            "attention.indexer.top_k": self.top_k,
            "full_attention_interval": len(self.pattern),
            "rope.dimension_count": self.rope_dims,
            "rope.dimension_sections": [*self.rope_sections, 0],
            "rope.freq_base": self.rope_base,
            "expert_shared_feed_forward_length": self.ffn,
            "ssm.conv_kernel": CONV,
            "ssm.state_size": self.state,
            "ssm.group_count": self.key_heads,
            "ssm.time_step_rank": self.value_heads,
            "ssm.inner_size": self.value_heads * self.state,
            "hyper_connection.count": STREAMS,
            "hyper_connection.low_rank": self.rank,
            "embedding_length_per_layer_input": self.hidden // len(sizes),
            "ple.layers": [NGRAM_LAYER],
            "ple.ngram_size": ORDER,
            "ple.heads_per_ngram": self.ngram_heads,
            "ple.conv_kernel": CONV,
            "ple.eos_token_id": self.stop_id,
            "ple.layer_multipliers": multipliers,
            "ple.head_offsets": offsets,
            "ple.head_vocab_sizes": sizes,
        }

    def config(self) -> Settings:
        return {
            "num_hidden_layers": self.layers,
            "layer_types": ["linear_attention" if kind == "D" else "indexed_attention" for kind in self.kinds],
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "rms_norm_eps": self.eps,
            "linear_num_key_heads": self.key_heads,
            "linear_num_value_heads": self.value_heads,
            "linear_key_head_dim": self.state,
            "linear_value_head_dim": self.state,
            "output_gate_type": "sigmoid",
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": self.rope_base,
                "partial_rotary_factor": self.rope_dims / self.head_dim,
                "mrope_section": self.rope_sections,
                "mrope_interleaved": True,
            },
            "num_experts": self.experts.routed,
            "num_experts_per_tok": self.experts.used,
            "shared_expert_intermediate_size": self.ffn,
            "hc_lowrank": self.rank,
            "indexer_n_heads": self.index_heads,
            "indexer_kv_heads": 1,
            "indexer_head_dim": self.index_dim,
            "indexer_budget": self.top_k,
            "indexer_compress_ratio": BLOCK,
            "ple_layer_ids": [NGRAM_LAYER + 1] if self.has_ngrams else [],
            "ple_embed_dim": self.hidden,
            "heads_per_ngram": self.ngram_heads,
            "ngram_vocab_size_base": self.ngram_rows,
            "eos_token_id": self.stop_id,
        }

    @property
    def has_ngrams(self) -> bool:
        return self.layers > NGRAM_LAYER

    def metadata(self) -> Settings:
        return {key: value for key, value in super().metadata().items() if self.has_ngrams or "ple." not in key}

    def read(self, name: str, module: str) -> list[Tensor]:
        wide = STREAMS * self.hidden
        return [
            Tensor(f"{name}_norm", f"{module}.hc_norm", (wide,), "norm", 2.0),  # the gates halve it
            Tensor(f"{name}_down", f"{module}.input_mix_weight_down", (self.rank, wide), "matrix", STREAMS / 2),
            Tensor(f"{name}_up", f"{module}.input_mix_weight_up", (wide, self.rank), "matrix"),
        ]

    def gated_residual(self, name: str, module: str) -> list[Tensor]:
        shape = (STREAMS, STREAMS * self.hidden)
        inject = Tensor(f"{name}_inject", f"{module}.block_inject_weight", shape, "matrix", STREAMS / 2)
        return [*self.read(name, module), inject]

    def indexer(self) -> list[Tensor]:
        module, size = "self_attn.indexer", self.index_dim
        return [
            Tensor("indexer.q_proj", f"{module}.index_qk_proj", (self.index_heads * size, self.hidden), "matrix"),
            Tensor("indexer.k_proj", f"{module}.index_qk_proj", (size, self.hidden), "matrix"),
            *(Tensor(f"indexer.{c}_norm", f"{module}.{c}_layernorm", (size,), "norm") for c in "qk"),
        ]

    def ngrams(self) -> list[Tensor]:
        d, wide = self.hidden, STREAMS * self.hidden
        return [
            Tensor("ple_key", "ple.key_proj", (wide, d), "matrix"),
            Tensor("ple_value", "ple.value_proj", (d, d), "matrix", residual_gain(self)),
            *(Tensor(f"ple_norm_{name}", f"ple.norm_{name}", (wide,), "norm") for name in ("key", "query", "conv")),
            Tensor("ple_conv1d", "ple.conv1d", (wide, CONV), "floats", 0.5 * residual_gain(self)),
        ]

    def layer(self, index: int, kind: str) -> list[Tensor]:
        mixer = delta_net(self) if kind == "D" else attention(self) + self.indexer()
        return [
            *(self.ngrams() if index == NGRAM_LAYER else []),
            *self.gated_residual("hc_attn", "attn_hyper_connection"),
            *(t._replace(role="matrix") if t.role == "small matrix" else t for t in mixer),
            *self.gated_residual("hc_ffn", "mlp_hyper_connection"),
            *base.gated_experts(self),
            *gated_mlp(self, "_shexp", "mlp.shared_expert", self.ffn),
            Tensor("ffn_gate_inp_shexp", "mlp.shared_expert_gate", (1, self.hidden), "floats", self.hidden**-0.5),
        ]

    def outside_layers(self) -> list[Tensor]:
        _, sizes, _ = self.hashes()
        rows, width = math.ceil(sizes.sum() / 128) * 128, self.hidden // len(sizes)
        parameter = f"layers.{NGRAM_LAYER}.ple.ple_embedding.ngram_embedding"
        table = Tensor("per_layer_token_embd", parameter, (rows, width), "matrix", width**0.5)
        return super().outside_layers() + [table] * self.has_ngrams

    def last_norm(self) -> list[Tensor]:
        return self.read("output_hc", "hyper_connection_mixer")

    def convert(self, t: Tensor, stored: Stored) -> Array:
        return weights.parameter(self, t, stored)

    def parameters(self, stored: dict[str, Stored]) -> dict[str, Array]:
        buffers = ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")
        names = (f"layers.{NGRAM_LAYER}.ple.ple_embedding.{name}" for name in buffers)
        return super().parameters(stored) | (dict(zip(names, self.hashes(), strict=True)) if self.has_ngrams else {})

    def drafter(self) -> Self:
        return replace(self, pattern="A", layers=1, mtp=False)

    def draft_name(self, name: str) -> str:
        return super().draft_name(name).replace("output_hc", f"blk.{self.layers}.nextn.hc_head")

    def draft_inputs(self) -> list[Tensor]:
        wide = (STREAMS * self.hidden,)
        return [t._replace(shape=wide) if t.name == "nextn.hnorm" else t for t in super().draft_inputs()]

    def shortened(self, layers: int) -> Self:
        return replace(super().shortened(layers), ngram_rows=min(self.ngram_rows, SHORTENED_ROWS))

    def mistakes(self) -> dict[str, Self]:
        return {
            "the indexer": replace(self, top_k=UNLIMITED),
            "the n-grams' restart": replace(self, ngram_stop=vocabulary.BOS),
        }
