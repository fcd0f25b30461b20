//! The vision tower of Gemma 3: SigLIP, a ViT with LayerNorm and GELU over a square image of one size. Windows of
//! patches are averaged, and then normalised and projected.

use tensorweld_graph::{Scope, Value, ensure};
use tensorweld_images::{Filter, Fit, PixelOrder};
use tensorweld_ops::{Layers, gelu, rms_norm};

use super::config::{Config, INTERMEDIATE_SIZE, MAX_MERGE_SIZE, leading_axis, read_depth, read_eps, read_heads};
use super::config::{read_hidden_size, read_patch_size, read_size, require_gelu, stored_shape};
use super::layers::{Patches, TowerKind, average_windows};
use super::positions::PositionKind;
use super::processor::{Layout, ProcessorDefaults, SYMMETRIC_NORMALISATION, read_patching};
use crate::layers::{FullAttention, biased_norm};
use crate::{NameTable, Result, Source};

pub(super) const KIND: TowerKind = TowerKind {
    name: "gemma3",
    architectures: &["gemma3", "gemma3_text"],
    prefixes: &["", "model."],
    layer_prefixes: &["vision_tower.vision_model.encoder.layers.", "vision_tower.encoder.layers."],
    names: &[NAMES],
    transposed: Some(PROJECTION),
    config_defaults: r#"{"mm_tokens_per_image": 256, "vision_config": {
        "num_hidden_layers": 12, "hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12,
        "patch_size": 16, "image_size": 224
    }}"#,
    positions: Some(PositionKind::Grid),
    has_mrope: false,
    takes_padding_token: false,
    read_config,
    build,
};

const PROJECTION: &str = "mm.input_projection.weight";
/// The maximum number of pixels on an image's side.
const MAX_IMAGE_SIZE: usize = 4096;
/// The number of patches on the side of a window, which a GGUF file leaves out unless it has another.
const USUAL_POOLING: usize = 4;

const NAMES: NameTable = &[
    ("v.patch_embd", "vision_tower.vision_model.embeddings.patch_embedding"),
    ("v.patch_embd", "vision_tower.embeddings.patch_embedding"),
    ("v.position_embd", "vision_tower.vision_model.embeddings.position_embedding"),
    ("v.position_embd", "vision_tower.embeddings.position_embedding"),
    ("v.post_ln", "vision_tower.vision_model.post_layernorm"),
    ("v.post_ln", "vision_tower.post_layernorm"),
    ("ln1", "layer_norm1"),
    ("ln2", "layer_norm2"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_out", "self_attn.out_proj"),
    ("ffn_up", "mlp.fc1"),
    ("ffn_down", "mlp.fc2"),
    ("mm.soft_emb_norm", "multi_modal_projector.mm_soft_emb_norm"),
    (PROJECTION, "multi_modal_projector.mm_input_projection_weight"),
];

fn read_config(source: &Source<'_>) -> Result<Config> {
    let hidden_size = read_hidden_size(source, "hidden_size")?;
    let patch = read_patch_size(source)?;
    let image_size = read_size(source, "image_size", "image_size", MAX_IMAGE_SIZE)?;
    let side = image_size / patch;
    let merge = if source.is_gguf() {
        source.size_or(("vision.projector.scale_factor", &[]), USUAL_POOLING)?
    } else {
        side / source.size(("", &["mm_tokens_per_image"]))?.isqrt()
    };
    ensure!(
        (1..=MAX_MERGE_SIZE).contains(&merge) && image_size.is_multiple_of(merge * patch),
        "an image of {image_size} pixels cannot be pooled in windows of {merge} patches of {patch}"
    );
    let positions = leading_axis(source, "v.position_embd.weight")?;
    ensure!(positions == side * side, "it has {positions} position embeddings for {side} × {side} patches");

    // MLX has a convolution's channels last.
    let has_colour_last = stored_shape(source, "v.patch_embd.weight")? == [hidden_size, patch, patch, 3] && patch != 3;
    let order = if has_colour_last { PixelOrder::OneFrameColourLast } else { PixelOrder::OneFrame };
    let tokens = (side / merge).pow(2);
    let processor = ProcessorDefaults {
        fit: Fit::Square,
        filter: Filter::Bilinear,
        min_tokens: tokens,
        max_tokens: tokens,
        normalisation: SYMMETRIC_NORMALISATION,
    };
    Ok(Config {
        depth: read_depth(source, "num_hidden_layers")?,
        hidden_size,
        out_hidden_size: leading_axis(source, PROJECTION)?,
        eps: read_eps(source, "layer_norm_eps", 1e-6)?,
        patching: read_patching(source, &processor, Layout { patch, merge, order })?,
        deepstack_visual_indexes: Vec::new(),
    })
}

fn build<'g>(s: Scope<'g>, source: &Source<'_>, config: &Config, patches: Patches<'g>) -> Result<Value<'g>> {
    require_gelu(source, "hidden_act")?;
    let hidden_size = config.hidden_size;
    let intermediate_size = source.size(INTERMEDIATE_SIZE)?;
    let num_heads = read_heads(source, "num_attention_heads")?;
    ensure!(hidden_size.is_multiple_of(num_heads), "{num_heads} heads cannot share a width of {hidden_size} evenly");
    let head_dim = hidden_size / num_heads;
    // llama.cpp's converter once gave these two each other's names.
    let is_swapped = source.is_gguf() && leading_axis(source, "v.blk.0.ffn_up.weight")? != intermediate_size;
    let [up, down] = if is_swapped { ["ffn_down", "ffn_up"] } else { ["ffn_up", "ffn_down"] };
    let norm = |s: Scope<'g>, name: &str, x| biased_norm(s, name, x, config.eps);

    let mut x = patches.with_positions(s.linear("v.patch_embd", patches.pixels, hidden_size));
    let mut attention = FullAttention::default();
    for s in config.blocks(s) {
        let normed = norm(s, "ln1", x);
        let project = |name| s.linear(name, normed, hidden_size).reshape(&[num_heads, head_dim]);
        let attended = attention.apply(s, ["attn_q", "attn_k", "attn_v"].map(project));
        x = x + s.linear("attn_out", attended, hidden_size);
        let activated = gelu(s.linear(up, norm(s, "ln2", x), intermediate_size));
        x = s.tap(x + s.linear(down, activated, hidden_size));
    }
    let pooled = average_windows(norm(s, "v.post_ln", x), config);
    // This norm scales by `1 + weight`, and llama.cpp's converter has added the 1 already.
    let stored_gain = s.weight("mm.soft_emb_norm");
    let gain = if source.is_gguf() { stored_gain } else { stored_gain + 1.0 };
    Ok(s.linear("mm.input_projection", rms_norm(pooled, gain, config.eps), config.out_hidden_size))
}
