//! What Gemma 4's unified models have in place of a vision tower: all the pixels of a token are one patch, which is
//! normalised and projected with no attention.

use tensorweld_graph::{Scope, Value};
use tensorweld_images::Patching;
use tensorweld_ops::{Layers, join_rows, unit_rms};

use super::config::{Config, leading_axis, read_eps, read_hidden_size};
use super::gemma4::read_pooled_patching;
use super::layers::{Patches, TowerKind};
use super::positions::PositionKind;
use crate::layers::biased_norm;
use crate::{NameTable, Result, Source};

pub(super) const KIND: TowerKind = TowerKind {
    name: "gemma4uv",
    architectures: &["gemma4", "gemma4_unified", "gemma4_unified_text"],
    prefixes: &["model.", ""],
    // It has no layers, and is recognised by its norms.
    layer_prefixes: &["vision_embedder.patch_ln"],
    names: &[NAMES],
    transposed: None,
    config_defaults: r#"{"vision_config": {"mm_embed_dim": 3840, "patch_size": 16}}"#,
    positions: Some(PositionKind::Axes),
    has_mrope: false,
    takes_padding_token: true,
    read_config,
    build,
};

/// The epsilon of the LayerNorms, which is PyTorch's default.
const LAYER_NORM_EPS: f32 = 1e-5;

const NAMES: NameTable = &[
    ("v.patch_norm.1", "vision_embedder.patch_ln1"),
    ("v.patch_embd", "vision_embedder.patch_dense"),
    ("v.patch_norm.2", "vision_embedder.patch_ln2"),
    ("v.position_embd.weight", "vision_embedder.pos_embedding"),
    ("v.patch_norm.3", "vision_embedder.pos_norm"),
    ("mm.input_projection", "embed_vision.embedding_projection"),
];

fn read_config(source: &Source<'_>) -> Result<Config> {
    let pooled = read_pooled_patching(source)?;
    Ok(Config {
        depth: 0,
        hidden_size: read_hidden_size(source, "mm_embed_dim")?,
        out_hidden_size: leading_axis(source, "mm.input_projection.weight")?,
        eps: read_eps(source, "rms_norm_eps", 1e-6)?,
        patching: Patching { patch: pooled.patch * pooled.merge, merge: 1, ..pooled },
        deepstack_visual_indexes: Vec::new(),
    })
}

fn build<'g>(s: Scope<'g>, _: &Source<'_>, config: &Config, patches: Patches<'g>) -> Result<Value<'g>> {
    let norm = |name: &str, x| biased_norm(s, name, x, LAYER_NORM_EPS);
    let x = s.linear("v.patch_embd", norm("v.patch_norm.1", patches.pixels), config.hidden_size);
    let x = norm("v.patch_norm.3", patches.with_positions(norm("v.patch_norm.2", x)));
    let tokens = join_rows(x, config.patching.window()).flatten();
    Ok(s.linear("mm.input_projection", unit_rms(tokens, config.eps), config.out_hidden_size))
}
