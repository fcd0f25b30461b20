//! GLM-4.5 to 4.7: Llama's decoder with RoPE on half of each head, DeepSeek-V3's mixture of experts, and an MTP head.

use tensorweld_extend::{BuildResult, EXPERT_NAMES, Family, LAYER_NAMES, MTP_NAMES, NameTable, Source};

use crate::layers::feed_forward::FeedForward;
use crate::llama::{Config, QkNorm, build};

pub(crate) const FAMILY: Family = Family::new("glm4moe", |s, source| build(s, source, &read_config(source)?))
    .with_safetensors(&["glm4_moe"], &[NAMES, LAYER_NAMES, EXPERT_NAMES, MTP_NAMES])
    .with_config_defaults(CONFIG_DEFAULTS)
    .with_strict_checks(&[]);

const CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 4096, "intermediate_size": 10944, "num_hidden_layers": 46, "num_attention_heads": 96,
    "num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-05, "partial_rotary_factor": 0.5,
    "moe_intermediate_size": 1408, "n_routed_experts": 128, "num_experts_per_tok": 8, "n_shared_experts": 1,
    "routed_scaling_factor": 1.0, "topk_group": 1, "use_qk_norm": false
}"#;

fn read_config(source: &Source<'_>) -> BuildResult<Config> {
    let use_qk_norm = source.get(("", &["use_qk_norm"]))?.unwrap_or(source.layer_has(0, "attn_q_norm.weight"));
    Ok(Config {
        qk_norm: if use_qk_norm { QkNorm::EachHead } else { QkNorm::None },
        ffn_norm: "post_attention_norm",
        ..Config::read(source, FeedForward::read_deepseek(source)?)?
    })
}

const NAMES: NameTable = &[("post_attention_norm", "post_attention_layernorm")];
