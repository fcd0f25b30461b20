"""Settings that a fixture's own fields do not lead to: older spellings, RoPE scalings, windows and processors."""

from typing import Any

from settings.case import Case


def required(settings: dict[str, Any], *removed: str) -> Case:
    return Case(settings, list(removed), required=True)


YARN = {"factor": 4.0, "original_max_position_embeddings": 16}
SCHEMES: list[dict[str, Any]] = [
    {"rope_type": "yarn", **YARN},
    {"type": "yarn", **YARN},
    {"type": "yarn", "factor": 64.0},
    {"type": "yarn", "factor": None, "original_max_position_embeddings": 16},
    {"type": "yarn", **YARN, "attention_factor": 0.7, "beta_fast": 2, "beta_slow": 0.1},
    {"type": "yarn", **YARN, "mscale": 2.0, "mscale_all_dim": 0.5},
    {"type": "yarn", **YARN, "mscale": 2.0, "truncate": False},
    {"type": "linear", "factor": 2.0},
    {"type": "dynamic", "factor": 2.0},
    {"factor": 2.0},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
]
#: The cases for a file that has `rope_theta` at its top level.
OLDER_ROPE = [
    *(required({"rope_scaling": scheme}) for scheme in SCHEMES),
    required({"rope_parameters": SCHEMES[1] | {"rope_theta": 500.0}}),
    required({"rope_scaling": SCHEMES[0] | {"rope_theta": 500.0}}),
    required({"rope_scaling": SCHEMES[0], "original_max_position_embeddings": 64}),
    Case({"partial_rotary_factor": 0.5}),
]


def within(path: str, schemes: list[dict[str, Any]], is_required: bool = True) -> list[Case]:
    """A case for each RoPE scaling, merged into the object at `path`."""
    edits = [{f"{path}/{key}": value for key, value in scheme.items()} for scheme in schemes]
    return [Case(each, [f"{path}/rope_type"], is_required) for each in edits]


QWEN35 = [
    *within("rope_parameters", SCHEMES[:2] + SCHEMES[7:8]),
    required({}, "rope_parameters/partial_rotary_factor"),
    required({"partial_rotary_factor": 0.5}, "rope_parameters/partial_rotary_factor"),
    required({"rope_theta": 500.0}, "rope_parameters"),
    required({"full_attention_interval": 2}, "layer_types"),
    Case({"rope_scaling": SCHEMES[0]}),
]
INDEXERS = [required({"index_topk_pattern": pattern}, "indexer_types") for pattern in ("FF", ["full", "full"])]
DEEPSEEK_ROPES = {
    "main": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
    "compress": {"rope_type": "yarn", "rope_theta": 3000.0, "partial_rotary_factor": 0.5, **YARN},
}

