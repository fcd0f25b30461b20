"""Random weights for a module that comes in a file of its own: a vision tower or a drafter."""

import math
from collections.abc import Callable
from pathlib import Path

import gguf
import torch
from numpy.random import Generator

import gguf_file
from families.base import Settings
from packing import PACKINGS, Array

#: A tensor's packing, from its name in the module and its shape.
Packer = Callable[[str, tuple[int, ...]], str]
#: Each tensor's shape, packing and bytes, by its name.
Drawn = dict[str, tuple[tuple[int, ...], str, Array]]


def randomise(rng: Generator, module: torch.nn.Module, packer: Packer, gains: dict[str, float]) -> Drawn:
    """Replaces every parameter. One whose name holds a key of `gains` is that much larger."""
    drawn: Drawn = {}
    for name, parameter in module.named_parameters():
        shape = tuple(parameter.shape)
        gain = math.prod(gain for part, gain in gains.items() if part in name)
        size = 0.2 if name.endswith("bias") else math.prod(shape[1:]) ** -0.5
        packing = PACKINGS[packer(name, shape)]
        stored = packing.draw(rng, math.prod(shape) // packing.unit_weights, gain * size)
        parameter.data.copy_(torch.from_numpy(stored.values.reshape(shape)))
        drawn[name] = (shape, packer(name, shape), stored.data)
    return drawn


def renamed(name: str, table: dict[str, str]) -> str:
    for old, new in table.items():
        name = name.replace(old, new)
    return name


def write_gguf(path: Path, architecture: str, settings: dict[str, Settings], tensors: Drawn) -> None:
    """`settings` are grouped by the prefixes of their keys."""
    w = gguf.GGUFWriter(path, architecture)
    for prefix, own in settings.items():
        gguf_file.add_keys(w, prefix, own)
    table = [(name, shape, packing) for name, (shape, packing, _) in tensors.items()]
    gguf_file.finish(w, path, table, ([data] for *_, data in tensors.values()))
