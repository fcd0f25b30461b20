"""Random weights in each storage format, as bytes for a file and as the values that those bytes stand for.

The values never come from decoding our own bytes: they are either what was packed, or what the `gguf` package decodes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

Array = NDArray[Any]
GROUP = 128  # weights that share a scale in the Bonsai formats


class Stored(NamedTuple):
    """Random weights, with a row for each unit of their packing."""

    data: Array  # bytes
    values: Array  # float32


class Packing(NamedTuple):
    type_id: int  # ggml's
    file_type: int  # `general.file_type`
    unit_weights: int  # a unit is a block, or for Q2_0 the two blocks that hold one group
    unit_bytes: int
    draw: Callable[[Generator, int, float], Stored]  # a number of units, with a given root mean square


def two_bit(digits: Array, scales: Array) -> Array:
    codes = digits.reshape(len(digits), -1, 4) @ np.array([1, 4, 16, 64])
    return np.hstack([scales.view(np.uint8), codes.astype(np.uint8)])


def two_bit_halves(digits: Array, scales: Array) -> Array:
    return np.hstack([two_bit(half, scales) for half in np.hsplit(digits, 2)])


def base_three(digits: Array, scales: Array) -> Array:
    def run(digits: Array, width: int) -> Array:
        """Byte m holds digits m, m + width, ... as a base-3 fraction of 256, rounded up."""
        planes = digits.reshape(len(digits), -1, width)
        number = np.einsum("bnm,n->bm", planes, np.array([81, 27, 9, 3, 1])[: planes.shape[1]])
        return np.asarray((number * 256 + 242) // 243, np.uint8)

    return np.hstack([*map(run, np.hsplit(digits, [80, 120]), [16, 8, 2]), scales.view(np.uint8)])


def draw_scales(rng: Generator, count: int, rms: float) -> Array:
    return (rms * rng.lognormal(-0.09, 0.3, (count, 1))).astype(np.float16)


def draw_ternary(
    pack: Callable[[Array, Array], Array], rng: Generator, count: int, rms: float, code_3: float = 0.0
) -> Stored:
    """Generators in the same state give the same weights whatever `pack` is. `code_3` is the share that are +2."""
    scales = draw_scales(rng, count, rms * 1.5**0.5)
    digits = rng.integers(0, 3, (count, GROUP), np.uint8)
    if code_3:
        digits[rng.random(digits.shape) < code_3] = 3
    return Stored(pack(digits, scales), (digits.astype(np.float32) - 1) * scales)


def draw_binary(rng: Generator, count: int, rms: float) -> Stored:
    scales, bits = draw_scales(rng, count, rms), rng.integers(0, 2, (count, GROUP), np.uint8)
    data = np.hstack([scales.view(np.uint8), np.packbits(bits, axis=1, bitorder="little")])
    return Stored(data, (2 * bits.astype(np.float32) - 1) * scales)


def quantized(values: Array, kind: gguf.GGMLQuantizationType) -> Stored:
    data = np.ascontiguousarray(gguf.quantize(values.astype(np.float32), kind)).view(np.uint8)
    return Stored(data, gguf.dequantize(data, kind))


def from_gguf(name: str, file_type: int) -> Packing:
    kind = gguf.GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]

    def draw(rng: Generator, count: int, rms: float) -> Stored:
        return quantized(rng.normal(0, rms, (count, weights)), kind)

    return Packing(int(kind), file_type, weights, size, draw)


def random_blocks(name: str, scale_at: int, has_minimum: bool = False) -> Packing:
    """A type that the `gguf` package can only decode: random bytes, but for the F16 scale and the minimum after it."""
    kind = gguf.GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]

    def draw(rng: Generator, count: int, rms: float) -> Stored:
        data = rng.integers(0, 256, (count, size), np.uint8)

        def values_with(scales: Array) -> Array:
            fields = np.ascontiguousarray(scales[:, : 1 + has_minimum], np.float16).view(np.uint8)
            data[:, scale_at : scale_at + fields.shape[1]] = fields
            return gguf.dequantize(data, kind)

        scales = np.tile([1.0, 0.0], (count, 1))
        if has_minimum:  # centres the block
            scales[:, 1] = -values_with(scales).mean(1) / values_with(scales[:, ::-1]).mean(1)
        return Stored(data, values_with(scales * rms / values_with(scales).std(1, keepdims=True)))

    return Packing(int(kind), int(gguf.LlamaFileType.GUESSED), weights, size, draw)


def draw_iq1_m(rng: Generator, count: int, rms: float) -> Stored:
    """Random bytes, but for the F16 scale, whose nibbles are the top ones of the last four halfwords."""
    data = rng.integers(0, 256, (count, 56), np.uint8)
    typical_level = 7.5
    scale = np.float16(rms / typical_level).view(np.uint16)
    data[:, 49::2] = data[:, 49::2] & 0x0F | (scale >> np.arange(0, 16, 4) & 0x0F) << 4
    return Stored(data, gguf.dequantize(data, gguf.GGMLQuantizationType.IQ1_M))


def draw_nvfp4(rng: Generator, count: int, rms: float) -> Stored:
    """Random codes, behind four scales. E4M3's subnormals, in steps of 2⁻⁹, are the size that a layer needs."""
    data = rng.integers(0, 256, (count, 36), np.uint8)
    typical_level = 2.9
    data[:, :4] = np.clip(round(512 * rms / typical_level), 1, 15)
    return Stored(data, gguf.dequantize(data, gguf.GGMLQuantizationType.NVFP4))


