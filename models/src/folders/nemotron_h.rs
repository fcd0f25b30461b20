//! Nemotron's folders.

use serde_json::{Value as Json, json};
use tensorweld_graph::ensure;

use super::{COMMON_KEYS, DRAFT_INPUT_NAMES, Folder, count_where, with_mixture};
use crate::{Result, Source};

pub(crate) const FOLDER: Folder =
    Folder { model_types: &["nemotron_h"], names: &[NAMES, DRAFT_INPUT_NAMES], keys: &[COMMON_KEYS, KEYS], derive };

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
    ("ssm.conv_kernel", "conv_kernel"),
    ("ssm.group_count", "n_groups"),
    ("ssm.state_size", "ssm_state_size"),
    ("ssm.time_step_rank", "mamba_num_heads"),
];

fn derive(source: &Source<'_>) -> Result<Json> {
    source.require_if_present(("", &["mlp_hidden_act"]), "relu2")?;
    source.require_if_present(("", &["mamba_hidden_act"]), "silu")?;
    source.require_if_present(("", &["time_step_limit.0"]), 0f32)?;
    let limits: Vec<f64> = source.get(("", &["time_step_limit"]))?.unwrap_or_default();
    ensure!(
        matches!(limits[..], [] | [0.0, 1e30..=f64::MAX]),
        "time_step_limit is {limits:?}; a limit is not supported"
    );

    let size = |key: &str| source.size(("", &[key]));
    let kinds = source.get::<Vec<&str>>(("", &["layers_block_type"]))?;
    let layers = kinds.map_or_else(|| source.layers(), |kinds| Ok(kinds.len()))?;
    let settings = json!({
        "block_count": layers,
        "attention.head_count_kv": count_where(source, layers, "attn_q.weight", size("num_key_value_heads")?),
        "feed_forward_length": count_where(source, layers, "ffn_gate_inp.weight", size("moe_intermediate_size")?),
        "ssm.inner_size": size("mamba_num_heads")? * size("mamba_head_dim")?,
    });
    with_mixture(source, "sigmoid", settings)
}
