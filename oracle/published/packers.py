"""Packs a matrix with the library that publishes each integer packing, and unpacks it with the same library."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

import torch
from compressed_tensors.compressors.base import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from torch import Tensor

from make_checkpoints import Quantised

from .cases import Settings


def lone_module(name: str) -> ModuleType:
    """Imports a module without its package's `__init__`, since AutoAWQ's and AutoGPTQ's need an older transformers."""
    package = name.partition(".")[0]
    if package not in sys.modules:
        spec = importlib.util.find_spec(package)
        assert spec is not None, f"{package} is not installed"
        sys.modules[package] = ModuleType(package)
        sys.modules[package].__path__ = [str(Path(str(spec.origin)).parent)]
    return importlib.import_module(name)


def draw_grid(w: Tensor, bits: int, group_of: Tensor, is_symmetric: bool) -> tuple[torch.nn.Linear, Tensor, Tensor]:
    """Draws scales and zero points, `[outputs, groups]`, and returns them after a layer that has `w` on their grid."""
    shape = (len(w), int(group_of.max()) + 1)
    midpoint = 2 ** (bits - 1)
    scales = (w.std() * (1.5 + torch.rand(shape)) / midpoint).half().float()
    spread = 0 if is_symmetric else midpoint // 2
    zeros = torch.randint(midpoint - spread, midpoint + spread + 1, shape).float()
    codes = (w / scales[:, group_of] + zeros[:, group_of]).round().clamp(0, 2**bits - 1)
    layer = torch.nn.Linear(w.shape[1], w.shape[0], bias=False)
    layer.weight.copy_((codes - zeros[:, group_of]) * scales[:, group_of])
    return layer, scales, zeros


def awq(w: Tensor, group: int) -> Quantised:
    layer, scales, zeros = draw_grid(w, 4, torch.arange(w.shape[1]) // group, is_symmetric=False)
    gemm = lone_module("awq.modules.linear.gemm")
    packed = gemm.WQLinear_GEMM.from_linear(layer, 4, group, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    values = gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group).T
    assert torch.equal(values, layer.weight)
    return dict(packed.state_dict()), values


def gptq(w: Tensor, bits: int, group: int, is_symmetric: bool = False, is_reordered: bool = False) -> Quantised:
    outputs, inputs = w.shape
    group_of = (torch.randperm(inputs) if is_reordered else torch.arange(inputs)) // group
    layer, scales, zeros = draw_grid(w, bits, group_of, is_symmetric)
    packed = lone_module("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(bits, group, inputs, outputs, False)
    packed.pack(layer, scales, zeros, group_of.int())
    values = packed(torch.eye(inputs)).T
    assert torch.equal(values, layer.weight)
    return packed.state_dict() | {"scales": packed.scales.half()}, values


def scheme(bits: int, group: int | None, is_symmetric: bool, layout: str = "pack-quantized") -> Settings:
    """One of compressed-tensors' `config_groups`, without its targets. With no `group`, a row has one scale."""
    strategy = "group" if group else "channel"
    weights = {"num_bits": bits, "type": "int", "symmetric": is_symmetric, "strategy": strategy, "group_size": group}
    return {"weights": weights, "format": layout}


def compressed_tensors(w: Tensor, settings: Settings) -> Quantised:
    parsed = QuantizationScheme(targets=["Linear"], **settings)
    weights = settings["weights"]
    group_of = torch.arange(w.shape[1]) // (weights["group_size"] or w.shape[1])
    _, scales, zeros = draw_grid(w, weights["num_bits"], group_of, weights["symmetric"])
    zero_points = (zeros - 2 ** (weights["num_bits"] - 1)).to(torch.int8)
    compressor = BaseCompressor.get_value_from_registry(settings["format"])
    plain = {"weight": w, "weight_scale": scales.bfloat16().float(), "weight_zero_point": zero_points}
    packed = compressor.compress(plain, parsed)
    values = compressor.decompress(packed, parsed)["weight"]
    return packed | {"weight_scale": scales.bfloat16()}, values
