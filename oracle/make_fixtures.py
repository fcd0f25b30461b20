#!/usr/bin/env python3
"""Regenerates tests/fixtures: tiny random models with expected logits, and sample blocks of each weight format.

Each model is NAME.gguf or a folder NAME. NAME.tokens holds 96 ids, to be fed from position 0 with no BOS, and row t of
NAME.logits.npy holds the logits after token t, from transformers in float32. NAME.mtp.npy holds an MTP head's.
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.random import Generator

import gguf_file
import reference
import vocabulary
import weights
from packing import PACKINGS, UNSAMPLED, Array
from spec import Experts, KeyedScaling, Latents, Llama3Scaling, Rotation, Spec
from tensors import tensor_table

POSITIONS = 96  # more than one page of the cache
PROMPT = "<|im_start|>user\nIt's 42 trees, isn't it? 盆栽<|im_end|>\n<|im_start|>assistant\n<think>\n"
#: Tests allow int8 activations a median error of 0.04. A mistake must cost clearly more than that.
MISTAKE_FLOOR = 0.08
UNKNOWN_TO_LLAMA_CPP = ("pq2_0", "ptq1_0", "q2_0_legacy")

QWEN35 = Spec("qwen35", "f16", rope_base=1e7, head_dim=64, vocab=320, padding=7)
SMALL_BONSAI2 = replace(QWEN35, hidden=256, ffn=256, state=64)
# The real head widths. Three value heads to a key head, so that their reordering is not its own inverse.
BONSAI2 = replace(QWEN35, layers=3, hidden=256, ffn=384, head_dim=256, state=128, rotation=Rotation(128))
QWEN3 = Spec("qwen3", "bf16", hidden=128, ffn=384, head_dim=64, rope_base=1e6)
# Neither the vocabulary nor the keys fill whole panels of 16 outputs, and no width is a multiple of 128.
LLAMA = Spec("llama", "f16", hidden=96, ffn=160, heads=4, kv_heads=1, head_dim=24, eps=1e-5)
LLAMA3 = Spec("llama", "bf16", layers=1, ffn=32, eps=1e-5, rope_scaling=Llama3Scaling(8.0, 1.0, 4.0, 64))
# Rounding in front of a router or an indexer would flip near ties, so only the last layer's experts are quantised.
LAST_EXPERTS = (("blk.3.ffn_down_*", "q8_0"), ("blk.3.ffn_*", "q4_0"))
GLM = Spec("glm-dsa", "f16", LAST_EXPERTS, layers=4, kv_heads=1, head_dim=48, context=1 << 20, eps=1e-5, mtp=True)

MODELS = {
    "glm-dsa": replace(GLM, experts=Experts(6, 2, 32, dense_layers=1), latents=Latents(32, 64, 16, 16, 32, top_k=24)),
    "qwen35moe": replace(QWEN35, experts=Experts(8, 3, 32)),
    "bonsai2-pq2_0": replace(BONSAI2, packing="pq2_0"),
    "bonsai2-ptq1_0": replace(BONSAI2, packing="ptq1_0"),
    "bonsai2-q2_0": replace(SMALL_BONSAI2, packing="q2_0", rotation=Rotation(128)),
    "bonsai2-tied": replace(
        SMALL_BONSAI2, packing="ptq1_0", tied=True, state=32, value_heads=8, rotation=Rotation(256), sees_images=True
    ),
    "bonsai2-identity": replace(
        SMALL_BONSAI2, packing="q2_0", hidden=128, ffn=128, rotation=Rotation(64, signed=False, v_grouped=False)
    ),
    "bonsai2_5": replace(
        SMALL_BONSAI2,
        packing="q2_0",
        exceptions=(("blk.2.*", "q4_0"),),
        hidden=128,
        ffn=128,
        rotation=Rotation(128, controls="f32"),
        mtp=True,
    ),
    "qwen35-fused": replace(QWEN35, packing="q8_0", layers=3, recurrent=(False, True, True), fused=True, mtp=True),
    "qwen35-safetensors": replace(QWEN35, packing="bf16", shards=1, sees_images=True),
    "qwen3-q1_0": replace(QWEN3, packing="q1_0"),
    "qwen3-q2_0-legacy": replace(QWEN3, packing="q2_0_legacy", tied=True),
    "qwen3-sharded": replace(QWEN3, hidden=64, ffn=96, head_dim=32, tied=True, shards=3),
    "qwen3-yarn": replace(QWEN3, packing="q1_0", ffn=128, rope_base=1e3, rope_scaling=KeyedScaling("yarn", 8.0, 512)),
    "llama-linear-rope": Spec("llama", "q8_0", layers=1, rope_scaling=KeyedScaling("linear", 4.0, 1024)),
    "llama-f16": LLAMA,
    "llama-q8_0": replace(LLAMA, packing="q8_0", tied=True),
    "llama-q4_0": replace(LLAMA, packing="q4_0"),
    # Floats may be rotated too, and matrices that share an input need not all be.
    "llama-rotated": Spec(
        "llama", "f16", layers=1, rotation=Rotation(32, True, False, ("token_embd", "attn_k", "ffn_up"))
    ),
    "llama-biases": Spec("llama", "f16", hidden=40, ffn=72, head_dim=20, biases=True, shards=1),
    "llama3-rope": LLAMA3,
    "llama3-rope-safetensors": replace(LLAMA3, shards=1),
}


def errors(got: Array, want: Array) -> Array:
    """The relative L2 error at each position."""
    return np.asarray(np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1))


def mistakes(s: Spec) -> Iterator[tuple[str, Spec]]:
    """The models that an engine would run in place of `s`, if it overlooked one of its features."""
    if s.latents:
        yield "the indexer", replace(s, latents=s.latents._replace(top_k=POSITIONS))
    if s.rope_scaling:
        yield "RoPE scaling", replace(s, rope_scaling=None)
    if s.rotation:
        yield "the rotation", replace(s, rotation=None)
        yield "the sign mode", replace(s, rotation=replace(s.rotation, signed=not s.rotation.signed))
    if s.rotation and s.architecture == "qwen35":
        yield "the head order", replace(s, rotation=replace(s.rotation, v_grouped=not s.rotation.v_grouped))


def compare_with_llama_cpp(path: Path, s: Spec, tokens: list[int], want: Array) -> None:
    from llama_cpp import Llama  # only this check needs it, and it takes minutes to install

    model = Llama(str(path), n_ctx=256, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False)
    if model.tokenize(PROMPT.encode(), add_bos=False, special=True) != vocabulary.tokenizer(s).encode(PROMPT).ids:
        raise SystemExit(f"{path}: llama.cpp tokenises the prompt differently")
    model.eval(tokens)
    error = errors(model.scores[: len(tokens)], want)
    print(f"  llama.cpp's error: median {np.median(error):.1e}, largest {error.max():.1e}")
    if np.median(error) > 0.04 or error.max() > 0.15:
        raise SystemExit(f"{path}: llama.cpp disagrees with transformers")


def avoid_near_ties(rng: Generator, s: Spec, parameters: dict[str, Array], tokens: list[int]) -> None:
    """Replaces each token whose choice of experts or keys flips under noise somewhat above that of a 16-bit cache."""

    def shaken() -> dict[str, Array]:
        return {name: (x * rng.normal(1, 1e-3, x.shape)).astype(np.float32) for name, x in parameters.items()}

    exact, *others = (reference.model(s, each) for each in [parameters, *(shaken() for _ in range(12))])
    while True:
        want = reference.run(exact, tokens)
        flips = np.flatnonzero(np.max([errors(reference.run(other, tokens), want) for other in others], 0) > 0.015)
        if not len(flips):
            return
        tokens[flips[0]] = int(rng.integers(0, s.vocab - s.padding))


def make_model(stem: Path, s: Spec, check: bool) -> None:
    rng = np.random.default_rng(1)
    stored = {t: weights.draw(rng, s, t) for t in tensor_table(s)}
    tokens = vocabulary.tokenizer(s).encode(PROMPT).ids
    tokens += rng.integers(0, s.vocab - s.padding, POSITIONS - len(tokens)).tolist()

    parameters = weights.parameters(s, stored)
    if s.experts:
        avoid_near_ties(rng, s, parameters, tokens)
    if s.shards:
        parameters = reference.write_folder(stem, s, parameters)
    else:
        gguf_file.write(stem.with_suffix(".gguf"), s, stored)
    want = reference.logits(s, parameters, tokens)
    stem.with_suffix(".tokens").write_text(" ".join(map(str, tokens)) + "\n")
    np.save(stem.with_suffix(".logits.npy"), want)
    if s.mtp:
        np.save(stem.with_suffix(".mtp.npy"), reference.Draft(s, stored).logits(reference.model(s, parameters), tokens))

    print(f"{stem.name}: {len(set(want.argmax(1)))} distinct best tokens", flush=True)
    for feature, misread in mistakes(s):
        error = np.median(errors(reference.logits(misread, weights.parameters(misread, stored), tokens), want))
        print(f"  overlooking {feature} costs {error:.2f}")
        if error < MISTAKE_FLOOR:
            raise SystemExit(f"{stem.name} would not reveal an engine that overlooks {feature}")
    if check and not s.shards and s.packing not in UNKNOWN_TO_LLAMA_CPP:
        compare_with_llama_cpp(stem.with_suffix(".gguf"), s, tokens, want)


def make_blocks(path: Path) -> None:
    """One line for each format: its name, a few blocks in hexadecimal, and their values."""
    with path.open("w") as file:
        for name, packing in PACKINGS.items():
            if name in UNSAMPLED:
                continue
            count = 8 if packing.unit_weights == 1 else 2
            data, values = packing.draw(np.random.default_rng(1), count, 1.0)
            print(
                json.dumps({"format": name, "bytes": data.tobytes().hex(), "values": values.ravel().tolist()}),
                file=file,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS), metavar="NAME")
    parser.add_argument("--out", type=Path, default=Path(__file__).resolve().parents[1] / "tests" / "fixtures")
    parser.add_argument("--check", action="store_true", help="also run llama.cpp on the files that it can read")
    args = parser.parse_args()
    (args.out / "models").mkdir(parents=True, exist_ok=True)
    make_blocks(args.out / "blocks.jsonl")
    for name in args.only:
        make_model(args.out / "models" / name, MODELS[name], args.check)


if __name__ == "__main__":
    main()
