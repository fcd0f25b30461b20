"""Random EXL3 layers, and the matrices that they stand for. EXL3 itself needs a GPU, so they are decoded here."""

import numpy as np
import torch
from numpy.random import Generator

from packing import Array
from weights import hadamard

BLOCK = 128
HASHES = {"3inst": (89226354, 64248484), "mcg": (0xCBAC1FED, 0), "mul1": (0x83DCD12D, 0)}


def values(trellis: Array, codebook: str) -> Array:
    """Decodes a trellis into its matrix of `[inputs, outputs]`."""
    bits = np.unpackbits(trellis.view("<u4").astype(">u4").view(np.uint8), axis=-1)
    ends = np.arange(1, 257) * bits.shape[-1] // 256
    states = bits.take(ends[:, None] - np.arange(1, 17), axis=-1, mode="wrap").astype(np.int64) @ (1 << np.arange(16))
    hashes = (states * HASHES[codebook][0] + HASHES[codebook][1]).astype(np.uint32)[..., None]
    if codebook == "mul1":
        step, offset = np.array([0x1EEE, 0xC931], np.uint16).view(np.float16).astype(np.float64)
        exact = (1024.0 + hashes.view(np.uint8).sum(-1)) * step + offset
    else:
        exact = (hashes & 0x8FFF8FFF ^ 0x3B603B60).view(np.float16).astype(np.float64).sum(-1)
    # The axes from 2 on are the bits of a value's index, highest first.
    tiles = exact.astype(np.float16).reshape(*trellis.shape[:2], *[2] * 8).transpose(0, 8, 5, 6, 9, 1, 7, 2, 3, 4)
    return np.asarray(tiles.reshape(16 * len(trellis), -1), np.float64)


def layer(
    rng: Generator, bits: float, codebook: str, has_only_signs: bool, w: torch.Tensor
) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """The tensors of a layer with the shape and about the size of `w`."""
    outputs, inputs = (-(-side // BLOCK) * BLOCK for side in w.shape)
    trellis = rng.integers(-(1 << 15), 1 << 15, (inputs // 16, outputs // 16, int(16 * bits)), np.int16)
    su = rng.choice([-1.0, 1.0], inputs) * (1 if has_only_signs else rng.lognormal(0, 0.2, inputs))
    sv = rng.choice([-1.0, 1.0], outputs) * rng.lognormal(0, 0.2, outputs) * float(w.std()) / 1.25
    su, sv = su.astype(np.float16), sv.astype(np.float16)
    before, after = (np.kron(np.eye(side // BLOCK), hadamard(BLOCK)) for side in (inputs, outputs))
    matrix = (su[:, None] * (before @ values(trellis, codebook) @ after) * sv).T[: w.shape[0], : w.shape[1]]
    tensors = {"trellis": trellis, "svh": sv} | ({} if codebook == "3inst" else {codebook: np.array(1, np.int32)})
    tensors |= {"su": np.packbits(su < 0, bitorder="little").view(np.int16)} if has_only_signs else {"suh": su}
    return {name: torch.tensor(x) for name, x in tensors.items()}, torch.tensor(matrix, dtype=torch.float32)
