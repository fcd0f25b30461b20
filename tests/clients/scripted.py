"""A real model file in which each token has one successor, so that the cue which ends a prompt picks the reply."""

import itertools
from pathlib import Path

import gguf
import numpy as np

from conftest import ROOT

WIDTH = 32


def scripted_model(path: Path, scripts: list[list[str]], preamble: str = "") -> Path:
    """A script is a cue, such as `<0x43>`, and the tokens of its reply. `preamble` goes in front of the template."""
    tokens = [f"<0x{byte:02X}>" for byte in range(256)] + ["<|im_start|>", "<|im_end|>", " "]
    tokens += [piece for script in scripts for piece in script[1:] if piece not in tokens]
    embedding, head = np.zeros((2, len(tokens), WIDTH), np.float32)
    embedding[:, 0], head[257, 0] = 1, 4
    for dimension, (before, after) in enumerate((link for script in scripts for link in itertools.pairwise(script)), 1):
        embedding[tokens.index(before)], head[tokens.index(after), dimension] = np.eye(WIDTH)[dimension], 4

    writer = gguf.GGUFWriter(path, "llama")
    sizes = {
        "block_count": 1,
        "context_length": 400_000,
        "embedding_length": WIDTH,
        "feed_forward_length": WIDTH,
        "attention.head_count": 1,
    }
    for key, size in sizes.items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([token.replace(" ", "▁") for token in tokens])
    writer.add_token_types([6] * 256 + [3] * 2 + [1] * (len(tokens) - 258))
    writer.add_add_space_prefix(False)
    writer.add_chat_template(preamble + (ROOT / "tests/serve/template.jinja").read_text())
    tensors = {"token_embd": embedding, "output": head}
    tensors |= {name: np.ones(WIDTH, np.float32) for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]}
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    tensors |= {f"blk.0.{name}": np.zeros((WIDTH, WIDTH), np.float32) for name in matrices}
    for name, values in tensors.items():
        writer.add_tensor(f"{name}.weight", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