def draw_nothing(rng: Generator, count: int, rms: float) -> Stored:
    raise NotImplementedError("integers are indices, which have no root mean square")


#: `blocks.jsonl` leaves these out. The quantised ones have their known answers in `ggml-blocks.jsonl`.
UNSAMPLED = {
    "q2_k": random_blocks("Q2_K", 80, has_minimum=True),
    "q3_k": random_blocks("Q3_K", 108),
    "q4_k": random_blocks("Q4_K", 0, has_minimum=True),
    "q5_k": random_blocks("Q5_K", 0, has_minimum=True),
    "q6_k": random_blocks("Q6_K", 208),
    **{f"iq{name}": random_blocks(f"IQ{name.upper()}", 0) for name in ("2_xxs", "2_xs", "2_s", "3_xxs", "3_s")},
    "iq4_xs": random_blocks("IQ4_XS", 0),
    "iq4_nl": random_blocks("IQ4_NL", 0),
    "iq1_m": Packing(int(gguf.GGMLQuantizationType.IQ1_M), 31, 256, 56, draw_iq1_m),
    "nvfp4": Packing(int(gguf.GGMLQuantizationType.NVFP4), 39, 64, 36, draw_nvfp4),
    "iq1_s": random_blocks("IQ1_S", 0),
    "q4_1": from_gguf("Q4_1", 3),
    "q5_0": from_gguf("Q5_0", 8),
    "q5_1": from_gguf("Q5_1", 9),
    "tq1_0": from_gguf("TQ1_0", 36),
    "tq2_0": from_gguf("TQ2_0", 37),
    "mxfp4": from_gguf("MXFP4", 38),
    "i32": Packing(int(gguf.GGMLQuantizationType.I32), 0, 1, 4, draw_nothing),
}
PACKINGS = {
    **UNSAMPLED,
    "f32": from_gguf("F32", 0),
    "f16": from_gguf("F16", 1),
    "bf16": from_gguf("BF16", 32),
    "q8_0": from_gguf("Q8_0", 7),
    "q4_0": from_gguf("Q4_0", 2),
    "pq2_0": Packing(142, 141, GROUP, 34, partial(draw_ternary, two_bit)),
    "ptq1_0": Packing(143, 143, GROUP, 28, partial(draw_ternary, base_three)),
    "q2_0": Packing(42, 41, GROUP, 36, partial(draw_ternary, two_bit_halves)),
    "q2_0_legacy": Packing(42, 41, GROUP, 34, partial(draw_ternary, two_bit, code_3=0.02)),
    "q1_0": Packing(41, 40, GROUP, 18, draw_binary),
}
