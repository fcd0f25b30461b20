//! DeepSeek-V4's folders, as DeepSeek publishes them and as transformers saves them again.

use serde_json::{Value as Json, json};
use tensorweld_graph::{Weights, ensure};

use super::{COMMON_KEYS, DRAFT_INPUT_NAMES, Folder, HYPER_CONNECTION_NAMES, leading, with_mixture};
use crate::{Result, Source};

pub(crate) const FOLDER: Folder = Folder {
    model_types: &["deepseek_v4"],
    names: &[NAMES, DRAFT_INPUT_NAMES, HYPER_CONNECTION_NAMES],
    keys: &[COMMON_KEYS, KEYS],
    defaults: DEFAULTS,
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
    ("attention.compress_rope_freq_base", "rope_parameters.compress.rope_theta"),
    ("attention.compress_rope_freq_base", "compress_rope_theta"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.output_group_count", "o_groups"),
    ("attention.output_lora_rank", "o_lora_rank"),
];

const DEFAULTS: &str = r#"{
    "hidden_size": 4096, "moe_intermediate_size": 2048, "num_hidden_layers": 43, "num_attention_heads": 64,
    "head_dim": 512, "q_lora_rank": 1024, "num_experts_per_tok": 6, "n_routed_experts": 256,
    "n_shared_experts": 1, "routed_scaling_factor": 1.5, "max_position_embeddings": 1048576,
    "compress_rope_theta": 160000.0, "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-06, "swiglu_limit": 10.0,
    "sliding_window": 128, "o_groups": 8, "o_lora_rank": 1024, "index_n_heads": 64, "index_head_dim": 128,
    "index_topk": 512, "rms_norm_eps": 1e-06
}"#;

fn derive(source: &Source<'_>) -> Result<Json> {
    // transformers always normalises the weights of experts.
    source.require_if_present(("", &["norm_topk_prob"]), true)?;
    // A compressor has a bias for each token of a block.
    let block =
        |layer| source.find(&format!("blk.{layer}.attn_compressor_ape.weight")).map_or(0, |it| it.shape.padded()[1]);
    let blocks = Vec::from_iter((0..=source.layers()?).map(block));
    check_blocks(source, &blocks[..blocks.len() - 1])?;
    let settings = json!({
        "attention.compress_ratios": blocks,
        "hash_layer_count": leading(source, "ffn_gate_tid2eid.weight")?,
        "rope.dimension_count": turning(source)?,
    });
    with_mixture(source, "sqrtsoftplus", settings)
}

/// How many values of a head RoPE turns.
fn turning(source: &Source<'_>) -> Result<usize> {
    let head_width = source.size(("attention.key_length", &[]))?;
    let part = source.get::<f64>(("", &["rope_parameters.main.partial_rotary_factor", "partial_rotary_factor"]))?;
    match part {
        Some(part) => Ok((head_width as f64 * part) as usize),
        None => source.size_or(("", &["qk_rope_head_dim"]), head_width / 8),
    }
}

/// Refuses settings under which transformers would leave out a compressor that the tensors have.
fn check_blocks(source: &Source<'_>, blocks: &[usize]) -> Result<()> {
    let (field, is_plain) = match source.get::<Vec<&str>>(("", &["layer_types"]))? {
        Some(kinds) => ("layer_types", Vec::from_iter(kinds.iter().map(|&kind| kind == "sliding_attention"))),
        None => {
            let ratios: Vec<usize> = source.get(("", &["compress_ratios"]))?.unwrap_or_default();
            ("compress_ratios", ratios.iter().map(|&ratio| ratio == 0).collect())
        }
    };
    for (layer, (&block, is_plain)) in blocks.iter().zip(is_plain).enumerate() {
        ensure!(is_plain == (block == 0), "{field} and the tensors disagree on whether layer {layer} has a compressor");
    }
    Ok(())
}
