//! Gemma 4's folders.

use serde_json::{Value as Json, json};
use tensorweld_graph::{Weights, ensure};

use super::{COMMON_KEYS, Folder, has};
use crate::{LAYER_NAMES, Result, Source};

pub(crate) const FOLDER: Folder = Folder {
    model_types: &["gemma4", "gemma4_text"],
    names: &[NAMES, LAYER_NAMES],
    keys: &[COMMON_KEYS, KEYS],
    defaults: DEFAULTS,
    derive,
};

const NAMES: &[(&str, &str)] = &[
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_norm", "pre_feedforward_layernorm"),
    ("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
    ("post_ffw_norm_1", "post_feedforward_layernorm_1"),
    ("post_ffw_norm_2", "post_feedforward_layernorm_2"),
    ("layer_output_scale.weight", "layer_scalar"),
    ("ffn_gate_inp.scale", "router.scale"),
    ("ffn_gate_inp", "router.proj"),
    ("ffn_down_exps.scale", "router.per_expert_scale"),
    ("ffn_gate_up_exps.weight", "experts.gate_up_proj"),
    ("ffn_down_exps.weight", "experts.down_proj"),
    ("ffn_gate_exps", "experts.switch_glu.gate_proj"),
    ("ffn_up_exps", "experts.switch_glu.up_proj"),
    ("ffn_down_exps", "experts.switch_glu.down_proj"),
    ("ffn_gate_exps", "experts.gate_proj"),
    ("ffn_up_exps", "experts.up_proj"),
    ("ffn_down_exps", "experts.down_proj"),
];

const KEYS: &[(&str, &str)] = &[
    ("attention.key_length_swa", "head_dim"),
    ("attention.shared_kv_layers", "num_kv_shared_layers"),
    ("embedding_length_per_layer_input", "hidden_size_per_layer_input"),
    ("expert_used_count", "top_k_experts"),
    ("final_logit_softcapping", "final_logit_softcapping"),
];

const DEFAULTS: &str = r#"{
    "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30, "num_attention_heads": 8,
    "head_dim": 256, "max_position_embeddings": 131072, "rms_norm_eps": 1e-06, "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000000.0}
    }
}"#;

fn derive(source: &Source<'_>) -> Result<Json> {
    source.require_if_present(("", &["hidden_activation"]), "gelu_pytorch_tanh")?;
    source.require_if_present(("", &["use_bidirectional_attention"]), "vision")?;
    crate::gemma4::refuse_variants(source)?;
    let rows =
        |layer: usize, name: &str| source.find(&format!("blk.{layer}.{name}.weight")).map(|it| it.shape.axes()[0]);
    let key_heads = |layer| Ok(rows(layer, "attn_k")? / rows(layer, "attn_q_norm")?.max(1));
    let layers = source.layers()?;
    let mut windowed: Vec<bool> = match source.get::<Vec<&str>>(("", &["layer_types"]))? {
        Some(kinds) => kinds.iter().map(|&kind| kind == "sliding_attention").collect(),
        None => (1..=layers).map(|nth| nth % 6 != 0).collect(),
    };
    // The last layer is always global.
    windowed.iter_mut().skip(layers - 1).for_each(|is_windowed| *is_windowed = false);
    check_switch(source, "enable_moe_block", has(source, 0, "ffn_gate_inp.weight"))?;
    check_switch(source, "attention_k_eq_v", !has(source, layers - 1, "attn_v.weight"))?;
    Ok(json!({
        "attention.head_count_kv": (0..layers).map(key_heads).collect::<Result<Vec<_>>>()?,
        "attention.key_length": rows(layers - 1, "attn_q_norm")?,
        "attention.sliding_window_pattern": windowed,
    }))
}

/// Refuses a flag that says otherwise than the tensors do.
fn check_switch(source: &Source<'_>, field: &str, by_tensors: bool) -> Result<()> {
    let stated = source.get(("", &[field]))?.unwrap_or(false);
    ensure!(stated == by_tensors, "{field} is {stated}, but the tensors are those of a model where it is {by_tensors}");
    Ok(())
}
