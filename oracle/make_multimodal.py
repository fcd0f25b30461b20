#!/usr/bin/env python3
"""Makes tests/fixtures/multimodal: tiny random models that take images, as transformers saves them.

NAME is the folder, and NAME.gguf and NAME.mmproj.gguf are what llama.cpp's converter makes of it. NAME.tokens has a run
of placeholders for each of wide.png and tall.png in tests/fixtures/images. NAME.logits.npy has the last logits of
transformers, in float32, on the saved folder. The script fails if one of a case's traps would go unnoticed.
"""

import argparse
import copy
import json
import shutil
import zlib
from pathlib import Path

import torch
from gguf import GGUFWriter
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedModel

import vocabulary
from make_published import MIN_TRAP_ERROR
from published import llama_cpp_tools
from published import model as models
from published.cases import VOCABULARY, Settings
from published.multimodal import END, MULTIMODAL, PADDING, PLACEHOLDER, START, Multimodal
from spec import Spec

FIXTURES = Path(__file__).parents[1] / "tests/fixtures/multimodal"
IMAGES = [FIXTURES.parent / f"images/{name}.png" for name in ["wide", "tall"]]


def new_model(case: Multimodal, changes: dict[str, Settings] | None = None) -> PreTrainedModel:
    settings = copy.deepcopy(case.settings)
    for name, fields in (changes or {}).items():
        settings[name] |= fields
    config = AutoConfig.for_model(case.model_type, **settings, tie_word_embeddings=True)
    return AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()


def randomise(model: PreTrainedModel) -> None:
    """Position embeddings weigh as much as pixels, and clamps are within the reach of what they clamp."""
    models.randomise(model)
    for name, tensor in model.state_dict().items():
        if name.endswith(("_min", "_max")):
            tensor.uniform_(0.8, 1.6).mul_(-1 if name.endswith("_min") else 1)
        elif "pos_embed" in name or "position_embed" in name:
            tensor.normal_(0, 0.5)
        elif tensor.ndim > 3:
            tensor.normal_(0, tensor[0].numel() ** -0.5)
        tensor.copy_(tensor.bfloat16())


def prompt(case: Multimodal) -> dict[str, Tensor]:
    """The arguments of the model's forward pass, with a few random words around each image."""
    inputs = dict(case.processor()([Image.open(path) for path in IMAGES], return_tensors="pt"))
    inputs.pop("num_crops", None)
    if "image_grid_thw" in inputs:
        lengths = inputs["image_grid_thw"].prod(dim=1) // 4
    elif "num_soft_tokens_per_image" in inputs:
        lengths = inputs.pop("num_soft_tokens_per_image")
    else:
        lengths = [case.settings["mm_tokens_per_image"]] * len(IMAGES)

    def words(count: int) -> list[int]:
        return list(models.random_tokens()[0, :count].tolist())

    tokens = words(13)
    for length in lengths:
        tokens += [START, *[PLACEHOLDER] * int(length), END, *words(4)]
    return inputs | {"input_ids": torch.tensor([tokens])}


def last_logits(model: PreTrainedModel, inputs: dict[str, Tensor], marks_images: bool = True) -> Tensor:
    """Unless it is told which tokens are an image's, Gemma's attention is causal."""
    name = "token_type_ids" if model.config.model_type == "gemma3" else "mm_token_type_ids"
    types = {name: inputs["input_ids"].eq(PLACEHOLDER).int()} if marks_images else {}
    logits: Tensor = model(**inputs, **types, use_cache=False).logits[0, -models.ROWS :]
    return logits


def check_traps(case: Multimodal, model: PreTrainedModel, inputs: dict[str, Tensor], logits: Tensor) -> None:
    for trap in case.traps:
        other = new_model(case, trap)
        other.load_state_dict(model.state_dict(), strict=False)
        error = models.error(last_logits(other, inputs), logits)
        assert error > MIN_TRAP_ERROR, f"{trap} changes the logits by only {error}"
    if case.is_bidirectional:
        error = models.error(last_logits(model, inputs, marks_images=False), logits)
        assert error > MIN_TRAP_ERROR, f"causal attention changes the logits by only {error}"


def save(case: Multimodal, model: PreTrainedModel, folder: Path) -> None:
    copy.deepcopy(model).bfloat16().save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    # The published files differ from what transformers now writes.
    tensors = load_file(folder / "model.safetensors").items()
    if case.model_type == "gemma3":
        models.save_tensors(folder, {n.replace("vision_tower.", "vision_tower.vision_model."): x for n, x in tensors})
    elif case.model_type == "qwen3_vl_moe":
        models.save_tensors(folder, {name: x.mT if ".experts." in name else x for name, x in tensors})
    models.edit_config(folder, case.published)
    case.processor().save_pretrained(folder)
    path = folder / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | case.published_processor, indent=1) + "\n")


def save_tokenizer(case: Multimodal, folder: Path) -> None:
    tokenizer = vocabulary.tokenizer(Spec("qwen3", "f32", vocab=VOCABULARY, padding=len(case.markers)))
    tokenizer.add_special_tokens(case.markers)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"eos_token": vocabulary.EOS, "chat_template": vocabulary.TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=1) + "\n")


def add_template_and_padding(writer: GGUFWriter) -> None:
    writer.add_chat_template(vocabulary.TEMPLATE)
    writer.add_pad_token_id(PADDING)


def make(case: Multimodal, llama_cpp: Path) -> None:
    torch.manual_seed(zlib.crc32(case.name.encode()))
    folder = FIXTURES / case.name
    shutil.rmtree(folder, ignore_errors=True)
    model = new_model(case)
    randomise(model)
    save(case, model, folder)

    inputs = prompt(case)
    saved = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    logits = last_logits(saved.float().eval(), inputs)
    assert models.error(last_logits(model, inputs), logits) < 1e-5, "the folder is not the model that was drawn"
    check_traps(case, model, inputs, logits)
    models.write_expected(folder, inputs["input_ids"], logits)

    if case.has_gguf:
        markers = case.gguf_markers or case.markers
        text = folder.with_suffix(".gguf")
        llama_cpp_tools.convert(llama_cpp, folder, text, "MOSTLY_BF16", add_template_and_padding, markers)
        llama_cpp_tools.convert_projector(llama_cpp, folder, folder.with_suffix(".mmproj.gguf"), "MOSTLY_BF16")
    save_tokenizer(case, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="the cases to make; all of them by default")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="a checkout of llama.cpp, for its converter")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    for case in MULTIMODAL:
        if case.name in arguments.names or not arguments.names:
            make(case, arguments.llama_cpp)


if __name__ == "__main__":
    main()
