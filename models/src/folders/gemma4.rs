//! Gemma 4's folders.

use serde_json::{Value as Json, json};
use tensorweld_graph::Weights;

use super::{COMMON_KEYS, Folder};
use crate::{LAYER_NAMES, Result, Source};

pub(crate) const FOLDER: Folder = Folder {
    model_types: &["gemma4", "gemma4_text"],
    names: &[NAMES, LAYER_NAMES],
    keys: &[COMMON_KEYS, KEYS],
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
    ("attention.layer_types", "layer_types"),
    ("attention.shared_kv_layers", "num_kv_shared_layers"),
    ("embedding_length_per_layer_input", "hidden_size_per_layer_input"),
    ("expert_used_count", "top_k_experts"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("rope.freq_base_swa", "rope_parameters.sliding_attention.rope_theta"),
    ("rope.scaling.factor", "rope_parameters.full_attention.factor"),
    ("rope.scaling.turning", "rope_parameters.full_attention.partial_rotary_factor"),
    ("rope.scaling.type", "rope_parameters.full_attention.rope_type"),
];

fn derive(source: &Source<'_>) -> Result<Json> {
    source.require_if_present(("", &["hidden_activation"]), "gelu_pytorch_tanh")?;
    source.require_if_present(("", &["use_bidirectional_attention"]), "vision")?;
    source.require_if_present(("", &["rope_parameters.sliding_attention.rope_type"]), "default")?;
    crate::gemma4::refuse_variants(source)?;
    let kinds: Vec<&str> = source.require("attention.layer_types")?;
    let rows =
        |layer: usize, name: &str| source.find(&format!("blk.{layer}.{name}.weight")).map(|it| it.shape.axes()[0]);
    let key_heads = |layer| Ok(rows(layer, "attn_k")? / rows(layer, "attn_q_norm")?.max(1));
    let layers = source.layers()?;
    Ok(json!({
        "attention.head_count_kv": (0..layers).map(key_heads).collect::<Result<Vec<_>>>()?,
        // The last layer is always global.
        "attention.key_length": rows(layers - 1, "attn_q_norm")?,
        "attention.sliding_window_pattern": Vec::from_iter(kinds.iter().map(|&kind| kind == "sliding_attention")),
        "rope.freq_base": source.positive(("", &["rope_parameters.full_attention.rope_theta"]), None)?,
    }))
}
