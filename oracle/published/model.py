"""Draws a model, saves it with transformers, and computes logits from what was saved."""

import copy
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel

from .cases import TOKENS, VOCABULARY, Case, Settings

#: The fixtures keep the logits of this many last tokens.
ROWS = 8
#: The smallest vision tower of each wrapper. It is not saved.
TOWER: Settings = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1}
TOWERS: dict[str, Settings] = {
    "qwen3_vl": TOWER | {"deepstack_visual_indexes": []},
    "qwen3_vl_moe": TOWER | {"deepstack_visual_indexes": []},
}


def new_model(case: Case, changes: Settings | None = None) -> PreTrainedModel:
    config = AutoConfig.for_model(case.model_type, **copy.deepcopy(case.settings | (changes or {})))
    if case.wrapper is None:
        return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    tower = TOWERS.get(case.wrapper, TOWER)
    is_tied = case.wrapper == "gemma3"
    config = AutoConfig.for_model(case.wrapper, text_config=config, vision_config=tower, tie_word_embeddings=is_tied)
    return AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()


def randomise(model: PreTrainedModel) -> None:
    """Draws weights that BF16 holds exactly. Norms, biases and sinks are far from their usual one or zero."""
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if "norm" in name and name.endswith("weight") or name.endswith(("layer_scalar", ".D")):
            tensor.uniform_(0.5, 1.5)
        elif "embed_tokens" in name:
            tensor.normal_(0, 0.5)
        elif name.endswith(("sinks", "A_log")):
            tensor.uniform_(-1, 2)
        elif tensor.ndim <= 1 or name.endswith("bias"):
            tensor.normal_(0, 0.3)
        else:
            # gpt-oss has its experts transposed, and its clamp must be reached.
            is_clamped = model.config.model_type == "gpt_oss" and "experts" in name
            gain = 4 if is_clamped and "gate_up" in name else 0.1 if is_clamped else 1
            tensor.normal_(0, gain * tensor.shape[-2 if is_clamped else -1] ** -0.5)
        tensor.copy_(tensor.bfloat16())


def random_tokens() -> Tensor:
    return torch.randint(3, VOCABULARY - 10, (1, TOKENS))


def last_logits(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    logits: Tensor = model(input_ids=tokens, use_cache=False).logits[0, -ROWS:]
    return logits


def changed(case: Case, model: PreTrainedModel, changes: Settings) -> PreTrainedModel:
    """The same weights under other settings."""
    other = new_model(case, changes)
    other.load_state_dict(model.state_dict(), strict=False)
    return other


def error(got: Tensor, want: Tensor) -> float:
    """The largest relative L2 error of a row."""
    return float(((got - want).norm(dim=-1) / want.norm(dim=-1)).max())


def edit_config(folder: Path, fields: Settings) -> None:
    """Sets fields of the language model's settings, and removes those that are `None`."""
    config = json.loads((folder / "config.json").read_text())
    text_config = config.get("text_config", config)
    for name, value in fields.items():
        text_config.pop(name, None)
        text_config.update({} if value is None else {name: value})
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")


def save_tensors(folder: Path, tensors: dict[str, Tensor]) -> None:
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")


def save(model: PreTrainedModel, folder: Path) -> dict[str, Tensor]:
    """Saves the language model in BF16, and returns its tensors under the names that they have in the file."""
    copy.deepcopy(model).bfloat16().save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: tensor for name, tensor in tensors.items() if "vis" not in name and "projector" not in name}
    save_tensors(folder, tensors)
    return tensors


def load(case: Case, folder: Path) -> PreTrainedModel:
    loader: Any = AutoModelForImageTextToText if case.wrapper else AutoModelForCausalLM
    return loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").float().eval()


def add_mtp_head(case: Case, model: PreTrainedModel, tokens: Tensor, folder: Path) -> Tensor:
    """Adds a head as one more layer, as DeepSeek and GLM publish theirs, and returns its last logits.

    transformers has no MTP head, so it runs there as a model of one layer, whose inputs are computed here.
    """
    head = new_model(case, {"num_hidden_layers": 1} | (case.mtp_layer or {}))
    randomise(head)
    head.lm_head = model.lm_head
    width = model.config.hidden_size
    enorm, hnorm = (torch.rand(2, width) + 0.5).bfloat16().float()
    eh_proj = (torch.randn(width, 2 * width) / width**0.5).bfloat16().float()
    sides = [(model.model.embed_tokens(tokens[:, 1:]), enorm), (model.model(tokens).last_hidden_state[:, :-1], hnorm)]
    joined = torch.cat([torch.rms_norm(x, [width], gain, model.config.rms_norm_eps) for x, gain in sides], dim=-1)
    logits: Tensor = head(inputs_embeds=joined @ eh_proj.T, use_cache=False).logits[0, -ROWS:]

    with tempfile.TemporaryDirectory() as scratch:
        saved = save(head, Path(scratch))
    own = {name.removeprefix("model.layers.0."): tensor for name, tensor in saved.items() if ".layers." in name}
    own |= {"enorm.weight": enorm, "hnorm.weight": hnorm, "eh_proj.weight": eh_proj}
    own |= {"shared_head.norm.weight": saved["model.norm.weight"]}
    layer = f"model.layers.{model.config.num_hidden_layers}"
    own = {f"{layer}.{name}": tensor.bfloat16() for name, tensor in own.items()}
    save_tensors(folder, load_file(folder / "model.safetensors") | own)
    edit_config(folder, {"num_nextn_predict_layers": 1})
    return logits


def write_expected(stem: Path, tokens: Tensor, logits: Tensor) -> None:
    stem.with_suffix(".tokens").write_text(" ".join(map(str, tokens[0].tolist())) + "\n")
    np.save(stem.with_suffix(".logits.npy"), logits.numpy())
