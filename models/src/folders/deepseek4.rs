//! DeepSeek-V4's folders, as DeepSeek publishes them and as transformers saves them again.

use serde_json::{Value as Json, json};
use tensorweld_graph::Weights;

use super::{COMMON_KEYS, DRAFT_INPUT_NAMES, Folder, HYPER_CONNECTION_NAMES, leading, with_mixture};
use crate::{Result, Source};

pub(crate) const FOLDER: Folder = Folder {
    model_types: &["deepseek_v4"],
    names: &[NAMES, DRAFT_INPUT_NAMES, HYPER_CONNECTION_NAMES],
    keys: &[COMMON_KEYS, KEYS],
    derive,
};

const NAMES: &[(&str, &str)] = &[
    ("token_embd", "embed"),
    ("output_hc_fn.weight", "hc_head_fn"),
    ("output_hc_fn.weight", "hc_head.hc_fn"),
    ("output_hc_base.weight", "hc_head_base"),
    ("output_hc_base.weight", "hc_head.hc_base"),
    ("output_hc_scale.weight", "hc_head_scale"),
    ("output_hc_scale.weight", "hc_head.hc_scale"),
    ("attn_norm", "attn_norm"),
    ("attn_sinks.weight", "attn.attn_sink"),
    ("attn_q_a", "attn.wq_a"),
    ("attn_q_a_norm", "attn.q_norm"),
    ("attn_q_b", "attn.wq_b"),
    ("attn_kv", "attn.wkv"),
    ("attn_kv_a_norm", "attn.kv_norm"),
    ("attn_kv_a_norm", "attn.norm"),
    ("attn_output_a", "attn.wo_a"),
    ("attn_output_b", "attn.wo_b"),
    ("attn_compressor_kv", "attn.compressor.wkv"),
    ("attn_compressor_gate", "attn.compressor.wgate"),
    ("attn_compressor_ape.weight", "attn.compressor.ape"),
    ("attn_compressor_norm", "attn.compressor.norm"),
    ("indexer_compressor_kv", "attn.indexer.compressor.wkv"),
    ("indexer_compressor_gate", "attn.indexer.compressor.wgate"),
    ("indexer_compressor_ape.weight", "attn.indexer.compressor.ape"),
    ("indexer_compressor_norm", "attn.indexer.compressor.norm"),
    ("indexer.attn_q_b", "attn.indexer.wq_b"),
    ("indexer.proj", "attn.indexer.weights_proj"),
    ("ffn_norm", "ffn_norm"),
    ("ffn_gate_inp.weight", "ffn.gate.weight"),
    ("ffn_gate_tid2eid.weight", "ffn.gate.tid2eid"),
    ("exp_probs_b.bias", "ffn.gate.bias"),
    ("ffn_gate_exps", "ffn.experts.w1"),
    ("ffn_down_exps", "ffn.experts.w2"),
    ("ffn_up_exps", "ffn.experts.w3"),
    ("ffn_gate_shexp", "ffn.shared_experts.w1"),
    ("ffn_down_shexp", "ffn.shared_experts.w2"),
    ("ffn_up_shexp", "ffn.shared_experts.w3"),
    ("nextn.output_hc_fn.weight", "hc_head_fn"),
    ("nextn.output_hc_base.weight", "hc_head_base"),
    ("nextn.output_hc_scale.weight", "hc_head_scale"),
    ("nextn.shared_head_norm", "norm"),
];

const KEYS: &[(&str, &str)] = &[
    ("attention.compress_rope_freq_base", "compress_rope_theta"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.output_group_count", "o_groups"),
    ("attention.output_lora_rank", "o_lora_rank"),
    ("rope.scaling.factor", "rope_parameters.compress.factor"),
    ("rope.scaling.original_context_length", "rope_parameters.compress.original_max_position_embeddings"),
    ("rope.scaling.type", "rope_parameters.compress.rope_type"),
    ("rope.scaling.yarn_beta_fast", "rope_parameters.compress.beta_fast"),
    ("rope.scaling.yarn_beta_slow", "rope_parameters.compress.beta_slow"),
];

fn derive(source: &Source<'_>) -> Result<Json> {
    // A compressor has a bias for each token of a block.
    let block =
        |layer| source.find(&format!("blk.{layer}.attn_compressor_ape.weight")).map_or(0, |it| it.shape.padded()[1]);
    let settings = json!({
        "attention.compress_ratios": Vec::from_iter((0..=source.layers()?).map(block)),
        "hash_layer_count": leading(source, "ffn_gate_tid2eid.weight")?,
        "swiglu_clamp_exp": source.positive(("swiglu_clamp_exp", &[]), Some(10.0))?,
    });
    with_mixture(source, "sqrtsoftplus", settings)
}
