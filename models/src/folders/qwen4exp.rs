//! Qwen3.8 Flash Next's folders.

use serde_json::{Value as Json, json};

use super::qwen::QWEN35_NAMES;
use super::{EXPERT_NAMES, Folder};
use crate::{LAYER_NAMES, Result, Source};

pub(crate) const FOLDER: Folder = Folder {
    model_types: &["qwen4_exp", "qwen4_exp_text"],
    names: &[LAYER_NAMES, QWEN35_NAMES, EXPERT_NAMES, NAMES],
    keys: &[KEYS],
    defaults: DEFAULTS,
    derive,
};

const NAMES: &[(&str, &str)] = &[
    ("output_hc_norm", "hyper_connection_mixer.hc_norm"),
    ("output_hc_down", "hyper_connection_mixer.input_mix_weight_down"),
    ("output_hc_up", "hyper_connection_mixer.input_mix_weight_up"),
    ("hc_attn_norm", "attn_hyper_connection.hc_norm"),
    ("hc_attn_down", "attn_hyper_connection.input_mix_weight_down"),
    ("hc_attn_up", "attn_hyper_connection.input_mix_weight_up"),
    ("hc_attn_inject", "attn_hyper_connection.block_inject_weight"),
    ("hc_ffn_norm", "mlp_hyper_connection.hc_norm"),
    ("hc_ffn_down", "mlp_hyper_connection.input_mix_weight_down"),
    ("hc_ffn_up", "mlp_hyper_connection.input_mix_weight_up"),
    ("hc_ffn_inject", "mlp_hyper_connection.block_inject_weight"),
    ("indexer.qk_proj", "self_attn.indexer.index_qk_proj"),
    ("indexer.q_norm", "self_attn.indexer.q_layernorm"),
    ("indexer.k_norm", "self_attn.indexer.k_layernorm"),
    ("per_layer_token_embd", "ple.ple_embedding.ngram_embedding"),
    ("ple_hashes", "ple.ple_embedding"),
    ("ple_key", "ple.key_proj"),
    ("ple_value", "ple.value_proj"),
    ("ple_conv1d", "ple.conv1d"),
    ("ple_norm_key", "ple.norm_key"),
    ("ple_norm_query", "ple.norm_query"),
    ("ple_norm_conv", "ple.norm_conv"),
    ("nextn.e_proj", "mtp.fc_embedding"),
    ("nextn.h_proj", "mtp.fc_hidden"),
    ("nextn.hc_head_norm", "mtp.hyper_connection_mixer.hc_norm"),
    ("nextn.hc_head_down", "mtp.hyper_connection_mixer.input_mix_weight_down"),
    ("nextn.hc_head_up", "mtp.hyper_connection_mixer.input_mix_weight_up"),
];

const KEYS: &[(&str, &str)] = &[
    ("attention.compress_ratios", "indexer_compress_ratio"),
    ("attention.indexer.head_count", "indexer_n_heads"),
    ("attention.indexer.key_length", "indexer_head_dim"),
    ("attention.indexer.top_k", "indexer_budget"),
    ("expert_weights_norm", "norm_topk_prob"),
    ("hyper_connection.count", "hc_count"),
    ("hyper_connection.low_rank", "hc_lowrank"),
    ("ple.conv_kernel", "ple_conv_kernel_size"),
    ("ple.eos_token_id", "eos_token_id"),
    ("ple.heads_per_ngram", "heads_per_ngram"),
    ("ple.ngram_size", "ngram_size"),
];

const DEFAULTS: &str = r#"{
    "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_attention_heads": 16,
    "max_position_embeddings": 32768, "rms_norm_eps": 1e-06, "head_dim": 256, "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
    "linear_num_value_heads": 32, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    "num_experts": 512, "num_experts_per_tok": 10, "hc_count": 4, "hc_lowrank": 320, "ple_conv_kernel_size": 4,
    "ngram_size": 3, "heads_per_ngram": 8
}"#;

fn derive(source: &Source<'_>) -> Result<Json> {
    source.require_if_present(("", &["indexer_kv_heads"]), 1usize)?;
    let ordinals: Vec<usize> = source.get(("", &["ple_layer_ids"]))?.unwrap_or_default();
    let layers = Vec::from_iter(ordinals.iter().map(|nth| nth.wrapping_sub(1)));
    let Some(&layer) = layers.first() else { return Ok(json!({})) };
    let list = |name: &str| {
        source.checkpoint.metadata().require::<Vec<i64>>(&source.own_name(layer, &format!("ple_hashes.{name}")))
    };
    // Of several end tokens, the first counts.
    let ends = source.require::<Vec<u32>>("ple.eos_token_id").ok();
    Ok(json!({
        "ple.layers": layers,
        "ple.eos_token_id": ends.as_ref().and_then(|ends| ends.first()),
        "ple.layer_multipliers": list("layer_multipliers")?,
        "ple.head_offsets": list("ngram_heads_offsets")?,
        "ple.head_vocab_sizes": list("ngram_heads_vocab_sizes")?,
    }))
}
