"""EAGLE-3 drafters, as Red Hat's speculators saves and runs them."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from torch import Tensor
from transformers import AutoConfig

from published import llama_cpp_tools
from published import model as models

from .common import DRAFT_LENGTH, DRAFTERS, POSITIONS, published_model, read_config, write_expected

#: The engine's logit for a token outside the drafter's vocabulary.
NEVER = -1e4
LAYER = {"intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}


@dataclass(frozen=True)
class Drafter:
    name: str
    model: str
    layer_type: str
    settings: dict[str, Any] = field(default_factory=dict)
    #: Whether it is stored as EAGLE's authors and SpecForge store theirs, and borrows its model's embedding.
    has_original_layout: bool = False
    has_gguf: bool = True


DRAFTERS_TO_MAKE = [
    Drafter(
        "eagle3",
        "gemma3",
        "llama",
        {"eagle_aux_hidden_state_layer_ids": [1, 5, 3], "norm_before_residual": True, "norm_before_fc": True},
    ),
    Drafter("eagle3-original", "gemma3", "llama", has_original_layout=True),
    Drafter(
        "eagle3-qwen3",
        "deepseek_v3",
        "qwen3",
        {"eagle_aux_hidden_state_layer_ids": [2, 1], "draft_vocab_size": 300, "fc_norm": True, "norm_output": True},
        has_gguf=False,
    ),
]


def new_network(drafter: Drafter, model: Any) -> Any:  # noqa: ANN401
    sizes = {name: getattr(model.config.get_text_config(), name) for name in ("hidden_size", "vocab_size")}
    rope = {"rope_type": "default", "rope_theta": 500.0}
    layer = AutoConfig.for_model(drafter.layer_type, **LAYER, **sizes, head_dim=16, rope_parameters=rope)
    layer._attn_implementation = "eager"
    use = SpeculatorsConfig(
        algorithm="eagle3",
        proposal_methods=[GreedyTokenProposalConfig()],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path=None, architectures=[]),
    )
    settings = {"draft_vocab_size": 120} | drafter.settings
    config = Eagle3SpeculatorConfig(transformer_layer_config=layer, speculators_config=use, **settings)
    network = Eagle3DraftModel(config).eval()
    models.randomise(network)
    if network.d2t is not None:
        kept = torch.randperm(layer.vocab_size)[: len(network.d2t)].sort().values
        network.d2t.copy_(kept - torch.arange(len(kept)))
        network.t2d[kept] = True
    if drafter.has_original_layout:
        network.embed_tokens.weight.copy_(model.get_input_embeddings().weight)
    return network


def layer_inputs(model: Any, tokens: list[int], ids: list[int] | None) -> Tensor:  # noqa: ANN401
    """The concatenated residual streams in front of these layers. One past the last layer is that layer's output."""
    layers, streams = model.get_decoder().layers, [torch.empty(0)]
    hooks = [layer.register_forward_hook(lambda _, __, output: streams.append(output)) for layer in layers]
    model(input_ids=torch.tensor([tokens]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.cat([streams[index] for index in ids or [2, len(layers) // 2, len(layers) - 3]], dim=-1)


def draft(network: Any, hidden: Tensor, tokens: list[int]) -> Tensor:  # noqa: ANN401
    """The logits of the greedy draft that follows `tokens`.

    The network's forward pass is the one for training, whose step k at a position takes the token that lies k further
    on. So each draft token is appended in turn, and the pass is run again.
    """
    last, tokens, rows = len(tokens) - 2, list(tokens), []
    ids = torch.arange(network.draft_vocab_size) + (0 if network.d2t is None else network.d2t)
    steps: list[Tensor] = []
    with network.lm_head.register_forward_hook(lambda _, __, logits: steps.append(logits)):
        for length in range(1, DRAFT_LENGTH + 1):
            following = torch.tensor([tokens[1:]])
            network(hidden[:, : len(tokens) - 1], following, torch.zeros_like(following), ttt_steps=length)
            rows.append(torch.full([network.verifier_vocab_size], NEVER).index_copy(0, ids, steps[-1][0, last]))
            tokens.append(int(rows[-1].argmax()))
    return torch.stack(rows)


def save(drafter: Drafter, network: Any, folder: Path) -> None:  # noqa: ANN401
    tensors = models.save(network, folder)
    for code in folder.glob("*.py"):
        code.unlink()
    if drafter.has_original_layout:
        del tensors["embed_tokens.weight"]
        models.save_tensors(folder, {name.replace("layers.0.", "midlayer."): each for name, each in tensors.items()})
        config = read_config(folder)
        own = {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": config["draft_vocab_size"]}
        (folder / "config.json").write_text(json.dumps(config["transformer_layer_config"] | own, indent=1) + "\n")


def make(drafter: Drafter, llama_cpp: Path) -> None:
    model, tokens = published_model(drafter.model)
    network = new_network(drafter, model)
    hidden = layer_inputs(model, tokens, network.target_layer_ids)
    folder = DRAFTERS / drafter.name
    write_expected(folder, {position: draft(network, hidden, tokens[: position + 1]) for position in POSITIONS})
    save(drafter, network, folder)
    if drafter.has_gguf:
        target = DRAFTERS.parent / "published" / drafter.model
        llama_cpp_tools.convert(llama_cpp, folder, folder.with_suffix(".gguf"), "MOSTLY_BF16", target_model_dir=target)
