//! The vision tower of Gemma 4: a ViT with the layers of Gemma's decoder and 2D RoPE, over an image that keeps its
//! proportions. Windows of patches are averaged, and then normalised and projected.
//!
//! E2B and E4B clamp the input and the output of each matmul in a layer. The larger models standardise the averages.

use tensorweld_graph::{Scope, Value, Weights, ensure};
use tensorweld_images::{Filter, Fit, Patching, PixelOrder};
use tensorweld_ops::{Layers, Pairing, Rope, gelu, rms_norm, unit_rms};

use super::config::{Config, INTERMEDIATE_SIZE, MAX_MERGE_SIZE, leading_axis, read_axial_rope_theta, read_depth};
use super::config::{read_eps, read_heads, read_hidden_size, read_patch_size, require_gelu};
use super::layers::{Patches, TowerKind, average_windows};
use super::positions::PositionKind;
use super::processor::{Layout, NO_NORMALISATION, ProcessorDefaults, read_patching};
use crate::layers::FullAttention;
use crate::{Key, NameTable, Result, Source};

pub(super) const KIND: TowerKind = TowerKind {
    name: "gemma4v",
    architectures: &["gemma4", "gemma4_text"],
    prefixes: &["model.", ""],
    layer_prefixes: &["vision_tower.encoder.layers."],
    names: &[NAMES],
    transposed: None,
    config_defaults: r#"{"vision_config": {
        "num_hidden_layers": 16, "hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12,
        "patch_size": 16
    }}"#,
    positions: Some(PositionKind::Axes),
    has_mrope: false,
    takes_padding_token: true,
    read_config,
    build,
};

const PROCESSOR: ProcessorDefaults = ProcessorDefaults {
    fit: Fit::Fill,
    filter: Filter::Bicubic,
    min_tokens: 280,
    max_tokens: 280,
    normalisation: NO_NORMALISATION,
};

