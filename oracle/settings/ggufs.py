"""GGUF files with other keys, as llama.cpp runs them in float32."""

import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import gguf
import numpy as np

import llama_peer
from packing import Array
from settings.case import FIXTURES, Case, digest, other_values, tokens_of, write

MODELS = ["llama-f16", "qwen3-yarn", "qwen35-fused", "qwen35moe", "qwen4exp", "glm-dsa", "glm5next", "deepseek4"]
MODELS += ["nemotron_h_moe", "gemma4"]

YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 16}
#: Keys that llama.cpp reads for every architecture, or that converters write for any.
ADDED: list[dict[str, Any]] = [
    {"attention.causal": False},
    {"attention.key_length_swa": 8},
    {"attention.layer_norm_epsilon": 0.05},
    {"attention.scale": 0.5},
    {"attention.sliding_window": 8},
    {"classifier_free_guidance": True},
    {"expert_gating_func": 1},
    {"expert_group_count": 2, "expert_group_used_count": 1},
    {"expert_weights_scale": 2.0},
    {"logit_scale": 2.0},
    {"rope.dimension_count_swa": 8},
    {"rope.scaling.alpha": 2.0},
    {"rope.scaling.finetuned": True},
    {"rope.section_order": "tyxz"},
]
#: Published files have these, so they must be applied wherever RoPE can be scaled.
SCALINGS: list[dict[str, Any]] = [
    YARN,
    YARN | {"rope.scaling.attn_factor": 1.25},
    {"rope.scaling.attn_factor": 0.8},
    {"rope.scaling.type": "yarn", "rope.scaling.factor": 64.0},
    {"rope.scaling.type": "linear", "rope.scaling.factor": 2.0},
    {"rope.scaling.type": "none", "rope.scaling.factor": 2.0},
    {"rope.scaling.factor": 0.0},
    {"rope.scale_linear": 2.0},
]
EPSILON = "attention.layer_norm_rms_epsilon"
#: Keys with which llama.cpp parts from transformers, whom we follow. It uses the file's epsilon in norms that have a
#: fixed one, and does not read the YaRN settings that its converter writes.
DISPUTED = {
    "glm-dsa": [EPSILON, "attention.indexer.key_length"],  # see `widen_indexer`
    "glm5next": ["hyper_connection.epsilon"],
    "deepseek4": ["rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"],
    **{name: [EPSILON] for name in ["qwen35-fused", "qwen35moe", "qwen4exp"]},
}


def cases(name: str, keys: dict[str, Any]) -> Iterator[Case]:
    for key, value in keys.items():
        if key not in DISPUTED.get(name, []):
            yield Case(remove=[key])
            yield from (Case({key: other}) for other in other_values(value))
    yield from (Case(added) for added in ADDED)
    scaling = [key for key in keys if key.startswith("rope.scaling.")]
    for added in SCALINGS:
        yield Case(added, [key for key in scaling if key not in added], required=name != "glm-dsa")


def run_alone(path: Path, tokens: list[int], answer: Connection) -> None:
    """Runs a file in a process of its own, because llama.cpp aborts on many of them."""
    os.environ["GGML_NO_BACKTRACE"] = "1"
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    answer.send(digest(llama_peer.logits(path, np.array(tokens), precise=True, draft=False)[0]))


def run(
    architecture: str, keys: dict[str, Any], tensors: dict[str, Array], tokens: list[int], case: Case
) -> dict[str, Any] | None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.gguf"
        writer = gguf.GGUFWriter(path, architecture)
        writer.add_string("tokenizer.ggml.model", "none")
        for key, value in (keys | case.set | {"vocab_size": len(tensors["token_embd.weight"])}).items():
            if key in case.remove:
                continue
            if isinstance(value, list):
                is_wide = key.startswith("ple.") and key != "ple.layers"
                item = gguf.GGUFValueType.UINT64 if is_wide else None
                writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.ARRAY, item)
            else:
                kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
                writer.add_key_value(f"{architecture}.{key}", value, kind)
        for name, values in tensors.items():
            writer.add_tensor(name, values)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

        context = multiprocessing.get_context("fork")
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=run_alone, args=(path, tokens, sender))
        child.start()
        child.join()
        return {"logits": receiver.recv()} if receiver.poll() else None


def widened(tensor: gguf.ReaderTensor) -> Array:
    if tensor.tensor_type == gguf.GGMLQuantizationType.Q1_0:  # the gguf package cannot decode it
        blocks = np.array(tensor.data).reshape(-1, 18)
        signs = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32) * 2 - 1
        return np.array(signs * blocks[:, :2].copy().view(np.float16)).reshape(tensor.shape[::-1])
    is_table = tensor.tensor_type == gguf.GGMLQuantizationType.I32
    values: Array = tensor.data if is_table else gguf.dequantize(tensor.data, tensor.tensor_type)
    return np.array(values)


def widen_indexer(keys: dict[str, Any], tensors: dict[str, Array]) -> None:
    """llama.cpp needs keys of 64 values. A key twice over, met by a query with zeros after it, scores alike."""
    width = keys["attention.indexer.key_length"]
    keys["attention.indexer.key_length"] = 2 * width
    for name, values in tensors.items():
        if ".indexer.attn_k." in name or ".indexer.k_norm." in name:
            tensors[name] = np.concatenate([values, values])
        elif ".indexer.attn_q_b." in name:
            heads = values.reshape(-1, width, values.shape[1])
            tensors[name] = np.concatenate([heads, np.zeros_like(heads)], axis=1).reshape(-1, values.shape[1])


def make(name: str) -> None:
    model = f"models/{name}.gguf"
    reader = gguf.GGUFReader(FIXTURES / model)
    prefix = reader.fields["general.architecture"].contents() + "."
    keys = {key.removeprefix(prefix): it.contents() for key, it in reader.fields.items() if key.startswith(prefix)}
    tensors = {tensor.name: widened(tensor) for tensor in reader.tensors}
    if name == "glm-dsa":
        widen_indexer(keys, tensors)
    tokens = tokens_of(model)
    architecture = "glm5-next" if name == "glm5next" else prefix[:-1]
    head = {"model": model, "tokens": tokens}
    write(f"{name}.gguf", head, cases(name, keys), partial(run, architecture, keys, tensors, tokens))
