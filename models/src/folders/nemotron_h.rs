//! Nemotron's folders.

use serde_json::{Value as Json, json};
use tensorweld_graph::ensure;

use super::{COMMON_KEYS, DRAFT_INPUT_NAMES, Folder, count_where, with_mixture};
use crate::decoder::require_silu;
use crate::source::MAX_LAYERS;
use crate::{Result, Source};

pub(crate) const FOLDER: Folder = Folder {
    model_types: &["nemotron_h"],
    names: &[NAMES, DRAFT_INPUT_NAMES],
    keys: &[COMMON_KEYS, KEYS],
    defaults: DEFAULTS,
    derive,
};

const NAMES: &[(&str, &str)] = &[
    ("token_embd", "embeddings"),
    ("output_norm", "norm_f"),
    ("attn_norm", "norm"),
    ("attn_q", "mixer.q_proj"),
    ("attn_k", "mixer.k_proj"),
    ("attn_v", "mixer.v_proj"),
    ("attn_output", "mixer.o_proj"),
    ("ssm_in", "mixer.in_proj"),
    ("ssm_conv1d", "mixer.conv1d"),
    ("ssm_dt.bias", "mixer.dt_bias"),
    ("ssm_a", "mixer.A_log"),
    ("ssm_d", "mixer.D"),
    ("ssm_norm", "mixer.norm"),
    ("ssm_out", "mixer.out_proj"),
    ("ffn_gate_inp", "mixer.gate"),
    ("exp_probs_b.bias", "mixer.gate.e_score_correction_bias"),
    ("ffn_up_exps", "mixer.experts.up_proj"),
    ("ffn_down_exps", "mixer.experts.down_proj"),
    ("ffn_up_exps", "mixer.switch_mlp.fc1"),
    ("ffn_down_exps", "mixer.switch_mlp.fc2"),
    ("ffn_up_shexp", "mixer.shared_experts.up_proj"),
    ("ffn_down_shexp", "mixer.shared_experts.down_proj"),
    ("post_attention_norm", "mtp.layers.1.norm"),
    ("nextn.shared_head_norm", "final_layernorm"),
];

const KEYS: &[(&str, &str)] = &[
    ("attention.key_length", "head_dim"),
    ("attention.layer_norm_rms_epsilon", "layer_norm_epsilon"),
    ("expert_shared_feed_forward_length", "moe_shared_expert_intermediate_size"),
    ("moe_latent_size", "moe_latent_size"),
    ("ssm.conv_kernel", "mamba_d_conv"),
    ("ssm.conv_kernel", "conv_kernel"),
    ("ssm.group_count", "mamba_n_groups"),
    ("ssm.group_count", "n_groups"),
    ("ssm.state_size", "ssm_state_size"),
    ("ssm.time_step_rank", "mamba_num_heads"),
];

const DEFAULTS: &str = r#"{
    "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
    "max_position_embeddings": 4096, "ssm_state_size": 128, "mamba_num_heads": 128, "mamba_head_dim": 64,
    "n_groups": 8, "conv_kernel": 4, "use_conv_bias": true, "n_routed_experts": 8, "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688, "num_experts_per_tok": 2, "routed_scaling_factor": 1.0,
    "layer_norm_epsilon": 1e-05
}"#;

fn derive(source: &Source<'_>) -> Result<Json> {
    source.require_if_present(("", &["mlp_hidden_act"]), "relu2")?;
    require_silu(source, "mamba_hidden_act")?;
    // transformers writes an infinite limit as an object, so that each item is a key of its own.
    source.require_if_present(("", &["mamba_dt_limit.0", "time_step_limit.0"]), 0f32)?;
    let key = ("", &["mamba_dt_limit", "time_step_limit"][..]);
    let limits: Vec<f64> = source.get(key)?.unwrap_or_default();
    let is_unlimited = matches!(limits[..], [] | [0.0, 1e30..=f64::MAX]);
    ensure!(is_unlimited, "{} is {limits:?}; a limit is not supported", source.spelling(key));

    let size = |key: &str| source.size(("", &[key]));
    let kinds = source.get::<Vec<&str>>(("", &["layer_types", "layers_block_type"]))?.map(|kinds| kinds.len());
    let letters = source.get::<&str>(("", &["hybrid_override_pattern"]))?.map(str::len);
    let layers = kinds.or(letters).map_or_else(|| source.layers(), Ok)?.min(MAX_LAYERS + 1);
    let settings = json!({
        "block_count": layers,
        "attention.head_count_kv": count_where(source, layers, "attn_q.weight", size("num_key_value_heads")?),
        "feed_forward_length": count_where(source, layers, "ffn_gate_inp.weight", size("moe_intermediate_size")?),
        "ssm.inner_size": size("mamba_num_heads")? * size("mamba_head_dim")?,
    });
    with_mixture(source, "sigmoid", settings)
}
