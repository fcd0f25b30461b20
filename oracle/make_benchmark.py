#!/usr/bin/env python3
"""Writes PREFIX-FORMAT.gguf with the real tensor table of a published model, and random weights.

27b       Ternary Bonsai 2, of 6 to 7.6 GB. Its three formats get the same weights, so their logits can be compared.
glm-5.2   As UD-IQ2_XXS, of 238 GB. With --layers it has one dense layer and no MTP head: 4 layers take 10.6 GB.
glm-small Its types, attention and top-k, with a narrow residual and 8 experts, for comparing long prompts' logits.
llama-8b  Llama 3 8B, with the types of Q4_K_M and the context of Llama 3.1. `--formats bf16` has only that type.

For these, --layers also leaves out any MTP head. The count given keeps about the real proportions of kinds:

deepseek-v4-flash       MXFP4 experts, Q8_0 otherwise. 2 layers, of ratios 4 and 128, take 8.3 GB.
glm-5.3-flash           Like UD-Q2_K_XL. 4 layers, the first dense, take 8.4 GB.
qwen3.8-flash-next      Like UD-IQ4_XS. 4 layers, and an n-gram table cut to 2 GB, take 8.4 GB.
nemotron-3.5-lightning  Like Q4_K_M. 9 layers take 4.8 GB.
gemma-4-26b             Like Q4_K_M. 6 layers take 3.9 GB.
gpt-oss-20b             MXFP4 experts, Q8_0 otherwise. 6 layers take 4.0 GB.
qwen3-30b-a3b           Like Q4_K_M. 8 layers take 3.5 GB.
gemma-3-12b             Like Q4_K_M. 12 layers take 2.5 GB.
"""

import argparse
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT
from numpy.random import Generator

import gguf_file
import weights
from families.base import Family
from families.published import PUBLISHED
from packing import PACKINGS, Array
from spec import Experts, Latents, Rotation, Spec, Tensor
from tensors import tensor_table

FORMATS = ["pq2_0", "ptq1_0", "q2_0"]
GLM_TYPES = (
    ("blk.8.ffn_down_shexp*", "q8_0"),
    ("blk.8.ffn_down_exps*", "iq4_xs"),
    ("blk.8.*_exps*", "iq2_s"),
    *((f"blk.8.{kind}.*", "q6_k") for kind in ("attn_q_a", "attn_output", "*_shexp")),
    ("blk.7[567].ffn_down_exps*", "iq4_xs"),
    ("blk.78.ffn_down_exps*", "q3_k"),
    ("blk.78.*_exps*", "q2_k"),
    ("*.ffn_down_exps*", "iq3_xxs"),
    ("*_exps*", "iq2_xxs"),
    ("*.ffn_down*", "q6_k"),
    *((pattern, "q5_k") for pattern in ("*.ffn_*", "*.attn_q_a.*", "*.attn_output.*")),
    ("blk.*", "q8_0"),
    ("*", "q4_k"),
)
LLAMA_TYPES = tuple((pattern, "q6_k") for pattern in ("output.*", "blk.*[02468].attn_v.*", "blk.*[02468].ffn_down.*"))
SHAPES: dict[str, Spec] = {
    **PUBLISHED,
    "glm-5.2": Spec(
        "glm-dsa",
        "iq2_xxs",
        GLM_TYPES,
        layers=78,
        hidden=6144,
        ffn=12288,
        heads=64,
        kv_heads=1,
        head_dim=256,
        vocab=154880,
        context=1 << 20,
        eps=1e-5,
        rope_base=8e6,
        experts=Experts(256, 8, 2048, dense_layers=3),
        latents=Latents(2048, 512, 64, 32, 128, top_k=2048),
        mtp=True,
    ),
    "llama-8b": Spec(
        "llama",
        "q4_k",
        LLAMA_TYPES,
        layers=32,
        hidden=4096,
        ffn=14336,
        heads=32,
        kv_heads=8,
        head_dim=128,
        vocab=128256,
        context=131072,
    ),
    "27b": Spec(
        "qwen35",
        "pq2_0",
        layers=64,
        hidden=5120,
        ffn=17408,
        heads=24,
        kv_heads=4,
        head_dim=256,
        vocab=248320,
        padding=271,
        context=262144,
        rope_base=1e7,
        rotation=Rotation(1024),
        interval=4,
        key_heads=16,
        value_heads=48,
        state=128,
    ),
}
SHAPES["glm-small"] = replace(
    SHAPES["glm-5.2"], layers=4, hidden=1024, ffn=2048, heads=8, vocab=4096, experts=Experts(8, 2, 512, 1), mtp=False
)


def pieces(rng: Generator, s: Spec, t: Tensor) -> Iterator[Array]:
    """A tensor's bytes, a few megabytes at a time. Picking groups from a pool is far quicker than packing each."""
    if t.role != "matrix":
        yield weights.draw(rng, s, t).data
        return
    packing, step = PACKINGS[t.packing(s)], 1 << 17
    pool = packing.draw(rng, 4096, t.gain / math.sqrt(t.shape[-1])).data
    # A float is a unit of its own, which is too little to pick at a time.
    units = math.gcd(t.shape[-1], 64) if packing.unit_weights == 1 else 1
    if units > 1:
        pool = pool[rng.integers(0, len(pool), (len(pool), units))].reshape(len(pool), -1)
    count = math.prod(t.shape) // (packing.unit_weights * units)
    for done in range(0, count, step):
        yield pool.take(rng.integers(0, len(pool), min(step, count - done)), axis=0)


def table_of(s: Spec) -> list[Tensor]:
    return s.table() if isinstance(s, Family) else tensor_table(s)


def shortened(s: Spec, layers: int) -> Spec:
    if isinstance(s, Family):
        return s.shortened(layers)
    return replace(s, layers=layers, experts=s.experts and s.experts._replace(dense_layers=1), mtp=False)


def write(path: Path, s: Spec) -> None:
    rng, table = np.random.default_rng(1), table_of(s)
    gguf_file.stream(path, s, table, (pieces(rng, s, t) for t in table))


def write_hollow(path: Path, s: Spec) -> None:
    table = table_of(s)
    gguf_file.stream(path, s, table, [])
    padded = (math.ceil(gguf_file.byte_count(s, t) / GGUF_DEFAULT_ALIGNMENT) * GGUF_DEFAULT_ALIGNMENT for t in table)
    os.truncate(path, path.stat().st_size + sum(padded))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, metavar="PREFIX")
    parser.add_argument("--shape", choices=SHAPES, default="27b")
    parser.add_argument("--layers", type=int, help="fewer layers than the real model has, for quick runs")
    parser.add_argument("--formats", nargs="+", choices=PACKINGS, metavar="FORMAT", help="of all matrices")
    parser.add_argument("--hollow", action="store_true", help="a sparse file with no weights, which is enough for dump")
    args = parser.parse_args()
    shape = SHAPES[args.shape]
    args.out.parent.mkdir(parents=True, exist_ok=True)
    if args.layers:
        shape = shortened(shape, args.layers)
    for name in args.formats or (FORMATS if shape.rotation else [shape.packing]):
        spec = shape if name == shape.packing else replace(shape, packing=name, exceptions=())
        (write_hollow if args.hollow else write)(Path(f"{args.out}-{name}.gguf"), spec)


if __name__ == "__main__":
    main()
