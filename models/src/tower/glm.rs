//! The vision tower of GLM-5.3-Flash: a ViT with RMSNorm, query and key norms and clamped SwiGLU, and a convolution and
//! an MLP that merge patches.

use tensorweld_graph::{Scope, Value, Weights};
use tensorweld_images::{Filter, Fit, PixelOrder};
use tensorweld_ops::{Activation, Layers, exact_gelu, join_rows, layer_norm, rms_norm};

use super::config::Config;
use super::layers::{AxialAttention, COMMON_NAMES, Patches, TowerKind, VISUAL_PREFIXES};
use super::processor::{CLIP_NORMALISATION, ProcessorDefaults};
use crate::{NameTable, Result, Source};

pub(super) const KIND: TowerKind = TowerKind {
    name: "glm5v",
    architectures: &["glm5-next", "glm5next", "glm5_next"],
    prefixes: VISUAL_PREFIXES,
    layer_prefixes: &["blocks."],
    names: &[COMMON_NAMES, NAMES],
    transposed: None,
    config_defaults: r#"{"vision_config": {
        "depth": 24, "hidden_size": 1024, "num_heads": 16, "patch_size": 14, "spatial_merge_size": 2,
        "out_hidden_size": 1536
    }}"#,
    positions: None,
    has_mrope: false,
    takes_padding_token: false,
    read_config: |source| Config::read_with_frames(source, 1e-5, &PROCESSOR),
    build,
};

const PROCESSOR: ProcessorDefaults = ProcessorDefaults {
    fit: Fit::Pad,
    filter: Filter::Bicubic,
    min_tokens: 16,
    max_tokens: 8000,
    normalisation: CLIP_NORMALISATION,
};

const NAMES: NameTable = &[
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

fn build<'g>(s: Scope<'g>, source: &Source<'_>, config: &Config, patches: Patches<'g>) -> Result<Value<'g>> {
    source.require_silu("vision_config.hidden_act")?;
    source.require_if_present(("use_gelu", &[]), false)?;
    source.require_if_present(("use_silu", &[]), true)?;
    let has_biases = source.find("v.blk.0.attn_qkv.bias").is_ok();
    source.require_if_present(("", &["vision_config.attention_bias"]), has_biases)?;
    let swiglu_limit = source.positive(("vision.swiglu_clamp", &["vision_config.swiglu_limit"]), Some(10.0))?;
    let norm = |s: Scope<'g>, name: &str, x| rms_norm(x, s.weight(name), config.eps);

    let mut x = patches.embed_frames(s, config);
    let mut attention = AxialAttention::read(s, source, config)?;
    for s in config.blocks(s) {
        x = x + attention.apply(s, norm(s, "ln1", x), |name, x| norm(s, name, x));
        x = s.tap(x + mlp(s, "ffn_", norm(s, "ln2", x), swiglu_limit));
    }
    let windows = join_rows(norm(s, "v.post_ln", x), config.patching.window());
    // The merger's convolution has its channel axis where the patch embedding has.
    let windows = if config.patching.order == PixelOrder::ColourLast { windows } else { windows.transpose() };

    let s = s.child("mm");
    let x = s.linear("patch_merger", windows.flatten(), config.out_hidden_size);
    let x = s.linear("model.fc", x, config.out_hidden_size);
    let x = exact_gelu(layer_norm(x, s.weight("post_norm"), s.tensor("post_norm.bias"), 1e-5));
    Ok(mlp(s, "", x, swiglu_limit))
}

/// A clamped SwiGLU MLP whose weights are `gate`, `up` and `down` after `prefix`. Its size is read from `up`.
fn mlp<'g>(s: Scope<'g>, prefix: &str, x: Value<'g>, swiglu_limit: f32) -> Value<'g> {
    let intermediate_size = s.weight(&format!("{prefix}up")).shape().axes()[0];
    let project = |name: &str| s.linear(&format!("{prefix}{name}"), x, intermediate_size);
    let activated = Activation::ClampedSilu(swiglu_limit).apply(|| project("gate"), || project("up"));
    s.linear(&format!("{prefix}down"), activated, x.shape().last())
}
