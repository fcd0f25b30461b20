"""Safetensors folders with other settings, as transformers runs them in float32."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

import make_folders
from settings.case import FIXTURES, Case, digest, other_values, tokens_of, write
from settings.spellings import SPELLINGS, TOWER, generation_settings

MODELS = [f"models/{name}" for name in ["llama-biases", "qwen3-sharded", "qwen35-safetensors"]]
MODELS += [f"folders/{name}" for name in make_folders.MODELS]
#: Fields that the forward pass does not read, or that only say how much it returns.
IDLE: tuple[str, ...] = (
    "architectures",
    "model_type",
    "transformers_version",
    "dtype",
    "_token_id",
    "initializer_range",
    "_dropout",
)
IDLE += ("use_cache", "output_router_logits", "router_aux_loss_coef", "vision_config", "vocab_size")


@contextmanager
def edited(folder: Path, case: Case) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(shutil.copytree(folder, Path(scratch) / "model"))
        for name in [*case.remove, *case.set]:
            file, *objects, last = name.split("/")
            inner = whole = json.loads((copy / file).read_text()) if (copy / file).exists() else {}
            for each in objects:
                inner = inner.setdefault(each, {})
            inner.pop(last, None)
            inner |= {last: case.set[name]} if name in case.set else {}
            (copy / file).write_text(json.dumps(whole))
        yield copy


def load(folder: Path) -> Any:  # noqa: ANN401
    """Loads a folder, and fails if transformers would have to make up a weight."""
    is_nested = "vision_config" in json.loads((folder / "config.json").read_text())
    kind = transformers.AutoModelForImageTextToText if is_nested else transformers.AutoModelForCausalLM
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    # On the meta device, sizes that are far too large cost nothing.
    with torch.device("meta"):
        size = kind.from_config(transformers.AutoConfig.from_pretrained(folder)).num_parameters()
    assert size < 10**7
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert all("visual" in name for name in report["missing_keys"])
    return model


def logits(folder: Path, tokens: list[int], case: Case) -> dict[str, Any] | None:
    try:
        with edited(folder, case) as copy:
            model = load(copy)
        ids = torch.tensor([tokens])
        # A Llama has its window only in its cache.
        if model.config.model_type == "llama" and getattr(model.config, "sliding_window", None):
            cache = transformers.DynamicCache(config=model.config)
            rows = [model(token[:, None], past_key_values=cache).logits[0] for token in ids.T]
            return {"logits": digest(rows[-1].numpy())}
        return {"logits": digest(model(ids, use_cache=False).logits[0].numpy())}
    except Exception:
        if case.required or case == Case():
            raise
        return None


def fields(settings: dict[str, Any], path: str) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if not key.endswith(IDLE):
            yield f"{path}/{key}", value
            yield from fields(value, f"{path}/{key}") if isinstance(value, dict) else []


def cases(name: str, config: dict[str, Any]) -> Iterator[Case]:
    """The cases in which each field is left out, made null, and given other values."""
    for path, value in fields(config, "config.json"):
        yield Case(remove=[path])
        others = [None, *other_values(value)] if value is not None else []
        others += ["gelu", "swish"] if path.endswith(("_act", "_activation")) else []
        # With so little RoPE its indexer's scores tie, and torch breaks ties in no stated order.
        others = [None] if name == "qwen4_exp" and path.endswith("partial_rotary_factor") else others
        yield from (Case({path: other}) for other in others if "Infinity" not in json.dumps(other))
    text = "config.json/text_config/" if "text_config" in config else "config.json/"
    yield Case({f"{text}is_causal": False})
    for case in SPELLINGS[name]:
        settings = {"config.json" + key if key[0] == "/" else text + key: value for key, value in case.set.items()}
        yield Case(settings, [text + key for key in case.remove], case.required)


def make(model: str) -> None:
    name, tokens = Path(model).name, tokens_of(model)
    with tempfile.TemporaryDirectory() as scratch:
        folder = FIXTURES / model
        if name in make_folders.MODELS:
            folder = Path(scratch)
            make_folders.draw(name, make_folders.MODELS[name], folder)
        config = json.loads((folder / "config.json").read_text())
        write(name, {"model": model, "tokens": tokens}, cases(name, config), partial(logits, folder, tokens))


def make_generation() -> None:
    """Greedy replies under each `generation_config.json`."""
    model = "models/llama-biases"
    tokens = tokens_of(model)[-8:]

    def reply(case: Case) -> dict[str, Any]:
        with edited(FIXTURES / model, case) as copy:
            loaded = load(copy)
        limit = loaded.generation_config.max_new_tokens or 24
        whole = loaded.generate(torch.tensor([tokens]), do_sample=False, max_new_tokens=limit)
        return {"reply": whole[0, len(tokens) :].tolist()}

    plain = reply(Case())["reply"]
    stated = [
        {f"generation_config.json/{key}": value for key, value in each.items()} for each in generation_settings(plain)
    ]
    variants = [Case(each, required=True) for each in stated]
    variants.append(Case({"config.json/suppress_tokens": plain[:2]}, required=True))
    assert all(reply(case)["reply"] != plain for case in variants), "a case changes nothing"
    write("generation", {"model": model, "tokens": tokens}, variants, reply)


def make_tower() -> None:
    """A folder's tower and its processor."""
    model, projector = "models/qwen35-safetensors", "images/qwen35-safetensors.mmproj"
    text = load(FIXTURES / model)
    start, pad, end = range(text.config.vocab_size - 3, text.config.vocab_size)
    weights = {
        name.split("visual.")[1]: it for name, it in load_file(FIXTURES / projector / "model.safetensors").items()
    }

    def run(case: Case) -> dict[str, Any] | None:
        with edited(FIXTURES / projector, case) as copy:
            processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(copy)
            vision = json.loads((copy / "config.json").read_text())["vision_config"]
        config = transformers.Qwen3_5Config(text_config=text.config.to_dict(), vision_config=vision, image_token_id=pad)
        whole = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").float().eval()
        whole.model.language_model, whole.lm_head = text.get_decoder(), text.lm_head
        whole.model.visual.load_state_dict(weights)
        inputs = processor([Image.open(FIXTURES / "images/wide.png")], return_tensors="pt")
        ids = torch.tensor([[1, start, *[pad] * (int(inputs["image_grid_thw"].prod()) // 4), end, 2]])
        result = whole(**inputs, input_ids=ids, mm_token_type_ids=ids.eq(pad).int(), use_cache=False).logits[0]
        return {"tokens": ids[0].tolist(), "logits": digest(result.numpy())}

    write("tower", {"model": model, "projector": projector}, TOWER, run)
