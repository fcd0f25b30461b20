#!/usr/bin/env python3
"""Makes tests/fixtures/adapters: LoRA adapters by PEFT for fixture models, with the logits of their merged weights.

To stay small, a line of cases.jsonl has an adapter's options and the names and shapes of its tensors, whose values
follow from their names (see `values`). llama.cpp's converter makes GGUF files of two of the adapters.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import family_reference
import make_families
import make_fixtures
import reference
import weights
from tensors import tensor_table

FIXTURES = Path(__file__).parents[1] / "tests/fixtures"
PREFIX = "base_model.model."
#: The cases keep this many logits of the last token.
KEPT_LOGITS = 48
#: The least that an adapter must change the logits, which is 100 times what the tests allow.
MIN_EFFECT = 0.02


@dataclass(frozen=True)
class Case:
    #: The model, in tests/fixtures. A folder's case also serves the GGUF file of the same name.
    base: str
    options: dict[str, Any] = field(default_factory=dict)
    #: The ends of the names of further modules to adapt, besides the linear layers.
    more_modules: tuple[str, ...] = ()
    #: The class as which llama.cpp's converter is to read the model, if the adapter is also to be a GGUF file.
    gguf_class: str | None = None
    #: A pattern that is found in the names of the linear layers to adapt.
    layers: str = r"\.layers\."


ENDS = ("embed_tokens", "lm_head")
PATTERNS = {"rank_pattern": {"k_proj": 1, r"1\.mlp\.(up|down)_proj": 6}, "alpha_pattern": {"self_attn.[qo]_proj": 9}}
CASES = [
    Case("published/mistral", {"r": 1}, ENDS, "MistralForCausalLM", r"layers\.1\."),
    Case("published/mistral3", PATTERNS | {"use_rslora": True}, ENDS),
    Case("published/phi3"),
    Case("published/gemma4-e2b"),
    Case("published/granitemoehybrid"),
    Case("published/lfm2_moe"),
    Case("published/qwen3_moe"),
    # PEFT turns these names into those of stacked experts, with a rank and an alpha of their own.
    Case("published/qwen3_moe-sparse_step", {"target_modules": ["gate_proj", "up_proj"], "target_parameters": None}),
    Case("published/qwen3_next"),
    Case("published/gpt_oss"),
    Case("published/deepseek_v3"),
    Case("folders/glm5_next"),
    Case("folders/qwen4_exp"),
    # The converter cannot reorder the columns of `out_proj` in an adapter.
    Case("models/qwen35-safetensors", {"r": 1}, (), "Qwen3_5ForCausalLM", r"layers\.0\.(?!.*out_proj)"),
    Case("models/glm-dsa.gguf"),
    Case("models/glm5next.gguf"),
    # An adapted indexer scores some of these tokens' keys exactly alike, and torch breaks such ties in its own way.
    Case("models/deepseek4.gguf", layers=r"\.layers\.(?!.*indexer)"),
    # PEFT refuses to adapt Mamba's `out_proj`.
    Case("models/nemotron_h_moe.gguf", layers=r"\.layers\.(?!.*out_proj)"),
    Case("models/qwen35-fused.gguf"),
    Case("models/bonsai2-tied.gguf"),
    Case("models/llama-rotated.gguf", more_modules=ENDS),
    Case("models/llama-q4_0.gguf"),
]


def values(name: str, shape: torch.Size) -> Tensor:
    """Multiples of 1/1024 within ±1/8, which are hashed from a tensor's name. The tests compute them too."""
    seed = 0
    for byte in name.encode():
        seed = (31 * seed + byte) % 2**32
    hashes = (np.arange(shape.numel(), dtype=np.uint32) + np.uint32(seed)) * np.uint32(2654435761)
    hashes = (hashes ^ hashes >> 15) * np.uint32(2246822519)
    return torch.tensor(((hashes >> 24).astype(np.float32) - 128) / 1024).reshape(shape)


def load(base: Path) -> nn.Module:
    """A fixture model in float32. A GGUF file's weights are drawn again, with their rotation folded in."""
    rng = np.random.default_rng(1)
    if base.suffix == ".gguf" and base.stem in make_families.MODELS:
        family = make_families.MODELS[base.stem]
        return family_reference.build(family, {each.name: weights.draw(rng, family, each) for each in family.table()})
    if base.suffix == ".gguf":
        spec = make_fixtures.MODELS[base.stem]
        stored = {tensor: weights.draw(rng, spec, tensor) for tensor in tensor_table(spec)}
        return reference.model(spec, weights.parameters(spec, stored))
    architectures = json.loads((base / "config.json").read_text()).get("architectures") or [""]
    loader: Any = AutoModelForImageTextToText if "Conditional" in architectures[0] else AutoModelForCausalLM
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    model: nn.Module = loader.from_pretrained(base, **options).float().eval()
    return model


