//! GLM-5's and GLM-5.3-Flash's folders.

use serde_json::{Value as Json, json};

use super::{COMMON_KEYS, DRAFT_INPUT_NAMES, EXPERT_NAMES, HYPER_CONNECTION_NAMES};
use super::{Folder, count_where, leading, with_mixture};
use crate::{LAYER_NAMES, Result, Source};

pub(crate) const DSA: Folder = Folder {
    model_types: &["glm_moe_dsa"],
    names: &[LAYER_NAMES, NAMES, EXPERT_NAMES, DRAFT_INPUT_NAMES],
    keys: &[COMMON_KEYS, KEYS],
    defaults: DSA_DEFAULTS,
    derive: |source| {
        source.require_if_present(("", &["rope_interleave"]), true)?;
        source.require_if_present(("", &["indexer_rope_interleave"]), true)?;
        derive(source)
    },
};

pub(crate) const NEXT: Folder = Folder {
    model_types: &["glm5_next", "glm5_next_text"],
    names: &[LAYER_NAMES, NAMES, EXPERT_NAMES, DRAFT_INPUT_NAMES, HYPER_CONNECTION_NAMES, DELTA_NAMES],
    keys: &[COMMON_KEYS, KEYS],
    defaults: NEXT_DEFAULTS,
    derive: |source| {
        let mut settings = derive(source)?;
        let heads = source.size(("attention.head_count", &[]))?;
        source.require_if_present(("", &["linear_attn_config.num_heads", "linear_num_heads"]), heads)?;
        settings["attention.head_count_kv"] = count_where(source, source.layers()?, "attn_q_a.weight", 1).into();
        settings["kda.gate_lower_bound"] = decay_bound(source)?.into();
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
    ("kda.head_dim", "linear_attn_config.head_dim"),
    ("kda.head_dim", "linear_head_dim"),
    ("rope.dimension_count", "qk_rope_head_dim"),
    ("ssm.conv_kernel", "linear_attn_config.short_conv_kernel_size"),
    ("ssm.conv_kernel", "linear_conv_kernel_dim"),
];

const DSA_DEFAULTS: &str = r#"{
    "hidden_size": 6144, "num_hidden_layers": 78, "n_routed_experts": 256, "q_lora_rank": 2048,
    "qk_rope_head_dim": 64, "qk_nope_head_dim": 192, "max_position_embeddings": 202752,
    "intermediate_size": 12288, "moe_intermediate_size": 2048, "num_attention_heads": 64, "n_shared_experts": 1,
    "routed_scaling_factor": 2.5, "kv_lora_rank": 512, "v_head_dim": 256, "num_experts_per_tok": 8,
    "rms_norm_eps": 1e-05, "index_topk": 2048, "index_head_dim": 128, "index_n_heads": 32
}"#;

const NEXT_DEFAULTS: &str = r#"{
    "hidden_size": 4096, "num_hidden_layers": 45, "n_routed_experts": 288, "q_lora_rank": 1536,
    "qk_nope_head_dim": 256, "max_position_embeddings": 1048576, "intermediate_size": 12288,
    "moe_intermediate_size": 2048, "num_attention_heads": 64, "n_shared_experts": 1, "routed_scaling_factor": 2.5,
    "kv_lora_rank": 512, "v_head_dim": 256, "num_experts_per_tok": 8, "rms_norm_eps": 1e-05, "index_topk": 2048,
    "index_head_dim": 128, "index_n_heads": 32, "swiglu_limit": 10.0, "linear_head_dim": 128,
    "linear_num_heads": 64, "linear_conv_kernel_dim": 4, "linear_lower_bound": -5.0, "hc_mult": 4,
    "hc_eps": 1e-06, "hc_sinkhorn_iters": 20, "index_kpool": 16
}"#;

fn derive(source: &Source<'_>) -> Result<Json> {
    let turning = source.get::<u32>(("rope.dimension_count", &[]))?.unwrap_or(0);
    let settings = json!({
        "attention.key_length_mla": source.size(("", &["qk_nope_head_dim"]))? + turning as usize,
        "attention.indexer.types": indexing_layers(source)?,
        "leading_dense_block_count": leading(source, "ffn_up.weight")?,
    });
    with_mixture(source, "sigmoid", settings)
}

/// The least logarithm of a decay. A `null` means none, unless `linear_attn_config` asks for a safe gate.
fn decay_bound(source: &Source<'_>) -> Result<Option<f32>> {
    const OLDER: &str = "linear_attn_config.gate_lower_bound";
    let bound = if source.is_null(OLDER) { None } else { source.get(("", &[OLDER, "linear_lower_bound"]))? };
    let has_older = source.is_null(OLDER) || source.has_object("linear_attn_config");
    let is_safe = source.get(("", &["linear_attn_config.safe_gate"]))?.unwrap_or(has_older);
    Ok(bound.or(is_safe.then_some(-5.0)))
}

/// From a list of words, a string of letters, or a period.
fn indexing_layers(source: &Source<'_>) -> Result<Vec<bool>> {
    let listed_pattern = source.get::<Vec<&str>>(("", &["index_topk_pattern"])).ok().flatten();
    if let Some(kinds) = source.get::<Vec<&str>>(("", &["indexer_types"]))?.or(listed_pattern) {
        return Ok(kinds.iter().map(|&kind| kind != "shared").collect());
    } else if let Some(letters) = source.get::<&str>(("", &["index_topk_pattern"]))? {
        return Ok(letters.chars().map(|letter| letter != 'S').collect());
    }
    let period = source.size_or(("", &["index_topk_freq"]), 1)?;
    let offset = source.get(("", &["index_skip_topk_offset"]))?.unwrap_or(2);
    Ok((1..=source.layers()?).map(|nth| nth.saturating_sub(offset).is_multiple_of(period)).collect())
}
