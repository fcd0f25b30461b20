#!/usr/bin/env python3
"""Makes tests/fixtures/published: tiny random models, as transformers saves and llama.cpp converts them.

The expected logits are those of transformers, in float32, on the saved folder. The script fails if one of a case's
traps would go unnoticed. With --server, llama.cpp must agree on a float32 conversion.
"""

import argparse
import shutil
import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from published import llama_cpp_tools
from published import model as models
from published.cases import CASES, TRAINED_LENGTH, Case

FIXTURES = Path(__file__).parents[1] / "tests/fixtures/published"
#: The least error that a trap must cause, which is 20 times what the tests allow.
MIN_TRAP_ERROR = 2e-3


def as_mxfp4(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Replaces gpt-oss's experts by random MXFP4 blocks, in the model and among the tensors of its file."""
    tensors = dict(tensors)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(3, blocks.shape[:-1], dtype=torch.uint8) + (122 if "gate_up" in name else 118)
        model.get_parameter(name).copy_(convert_moe_packed_tensors(blocks, scales))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return tensors


def check_llama_cpp(case: Case, model: PreTrainedModel, tokens: Tensor, arguments: argparse.Namespace) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        floats = Path(scratch) / "model.gguf"
        llama_cpp_tools.convert(arguments.llama_cpp, FIXTURES / case.name, floats, "ALL_F32")
        got = llama_cpp_tools.next_token_log_probabilities(arguments.server, floats, tokens)
    want = models.last_logits(models.changed(case, model, case.as_llama_cpp), tokens)[-1]
    error = models.error(got - got.mean(), want - want.mean())
    # llama.cpp looks GELU up in a table of 16-bit floats, and rounds the inputs of MXFP4 matrices.
    limit = 0.05 if "mxfp4" in case.name else 5e-3 if "gemma" in case.name else 2e-4
    assert error < limit, f"llama.cpp is off by {error}"
    return error


def make(case: Case, arguments: argparse.Namespace) -> None:
    torch.manual_seed(zlib.crc32(case.name.encode()))
    folder = FIXTURES / case.name
    shutil.rmtree(folder, ignore_errors=True)
    model = models.new_model(case)
    models.randomise(model)
    tokens = models.random_tokens()
    tensors = models.save(model, folder)
    models.edit_config(folder, case.published)
    if case.transposes_experts:
        models.save_tensors(folder, {name: x.mT if ".experts." in name else x for name, x in tensors.items()})
    if case.name.endswith("mxfp4"):
        models.save_tensors(folder, as_mxfp4(model, tensors))
        models.edit_config(folder, {"quantization_config": {"quant_method": "mxfp4"}})

    logits = models.last_logits(models.load(case, folder), tokens)
    assert models.error(models.last_logits(model, tokens), logits) < 1e-5, "the folder is not the model that was drawn"
    for trap in case.traps:
        error = models.error(models.last_logits(models.changed(case, model, trap), tokens), logits)
        assert error > MIN_TRAP_ERROR, f"{trap} changes the logits by only {error}"
    models.write_expected(folder, tokens, logits)
    if case.mtp_layer is not None:
        np.save(folder.with_suffix(".mtp.npy"), models.add_mtp_head(case, model, tokens, folder).numpy())
    if case.model_type == "phi3":
        np.save(folder.with_suffix(".short.npy"), models.last_logits(model, tokens[:, :TRAINED_LENGTH]).numpy())

    if case.has_gguf:
        llama_cpp_tools.convert(arguments.llama_cpp, folder, folder.with_suffix(".gguf"), "MOSTLY_BF16")
    is_checked = case.has_gguf and arguments.server
    print(case.name, f"llama.cpp: {check_llama_cpp(case, model, tokens, arguments):.1e}" if is_checked else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="the cases to make; all of them by default")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="a checkout of llama.cpp, for its converter")
    parser.add_argument("--server", type=Path, help="its llama-server")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    for case in CASES:
        if case.name in arguments.names or not arguments.names:
            make(case, arguments)


if __name__ == "__main__":
    main()
