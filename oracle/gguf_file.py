"""Writes a synthetic model as GGUF."""

import math
from collections.abc import Iterable
from pathlib import Path

import gguf
import numpy as np

import vocabulary
from families.base import Family, Settings
from packing import PACKINGS, Array, Stored
from spec import CONV, EMBEDDING, ROUTED_SCALE, Experts, KeyedScaling, Latents, Llama3Scaling, Rotation, Spec, Tensor
from tensors import tensor_table
from weights import sign_widths, signs

#: Each fused tensor, and the two whose rows it holds.
FUSIONS = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


def add_experts(w: gguf.GGUFWriter, s: Spec, experts: Experts) -> None:
    w.add_expert_count(experts.routed)
    w.add_expert_used_count(experts.used)
    w.add_expert_feed_forward_length(experts.width)
    if s.architecture == "qwen35":
        w.add_expert_shared_feed_forward_length(experts.width)
        return
    w.add_leading_dense_block_count(experts.dense_layers)
    w.add_expert_shared_count(1)
    w.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    w.add_expert_weights_norm(True)
    w.add_expert_weights_scale(ROUTED_SCALE)


def add_latents(w: gguf.GGUFWriter, s: Spec, latents: Latents) -> None:
    w.add_vocab_size(s.vocab)
    w.add_q_lora_rank(latents.query_rank)
    w.add_kv_lora_rank(latents.width)
    w.add_key_length_mla(s.head_dim)
    w.add_value_length_mla(s.head_dim)
    w.add_indexer_head_count(latents.index_heads)
    w.add_indexer_key_length(latents.index_dim)
    w.add_indexer_top_k(latents.top_k)


def add_keys(w: gguf.GGUFWriter, prefix: str, settings: Settings) -> None:
    for name, value in settings.items():
        key, kinds = f"{prefix}.{name}", gguf.GGUFValueType
        if isinstance(value, np.ndarray):
            w.add_key_value(key, value.tolist(), kinds.ARRAY, kinds.UINT64)
        else:
            w.add_key_value(key, value, kinds.UINT32 if type(value) is int else kinds.get_type(value))


def add_settings(w: gguf.GGUFWriter, s: Spec) -> None:
    w.add_name(f"Synthetic {s.family if isinstance(s, Family) else s.architecture}")
    w.add_file_type(PACKINGS[s.packing].file_type)
    w.add_quantization_version(2)
    if isinstance(s, Family):
        add_keys(w, s.family, s.metadata())
        return
    w.add_block_count(s.layers + s.mtp)
    w.add_context_length(s.context)
    w.add_embedding_length(s.hidden)
    w.add_feed_forward_length(s.ffn)
    w.add_head_count(s.heads)
    w.add_head_count_kv(s.kv_heads)
    w.add_key_length(s.latents.width + s.latents.rope if s.latents else s.head_dim)
    w.add_value_length(s.latents.width if s.latents else s.head_dim)
    w.add_layer_norm_rms_eps(s.eps)
    w.add_rope_freq_base(s.rope_base)
    if s.architecture != "qwen3":  # its published files leave this key out
        w.add_rope_dimension_count(s.rope_dims)
    if isinstance(s.rope_scaling, KeyedScaling):
        w.add_rope_scaling_type(gguf.RopeScalingType(s.rope_scaling.rope_type))
        w.add_rope_scaling_factor(s.rope_scaling.factor)
        w.add_rope_scaling_orig_ctx_len(s.rope_scaling.original_max_position_embeddings)
    if s.experts:
        add_experts(w, s, s.experts)
    if s.latents:
        add_latents(w, s, s.latents)
    if s.mtp:
        w.add_nextn_predict_layers(1)
    if s.architecture != "qwen35":
        return
    w.add_rope_dimension_sections([*s.rope_sections, 0])
    w.add_uint32(f"{s.family}.full_attention_interval", s.interval)
    w.add_ssm_conv_kernel(CONV)
    w.add_ssm_state_size(s.state)
    w.add_ssm_group_count(s.key_heads)
    w.add_ssm_time_step_rank(s.value_heads)
    w.add_ssm_inner_size(s.value_heads * s.state)
    if s.recurrent:
        w.add_array(f"{s.family}.attention.recurrent_layers", [*s.recurrent, *[False] * s.mtp])


