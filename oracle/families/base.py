"""What a family must describe, and the parts that several share.

A tensor's `parameter` is relative to transformers' decoder and may leave out `.weight`. Tensors that name the same
parameter are its parts, in the order of their rows.
"""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from packing import Array, Stored
from spec import EMBEDDING, Experts, Spec, Tensor
from tensors import residual_gain

Settings = dict[str, Any]
STREAMS = 4
UNLIMITED = 1 << 10  # a window, top-k or clamp that no fixture reaches
HYPER_CONNECTION_KEYS: Settings = {
    "hyper_connection.count": STREAMS,
    "hyper_connection.sinkhorn_iterations": 20,
    "hyper_connection.epsilon": 1e-6,
}


@dataclass(frozen=True)
class Family(Spec, ABC):
    packing: str = "f16"
    experts: Experts = Experts(6, 2, 32)
    pattern: str = ""  # a letter for each layer's kind, repeated as far as needed

    model_class: ClassVar[str]  # in transformers
    #: Whether the MTP head reads the streams after the last layer, and not the input of the LM head.
    drafts_from_streams: ClassVar[bool] = False

    @abstractmethod
    def keys(self) -> Settings:
        """The family's own GGUF keys, without the architecture's prefix."""

    @abstractmethod
    def config(self) -> Settings:
        """The family's own fields of transformers' configuration."""

    @abstractmethod
    def layer(self, index: int, kind: str) -> list[Tensor]:
        """One layer's tensors, without their prefixes."""

    @abstractmethod
    def mistakes(self) -> dict[str, Self]:
        """For some features, the model that an engine would run if it overlooked them."""

    def drafter(self) -> Self:
        """The MTP head as a model of its own, since transformers does not implement one."""
        raise NotImplementedError(f"{self.family} has no MTP head")

    def outside_layers(self) -> list[Tensor]:
        head = [] if self.tied else [Tensor("output", "lm_head", (self.vocab, self.hidden), "matrix", 2.5)]
        embedding = Tensor(EMBEDDING, "embed_tokens", (self.vocab, self.hidden), "matrix", 2.5)
        return [*head, embedding, *self.last_norm()]

    def last_norm(self) -> list[Tensor]:
        return [Tensor("output_norm", "norm", (self.hidden,), "norm")]

    def draft_name(self, name: str) -> str:
        """What the file calls a tensor of `drafter()`."""
        block = f"blk.{self.layers}."
        return re.sub(r"^blk\.\d+\.", block, name).replace("output_norm", f"{block}nextn.shared_head_norm")

    def draft_inputs(self) -> list[Tensor]:
        norms = [Tensor(f"nextn.{name}", "", (self.hidden,), "norm") for name in ("enorm", "hnorm")]
        return [Tensor("nextn.eh_proj", "", (self.hidden, 2 * self.hidden), "matrix", residual_gain(self)), *norms]

    def convert(self, t: Tensor, stored: Stored) -> Array:
        """The parameter values with which transformers computes what the GGUF tensor `t` does, before reshaping."""
        values = stored.values.reshape(t.shape)
        return np.log(-values) if t.kind == "ssm_a" else values

    def shortened(self, layers: int) -> Self:
        """A shortened model, whose few layers cost about as much as that many average layers do."""
        return replace(self, layers=layers, mtp=False)

    @property
    def kinds(self) -> str:
        return (self.pattern * self.layers)[: self.layers]

    def metadata(self) -> Settings:
        return {
            "block_count": self.layers + self.mtp,
            "context_length": self.context,
            "embedding_length": self.hidden,
            "attention.head_count": self.heads,
            "expert_count": self.experts.routed,
            "expert_used_count": self.experts.used,
            "expert_feed_forward_length": self.experts.width,
            **({"nextn_predict_layers": 1} if self.mtp else {}),
            **self.keys(),
        }

    def full_config(self) -> Settings:
        return {
            "vocab_size": self.vocab,
            "hidden_size": self.hidden,
            "num_attention_heads": self.heads,
            "max_position_embeddings": self.context,
            "moe_intermediate_size": self.experts.width,
            "tie_word_embeddings": self.tied,
            **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
            **self.config(),
        }

    def table(self) -> list[Tensor]:
        table = [suffixed(t) for t in self.outside_layers()]
        for index, kind in enumerate(self.kinds):
            table += in_layer(index, self.layer(index, kind))
        if not self.mtp:
            return table
        draft = [t._replace(name=self.draft_name(t.name), parameter="") for t in self.drafter().table()]
        own = [t for t in draft if t.name.startswith("blk.")]
        return table + own + in_layer(self.layers, self.draft_inputs())

    def parameters(self, stored: dict[str, Stored]) -> dict[str, Array]:
        parts = defaultdict(list)
        for t in (t for t in self.table() if t.parameter):
            parts[t.parameter].append(self.convert(t, stored[t.name]))
        return {name: np.concatenate(each, axis=-2) if each[1:] else each[0] for name, each in parts.items()}


def suffixed(t: Tensor) -> Tensor:
    is_complete = t.name.endswith((".weight", ".bias", ".scale", "ssm_a", "ssm_d"))
    return t if is_complete else t._replace(name=f"{t.name}.weight")


def in_layer(index: int, tensors: list[Tensor]) -> list[Tensor]:
    return [
        suffixed(t._replace(name=f"blk.{index}.{t.name}", parameter=t.parameter and f"layers.{index}.{t.parameter}"))
        for t in tensors
    ]


def input_norms(s: Family) -> list[Tensor]:
    return [
        Tensor("attn_norm", "input_layernorm", (s.hidden,), "norm"),
        Tensor("ffn_norm", "post_attention_layernorm", (s.hidden,), "norm"),
    ]


def router(s: Family, module: str) -> Tensor:
    return Tensor("ffn_gate_inp", module, (s.experts.routed, s.hidden), "floats", s.hidden**-0.5)


def router_bias(s: Family, module: str) -> Tensor:
    """The more experts, the closer the best scores. A bias much larger than their gaps would do all the choosing."""
    count = s.experts.routed
    return Tensor("exp_probs_b.bias", f"{module}.e_score_correction_bias", (count,), "floats", 0.6 / count)


def gated_experts(s: Family, gain: float = 1.0) -> list[Tensor]:
    count, width = s.experts.routed, s.experts.width
    return [
        router(s, "mlp.gate"),
        Tensor("ffn_gate_exps", "mlp.experts.gate_up_proj", (count, width, s.hidden), "matrix"),
        Tensor("ffn_up_exps", "mlp.experts.gate_up_proj", (count, width, s.hidden), "matrix"),
        Tensor("ffn_down_exps", "mlp.experts.down_proj", (count, s.hidden, width), "matrix", gain * residual_gain(s)),
    ]


def hyper_connections(s: Family) -> list[Tensor]:
    count = (2 + STREAMS) * STREAMS
    return [
        t
        for name in ("attn", "ffn")
        for t in (
            Tensor(f"hc_{name}_fn", f"{name}_hc.fn", (count, STREAMS * s.hidden), "matrix"),
            Tensor(f"hc_{name}_base", f"{name}_hc.base", (count,), "floats"),
            Tensor(f"hc_{name}_scale", f"{name}_hc.scale", (3,), "scale", 0.7),
        )
    ]
