#!/usr/bin/env python3
"""Writes the IQ codebooks and the known answers of ggml's block formats, both from the `gguf` package.

`gguf` is part of llama.cpp, by the ggml authors, under the MIT licence.
"""

import json
from pathlib import Path

import gguf
import numpy as np
from gguf import quants
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parent.parent
CODEBOOKS = ["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
FORMATS = [
    *["Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "TQ1_0", "TQ2_0", "MXFP4", "NVFP4"],
    *["IQ1_M", "IQ4_NL", "IQ4_XS", *CODEBOOKS],
]
HEADER = """\
//! The points of the IQ codebooks. Written by `oracle/make_formats.py`; do not edit.
//!
//! The data is from the `gguf` package of llama.cpp: copyright the ggml authors, MIT licence. A point is four hex
//! digits. They hold an index into the levels for each coordinate, in fields of equal width, the first one lowest.
"""
POINTS_PER_LINE = 28
SAMPLE_WEIGHTS = 512


def codebook(name: str) -> str:
    """Rust constants for the levels and the points of one codebook."""
    kind = getattr(quants, name)
    kind.init_grid()
    levels, points = list(kind.grid_map), kind.grid.reshape(kind.grid_shape)
    bits = 16 // points.shape[1]
    words = [f"{sum(levels.index(x) << bits * at for at, x in enumerate(point)):04x}" for point in points]
    lines = ["".join(words[at : at + POINTS_PER_LINE]) for at in range(0, len(words), POINTS_PER_LINE)]
    digits = "".join(f"\\\n    {line}" for line in lines)
    return f'\npub(super) const {name}_LEVELS: &[i8] = &{levels};\npub(super) const {name}: &[u8] = b"{digits}";\n'


def sample(name: str) -> dict[str, object]:
    """Blocks of random bytes whose values are finite, and those values."""
    kind = gguf.GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks: NDArray[np.uint8] = np.random.default_rng(int(kind)).integers(0, 256, (64, size), np.uint8)
    if name == "MXFP4":
        blocks[:2, 0] = [0, 1]  # the subnormal scales
    if name == "NVFP4":
        blocks[0, :4] = [0, 3, 0x7E, 0x7F]  # zero, a subnormal, the largest scale and NaN
        blocks[:, :4] &= 0x7F  # the scales have no sign
    with np.errstate(all="ignore"):
        blocks = blocks[np.isfinite(gguf.dequantize(blocks, kind)).all(1)][: SAMPLE_WEIGHTS // weights]
    values = [float(str(value)) for value in gguf.dequantize(blocks, kind).astype(np.float32).ravel()]
    return {"format": name.lower(), "bytes": blocks.tobytes().hex(), "values": values}


def main() -> None:
    (ROOT / "formats/src/format/codebook_data.rs").write_text(HEADER + "".join(map(codebook, CODEBOOKS)))
    lines = [json.dumps(sample(name), separators=(",", ":")) + "\n" for name in FORMATS]
    (ROOT / "tests/fixtures/ggml-blocks.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
