//! Qwen3, the base of the first Bonsai generation: Llama's decoder, with RMSNorm on each query and key head. Its mixtures
//! of experts have softmax routing and no shared expert, and Qwen3-VL adds M-RoPE.

use tensorweld_extend::refuse_expert_groups;
use tensorweld_extend::{Activation, BuildResult, EXPERT_NAMES, Family, Key, LAYER_NAMES, Moe, Scoring, Source};

use crate::layers::feed_forward::{FeedForward, MOE_INTERMEDIATE_SIZE};
use crate::layers::mrope::MropeSections;
use crate::layers::windows;
use crate::llama::{Config, QkNorm, build};

pub(crate) const FAMILY: Family = Family::new("qwen3", |s, source| build(s, source, &read_dense(source)?))
    .with_safetensors(&["qwen3"], &[LAYER_NAMES])
    .with_config_defaults(CONFIG_DEFAULTS)
    .with_strict_checks(&[]);

pub(crate) const MOE_FAMILY: Family = Family::new("qwen3moe", |s, source| build(s, source, &read_moe(source)?))
    .with_safetensors(&["qwen3_moe"], &[LAYER_NAMES, EXPERT_NAMES])
    .with_config_defaults(MOE_CONFIG_DEFAULTS)
    .with_strict_checks(&[]);

pub(crate) const VL_FAMILY: Family =
    Family::new("qwen3vl", |s, source| build(s, source, &read_vl(source, FeedForward::dense(source)?)?))
        .with_safetensors(&["qwen3_vl", "qwen3_vl_text"], &[LAYER_NAMES])
        .with_config_defaults(VL_CONFIG_DEFAULTS)
        .with_strict_checks(VL_HARMLESS_KEYS);

pub(crate) const VL_MOE_FAMILY: Family = Family::new("qwen3vlmoe", |s, source| {
    // transformers always normalises this family's routing weights.
    build(s, source, &read_vl(source, read_experts(source, ("expert_weights_norm", &[]))?)?)
})
.with_safetensors(&["qwen3_vl_moe", "qwen3_vl_moe_text"], &[LAYER_NAMES, EXPERT_NAMES])
.with_config_defaults(VL_MOE_CONFIG_DEFAULTS)
.with_strict_checks(VL_HARMLESS_KEYS);

/// The vision tower says how many layers take its features.
const VL_HARMLESS_KEYS: &[&str] = &["n_deepstack_layers"];

const CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": 32, "head_dim": 128, "max_position_embeddings": 32768, "rms_norm_eps": 1e-06,
    "sliding_window": 4096, "max_window_layers": 28
}"#;

const MOE_CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24, "num_attention_heads": 32,
    "num_key_value_heads": 4, "max_position_embeddings": 32768, "rms_norm_eps": 1e-06, "sliding_window": 4096,
    "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": false
}"#;

const VL_CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": 32, "head_dim": 128, "max_position_embeddings": 128000, "rms_norm_eps": 1e-06,
    "rope_theta": 500000.0
}"#;

const VL_MOE_CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 24, "num_attention_heads": 16,
    "num_key_value_heads": 16, "max_position_embeddings": 128000, "rms_norm_eps": 1e-06, "rope_theta": 500000.0,
    "moe_intermediate_size": 1408, "num_experts": 60, "num_experts_per_tok": 4
}"#;

fn read_dense(source: &Source<'_>) -> BuildResult<Config> {
    let windows_by_default = false;
    Ok(Config { qk_norm: QkNorm::EachHead, ..Config::read_dense(source, windows_by_default)? })
}

fn read_moe(source: &Source<'_>) -> BuildResult<Config> {
    let feed_forward = read_experts(source, ("expert_weights_norm", &["norm_topk_prob"]))?;
    // A window, if it is turned on, is in every layer whatever `max_window_layers` says.
    let sliding_windows = windows::by_layer_types(source, windows::read_switched_window(source, false)?, |_| true)?;
    Ok(Config { qk_norm: QkNorm::EachHead, sliding_windows, ..Config::read_with_whole_rope(source, feed_forward)? })
}

fn read_vl(source: &Source<'_>, feed_forward: FeedForward) -> BuildResult<Config> {
    let mrope = Some(MropeSections::read(source, [24, 20, 20])?);
    Ok(Config { qk_norm: QkNorm::EachHead, mrope, ..Config::read_with_whole_rope(source, feed_forward)? })
}

/// `norm_topk_prob` is the key of that setting, which is true if it is absent.
fn read_experts(source: &Source<'_>, norm_topk_prob: Key<'_>) -> BuildResult<FeedForward> {
    refuse_expert_groups(source, ("expert_group_count", &[]))?;
    source.require_if_present(("expert_gating_func", &[]), 1u32)?;
    let moe = Moe::plain(source, source.size(MOE_INTERMEDIATE_SIZE)?, Activation::Silu, Scoring::Softmax)?;
    FeedForward::sparse(
        source,
        if source.get(norm_topk_prob)? == Some(false) { moe.without_normalising() } else { moe },
    )
}
