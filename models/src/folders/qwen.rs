//! The folders of Qwen3, and of Qwen3.5 with and without experts.

use super::{EXPERT_NAMES, Folder, derive_nothing};
use crate::LAYER_NAMES;

pub(crate) const QWEN3: Folder = Folder {
    model_types: &["qwen3"],
    names: &[LAYER_NAMES],
    keys: &[],
    defaults: QWEN3_DEFAULTS,
    derive: derive_nothing,
};

pub(crate) const QWEN35: Folder = Folder {
    model_types: &["qwen3_5", "qwen3_5_text"],
    names: &[LAYER_NAMES, QWEN35_NAMES],
    defaults: QWEN35_DEFAULTS,
    ..QWEN3
};

pub(crate) const QWEN35_MOE: Folder = Folder {
    model_types: &["qwen3_5_moe", "qwen3_5_moe_text"],
    names: &[LAYER_NAMES, QWEN35_NAMES, EXPERT_NAMES],
    defaults: QWEN35_MOE_DEFAULTS,
    ..QWEN3
};

pub(super) const QWEN35_NAMES: &[(&str, &str)] = &[
    ("post_attention_norm", "post_attention_layernorm"),
    ("attn_qkv", "linear_attn.in_proj_qkv"),
    ("attn_gate", "linear_attn.in_proj_z"),
    ("ssm_alpha", "linear_attn.in_proj_a"),
    ("ssm_beta", "linear_attn.in_proj_b"),
    ("ssm_a", "linear_attn.A_log"),
    ("ssm_dt.bias", "linear_attn.dt_bias"),
    ("ssm_conv1d", "linear_attn.conv1d"),
    ("ssm_norm", "linear_attn.norm"),
    ("ssm_out", "linear_attn.out_proj"),
    ("nextn.enorm", "mtp.pre_fc_norm_embedding"),
    ("nextn.hnorm", "mtp.pre_fc_norm_hidden"),
    ("nextn.eh_proj", "mtp.fc"),
    ("nextn.shared_head_norm", "mtp.norm"),
];

const QWEN3_DEFAULTS: &str = r#"{
    "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": 32, "head_dim": 128, "max_position_embeddings": 32768, "rms_norm_eps": 1e-06,
    "sliding_window": 4096, "max_window_layers": 28
}"#;

const QWEN35_DEFAULTS: &str = r#"{
    "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32, "num_key_value_heads": 4,
    "num_attention_heads": 16, "max_position_embeddings": 32768, "rms_norm_eps": 1e-06, "head_dim": 256,
    "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "linear_num_key_heads": 16, "linear_num_value_heads": 32, "partial_rotary_factor": 0.25
}"#;

const QWEN35_MOE_DEFAULTS: &str = r#"{
    "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_attention_heads": 16,
    "max_position_embeddings": 32768, "rms_norm_eps": 1e-06, "head_dim": 256, "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
    "linear_num_value_heads": 32, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    "num_experts": 256, "num_experts_per_tok": 8, "partial_rotary_factor": 0.25
}"#;
