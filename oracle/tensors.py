"""The tensors that follow from the description of a model."""

import math

from spec import CONV, EMBEDDING, Latents, Spec, Tensor


def residual_gain(s: Spec) -> float:
    """Keeps what a layer adds near the size of an embedding, so that every layer shows in the logits."""
    return 2.25 / math.sqrt(s.hidden)


def attention(s: Spec) -> list[Tensor]:
    q, kv = s.heads * s.head_dim, s.kv_heads * s.head_dim
    sharpness = 1.3  # scores wide enough for positions to matter, yet not so wide that rounding flips them
    tensors = [
        Tensor("attn_q", "self_attn.q_proj", (2 * q if s.architecture == "qwen35" else q, s.hidden), "matrix"),
        Tensor("attn_k", "self_attn.k_proj", (kv, s.hidden), "matrix"),
        Tensor("attn_v", "self_attn.v_proj", (kv, s.hidden), "matrix"),
    ]
    if s.architecture == "llama":
        tensors[:2] = [t._replace(gain=sharpness) for t in tensors[:2]]
    else:
        tensors += [Tensor(f"attn_{c}_norm", f"self_attn.{c}_norm", (s.head_dim,), "norm", sharpness) for c in "qk"]
    gain = residual_gain(s) * (3 if s.architecture == "qwen35" else 1.5)  # its gate halves the output
    return [*tensors, Tensor("attn_output", "self_attn.o_proj", (s.hidden, q), "matrix", gain)]


def delta_net(s: Spec) -> list[Tensor]:
    heads, v = s.value_heads, s.value_heads * s.state
    qkv = 2 * s.key_heads * s.state + v
    return [
        Tensor("attn_qkv", "linear_attn.in_proj_qkv", (qkv, s.hidden), "matrix", value_rows=v),
        Tensor("attn_gate", "linear_attn.in_proj_z", (v, s.hidden), "matrix", value_rows=v),
        Tensor("ssm_alpha", "linear_attn.in_proj_a", (heads, s.hidden), "small matrix", value_rows=heads),
        Tensor("ssm_beta", "linear_attn.in_proj_b", (heads, s.hidden), "small matrix", value_rows=heads),
        Tensor("ssm_a", "linear_attn.A_log", (heads,), "decay", value_rows=heads),
        Tensor("ssm_dt.bias", "linear_attn.dt_bias", (heads,), "floats", value_rows=heads),
        Tensor("ssm_conv1d", "linear_attn.conv1d", (qkv, CONV), "floats", 0.5, value_rows=v),
        Tensor("ssm_norm", "linear_attn.norm", (s.state,), "norm"),
        Tensor("ssm_out", "linear_attn.out_proj", (s.hidden, v), "matrix", residual_gain(s)),
    ]


def latent_attention(s: Spec, a: Latents, index: int) -> list[Tensor]:
    """The tensors of latent attention, with an indexer even if it is unused. `weights.py` joins `attn_[kv]_b`."""
    d, q = s.hidden, s.heads * s.head_dim
    indexer = [
        Tensor("indexer.attn_q_b", "self_attn.indexer.wq_b", (a.index_heads * a.index_dim, a.query_rank), "matrix"),
        Tensor("indexer.attn_k", "self_attn.indexer.wk", (a.index_dim, d), "matrix"),
        Tensor("indexer.k_norm", "self_attn.indexer.k_norm", (a.index_dim,), "norm"),
        Tensor("indexer.k_norm.bias", "self_attn.indexer.k_norm.bias", (a.index_dim,), "floats", 0.3),
        Tensor("indexer.proj", "self_attn.indexer.weights_proj", (a.index_heads, d), "floats", d**-0.5),
    ]
    return [
        *(indexer if s.uses_indexer(index) else [t._replace(parameter="") for t in indexer]),
        Tensor("attn_q_a", "self_attn.q_a_proj", (a.query_rank, d), "matrix"),
        Tensor("attn_q_a_norm", "self_attn.q_a_layernorm", (a.query_rank,), "norm"),
        Tensor("attn_q_b", "self_attn.q_b_proj", (q, a.query_rank), "matrix"),
        Tensor("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa", (a.width + a.rope, d), "matrix"),
        Tensor("attn_kv_a_norm", "self_attn.kv_a_layernorm", (a.width,), "norm"),
        Tensor("attn_k_b", "self_attn.k_b_proj", (s.heads, a.width, s.head_dim - a.rope), "matrix"),
        Tensor("attn_v_b", "self_attn.v_b_proj", (s.heads, s.head_dim, a.width), "matrix"),
        Tensor("attn_output", "self_attn.o_proj", (d, q), "matrix", 1.5 * residual_gain(s)),
    ]


