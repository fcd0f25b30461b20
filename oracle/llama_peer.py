"""Runs a GGUF file, and its MTP head, in llama.cpp on the CPU."""

import ctypes
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import llama_cpp as api
import numpy as np

from packing import Array


@contextmanager
def loaded(path: Path) -> Iterator[int]:
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    api.llama_backend_init()
    params = api.llama_model_default_params()
    params.n_gpu_layers, params.load_mtp = 0, True
    model = api.llama_model_load_from_file(bytes(path), params)
    if not model:
        raise SystemExit(f"llama.cpp cannot load {path}")
    yield model
    api.llama_model_free(model)


@contextmanager
def opened(model: int, precise: bool, draft: bool = False) -> Iterator[int]:
    params = api.llama_context_default_params()
    params.n_ctx = params.n_batch = params.n_ubatch = 512
    params.n_threads = params.n_threads_batch = 1
    if draft:
        params.ctx_type = api.LLAMA_CONTEXT_TYPE_MTP
    if precise:
        params.type_k = params.type_v = api.GGML_TYPE_F32
        params.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_DISABLED
    context = api.llama_init_from_model(model, params)
    if not context:
        raise SystemExit("llama.cpp cannot create a context")
    yield context
    api.llama_free(context)


def decode(model: int, context: int, tokens: Array, hidden: Array | None = None) -> Array:
    batch = api.llama_batch_ext_init(context)
    for i, token in enumerate(tokens.tolist()):
        api.llama_batch_ext_add_token(batch, 0, token)
        api.llama_batch_ext_set_pos(batch, i, (ctypes.c_int32 * 4)(i, i, i, 0))  # M-RoPE reads four
        api.llama_batch_ext_set_output_logits(batch, i, True)
        if hidden is not None:
            row = hidden[i].ctypes.data_as(ctypes.POINTER(ctypes.c_float))
            api.llama_batch_ext_set_embd_state(batch, i, api.llama_embd(row, 1, hidden.shape[1]))
    if api.llama_process(context, api.LLAMA_PROCESS_TYPE_DECODE, batch) != 0:
        raise SystemExit("llama.cpp cannot decode the batch")
    api.llama_batch_ext_free(batch)
    vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
    return np.ctypeslib.as_array(api.llama_get_logits(context), (len(tokens), vocabulary)).copy()


def logits(path: Path, tokens: Array, precise: bool, draft: bool) -> list[Array]:
    """The model's logits, and the MTP head's from the second token on. `precise` keeps the KV cache in float32."""
    with loaded(path) as model, opened(model, precise) as trunk:
        api.llama_set_embeddings_nextn(trunk, draft, False)
        result = decode(model, trunk, tokens)
        if not draft:
            return [result]
        shape = (len(tokens), api.llama_model_n_embd_out(model))
        before = np.roll(np.ctypeslib.as_array(api.llama_get_embeddings_nextn(trunk), shape), 1, axis=0)
        before[0] = 0
        with opened(model, precise, draft=True) as block:
            return [result, decode(model, block, tokens, before)[1:]]