def lora_config(case: Case, model: nn.Module) -> LoraConfig:
    """Adapts every linear layer of the decoder, and any stacked experts."""
    modules = [
        name
        for name, module in model.named_modules()
        if (isinstance(module, nn.Linear) and re.search(case.layers, name) and "vis" not in name)
        or name.endswith(case.more_modules)
    ]
    stacks = {name for name, tensor in model.named_parameters() if ".experts." in name and tensor.ndim == 3}
    parameters = sorted({name[name.index("experts.") :] for name in stacks}) or None
    options = {"r": 3, "lora_alpha": 7, "target_modules": modules, "target_parameters": parameters}
    return LoraConfig(**options | case.options)


def last_logits(model: nn.Module, base: Path) -> Tensor:
    tokens = [int(token) for token in base.with_suffix(".tokens").read_text().split()]
    logits: Tensor = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, -1]
    return logits


def error(got: Tensor, want: Tensor) -> float:
    return float((got - want).norm() / want.norm())


def listed(tensors: dict[str, Tensor]) -> list[list[Any]]:
    """For each kind of module: its `A` with `#` for the layer's number, the shapes of `A` and `B`, and the layers."""
    layers: dict[tuple[str, torch.Size, torch.Size], list[int]] = {}
    for name in (name for name in tensors if "_A" in name):
        pattern = re.sub(r"\.\d+\.", ".#.", name.removeprefix(PREFIX), count=1)
        kind = (pattern, tensors[name].shape, tensors[name.replace("_A", "_B")].shape)
        layers.setdefault(kind, []).append(int(next(iter(re.findall(r"\.(\d+)\.", name)), 0)))
    return [[pattern, list(a), list(b), numbers] for (pattern, a, b), numbers in layers.items()]


def make(case: Case, folder: Path, checkout: Path) -> dict[str, Any]:
    base = FIXTURES / case.base
    model = load(base)
    plain = last_logits(model, base)
    assert error(plain, torch.tensor(np.load(base.with_suffix(".logits.npy"))[-1])) < 2e-5, "this is not the fixture"

    adapted = get_peft_model(model, lora_config(case, model))
    for name, tensor in adapted.named_parameters():
        if ".lora_" in name:
            tensor.copy_(values(name.replace(".default", ""), tensor.shape))
    adapted.save_pretrained(folder, save_embedding_layers=False)
    tensors = load_file(folder / "adapter_model.safetensors")
    assert all(tensor.equal(values(name, tensor.shape)) for name, tensor in tensors.items())
    logits = last_logits(adapted.merge_and_unload(), base)
    print(f"{case.base}: the adapter changes the logits by {error(logits, plain):.2f}", flush=True)
    assert error(logits[:KEPT_LOGITS], plain[:KEPT_LOGITS]) > MIN_EFFECT

    if case.gguf_class:
        settings = json.loads((base / "config.json").read_text()) | {"architectures": [case.gguf_class]}
        # Qwen3.5's converter insists on an MTP head.
        settings["mtp_num_hidden_layers"] = 1
        (folder / "config.json").write_text(json.dumps(settings))
        out = FIXTURES / "adapters" / f"{base.name}.gguf"
        options = ["--base", str(folder), "--outtype", "bf16", "--outfile", str(out)]
        converter = [sys.executable, str(checkout / "convert_lora_to_gguf.py")]
        subprocess.run([*converter, *options, str(folder)], check=True, capture_output=True)

    config = json.loads((folder / "adapter_config.json").read_text())
    # The tensors say which modules are adapted. Only the first case keeps the options that are unset.
    left_out = ["target_modules", "base_model_name_or_path", "auto_mapping"]
    if case != CASES[0]:
        left_out += [name for name, value in config.items() if not value]
        left_out += ["bias", "inference_mode", "init_lora_weights", "megatron_core", "qalora_group_size"]
    return {
        "base": case.base,
        "config": {name: value for name, value in config.items() if name not in left_out},
        "modules": listed(tensors),
        "logits": [float(f"{logit:.6g}") for logit in logits[:KEPT_LOGITS]],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="a checkout of llama.cpp, for its converter")
    checkout = parser.parse_args().llama_cpp
    torch.set_grad_enabled(False)
    (FIXTURES / "adapters").mkdir(exist_ok=True)
    with (FIXTURES / "adapters/cases.jsonl").open("w") as file:
        for case in CASES:
            with tempfile.TemporaryDirectory() as folder:
                print(json.dumps(make(case, Path(folder), checkout), separators=(",", ":")), file=file)


if __name__ == "__main__":
    main()
