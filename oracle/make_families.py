#!/usr/bin/env python3
"""Regenerates the fixtures of the families in `families/`, in the form that `make_fixtures.py` describes."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator

import gguf_file
import vocabulary
import weights
from families.base import Family
from families.deepseek4 import DeepSeek4
from families.gemma4 import Gemma4
from families.glm5next import Glm5Next
from families.nemotron import Nemotron
from families.qwen4exp import Qwen4Exp
from family_reference import Reference
from make_fixtures import POSITIONS, PROMPT, errors
from packing import Array, Stored
from spec import Experts

#: A mistake must cost this much at some position. Tests in float32 allow 1e-4.
MISTAKE_FLOOR = 0.05
STOP_POSITION = 50  # holds an end of turn, at which n-grams restart


def quantised(s: Family, *first: tuple[str, str]) -> Family:
    """Rounding in front of a router or an indexer would flip near ties, so only what comes after the last is Q8_0."""
    late = ("token_embd.*", "output.*", f"blk.{s.layers - 1}.ffn_*_exps.*", f"blk.{s.layers}.*")
    return replace(s, exceptions=(*first, *((pattern, "q8_0") for pattern in late)))


MODELS = {
    "deepseek4": quantised(
        DeepSeek4(experts=Experts(5, 2, 32), mtp=True), ("*hc_*", "f32"), ("blk.[23].*_exps.*", "mxfp4")
    ),
    "glm5next": quantised(
        Glm5Next(experts=Experts(6, 2, 32, dense_layers=1), unsloth=True, mtp=True, padding=3, sees_images=True)
    ),
    "qwen4exp": quantised(
        Qwen4Exp(vocab=320, padding=7, ffn=32, value_heads=4, experts=Experts(4, 2, 32), mtp=True, sees_images=True),
        ("per_layer_*", "iq4_nl"),
    ),
    "nemotron_h_moe": quantised(Nemotron(experts=Experts(5, 2, 32), mtp=True)),
    "gemma4": quantised(Gemma4(experts=Experts(4, 2, 32))),
}
LENGTHS = {"deepseek4": 264}  # two rows of ratio 128, since the first is not turned
#: The error that is allowed to llama.cpp in float32. It looks GELU up in a 16-bit table.
TOLERANCES = {"gemma4": 3e-3}


def choose_tokens(rng: Generator, reference: Reference, count: int) -> Array:
    """The prompt and random tokens, redrawn from left to right wherever a choice of experts or keys is nearly tied."""
    s = reference.spec
    tokenizer, trials, lookahead = vocabulary.tokenizer(s), 6, 6
    prompt, stop = tokenizer.encode(PROMPT).ids, tokenizer.token_to_id(vocabulary.EOS)
    tokens = np.concatenate([prompt, rng.integers(0, s.vocab - s.padding, count - len(prompt))])
    clear = failures = 0
    while clear < count:
        start = max(clear - failures // 3, 0)  # out of a dead end, by redrawing earlier tokens too
        sequences = np.tile(tokens, (trials, 1))
        sequences[1:, start : clear + 1] = rng.integers(0, s.vocab - s.padding, (trials - 1, clear + 1 - start))
        sequences[:, STOP_POSITION] = stop
        lengths = reference.clear_lengths(sequences[:, : clear + lookahead])
        failures = 0 if lengths.max() > clear else failures + 1
        tokens, clear = sequences[lengths.argmax()], int(lengths.max())
    return tokens


def write(path: Path, s: Family, data: dict[str, Array]) -> None:
    table = s.table()
    gguf_file.stream(path, s, table, ([data[t.name]] for t in table))


def compare_with_llama_cpp(name: str, s: Family, stored: dict[str, Stored], tokens: Array) -> None:
    """Runs llama.cpp on a copy in float32, which must agree closely, and on the file's own types."""
    import llama_peer  # only this check needs llama.cpp, which takes minutes to install

    reference = Reference(s, stored)
    if isinstance(s, Nemotron):
        reference.centre_last_draft_norm()
    if isinstance(s, Glm5Next):
        s = replace(s, unsloth=False)
    for precise in (True, False):
        with tempfile.TemporaryDirectory() as folder:
            path, copy = Path(folder) / "model.gguf", replace(s, packing="f32", exceptions=()) if precise else s
            write(path, copy, {key: each.values if precise else each.data for key, each in stored.items()})
            results = llama_peer.logits(path, tokens, precise, s.mtp)
        for part, got, want in zip(("trunk", "draft"), results, reference.logits(tokens), strict=False):
            error, how = errors(got, want), "in float32" if precise else "as stored"
            print(f"  llama.cpp's {part} {how}: median {np.median(error):.1e}, largest {error.max():.1e}")
            if not (error.max() <= TOLERANCES.get(name, 1e-4) if precise else np.median(error) <= 0.04):
                raise SystemExit(f"{name}: llama.cpp disagrees with transformers")


def make_model(stem: Path, s: Family, check: bool) -> None:
    rng = np.random.default_rng(1)
    stored = {t.name: weights.draw(rng, s, t) for t in s.table()}
    reference = Reference(s, stored)
    tokens = choose_tokens(rng, reference, LENGTHS.get(stem.name, POSITIONS))
    want = reference.logits(tokens)

    write(stem.with_suffix(".gguf"), s, {name: each.data for name, each in stored.items()})
    stem.with_suffix(".tokens").write_text(" ".join(map(str, tokens)) + "\n")
    for suffix, logits in zip((".logits.npy", ".mtp.npy"), want, strict=False):
        np.save(stem.with_suffix(suffix), logits)

    print(f"{stem.name}: {len(set(want[0].argmax(1)))} distinct best tokens", flush=True)
    for feature, misread in s.mistakes().items():
        error = errors(Reference(misread, stored).logits(tokens)[0], want[0])
        print(f"  a mistake in {feature} costs {np.median(error):.2f}, at most {error.max():.2f}")
        if error.max() < MISTAKE_FLOOR:
            raise SystemExit(f"{stem.name} would not reveal a mistake in {feature}")
    if check:
        compare_with_llama_cpp(stem.name, s, stored, tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS), metavar="NAME")
    parser.add_argument("--out", type=Path, default=Path(__file__).resolve().parents[1] / "tests/fixtures/models")
    parser.add_argument("--check", action="store_true", help="also run llama.cpp")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)  # so that the last bits do not depend on the number of cores
    for name in args.only:
        make_model(args.out / name, MODELS[name], args.check)


if __name__ == "__main__":
    main()
