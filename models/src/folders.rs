//! How safetensors folders differ from GGUF files, and what transformers assumes where `config.json` is silent.

pub(crate) mod deepseek4;
pub(crate) mod gemma4;
pub(crate) mod glm;
pub(crate) mod llama;
pub(crate) mod nemotron_h;
pub(crate) mod qwen;
pub(crate) mod qwen4exp;

use serde_json::Value as Json;
use tensorweld_graph::{Error, Weights};

use crate::names::Tables;
use crate::{Result, Source};

#[derive(Debug)]
pub(crate) struct Folder {
    pub model_types: &'static [&'static str],
    pub names: Tables,
    /// GGUF's keys, and their spellings in `config.json`.
    pub keys: Tables,
    /// An object of the values that transformers gives to the fields which `config.json` leaves out.
    pub defaults: &'static str,
    /// An object of the GGUF settings that have no such spelling. It also refuses variants.
    pub derive: fn(&Source<'_>) -> Result<Json>,
}

/// Routed experts come as transformers stacks them, as MLX does, or one by one.
pub(crate) const EXPERT_NAMES: &[(&str, &str)] = &[
    ("ffn_gate_inp", "mlp.gate"),
    ("exp_probs_b.bias", "mlp.gate.e_score_correction_bias"),
    ("ffn_gate_up_exps.weight", "mlp.experts.gate_up_proj"),
    ("ffn_down_exps.weight", "mlp.experts.down_proj"),
    ("ffn_gate_exps", "mlp.switch_mlp.gate_proj"),
    ("ffn_up_exps", "mlp.switch_mlp.up_proj"),
    ("ffn_down_exps", "mlp.switch_mlp.down_proj"),
    ("ffn_gate_exps", "mlp.experts.gate_proj"),
    ("ffn_up_exps", "mlp.experts.up_proj"),
    ("ffn_down_exps", "mlp.experts.down_proj"),
    ("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
    ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
];

const DRAFT_INPUT_NAMES: &[(&str, &str)] = &[
    ("nextn.enorm", "enorm"),
    ("nextn.hnorm", "hnorm"),
    ("nextn.eh_proj", "eh_proj"),
    ("nextn.e_proj", "e_proj"),
    ("nextn.h_proj", "h_proj"),
];

const HYPER_CONNECTION_NAMES: &[(&str, &str)] = &[
    ("hc_attn_fn.weight", "hc_attn_fn"),
    ("hc_attn_base.weight", "hc_attn_base"),
    ("hc_attn_scale.weight", "hc_attn_scale"),
    ("hc_ffn_fn.weight", "hc_ffn_fn"),
    ("hc_ffn_base.weight", "hc_ffn_base"),
    ("hc_ffn_scale.weight", "hc_ffn_scale"),
];

const COMMON_KEYS: &[(&str, &str)] = &[
    ("attention.head_count", "num_attention_heads"),
    ("attention.indexer.head_count", "index_n_heads"),
    ("attention.indexer.key_length", "index_head_dim"),
    ("attention.indexer.top_k", "index_topk"),
    ("attention.q_lora_rank", "q_lora_rank"),
    ("attention.sliding_window", "sliding_window"),
    ("expert_count", "num_local_experts"),
    ("expert_count", "num_experts"),
    ("expert_count", "n_routed_experts"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("expert_group_count", "n_group"),
    ("expert_shared_count", "n_shared_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("feed_forward_length", "intermediate_size"),
    ("hyper_connection.count", "hc_mult"),
    ("hyper_connection.epsilon", "hc_eps"),
    ("hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters"),
    ("swiglu_clamp_exp", "swiglu_limit"),
];

/// `settings`, and those of a [`Mixture`](crate::mixture::Mixture) whose defaults are not GGUF's.
fn with_mixture(source: &Source<'_>, usual_scoring: &str, mut settings: Json) -> Result<Json> {
    settings["expert_gating_func"] = match source.get(("", &["scoring_func"]))?.unwrap_or(usual_scoring) {
        "softmax" => 1.into(),
        "sigmoid" => 2.into(),
        "sqrtsoftplus" => 4.into(),
        other => {
            return Err(Error(format!("scoring_func is {other:?}; expected softmax, sigmoid or sqrtsoftplus")).into());
        }
    };
    settings["expert_weights_norm"] = source.get(("", &["norm_topk_prob"]))?.unwrap_or(true).into();
    settings["expert_weights_scale"] = source.positive(("", &["routed_scaling_factor"]), None)?.into();
    Ok(settings)
}

/// For a family whose settings all have a spelling.
fn derive_nothing(_: &Source<'_>) -> Result<Json> {
    Ok(Json::Null)
}

/// Whether a layer has a tensor. That tells its kind more simply than the settings do, whose spellings have changed.
fn has(source: &Source<'_>, layer: usize, name: &str) -> bool {
    source.find(&format!("blk.{layer}.{name}")).is_ok()
}

/// For each layer, `count` if it has the tensor `name`, or else zero. Then `count` for a draft block.
fn count_where(source: &Source<'_>, layers: usize, name: &str, count: usize) -> Vec<usize> {
    (0..=layers).map(|layer| if layer == layers || has(source, layer, name) { count } else { 0 }).collect()
}

/// How many layers have the tensor `name` before the first that does not.
fn leading(source: &Source<'_>, name: &str) -> Result<usize> {
    Ok((0..source.layers()?).take_while(|&layer| has(source, layer, name)).count())
}
