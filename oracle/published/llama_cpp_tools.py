"""llama.cpp's converter, from a checkout, and its server, which gives the next token's log-probabilities."""

import importlib
import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import vocabulary
from spec import Spec

from .cases import VOCABULARY


def add_vocabulary(converter: Any, markers: Sequence[str]) -> None:  # noqa: ANN401 (its class is in the checkout)
    """Stands in for the converter's own step, which accepts only the tokenizers of published models."""
    ordinary, merges = vocabulary.ordinary_tokens(Spec("qwen3", "f32", vocab=VOCABULARY, padding=len(markers)))
    tokens = [*ordinary, *vocabulary.CONTROL, *vocabulary.USER_DEFINED, *markers]
    types = [1] * len(ordinary) + [3] * len(vocabulary.CONTROL) + [4] * len(vocabulary.USER_DEFINED)
    writer = converter.gguf_writer
    # Some converters add a published chat template, which is not ours to keep.
    template = writer.kv_data[0].get("tokenizer.chat_template")
    if template and template.value != vocabulary.TEMPLATE:
        del writer.kv_data[0]["tokenizer.chat_template"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens)
    writer.add_token_types(types + [3] * len(markers))
    writer.add_token_merges([" ".join(merge) for merge in merges])
    writer.add_eos_token_id(tokens.index(vocabulary.EOS))


def import_conversion(checkout: Path) -> ModuleType:
    if str(checkout) not in sys.path:
        sys.path[:0] = [str(checkout), str(checkout / "gguf-py")]
        # The converter needs the checkout's own `gguf`, which may be newer than one that is already imported.
        for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
            del sys.modules[name]
    return importlib.import_module("conversion")


def convert_projector(checkout: Path, folder: Path, out: Path, file_type: str) -> None:
    """Writes the `mmproj` file of a folder's vision tower."""
    config = json.loads((folder / "config.json").read_text())
    kind = import_conversion(checkout).get_model_class(config["architectures"][0], mmproj=True)
    kind(folder, importlib.import_module("gguf").LlamaFileType[file_type], out, eager=True, hparams=config).write()


def convert_with_own_vocabulary(checkout: Path, folder: Path, out: Path, pre_tokenizer: str) -> None:
    """Converts a folder with its tokenizer. The converter knows pre-tokenizers only by hash, so it is told one."""
    config = json.loads((folder / "config.json").read_text())
    kind = import_conversion(checkout).get_model_class(config["architectures"][0])
    converter = kind(folder, importlib.import_module("gguf").LlamaFileType.MOSTLY_BF16, out, eager=True)
    converter.get_vocab_base_pre = lambda _: pre_tokenizer
    converter.write()


def convert(
    checkout: Path,
    folder: Path,
    out: Path,
    file_type: str,
    edit: Callable[[Any], None] | None = None,
    markers: Sequence[str] = (),
    mtp_only: bool = False,
    target_model_dir: Path | None = None,
) -> None:
    """`file_type` is a member of `gguf.LlamaFileType`, such as `ALL_F32`. `edit` is first given the file's writer.

    The vocabulary ends with the control tokens `markers`. The last two are the converter's `--mtp` and
    `--target-model-dir`.
    """
    conversion = import_conversion(checkout)
    config = json.loads((folder / "config.json").read_text())
    kind = conversion.get_model_class(config["architectures"][0])
    kind.no_mtp = config.get("model_type") == "qwen3_next"
    kind.mtp_only = mtp_only
    types = importlib.import_module("gguf").LlamaFileType
    # Gemma's converter cuts the embedding to the size of this file's vocabulary.
    tokenizer = folder / "tokenizer.json"
    tokenizer.write_text(json.dumps({"model": {"vocab": [""] * VOCABULARY}, "added_tokens": []}))
    try:
        # Gemma 4's converter reads fields that transformers folds into others.
        text_config = config.get("text_config", config)
        settings = config if "global_head_dim" in text_config else None
        text_config.setdefault("moe_intermediate_size", None)
        # llama.cpp expects certain tokens of a model that is named Phi-3.
        options = {"hparams": settings, "model_name": "tiny", "target_model_dir": target_model_dir}
        converter = kind(folder, types[file_type], out, eager=True, **options)
        converter = getattr(converter, "impl", converter)
        converter.set_vocab = lambda: add_vocabulary(converter, markers)
        if edit:
            edit(converter.gguf_writer)
        converter.write()
    finally:
        tokenizer.unlink()


def next_token_log_probabilities(server: Path, model: Path, tokens: Tensor) -> Tensor:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    precise = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    command = [str(server), "--model", str(model), "--port", str(port), "--threads", "1", "--parallel", "1", *precise]
    body = {
        "prompt": tokens[0].tolist(),
        "n_predict": 1,
        "n_probs": VOCABULARY,
        "temperature": 0,
        "grammar": 'root ::= "a"',
    }
    request = urllib.request.Request(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode())
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                try:
                    best = json.load(urllib.request.urlopen(request))["completion_probabilities"][0]["top_logprobs"]
                    return torch.tensor([entry["logprob"] for entry in sorted(best, key=lambda entry: entry["id"])])
                except OSError as failure:
                    if getattr(failure, "code", 503) != 503:
                        raise
                    time.sleep(0.1)
            raise RuntimeError(f"llama.cpp cannot run {model}")
        finally:
            process.terminate()