def mixer(s: Spec, index: int) -> list[Tensor]:
    if s.latents:
        return latent_attention(s, s.latents, index)
    return delta_net(s) if index < s.layers and s.is_recurrent(index) else attention(s)


def gated_mlp(s: Spec, suffix: str, module: str, width: int, *stack: int) -> list[Tensor]:
    return [
        Tensor(f"ffn_gate{suffix}", f"{module}.gate_proj", (*stack, width, s.hidden), "matrix"),
        Tensor(f"ffn_up{suffix}", f"{module}.up_proj", (*stack, width, s.hidden), "matrix"),
        Tensor(f"ffn_down{suffix}", f"{module}.down_proj", (*stack, s.hidden, width), "matrix", residual_gain(s)),
    ]


def feed_forward(s: Spec, index: int) -> list[Tensor]:
    if not s.experts or index < s.experts.dense_layers:
        return gated_mlp(s, "", "mlp", s.ffn)
    routed, width, unit = s.experts.routed, s.experts.width, s.hidden**-0.5
    return [
        Tensor("ffn_gate_inp", "mlp.gate", (routed, s.hidden), "floats", unit),
        *gated_mlp(s, "_exps", "mlp.experts", width, routed),
        *gated_mlp(s, "_shexp", "mlp.shared_experts" if s.latents else "mlp.shared_expert", width),
        Tensor("exp_probs_b.bias", "mlp.gate.e_score_correction_bias", (routed,), "floats", 0.1)
        if s.latents
        else Tensor("ffn_gate_inp_shexp", "mlp.shared_expert_gate", (1, s.hidden), "floats", unit),
    ]


def layer(s: Spec, index: int, *extra: Tensor) -> list[Tensor]:
    mlp_norm = "post_attention_norm" if s.architecture == "qwen35" else "ffn_norm"
    rest = [
        Tensor("attn_norm", "input_layernorm", (s.hidden,), "norm"),
        Tensor(mlp_norm, "post_attention_layernorm", (s.hidden,), "norm"),
        *feed_forward(s, index),
    ]
    tensors = []
    for t in sorted([*mixer(s, index), *rest, *extra]):
        name, parameter = f"blk.{index}.{t.name}", f"model.layers.{index}.{t.parameter}"
        suffix = "" if t.name == "ssm_a" or t.name.endswith(".bias") else ".weight"
        tensors.append(t._replace(name=name + suffix, parameter=t.parameter and parameter + suffix))
        if s.biases and t.role == "matrix":
            tensors.append(Tensor(f"{name}.bias", f"{parameter}.bias", t.shape[:1], "floats", 0.3 * t.gain))
    return tensors


def mtp_head(s: Spec) -> list[Tensor]:
    norms = [Tensor(f"nextn.{name}", "", (s.hidden,), "norm") for name in ("enorm", "hnorm", "shared_head_norm")]
    join = Tensor("nextn.eh_proj", "", (s.hidden, 2 * s.hidden), "matrix")
    return [t._replace(parameter="") for t in layer(s, s.layers, *norms, join)]


def tensor_table(s: Spec) -> list[Tensor]:
    """Every tensor, in the order of the published Bonsai 2 files."""
    table = [] if s.tied else [Tensor("output.weight", "lm_head.weight", (s.vocab, s.hidden), "matrix", 2.5)]
    table.append(Tensor("output_norm.weight", "model.norm.weight", (s.hidden,), "norm"))
    table.append(Tensor(EMBEDDING, "model.embed_tokens.weight", (s.vocab, s.hidden), "matrix", 2.5))
    for index in range(s.layers):
        table += layer(s, index)
    return table + mtp_head(s) if s.mtp else table
