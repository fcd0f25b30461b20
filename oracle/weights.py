"""Random weights as a GGUF file stores them, and the plain dense parameters that they are equivalent to.

The rotation is folded into the parameters, so the reference never transforms an activation as an engine does.
"""

import math

import gguf
import numpy as np
from numpy.random import Generator

from packing import PACKINGS, Array, Stored, quantized
from spec import Spec, Tensor
from tensors import tensor_table


def draw(rng: Generator, s: Spec, t: Tensor) -> Stored:
    if t.role in ("matrix", "small matrix"):
        packing = PACKINGS[t.packing(s)]
        return packing.draw(rng, math.prod(t.shape) // packing.unit_weights, t.gain / math.sqrt(t.shape[-1]))
    if t.role == "expert table" and s.experts:  # distinct experts for each token
        table = rng.random((s.vocab, s.experts.routed), np.float32).argsort()[:, : s.experts.used].astype(np.int32)
        return Stored(table, table)
    values = rng.standard_normal(t.shape)
    if t.role == "rope divisors":  # Gemma's, which let only the first quarter of the pairs turn
        values = np.where(np.arange(len(values)) < len(values) // 4, 1, 1e30)
    if t.role == "decay":  # memories from about one token to hundreds
        values = -rng.permutation(np.geomspace(0.003, 1, len(values)))
    if t.role in ("norm", "scale"):
        values = np.exp(0.25 * values)
    if t.kind == "output_norm":  # mixed signs, or a tied head would only echo its input
        values *= rng.choice([-1, 1], len(values))
    return quantized(t.gain * values, gguf.GGMLQuantizationType.F32)


def signs(width: int) -> Array:
    """The sign vector that all rotated inputs of this width share."""
    return np.random.default_rng(width).choice([-1, 1], width)


def sign_widths(s: Spec) -> list[int]:
    return sorted({t.shape[1] for t in tensor_table(s) if t.is_rotated(s)})


def hadamard(size: int) -> Array:
    index = np.arange(size)
    return np.asarray((-1.0) ** np.bitwise_count(index[:, None] & index) / math.sqrt(size))


def regroup(s: Spec, rows: Array) -> Array:
    """Permutes value-head rows from GGUF's order (key head fastest) to transformers' (key head slowest)."""
    return rows.reshape(s.value_heads // s.key_heads, s.key_heads, -1).swapaxes(0, 1).reshape(rows.shape)


def split_pairs(s: Spec, rows: Array) -> Array:
    """Permutes rows for transformers' RoPE, which pairs rows half a head apart where GGUF pairs adjacent ones."""
    return rows.reshape(-1, s.head_dim // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def parameter(s: Spec, t: Tensor, stored: Stored) -> Array:
    """The value that transformers must hold to compute what the GGUF tensor `t` does."""
    x = stored.values.reshape(t.shape).astype(np.float64)
    rotation = s.rotation if t.is_rotated(s) else None
    if rotation:
        x = (x.reshape(-1, rotation.block) @ hadamard(rotation.block)).reshape(t.shape)
        x = x * signs(t.shape[1]) if rotation.signed else x
    if t.value_rows:
        x[-t.value_rows :] = regroup(s, x[-t.value_rows :])
    if t.kind == "ssm_out" and not (rotation and rotation.v_grouped):
        x = regroup(s, x.T).T
    if t.kind in ("attn_q", "attn_k") and s.architecture == "llama":
        x = split_pairs(s, x)
    if t.role == "norm" and s.architecture == "qwen35" and t.kind != "ssm_norm":
        x = x - 1
    if t.role == "decay":
        x = np.log(-x)
    return np.ascontiguousarray(x[:, None] if t.kind == "ssm_conv1d" else x, np.float32)


def parameters(s: Spec, stored: dict[Tensor, Stored]) -> dict[str, Array]:
    result = {t.parameter: parameter(s, t, weights) for t, weights in stored.items() if t.parameter}
    for prefix in (f"model.layers.{index}." for index in range(s.layers)):
        if s.latents:
            keys, values = (result.pop(f"{prefix}self_attn.{name}_b_proj.weight") for name in "kv")
            joined = np.concatenate([keys.swapaxes(1, 2), values], axis=1)
            result[f"{prefix}self_attn.kv_b_proj.weight"] = joined.reshape(-1, s.latents.width)
        if f"{prefix}mlp.gate.weight" in result:
            gate, up, down = (result.pop(f"{prefix}mlp.experts.{name}_proj.weight") for name in ("gate", "up", "down"))
            result[f"{prefix}mlp.experts.gate_up_proj"] = np.concatenate([gate, up], axis=1)
            result[f"{prefix}mlp.experts.down_proj"] = down
    return result
