"""The transformers side of `families/`: float32 logits of a model and its MTP head, and their near ties."""

from typing import Any

import numpy as np
import torch
import transformers

from families.base import STREAMS, Family
from families.glm5next import Glm5Next
from packing import Array, Stored
from reference import draft_inputs

#: The minimum gap between the last winner and the first loser of a top-k, in standard deviations of the scores.
ROUTER_MARGIN, INDEXER_MARGIN = 0.05, 0.02


class PlainResidual(torch.nn.Module):  # type: ignore[misc]
    """Stands in for a hyper-connection, in a block that has none. Streams that begin equal stay so."""

    def forward(self, streams: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return torch.ones(STREAMS), torch.eye(STREAMS), streams[:, :, 0]


class Margins(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Watches every top-k, and marks the positions at which one is nearly tied."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.is_close = torch.zeros(shape, dtype=torch.bool)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # noqa: ANN401
        if func in (torch.topk, torch.Tensor.topk):
            self.record(args[0], args[1] if args[1:] else kwargs["k"])
        return func(*args, **kwargs or {})

    def record(self, scores: torch.Tensor, k: int) -> None:
        is_router = scores.ndim == 2
        if k >= scores.shape[-1] or not (is_router or scores.shape[:2] == self.is_close.shape):
            return  # nothing is dropped, or it only scores the one group of experts
        *_, winner, loser = scores.topk(k + 1).values.unbind(-1)
        visible = scores.masked_fill(scores.isinf(), torch.nan)
        spread = (visible - visible.nanmean(-1, keepdim=True)).square().nanmean(-1).sqrt()
        is_close = winner - loser <= spread * (ROUTER_MARGIN if is_router else INDEXER_MARGIN)
        self.is_close |= (is_close & loser.isfinite()).reshape(self.is_close.shape)


def build(s: Family, stored: dict[str, Stored]) -> torch.nn.Module:
    kind = getattr(transformers, s.model_class)
    config = kind.config_class(**s.full_config())
    model = kind._from_config(config, attn_implementation="eager", experts_implementation="eager").float().eval()
    decoder = model.get_decoder()
    if isinstance(s, Glm5Next) and not s.has_streams:
        decoder.layers[0].attn_hc = decoder.layers[0].ffn_hc = PlainResidual()

    unset = decoder.state_dict() | ({} if s.tied else {"lm_head": model.lm_head.weight.data})
    for name, values in s.parameters(stored).items():
        target = unset.pop(name if name in unset else f"{name}.weight")
        target.copy_(torch.from_numpy(values).reshape(target.shape))
    if unset:
        raise SystemExit(f"{s.family} has no tensors for {', '.join(unset)}")
    return model


class Reference:
    def __init__(self, s: Family, stored: dict[str, Stored]) -> None:
        self.spec, self.trunk = s, build(s, stored)
        if s.mtp:
            self.inputs = draft_inputs(s, stored)
            self.draft = build(s.drafter(), {t.name: stored[s.draft_name(t.name)] for t in s.drafter().table()})

    def draft_input(self, ids: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        """The MTP head's input: each token with each stream of the position before it, or with zeros at first."""
        s = self.spec

        def norm(name: str, x: torch.Tensor) -> torch.Tensor:
            return torch.rms_norm(x, [s.hidden], eps=s.eps) * self.inputs[name].reshape(-1, s.hidden)

        before = hidden.reshape(*ids.shape, -1, s.hidden).roll(1, dims=1)
        before[:, 0] = 0
        token = self.trunk.get_input_embeddings()(ids)[:, :, None].expand_as(before)
        joined = torch.cat([norm("enorm", token), norm("hnorm", before)], dim=-1)
        return joined @ self.inputs["eh_proj"].T

    def run(self, sequences: Array) -> list[Array]:
        """The model's logits, and any MTP head's. The head's row t is from token t + 1, and predicts the next."""
        s, ids, seen = self.spec, torch.from_numpy(sequences), []
        decoder = self.trunk.get_decoder()
        if s.drafts_from_streams:
            watch = decoder.layers[-1].register_forward_hook(lambda _, __, output: seen.append(output))
        else:
            watch = self.trunk.lm_head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        with torch.no_grad(), watch:
            logits = self.trunk(input_ids=ids, use_cache=False).logits.numpy()
            if not s.mtp:
                return [logits]
            x = self.draft_input(ids, seen[0])

            def substitute(_: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
                return x.expand_as(inputs[0].reshape(*ids.shape, -1, s.hidden)).reshape_as(inputs[0])

            with self.draft.get_decoder().layers[0].register_forward_pre_hook(substitute):
                return [logits, self.draft(input_ids=ids, use_cache=False).logits[:, 1:].numpy()]

    def logits(self, tokens: Array) -> list[Array]:
        return [each[0] for each in self.run(tokens[None])]

    def clear_lengths(self, sequences: Array) -> Array:
        """How many tokens of each sequence come before its first near tie."""
        with Margins(sequences.shape) as margins:
            self.run(sequences)
        return np.asarray((~margins.is_close).cumprod(-1).sum(-1))

    def centre_last_draft_norm(self) -> None:
        """Makes the MTP head's last norm a LayerNorm, as llama.cpp has for Nemotron. vLLM uses RMSNorm."""
        norm = self.draft.get_decoder().norm_f
        norm.register_forward_pre_hook(lambda _, inputs: inputs[0] - inputs[0].mean(-1, keepdim=True))