#: A name lies in `text_config` if the fixture has one, unless it begins with a slash.
SPELLINGS: dict[str, list[Case]] = {
    "llama-biases": [
        *OLDER_ROPE,
        required({"sliding_window": 8}),
        required({"sliding_window": 4096}),
        required({"pretraining_tp": 2}),
        required({}, "rms_norm_eps", "max_position_embeddings"),
    ],
    "qwen3-sharded": [
        *OLDER_ROPE[:2],
        required({"sliding_window": 8}),
        required({"sliding_window": 8, "use_sliding_window": True}),
        required({"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 1}),
        required({"sliding_window": 8, "use_sliding_window": True, "layer_types": ["sliding_attention"] * 2}),
    ],
    "qwen35-safetensors": [
        *QWEN35,
        Case({"/rope_scaling": SCHEMES[0]}),
        Case({"/rms_norm_eps": 0.05}, ["rms_norm_eps"]),
    ],
    "qwen3_5_moe": [*QWEN35, Case({"norm_topk_prob": False})],
    "qwen4_exp": [
        *within("rope_parameters", SCHEMES[:2]),
        required({"output_gate_type": "silu"}),
        required({"norm_topk_prob": False}),
        required({"rope_parameters/partial_rotary_factor": 0.125, "indexer_budget": 64}),
        required({"eos_token_id": [297, 5]}),
    ],
    "glm_moe_dsa": [
        *INDEXERS,
        *within("rope_parameters", SCHEMES[:2], is_required=False),
        required({"index_topk_pattern": "FS"}, "indexer_types"),
        required({"index_topk_freq": 2, "index_skip_topk_offset": 1}, "indexer_types"),
        required({"num_experts": 3}, "n_routed_experts"),
        required({"rope_theta": 500.0}, "rope_parameters"),
    ],
    "glm5_next": [
        *INDEXERS,
        required({"linear_lower_bound": None}),
        required({"linear_attn_config": {"gate_lower_bound": -2.0}}),
        required({"linear_attn_config": {"gate_lower_bound": None}}),
        required({"linear_attn_config": {"gate_lower_bound": None, "safe_gate": False}}),
        required({"linear_attn_config": {"safe_gate": False}}),
    ],
    "deepseek_v4": [
        required({"rope_parameters": DEEPSEEK_ROPES}, "rope_scaling"),
        required({"rope_scaling/attention_factor": 1.25}),
        required({"partial_rotary_factor": 0.25}, "qk_rope_head_dim"),
        required({"qk_rope_head_dim": 8}, "partial_rotary_factor"),
        required({"index_topk": 64}, "partial_rotary_factor", "qk_rope_head_dim"),
        Case({"compress_ratios": [0, 0]}),
        Case({"layer_types": ["sliding_attention"] * 2}),
        Case({"scoring_func": "sigmoid"}),
        Case({"scoring_func": "softmax"}),
    ],
    "nemotron_h": [
        required({"mamba_n_groups": 2, "mamba_d_conv": 4}, "n_groups", "conv_kernel"),
        required({}, "num_hidden_layers"),
        Case({"hybrid_override_pattern": "M*"}),
        Case({"time_step_limit": [0.0, 0.05]}),
        Case({"mamba_dt_limit": [0.05, 1.0]}),
        Case({"mamba_conv_bias": False}),
        Case({"sliding_window": 8}),
    ],
    "gemma4": [
        *within("rope_parameters/sliding_attention", [SCHEMES[7] | {"rope_type": "linear"}]),
        *within("rope_parameters/full_attention", [{"rope_type": "proportional", "factor": 2.0}]),
        required({"use_bidirectional_attention": "vision"}),
        required({"layer_types": ["sliding_attention"] * 2}),
        Case({"use_bidirectional_attention": "all"}),
    ],
}


def generation_settings(plain: list[int]) -> list[dict[str, Any]]:
    """Settings that each change the reply `plain`."""
    return [
        {"suppress_tokens": [*plain[1:3], 10_000]},
        {"begin_suppress_tokens": plain[:1]},
        {"bad_words_ids": [plain[1:3], plain[5:6]]},
        {"sequence_bias": [[plain[1:3], -20.0], [[7], 1.5]]},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2, "sequence_bias": [[[7], 30.0]]},
        {"eos_token_id": plain[2], "min_new_tokens": 3},
        {"eos_token_id": plain[2], "min_length": 10},
        {"eos_token_id": plain[2], "min_length": 11},
        {"max_new_tokens": 5},
        {"repetition_penalty": 5.0},
    ]


OWN = "preprocessor_config.json/"
NESTED = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 400}, "image_mean": [0.1, 0.2, 0.3]}
TOWER = [
    required({"processor_config.json/image_processor": NESTED}),
    required({"processor_config.json/processor_class": "Qwen3VLProcessor"}),
    required({OWN + "max_pixels": 400}),
    required({OWN + "min_pixels": 2000, OWN + "max_pixels": 3000}),
    required({OWN + "do_normalize": False}),
    required({OWN + "rescale_factor": 0.002}),
    required({OWN + "do_rescale": False, OWN + "image_mean": 128.0, OWN + "image_std": 100.0}),
    required({}, OWN + "image_mean", OWN + "image_std"),
    required({}, OWN + "size"),
    Case({OWN + "resample": 2}),
    required({"config.json/vision_config/rope_parameters/rope_theta": 100.0}),
    required(
        {}, *(f"config.json/vision_config/{key}" for key in ("rope_parameters", "spatial_merge_size", "hidden_act"))
    ),
    Case({"config.json/vision_config/hidden_act": "gelu"}),
]
