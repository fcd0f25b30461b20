"""mlx-vlm's converter, its splitter of MTP heads and its own forward pass, for folders that have no tokenizer."""

import importlib
import json
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx_vlm import utils
from mlx_vlm.speculative.drafters.mtp_split import detect_mtp_splitter

from packing import Array


def keep_only_model(folder: Path) -> None:
    for file in folder.iterdir():
        if file.name not in ("config.json", "model.safetensors"):
            file.unlink()
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text())) + "\n")


def convert(source: Path, out: Path, **options: Any) -> None:  # noqa: ANN401
    converter: Any = importlib.import_module("mlx_vlm.convert")
    with mock.patch.object(utils, "load_processor"), mock.patch.object(converter, "create_model_card"):
        converter.convert(str(source), str(out), **options)
    keep_only_model(out)


def split_mtp_head(source: Path, out: Path) -> None:
    detect_mtp_splitter(source).split(str(source), str(out))
    keep_only_model(out)


def logits(folder: Path, tokens: list[int]) -> Array:
    model = utils.load_model(folder)
    model.set_dtype(mx.float32)
    output = model.language_model(mx.array([tokens]), cache=model.language_model.make_cache())
    return np.array(output.logits[0])