def add_rotation(w: gguf.GGUFWriter, s: Spec, rotation: Rotation) -> None:
    names = [t.name for t in tensor_table(s) if t.is_rotated(s)]
    w.add_uint32("prism.hadamard.version", 2 if s.tied else 1)
    if s.tied:
        w.add_bool("prism.hadamard.tied_output", True)
    w.add_uint32("prism.hadamard.block_size", rotation.block)
    w.add_string("prism.hadamard.transform", "normalized-sylvester-walsh-hadamard")
    w.add_string("prism.hadamard.axis", "input-last-dimension")
    w.add_string("prism.hadamard.sign_mode", "explicit" if rotation.signed else "identity")
    w.add_array("prism.hadamard.weight_names", [name for name in names if name != EMBEDDING])
    if rotation.signed:
        w.add_array("prism.hadamard.sign_widths", sign_widths(s))
        w.add_array("prism.hadamard.sign_values", np.concatenate([signs(n) for n in sign_widths(s)]).tolist())
    if EMBEDDING in names:
        w.add_array("prism.hadamard.inverse_weight_names", [EMBEDDING])
    if rotation.v_grouped:
        w.add_bool("prism.hadamard.gdn_v_grouped", True)


def add_vocabulary(w: gguf.GGUFWriter, s: Spec) -> None:
    ordinary, merges = vocabulary.ordinary_tokens(s)
    (unused, markers), kinds = vocabulary.last_tokens(s), gguf.TokenType
    groups = [
        (kinds.NORMAL, ordinary),
        (kinds.CONTROL, vocabulary.CONTROL),
        (kinds.USER_DEFINED, vocabulary.USER_DEFINED),
        (kinds.UNUSED, unused),
        (kinds.CONTROL, markers),
    ]
    tokens = [token for _, group in groups for token in group]
    w.add_tokenizer_model("gpt2")
    w.add_tokenizer_pre(vocabulary.PRE_TOKENIZERS.get(s.architecture, "qwen2"))
    w.add_token_list(tokens)
    w.add_token_types([kind for kind, group in groups for _ in group])
    w.add_token_merges([" ".join(pair) for pair in merges])
    w.add_bos_token_id(tokens.index(vocabulary.BOS))
    w.add_eos_token_id(tokens.index(vocabulary.EOS))
    w.add_add_bos_token(False)
    w.add_chat_template(vocabulary.TEMPLATE)


def byte_count(s: Spec, t: Tensor) -> int:
    packing = PACKINGS[t.packing(s)]
    return math.prod(t.shape) // packing.unit_weights * packing.unit_bytes


def stream(path: Path, s: Spec, table: list[Tensor], data: Iterable[Iterable[Array]]) -> None:
    """Writes the tensors of `table`, each of which `data` gives in one or more chunks."""
    w = gguf.GGUFWriter(path, s.family)
    add_settings(w, s)
    if s.rotation:
        add_rotation(w, s, s.rotation)
    add_vocabulary(w, s)
    finish(w, path, [(t.name, t.shape, t.packing(s)) for t in table], data)


def finish(
    w: gguf.GGUFWriter, path: Path, table: list[tuple[str, tuple[int, ...], str]], data: Iterable[Iterable[Array]]
) -> None:
    """Writes the keys that `w` has, and tensors with these names, shapes and packings."""
    for name, shape, kind in table:
        size = math.prod(shape) // PACKINGS[kind].unit_weights * PACKINGS[kind].unit_bytes
        # A plain integer as the type, because the gguf package does not know the Bonsai ones.
        w.add_tensor_info(name, shape, np.dtype(np.float32), size, PACKINGS[kind].type_id)  # type: ignore[arg-type]
    w.write_header_to_file()
    w.write_kv_data_to_file()
    w.write_ti_data_to_file()
    w.close()
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % w.data_alignment))
        for pieces in data:
            file.writelines(piece.tobytes() for piece in pieces)
            file.write(bytes(-file.tell() % w.data_alignment))


def rope_divisors(s: Spec, scaling: Llama3Scaling) -> Array:
    """Each RoPE pair's frequency divisor: 1 for fast pairs, `factor` for slow ones, and a blend between."""
    frequencies = s.rope_base ** -(np.arange(0, s.rope_dims, 2) / s.rope_dims)
    turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
    speed = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [1 / scaling.factor, 1])
    return np.asarray(1 / speed, np.float32)


def fuse(data: dict[Tensor, list[Array]]) -> dict[Tensor, list[Array]]:
    by_name, result = {t.name: t for t in data}, dict(data)
    for kind, (first_kind, second_kind) in FUSIONS.items():
        for first in (t for t in data if t.kind == first_kind):
            second = by_name[first.name.replace(first_kind, second_kind)]
            shape = (first.shape[0] + second.shape[0], first.shape[1])
            fused = first._replace(name=first.name.replace(first_kind, kind), shape=shape)
            result[fused] = result.pop(first) + result.pop(second)
    return result


def write(path: Path, s: Spec, stored: dict[Tensor, Stored]) -> None:
    data = {t: [weights.data] for t, weights in stored.items()}
    if s.fused:
        data = fuse(data)
    if isinstance(s.rope_scaling, Llama3Scaling):
        data[Tensor("rope_freqs.weight", "", (s.rope_dims // 2,), "floats")] = [rope_divisors(s, s.rope_scaling)]
    stream(path, s, list(data), data.values())
