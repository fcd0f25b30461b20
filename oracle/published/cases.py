"""The models. Each is as small as it can be while every setting in its `traps` still shows in its last logits."""

from dataclasses import dataclass, field
from math import log
from typing import Any

Settings = dict[str, Any]
VOCABULARY, TOKENS, WINDOW, TRAINED_LENGTH = 300, 96, 24, 32


@dataclass(frozen=True)
class Case:
    name: str
    model_type: str
    settings: Settings
    #: Changes to `settings` that a careless reader might assume. Each must change the logits.
    traps: list[Settings] = field(default_factory=list)
    #: Fields of `config.json` as the publisher writes them, where transformers saves others. `None` removes one.
    published: Settings = field(default_factory=dict)
    #: The changes under which transformers computes what llama.cpp does, where the two differ.
    as_llama_cpp: Settings = field(default_factory=dict)
    #: The `model_type` of a multimodal model that has this one as its `text_config`.
    wrapper: str | None = None
    has_gguf: bool = True
    #: Whether the publisher stores experts as `[experts, inputs, outputs]`, which transformers reads but does not save.
    transposes_experts: bool = False
    #: The changes that make this model into its MTP head's layer, if it has such a head.
    mtp_layer: Settings | None = None


def rope(rope_type: str = "default", rope_theta: float = 1000.0, **others: object) -> Settings:
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": rope_theta, **others}}


def yarn(**others: float) -> Settings:
    return rope("yarn", factor=8.0, original_max_position_embeddings=TRAINED_LENGTH, **others)


COMMON: Settings = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8 * TRAINED_LENGTH,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
DENSE = COMMON | {"head_dim": 16} | rope()
#: For the families whose heads divide the hidden size.
WIDE = COMMON | {"hidden_size": 64, "tie_word_embeddings": True} | rope()
EXPERTS: Settings = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LOCAL_EXPERTS: Settings = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
ROUTED_EXPERTS: Settings = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.7,
}
GROUPS: Settings = {"n_group": 2, "topk_group": 1}
MLA = (COMMON | ROUTED_EXPERTS) | {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
}
DEEPSEEK_YARN = yarn(mscale=0.7, mscale_all_dim=0.7)
DEEPSEEK_TRAPS = [rope(), yarn(), {"n_group": 1}]
SIGMOID: Settings = {"scoring_func": "sigmoid"}
MROPE = rope(rope_theta=5e6, mrope_section=[4, 2, 2], mrope_interleaved=True)
VL_MOE = DENSE | EXPERTS | MROPE | {"moe_intermediate_size": 64, "num_hidden_layers": 1}
GPT_OSS = DENSE | LOCAL_EXPERTS | yarn(truncate=False) | {"sliding_window": WINDOW}
GRANITE = WIDE | {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 4.0,
}
GRANITE_TRAPS: list[Settings] = [
    {"embedding_multiplier": 1.0},
    {"attention_multiplier": 0.25},
    {"residual_multiplier": 1.0},
    {"logits_scaling": 0.25},
]
MAMBA: Settings = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_expand": 2, "mamba_d_state": 16, "mamba_n_groups": 1}
HYBRID_LAYERS: Settings = {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 32}
LFM2 = WIDE | {"layer_types": ["conv", "full_attention"]}
LONGROPE = rope(
    "longrope",
    partial_rotary_factor=0.75,
    short_factor=[1.0, 1.1, 1.2, 1.4, 1.6, 2.0],
    long_factor=[1.3, 1.9, 3.0, 4.0, 6.0, 8.0],
)


def gemma3_ropes(local_theta: float, global_factor: float) -> Settings:
    sliding = {"rope_type": "default", "rope_theta": local_theta}
    full = {"rope_type": "linear", "factor": global_factor, "rope_theta": 1e6}
    return {"rope_parameters": {"sliding_attention": sliding, "full_attention": full}}


