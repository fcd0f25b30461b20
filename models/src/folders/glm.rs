//! GLM-5's and GLM-5.3-Flash's folders.

use serde_json::{Value as Json, json};

use super::{COMMON_KEYS, DRAFT_INPUT_NAMES, EXPERT_NAMES, HYPER_CONNECTION_NAMES};
use super::{Folder, count_where, leading, with_mixture};
use crate::{LAYER_NAMES, Result, Source, rope};

pub(crate) const DSA: Folder = Folder {
    model_types: &["glm_moe_dsa"],
    names: &[LAYER_NAMES, NAMES, EXPERT_NAMES, DRAFT_INPUT_NAMES],
    keys: &[COMMON_KEYS, KEYS],
    derive: |source| {
        source.require_if_present(rope::SCHEME, "default")?;
        source.require_if_present(("", &["rope_interleave"]), true)?;
        source.require_if_present(("", &["indexer_rope_interleave"]), true)?;
        derive(source)
    },
};

pub(crate) const NEXT: Folder = Folder {
    model_types: &["glm5_next", "glm5_next_text"],
    names: &[LAYER_NAMES, NAMES, EXPERT_NAMES, DRAFT_INPUT_NAMES, HYPER_CONNECTION_NAMES, DELTA_NAMES],
    keys: &[COMMON_KEYS, KEYS],
    derive: |source| {
        let mut settings = derive(source)?;
        let heads = source.size(("attention.head_count", &[]))?;
        source.require_if_present(("", &["linear_attn_config.num_heads", "linear_num_heads"]), heads)?;
        settings["attention.head_count_kv"] = count_where(source, source.layers()?, "attn_q_a.weight", 1).into();
        settings["swiglu_clamp_exp"] = source.positive(("swiglu_clamp_exp", &[]), Some(10.0))?.into();
        let is_bounded = source.get(("", &["linear_attn_config.safe_gate"]))?.unwrap_or(true);
        settings["kda.gate_lower_bound"] =
            source.get(("kda.gate_lower_bound", &[]))?.or(is_bounded.then_some(-5f32)).into();
        Ok(settings)
    },
};

const NAMES: &[(&str, &str)] = &[
    ("attn_q_a", "self_attn.q_a_proj"),
    ("attn_q_a_norm", "self_attn.q_a_layernorm"),
    ("attn_q_b", "self_attn.q_b_proj"),
    ("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"),
    ("attn_kv_a_norm", "self_attn.kv_a_layernorm"),
    ("attn_k_b", "self_attn.embed_q"),
    ("attn_v_b", "self_attn.unembed_out"),
    ("indexer.attn_k", "self_attn.indexer.wk"),
    ("indexer.attn_q_b", "self_attn.indexer.wq_b"),
    ("indexer.proj", "self_attn.indexer.weights_proj"),
    ("indexer", "self_attn.indexer"),
    ("indexer_compressor_gate.weight", "self_attn.indexer.index_kpool_compress_gate"),
    ("indexer_compressor_ape.weight", "self_attn.indexer.index_kpool_compress_ape"),
    ("ffn_gate_shexp", "mlp.shared_experts.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_experts.up_proj"),
    ("ffn_down_shexp", "mlp.shared_experts.down_proj"),
    ("nextn.shared_head_norm", "shared_head.norm"),
];

const DELTA_NAMES: &[(&str, &str)] = &[
    ("ssm_conv1d_q", "self_attn.q_conv1d"),
    ("ssm_conv1d_k", "self_attn.k_conv1d"),
    ("ssm_conv1d_v", "self_attn.v_conv1d"),
    ("ssm_a", "self_attn.A_log"),
    ("ssm_dt.bias", "self_attn.dt_bias"),
    ("ssm_f_a", "self_attn.f_a_proj"),
    ("ssm_f_b", "self_attn.f_b_proj"),
    ("ssm_g_a", "self_attn.g_a_proj"),
    ("ssm_g_b", "self_attn.g_b_proj"),
    ("ssm_beta", "self_attn.b_proj"),
    ("ssm_norm", "self_attn.o_norm"),
];

const KEYS: &[(&str, &str)] = &[
    ("attention.indexer.kpool", "index_kpool"),
    ("attention.indexer.kpool_select_tail", "index_kpool_always_select_tail"),
    ("attention.kv_lora_rank", "kv_lora_rank"),
    ("attention.value_length_mla", "v_head_dim"),
    ("kda.gate_lower_bound", "linear_attn_config.gate_lower_bound"),
    ("kda.gate_lower_bound", "linear_lower_bound"),
    ("kda.head_dim", "linear_attn_config.head_dim"),
    ("kda.head_dim", "linear_head_dim"),
    ("ssm.conv_kernel", "linear_attn_config.short_conv_kernel_size"),
    ("ssm.conv_kernel", "linear_conv_kernel_dim"),
];

fn derive(source: &Source<'_>) -> Result<Json> {
    let turning = source.get::<u32>(("rope.dimension_count", &[]))?.unwrap_or(0);
    let settings = json!({
        "attention.key_length_mla": source.size(("", &["qk_nope_head_dim"]))? + turning as usize,
        "attention.indexer.types": indexing_layers(source)?,
        "leading_dense_block_count": leading(source, "ffn_up.weight")?,
    });
    with_mixture(source, "sigmoid", settings)
}

/// From a list of words, a string of letters, or a period.
fn indexing_layers(source: &Source<'_>) -> Result<Vec<bool>> {
    if let Some(kinds) = source.get::<Vec<&str>>(("", &["indexer_types"]))? {
        return Ok(kinds.iter().map(|&kind| kind != "shared").collect());
    } else if let Some(letters) = source.get::<&str>(("", &["index_topk_pattern"]))? {
        return Ok(letters.chars().map(|letter| letter != 'S').collect());
    }
    let period = source.size_or(("", &["index_topk_freq"]), 1)?;
    let offset = source.get(("", &["index_skip_topk_offset"]))?.unwrap_or(2);
    Ok((1..=source.layers()?).map(|nth| nth.saturating_sub(offset).is_multiple_of(period)).collect())
}
