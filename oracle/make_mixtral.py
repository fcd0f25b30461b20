#!/usr/bin/env python3
"""Makes tests/fixtures/mixtral: a tiny random model of the family in examples/family.rs, with transformers' outputs."""

import copy
from pathlib import Path

import numpy as np
import torch
from transformers import MixtralConfig, MixtralForCausalLM

FOLDER = Path(__file__).parents[1] / "tests/fixtures/mixtral"
TOKENS = 80
SLIDING_WINDOW = 24
EXPERTS_PER_TOKEN = 2


def random_model() -> MixtralForCausalLM:
    config = MixtralConfig(
        vocab_size=100,
        hidden_size=64,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=4,
        num_experts_per_tok=EXPERTS_PER_TOKEN,
        sliding_window=SLIDING_WINDOW,
        initializer_range=0.2,
        eos_token_id=2,
    )
    model = MixtralForCausalLM(config).eval()
    # Weights of one would hide a norm that is taken for another.
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.uniform_(0.5, 1.5)
    return model


def check_window_matters(model: MixtralForCausalLM, tokens: torch.Tensor, logits: torch.Tensor) -> None:
    """Fails unless a window that is one token longer changes the logits by far more than the test allows."""
    config = copy.deepcopy(model.config)
    config.sliding_window = SLIDING_WINDOW + 1
    other = MixtralForCausalLM(config).eval()
    other.load_state_dict(model.state_dict())
    assert (other(tokens).logits - logits).abs().max() > 0.05


def check_routing_is_clear(router_logits: tuple[torch.Tensor, ...]) -> None:
    """Fails if rounding could change a token's choice of experts."""
    ranked = torch.cat(router_logits).sort(descending=True).values
    assert (ranked[:, EXPERTS_PER_TOKEN - 1] - ranked[:, EXPERTS_PER_TOKEN]).min() > 1e-3


def main() -> None:
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    model = random_model()
    tokens = torch.randint(100, (1, TOKENS))
    output = model(tokens, output_hidden_states=True, output_router_logits=True)
    check_window_matters(model, tokens, output.logits)
    check_routing_is_clear(output.router_logits)

    model.save_pretrained(FOLDER)
    (FOLDER / "generation_config.json").unlink()
    FOLDER.with_suffix(".tokens").write_text(" ".join(map(str, tokens[0].tolist())) + "\n")
    np.save(FOLDER.with_suffix(".logits.npy"), output.logits[0].numpy())
    # The first of the hidden states is the embedding, and the second is the output of layer 0.
    np.save(FOLDER.with_suffix(".layer0.npy"), output.hidden_states[1][0].numpy())


if __name__ == "__main__":
    main()
