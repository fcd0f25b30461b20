#!/usr/bin/env python3
"""Converts a SmolLM2 folder to PREFIX-f16.gguf, and has llama.cpp quantise that to Q8_0 and Q4_0.

These are the real weights on which tensorweld and llama.cpp are compared. Every matrix gets the named type.
"""

import argparse
import ctypes
import json
from pathlib import Path

import gguf
import llama_cpp
from safetensors.torch import load_file
from torch import Tensor

QUANTIZED = {"q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, "q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0}


def pair_halves(matrix: Tensor, heads: int) -> Tensor:
    """Permutes rows for GGUF's RoPE, which pairs adjacent rows where transformers pairs those half a head apart."""
    return matrix.reshape(heads, 2, -1, matrix.shape[1]).transpose(1, 2).reshape(matrix.shape)


def add_vocabulary(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def convert(folder: Path, out: Path) -> None:
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_rope_dimension_count(config["hidden_size"] // heads)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    add_vocabulary(writer, folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        values = tensor.half() if tensor.ndim == 2 else tensor.float()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            values = pair_halves(values, heads if "q_proj" in name else kv_heads)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)) or name, values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(source: Path, out: Path, file_type: int) -> None:
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.pure = file_type, True
    if llama_cpp.llama_model_quantize(bytes(source), bytes(out), ctypes.byref(settings)):
        raise SystemExit(f"llama.cpp could not write {out}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", required=True, metavar="PREFIX")
    args = parser.parse_args()
    floats = Path(f"{args.out}-f16.gguf")
    convert(args.folder, floats)
    for name, file_type in QUANTIZED.items():
        quantize(floats, Path(f"{args.out}-{name}.gguf"), file_type)


if __name__ == "__main__":
    main()
