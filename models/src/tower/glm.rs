//! GLM-5.3-Flash's tower.

use tensorweld_graph::{Scope, Value, Weights};
use tensorweld_images::{Fit, PixelOrder};
use tensorweld_ops::{Activation, Layers, exact_gelu, join_rows, layer_norm, rms_norm};

use super::processor::CLIP_COLOURS;
use super::{Attention, BLOCK_NAMES, Config, Kind};
use crate::decoder::require_silu;
use crate::{Result, Source};

pub(super) const KIND: Kind = Kind {
    name: "glm5v",
    architectures: &["glm5-next", "glm5next", "glm5_next"],
    names: &[BLOCK_NAMES, OWN_NAMES],
    fit: Fit::Pad,
    tokens: [16, 8000],
    colours: CLIP_COLOURS,
    eps: 1e-5,
    defaults: r#"{"vision_config": {
        "depth": 24, "hidden_size": 1024, "num_heads": 16, "patch_size": 14, "spatial_merge_size": 2,
        "out_hidden_size": 1536
    }}"#,
    has_grid: false,
    build,
};

const OWN_NAMES: &[(&str, &str)] = &[
    ("attn_q_norm", "attn.q_norm"),
    ("attn_k_norm", "attn.k_norm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("v.post_ln", "post_layernorm"),
    ("mm.patch_merger", "downsample"),
    ("mm.model.fc", "merger.proj"),
    ("mm.post_norm", "merger.post_projection_norm"),
    ("mm.gate", "merger.gate_proj"),
    ("mm.up", "merger.up_proj"),
    ("mm.down", "merger.down_proj"),
];

fn build<'g>(s: Scope<'g>, source: &Source<'_>, cfg: &Config, mut x: Value<'g>) -> Result<Value<'g>> {
    require_silu(source, "vision_config.hidden_act")?;
    source.require_if_present(("use_gelu", &[]), false)?;
    source.require_if_present(("use_silu", &[]), true)?;
    let has_biases = source.find("v.blk.0.attn_qkv.bias").is_ok();
    source.require_if_present(("", &["vision_config.attention_bias"]), has_biases)?;
    let limit = source.positive(("vision.swiglu_clamp", &["vision_config.swiglu_limit"]), Some(10.0))?;
    let norm = |s: Scope<'g>, name: &str, x| rms_norm(x, s.weight(name), cfg.eps);
    let mlp = |s: Scope<'g>, prefix: &str, x: Value<'g>| {
        let hidden = s.weight(&format!("{prefix}up")).shape().axes()[0];
        let units = Activation::ClampedSilu(limit).apply(|part| s.linear(&format!("{prefix}{part}"), x, hidden));
        s.linear(&format!("{prefix}down"), units, x.shape().last())
    };

    let mut attention = Attention::new(s, cfg);
    for s in cfg.blocks(s) {
        x = x + attention.apply(s, norm(s, "ln1", x), |name, x| norm(s, &format!("{name}_norm"), x));
        x = x + mlp(s, "ffn_", norm(s, "ln2", x));
    }
    let (s, windows) = (s.child("mm"), join_rows(norm(s, "v.post_ln", x), cfg.patching.window()));
    // This convolution has its channels where the first one has.
    let windows = if cfg.patching.order == PixelOrder::ColourLast { windows } else { windows.transpose() };
    let x = s.linear("model.fc", s.linear("patch_merger", windows.flatten(), cfg.output_width), cfg.output_width);
    Ok(mlp(s, "", exact_gelu(layer_norm(x, s.weight("post_norm"), s.tensor("post_norm.bias"), 1e-5))))
}