/// A layer's matrices lie under `linear`, and their bounds beside that.
const NAMES: NameTable = &[
    ("v.patch_embd", "vision_tower.patch_embedder.input_proj"),
    ("v.position_embd.weight", "vision_tower.patch_embedder.position_embedding_table"),
    ("ln1", "input_layernorm"),
    ("attn_q", "self_attn.q_proj.linear"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj.linear"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj.linear"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_out", "self_attn.o_proj.linear"),
    ("attn_out", "self_attn.o_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_post_norm", "post_attention_layernorm"),
    ("ln2", "pre_feedforward_layernorm"),
    ("ffn_gate", "mlp.gate_proj.linear"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj.linear"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj.linear"),
    ("ffn_down", "mlp.down_proj"),
    ("ffn_post_norm", "post_feedforward_layernorm"),
    ("v.std_bias", "vision_tower.std_bias"),
    ("v.std_scale", "vision_tower.std_scale"),
    ("mm.input_projection", "embed_vision.embedding_projection"),
];

fn read_config(source: &Source<'_>) -> Result<Config> {
    Ok(Config {
        depth: read_depth(source, "num_hidden_layers")?,
        hidden_size: read_hidden_size(source, "hidden_size")?,
        out_hidden_size: leading_axis(source, "mm.input_projection.weight")?,
        eps: read_eps(source, "rms_norm_eps", 1e-6)?,
        patching: read_pooled_patching(source)?,
        deepstack_visual_indexes: Vec::new(),
    })
}

/// How every size of Gemma 4 takes an image.
pub(super) fn read_pooled_patching(source: &Source<'_>) -> Result<Patching> {
    let pooling: Key<'_> = ("vision.projector.scale_factor", &["vision_config.pooling_kernel_size"]);
    let merge = if source.get::<usize>(pooling)?.is_some() { source.size_up_to(pooling, MAX_MERGE_SIZE)? } else { 3 };
    let order = if source.is_gguf() { PixelOrder::OneFrame } else { PixelOrder::OneFrameColourLast };
    read_patching(source, &PROCESSOR, Layout { patch: read_patch_size(source)?, merge, order })
}

/// Whether a tower has an optional part. A folder says so in `field`, and a GGUF file by having the part's `tensor`.
fn has_part(source: &Source<'_>, field: &str, tensor: &str) -> Result<bool> {
    let is_stated = source.get(("", &[&format!("vision_config.{field}")]))?.unwrap_or(false);
    Ok(if source.is_gguf() { source.find(tensor).is_ok() } else { is_stated })
}

fn build<'g>(s: Scope<'g>, source: &Source<'_>, config: &Config, patches: Patches<'g>) -> Result<Value<'g>> {
    require_gelu(source, "hidden_activation")?;
    let hidden_size = config.hidden_size;
    let intermediate_size = source.size(INTERMEDIATE_SIZE)?;
    let num_heads = read_heads(source, "num_attention_heads")?;
    let head_dim = leading_axis(source, "v.blk.0.attn_q_norm.weight")?;
    let num_kv_heads = leading_axis(source, "v.blk.0.attn_k.weight")? / head_dim;
    ensure!(head_dim.is_multiple_of(4), "heads of {head_dim} cannot turn with rows and columns");
    let is_clipped = has_part(source, "use_clipped_linears", "v.blk.0.attn_q.input_min")?;
    let linear = |s: Scope<'g>, name: &str, x, outputs| match is_clipped {
        true => clipped_linear(s, name, x, outputs),
        false => s.linear(name, x, outputs),
    };
    let norm = |s: Scope<'g>, name: &str, x| rms_norm(x, s.weight(name), config.eps);

    // The first half of a head follows a patch's column, and the second half its row.
    let inv_freq = s.child("rope").constant(&Rope::frequencies(head_dim / 2, read_axial_rope_theta(source, 100.0)?));
    let [by_row, by_column] = [1, 2].map(|axis| Rope::new(s, inv_freq, |_| axis, Pairing::Halves));
    let rope = |x| by_row.apply_to_tail(by_column.apply(x));

    let mut x = patches.with_positions(s.linear("v.patch_embd", (patches.pixels - 0.5) * 2.0, hidden_size));
    let mut attention = FullAttention::with_scale(1.0);
    for s in config.blocks(s) {
        let normed = norm(s, "ln1", x);
        let project = |name, heads: usize| linear(s, name, normed, heads * head_dim).reshape(&[heads, head_dim]);
        let q = rope(norm(s, "attn_q_norm", project("attn_q", num_heads)));
        let k = rope(norm(s, "attn_k_norm", project("attn_k", num_kv_heads)));
        let v = unit_rms(project("attn_v", num_kv_heads), config.eps);
        let attended = attention.apply(s, [q, k, v]);
        x = x + norm(s, "attn_post_norm", linear(s, "attn_out", attended, hidden_size));

        let normed = norm(s, "ln2", x);
        let [gate, up] = ["ffn_gate", "ffn_up"].map(|name| linear(s, name, normed, intermediate_size));
        x = s.tap(x + norm(s, "ffn_post_norm", linear(s, "ffn_down", gelu(gate) * up, hidden_size)));
    }
    let mut pooled = average_windows(x, config) * (hidden_size as f32).sqrt();
    if has_part(source, "standardize", "v.std_bias")? {
        let [bias, scale] = ["v.std_bias", "v.std_scale"].map(|name| s.tensor(name).expect_shape(&[hidden_size]));
        pooled = (pooled - bias) * scale;
    }
    Ok(s.linear("mm.input_projection", unit_rms(pooled, config.eps), config.out_hidden_size))
}

/// The linear layer `name`, with its input and its output clamped to the bounds that lie beside its matrix.
fn clipped_linear<'g>(s: Scope<'g>, name: &str, x: Value<'g>, outputs: usize) -> Value<'g> {
    let bound = |bound: &str| s.child(name).tensor(bound).expect_shape(&[1]);
    let clamped = x.maximum(bound("input_min")).minimum(bound("input_max"));
    s.linear(name, clamped, outputs).maximum(bound("output_min")).minimum(bound("output_max"))
}
