#!/usr/bin/env python3
"""Regenerates tests/fixtures/drafters, with expected values from z-lab's `dflash` package.

NAME.gguf, or the folder NAME, drafts for the fixture model NAME. A line of NAME.drafts is the position of an anchor
among that model's tokens, and the greedy draft from there. NAME.logits.npy has each line's logits, before any selector.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import transformers
from dflash import model as authors
from safetensors.torch import save_file

import fixture_models
import parts
import reference
from families.base import Settings
from spec import Spec

SIZES = {"num_hidden_layers": 2, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
SHARED: Settings = SIZES | {"head_dim": 16, "rms_norm_eps": 1e-6, "use_sliding_window": True, "sliding_window": 20}
DFLASH2 = {"block_size": 8, "conv_kernel_size": 2, "conv_group_size": 32, "selector_rank": 32, "selector_top_k": 6}
#: The first drafter is for a rotated model. The second leaves out `is_causal`, so its sliding layer is causal.
DRAFTERS: dict[str, Settings] = {
    "bonsai2-tied": {"is_causal": False, "layer_types": ["sliding_attention"] * 2, "dflash_config": DFLASH2},
    "llama-q4_0": {
        "layer_types": ["sliding_attention", "full_attention"],
        "block_size": 16,
        "dflash_config": {"output_multiplier": 0.8, "final_logit_softcapping": 6.0, "input_embedding_scale": 2.0},
    },
}
#: Prompt lengths. With the first, a block has almost no context, and with the second, it crosses into a new page.
ANCHORS = [1, 60]
NAMES = {
    "hidden_norm": "enc.output_NORM",
    "input_layernorm": "attn_NORM",
    "post_attention_layernorm": "ffn_NORM",
    "self_attn.o_proj": "attn_output",
    "self_attn.": "attn_",
    "attention_conv.": "attn_conv_",
    "mlp_conv.": "ffn_conv_",
    "mlp.": "ffn_",
    "_proj.": ".",
    "kernel_projection": "proj",
    "base_kernel": "base",
    "layers.": "blk.",
    "candidate_selector.": "selector_",
    "_projection": "",
    "_codebook": "",
    "NORM": "norm",
}


def write_gguf(path: Path, config: Settings, drawn: parts.Drawn) -> None:
    own = config["dflash_config"]
    keys = {
        "block_count": config["num_hidden_layers"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "attention.causal": config["is_causal"],
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config["layer_types"]],
        "rope.freq_base": config["rope_parameters"]["rope_theta"],
        "target_layers": [layer + 1 for layer in own["target_layer_ids"]],
        **{key: own[key] for key in DFLASH2},
    }
    tensors = {parts.renamed(name, NAMES): each for name, each in drawn.items()}
    tensors["output_norm.weight"] = tensors.pop("norm.weight")
    parts.write_gguf(
        path, "dflash", {"dflash": keys, "tokenizer.ggml": {"mask_token_id": own["mask_token_id"]}}, tensors
    )


def full_config(s: Spec, own: Settings) -> Settings:
    borrowed = {"hidden_size": s.hidden, "vocab_size": s.vocab, "num_target_layers": s.layers}
    inner = own["dflash_config"] | {"mask_token_id": 7, "target_layer_ids": [1, 0]}
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e3}}
    return {"model_type": "qwen3"} | SHARED | borrowed | own | rope | {"dflash_config": inner}


def small_packing(name: str, shape: tuple[int, ...]) -> str:
    return "f32" if len(shape) != 2 else "q2_0" if name == "fc.weight" else "q4_0"


def make_drafter(stem: Path, own: Settings) -> None:
    s, target = fixture_models.rebuild(stem.name)
    config, selects = full_config(s, own), "selector_rank" in own["dflash_config"]
    kind = authors.DFlash2DraftModel if selects else authors.DFlashDraftModel
    drafter, gains = kind(transformers.Qwen3Config(**config)).eval(), {"base_kernel": 12.0, "codebook": 3.0}
    drawn = parts.randomise(np.random.default_rng(1), drafter, small_packing if selects else lambda *_: "bf16", gains)
    if selects:
        write_gguf(stem.with_suffix(".gguf"), config, drawn)
    else:
        stem.mkdir(exist_ok=True)
        save_file({name: x.bfloat16() for name, x in drafter.state_dict().items()}, stem / "model.safetensors")
        reference.write_json(stem / "config.json", {"architectures": [kind.__name__]} | config)

    tokens = [int(word) for word in (stem.parent.parent / "models" / f"{stem.name}.tokens").read_text().split()]
    residuals, logits, drafts = [], [], []
    for layer in target.model.layers:
        layer.register_forward_hook(lambda _, __, output: residuals.append(output))
    target(torch.tensor([tokens]), use_cache=False)
    taps = torch.cat([residuals[layer] for layer in drafter.target_layer_ids], -1)
    for p in ANCHORS:
        block = torch.tensor([[tokens[p]] + [drafter.mask_token_id] * (drafter.block_size - 1)])
        embedded = target.get_input_embeddings()(block) * own["dflash_config"].get("input_embedding_scale", 1.0)
        positions = torch.arange(p + drafter.block_size)[None]
        hidden = drafter(position_ids=positions, noise_embedding=embedded, target_hidden=taps[:, :p])[:, 1:]
        logits.append(drafter.compute_logits(hidden, target.lm_head))
        drafts.append(drafter.propose(hidden, block[:, 0], target.lm_head, 0)[0] if selects else logits[-1].argmax(-1))
    np.save(stem.with_suffix(".logits.npy"), torch.cat(logits).numpy())
    np.savetxt(stem.with_suffix(".drafts"), np.column_stack([ANCHORS, torch.cat(drafts)]), "%d")
    print(f"{stem.name}: {(torch.cat(drafts) != torch.cat(logits).argmax(-1)).sum()} drafts are not their slot's best")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path(__file__).resolve().parents[1] / "tests/fixtures/drafters")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    for name, own in DRAFTERS.items():
        make_drafter(args.out / name, own)


if __name__ == "__main__":
    main()
