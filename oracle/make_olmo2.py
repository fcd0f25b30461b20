#!/usr/bin/env python3
"""Makes tests/fixtures/olmo2: a tiny random model of the family in examples/family.rs, with transformers' logits."""

from pathlib import Path

import numpy as np
import torch
from transformers import Olmo2Config, Olmo2ForCausalLM

FOLDER = Path(__file__).parents[1] / "tests/fixtures/olmo2"


def main() -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = Olmo2Config(vocab_size=100, num_hidden_layers=2, initializer_range=0.2, eos_token_id=2, **sizes)
    model, tokens = Olmo2ForCausalLM(config).eval(), torch.randint(100, (1, 80))
    with torch.no_grad():
        # Gains of one would hide a norm that is taken for another.
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter.uniform_(0.5, 1.5)
        logits = model(tokens).logits[0].numpy()
    model.save_pretrained(FOLDER)
    (FOLDER / "generation_config.json").unlink()
    FOLDER.with_suffix(".tokens").write_text(" ".join(map(str, tokens[0].tolist())) + "\n")
    np.save(FOLDER.with_suffix(".logits.npy"), logits)


if __name__ == "__main__":
    main()
