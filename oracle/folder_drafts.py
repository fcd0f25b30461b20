"""MTP heads for `make_folders.py`. transformers has none, so each is saved as a model, and renamed."""

import re
import tempfile

import numpy as np
import torch
from safetensors.torch import load_file

import fixture_models
import reference
from families.base import Family
from family_reference import Reference
from packing import Array, Stored
from spec import Spec, Tensor

LAST = "{prefix}layers.{layers}."
GLM = {r"layers\.0\.": LAST, "norm": LAST + "shared_head.norm", "(.norm|eh_proj)": LAST + r"\1"}
QWEN = {r"layers\.": "mtp.layers.", "enorm": "mtp.pre_fc_norm_embedding", "hnorm": "mtp.pre_fc_norm_hidden"}
#: The prefixes of the tensors that are kept, after the decoder's, and the prefixes that publishers give them.
NAMES = {
    "glm_moe_dsa": GLM,
    "glm5_next": GLM,
    "deepseek_v4": {r"layers\.0\.": "mtp.0.", "(hc_head|.?norm|[eh]_proj)": r"mtp.0.\1"},
    "nemotron_h": {
        r"layers\.": "mtp.layers.",
        "norm_f": "mtp.layers.1.final_layernorm",
        "(.norm|eh_proj)": r"mtp.layers.0.\1",
    },
    "qwen3_5_moe": QWEN | {"norm": "mtp.norm", "eh_proj": "mtp.fc"},
    "qwen4_exp": QWEN | {"(hyper_conn)": r"mtp.\1", "e_proj": "mtp.fc_embedding", "h_proj": "mtp.fc_hidden"},
}


def make(
    model_type: str, s: Spec, trunk: torch.nn.Module, tokens: list[int], stored: dict[Tensor, Stored] | None = None
) -> tuple[dict[str, torch.Tensor], Array]:
    """The MTP head's tensors, and its logits when it follows the model `trunk`. `stored` replaces the usual weights."""
    stored = stored or fixture_models.draw_weights(s)
    if isinstance(s, Family):
        both = Reference(s, {t.name: each for t, each in stored.items()})
        both.trunk, model, inputs = trunk, both.draft, both.inputs
    else:
        draft = reference.Draft(s, stored)
        model, inputs = draft.model, draft.inputs
    for name, values in model.state_dict().items():
        # DeepSeek's MTP head merges its streams with weights of its own.
        values.copy_((values.flip(0) if "hc_head" in name else values).bfloat16())
    logits = both.logits(np.array(tokens))[1] if isinstance(s, Family) else draft.logits(trunk, tokens)

    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(scratch)
        saved = {name: each.bfloat16() for name, each in load_file(f"{scratch}/model.safetensors").items()}
    return renamed(model_type, s, saved, published_inputs(model_type, inputs)), logits


def published_inputs(model_type: str, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The MTP head's input weights, with the projection fused and in halves. Qwen stores each norm weight less one."""
    norms = {name: inputs[name] - float(model_type.startswith("qwen")) for name in ("enorm", "hnorm")}
    whole = inputs["eh_proj"].half()
    of_token, of_hidden = (half.contiguous() for half in whole.chunk(2, dim=1))
    return norms | {"eh_proj": whole, "e_proj": of_token, "h_proj": of_hidden}


def renamed(
    model_type: str, s: Spec, saved: dict[str, torch.Tensor], inputs: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    prefix = next(name for name in saved if "layers." in name).partition("layers.")[0]
    named = {name.removeprefix(prefix): each for name, each in saved.items()}
    named |= {f"{name}.weight": each for name, each in inputs.items()}
    return {
        re.sub(start, own.format(prefix=prefix, layers=s.layers), name, count=1): each
        for name, each in named.items()
        for start, own in NAMES[model_type].items()
        if re.match(start, name)
    }