GEMMA3 = COMMON | {"head_dim": 16, "sliding_window": WINDOW, "intermediate_size": 32} | gemma3_ropes(1e4, 8.0)
GEMMA4 = COMMON | {
    "head_dim": 16,
    "global_head_dim": 32,
    "intermediate_size": 32,
    "sliding_window": WINDOW,
    "final_logit_softcapping": 30.0,
}

CASES = [
    Case(
        "qwen2",
        "qwen2",
        WIDE | yarn(),
        traps=[{"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 0}, rope()],
        published={"sliding_window": WINDOW, "max_window_layers": 0, "layer_types": None},
    ),
    Case("qwen3_moe", "qwen3_moe", DENSE | EXPERTS | yarn() | {"norm_topk_prob": True}, [{"norm_topk_prob": False}]),
    Case(
        "qwen3_moe-sparse_step",
        "qwen3_moe",
        DENSE | EXPERTS | {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": WINDOW},
        traps=[{"norm_topk_prob": True}, {"use_sliding_window": False}],
        published={"max_window_layers": 2},
        has_gguf=False,
    ),
    Case("qwen3_vl", "qwen3_vl_text", DENSE | MROPE, wrapper="qwen3_vl"),
    Case("qwen3_vl_moe", "qwen3_vl_moe_text", VL_MOE, wrapper="qwen3_vl_moe", transposes_experts=True),
    Case("qwen3_vl_moe-saved", "qwen3_vl_moe_text", VL_MOE, wrapper="qwen3_vl_moe", has_gguf=False),
    Case(
        "qwen3_next",
        "qwen3_next",
        (DENSE | EXPERTS | rope(partial_rotary_factor=0.5))
        | {"layer_types": ["linear_attention", "full_attention"], "shared_expert_intermediate_size": 32}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        | {"linear_key_head_dim": 16, "linear_value_head_dim": 16},
        traps=[{"norm_topk_prob": False}],
        published={"full_attention_interval": 2},
    ),
    Case(
        "gpt_oss",
        "gpt_oss",
        GPT_OSS,
        traps=[yarn(), {"sliding_window": WINDOW + 1}, {"swiglu_limit": 100.0}, {"swiglu_alpha": 1.0}],
        as_llama_cpp=yarn(),
    ),
    Case("gpt_oss-mxfp4", "gpt_oss", GPT_OSS | {"hidden_size": 96}, as_llama_cpp=yarn()),
    Case("mistral", "mistral", DENSE | {"sliding_window": WINDOW}, [{"sliding_window": None}], has_gguf=False),
    Case(
        "mistral3",
        "ministral3",
        DENSE | yarn(mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3),
        traps=[yarn(llama_4_scaling_beta=0.3), yarn(mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.0)],
        wrapper="mistral3",
    ),
    Case(
        "phi3",
        "phi3",
        WIDE | LONGROPE | {"original_max_position_embeddings": TRAINED_LENGTH, "sliding_window": 2 * WINDOW},
        traps=[{"sliding_window": None}, {"original_max_position_embeddings": 2 * TOKENS}],
        as_llama_cpp={"sliding_window": None},
    ),
    Case(
        "gemma3",
        "gemma3_text",
        GEMMA3 | {"num_hidden_layers": 6, "query_pre_attn_scalar": 16},
        traps=[{"sliding_window": WINDOW + 1}, gemma3_ropes(1e6, 8.0), gemma3_ropes(1e4, 1.0)],
        published={
            "layer_types": None,
            "rope_parameters": None,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
        wrapper="gemma3",
    ),
    Case(
        "gemma3_text",
        "gemma3_text",
        (GEMMA3 | gemma3_ropes(300.0, 8.0))
        | {"query_pre_attn_scalar": 6, "layer_types": ["full_attention", "sliding_attention"]},
        traps=[{"query_pre_attn_scalar": 16}, gemma3_ropes(1e4, 8.0)],
        has_gguf=False,
    ),
    Case(
        "gemma4-e2b",
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 5, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCABULARY}
        | {"layer_types": [f"{kind}_attention" for kind in ["sliding", "sliding", "full", "sliding", "full"]]},
        traps=[{"sliding_window": WINDOW + 1}],
        published={"global_head_dim": 32, "per_layer_config": None},
    ),
    Case(
        "gemma4_unified",
        "gemma4_unified_text",
        GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        has_gguf=False,
    ),
    Case(
        "deepseek_v2",
        "deepseek_v2",
        MLA | GROUPS | DEEPSEEK_YARN | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
        traps=DEEPSEEK_TRAPS,
        has_gguf=False,
    ),
    # llama.cpp knows the Lite models by their number of layers, so a small one with plain queries would not load there.
    Case("deepseek_v2-greedy", "deepseek_v2", MLA | DEEPSEEK_YARN, DEEPSEEK_TRAPS[:2]),
    Case("deepseek_v3", "deepseek_v3", MLA | GROUPS | DEEPSEEK_YARN, DEEPSEEK_TRAPS, published=SIGMOID),
    Case(
        "deepseek_v32",
        "deepseek_v32",
        # llama.cpp needs an indexer of 64 or more, of which RoPE rotates half.
        (MLA | GROUPS | DEEPSEEK_YARN)
        | {"qk_rope_head_dim": 32, "index_topk": WINDOW, "index_head_dim": 64, "index_n_heads": 12},
        traps=[{"index_topk": TOKENS}],
        # For this architecture llama.cpp takes `mscale` to be 1, as it is in the published model.
        as_llama_cpp=yarn(mscale=1.0, mscale_all_dim=1.0, attention_factor=(10 + log(8)) / (10 + 0.7 * log(8))),
        published=SIGMOID,
    ),
    Case(
        "kimi_k25",
        "deepseek_v3",
        MLA | {"n_group": 1, "topk_group": 1} | yarn(mscale=1.0, mscale_all_dim=1.0, beta_fast=1.0),
        published={"model_type": "kimi_k2"},
        wrapper="kimi_k25",
        has_gguf=False,
    ),
    Case(
        "glm4_moe_lite",
        "glm4_moe_lite",
        MLA | rope(),
        published=SIGMOID,
        mtp_layer={"mlp_layer_types": ["sparse"]},
    ),
    Case(
        "glm4_moe",
        "glm4_moe",
        DENSE | ROUTED_EXPERTS | rope(partial_rotary_factor=0.5) | {"attention_bias": True, "use_qk_norm": True},
        traps=[rope(partial_rotary_factor=1.0), {"norm_topk_prob": False}],
        mtp_layer={"first_k_dense_replace": 0},
    ),
    Case(
        "minimax_m2",
        "minimax_m2",
        DENSE | LOCAL_EXPERTS | rope(partial_rotary_factor=0.5),
        traps=[rope()],
        published={"rope_parameters": None, "partial_rotary_factor": None, "rope_theta": 1000.0, "rotary_dim": 8}
        | SIGMOID,
    ),
    Case("granite", "granite", GRANITE, GRANITE_TRAPS),
    Case("granitemoe", "granitemoe", GRANITE | LOCAL_EXPERTS, GRANITE_TRAPS),
    Case(
        "granitemoehybrid",
        "granitemoehybrid",
        GRANITE | LOCAL_EXPERTS | MAMBA | HYBRID_LAYERS,
        traps=[*GRANITE_TRAPS, {"position_embedding_type": "rope"}],
        published=HYBRID_LAYERS,
    ),
    Case(
        "granitemoehybrid-dense",
        "granitemoehybrid",
        GRANITE | MAMBA | HYBRID_LAYERS | {"num_local_experts": 0, "position_embedding_type": "rope"},
        traps=[{"position_embedding_type": None}],
        has_gguf=False,
    ),
    Case("lfm2", "lfm2", LFM2 | {"intermediate_size": 80, "block_multiple_of": 32}),
    Case("lfm2_moe", "lfm2_moe", LFM2 | EXPERTS | {"num_dense_layers": 1}, [{"use_expert_bias": False}]),
]
