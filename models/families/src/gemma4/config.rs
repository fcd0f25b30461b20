//! Gemma 4's settings, and the names of its tensors.

use tensorweld_extend::{Attention, BuildResult, Decoder, Extent, Key, NameTable, RopeFrequencies};
use tensorweld_extend::{RopeSettings, Source, check_rotary_dim, ensure, refuse_expert_groups};

use crate::gemma::{Config, LayerType, MoeConfig};
use crate::layers::feed_forward::INTERMEDIATE_SIZE;
use crate::layers::windows::{self, SLIDING_WINDOW};

pub(super) fn read_config(source: &Source<'_>) -> BuildResult<Config> {
    source.require_if_present(("", &["hidden_activation"]), "gelu_pytorch_tanh")?;
    let decoder = Decoder::read(source)?;
    let is_sliding = read_is_sliding(source, decoder.layers)?;
    let first_shared_layer = read_first_shared_layer(source, &is_sliding[..decoder.layers])?;
    // The last global layer that has keys of its own.
    let global_layer = (0..first_shared_layer).rfind(|&layer| !is_sliding[layer]).unwrap_or(decoder.layers - 1);
    if !source.is_gguf() {
        check_flag(source, "enable_moe_block", source.layer_has(0, "ffn_gate_inp.weight"))?;
        check_flag(source, "attention_k_eq_v", !source.layer_has(global_layer, "attn_v.weight"))?;
    }
    let mut intermediate_sizes = source.sizes_per_layer(INTERMEDIATE_SIZE)?;
    if source.get(("", &["use_double_wide_mlp"]))? == Some(true) {
        intermediate_sizes[first_shared_layer..].iter_mut().for_each(|size| *size *= 2);
    }
    let per_layer_input: Key<'_> = ("embedding_length_per_layer_input", &["hidden_size_per_layer_input"]);
    let has_per_layer_input = source.get(per_layer_input)?.unwrap_or(0usize) > 0;
    let mut global = read_global(source, global_layer)?;
    let mut sliding = read_sliding(source)?;
    if read_is_bidirectional_in_images(source, has_per_layer_input)? && source.sees_images() {
        sliding.attention = sliding.attention.bidirectional_in_images();
        // Only the unified models, which have no tower to mix an image's patches, do so in their global layers too.
        if source.projector_type() == Some("gemma4uv") {
            global.attention = global.attention.bidirectional_in_images();
        }
    }
    // llama.cpp has a cap of its own for a file that gives none.
    let cap = source.get::<f32>(("final_logit_softcapping", &["final_logit_softcapping"]))?;
    let cap = cap.or(source.is_gguf().then_some(30.0));
    Ok(Config {
        moe: read_moe(source)?,
        intermediate_sizes,
        num_key_value_heads: read_kv_heads(source, first_shared_layer)?,
        num_attention_heads: source.size(("attention.head_count", &["num_attention_heads"]))?,
        global,
        sliding,
        is_sliding,
        norms_values: true,
        first_shared_layer,
        hidden_size_per_layer_input: has_per_layer_input.then(|| source.size(per_layer_input)).transpose()?,
        final_logit_softcapping: cap.filter(|&cap| cap > 0.0),
        decoder,
    })
}

/// Whether an image's tokens see each other both ways.
fn read_is_bidirectional_in_images(source: &Source<'_>, has_per_layer_input: bool) -> BuildResult<bool> {
    let key: Key<'_> = ("", &["use_bidirectional_attention"]);
    source.require_if_present(key, "vision")?;
    // GGUF has no key for this. Of the published models, only E2B and E4B are causal.
    Ok(if source.is_gguf() { !has_per_layer_input } else { source.get::<&str>(key)?.is_some() })
}

/// Most pairs of a global layer's RoPE do not rotate, which GGUF says in the tensor `rope_freqs`. `layer` is one of the
/// global layers.
pub(super) fn read_global(source: &Source<'_>, layer: usize) -> BuildResult<LayerType> {
    let head_dim =
        if source.is_gguf() { source.size(("attention.key_length", &[]))? } else { head_dim_of(source, layer)? };
    source.require_if_present(("attention.value_length", &[]), head_dim)?;
    let rope = read_whole_head_rope(&RopeSettings::for_layer_type(source, "full_attention"), head_dim)?;
    Ok(LayerType { head_dim, extent: Extent::Whole, rope, attention: Attention::with_scale(1.0) })
}

pub(super) fn read_sliding(source: &Source<'_>) -> BuildResult<LayerType> {
    let head_dim = source.size(("attention.key_length_swa", &["head_dim"]))?;
    source.require_if_present(("attention.value_length_swa", &[]), head_dim)?;
    let settings = RopeSettings::for_layer_type(source, "sliding_attention");
    let rope = if source.is_gguf() {
        // In GGUF, RoPE scaling applies only to the global layers.
        let rotary_dim = source.size_or(("rope.dimension_count_swa", &[]), head_dim)?;
        check_rotary_dim(rotary_dim, head_dim)?;
        let theta = source.positive(("rope.freq_base_swa", &[]), Some(10_000.0))?;
        RopeFrequencies::unscaled(rotary_dim, theta).with_attention_factor(settings.attn_factor()?)
    } else {
        read_whole_head_rope(&settings, head_dim)?
    };
    let attention = Attention::with_scale(1.0);
    Ok(LayerType { head_dim, extent: Extent::Window(source.size(SLIDING_WINDOW)?), rope, attention })
}

fn read_moe(source: &Source<'_>) -> BuildResult<Option<MoeConfig>> {
    let num_experts: Key<'_> = ("expert_count", &["num_local_experts", "num_experts", "n_routed_experts"]);
    if source.get(num_experts)?.unwrap_or(0usize) == 0 {
        return Ok(None);
    }
    refuse_expert_groups(source, ("expert_group_count", &["n_group"]))?;
    Ok(Some(MoeConfig {
        num_experts: source.size(num_experts)?,
        top_k_experts: source.size(("expert_used_count", &["num_experts_per_tok", "top_k_experts"]))?,
        moe_intermediate_size: source.size(("expert_feed_forward_length", &["moe_intermediate_size"]))?,
    }))
}

/// The first layer that reads an earlier layer's KV cache, or the number of layers if none does.
fn read_first_shared_layer(source: &Source<'_>, is_sliding: &[bool]) -> BuildResult<usize> {
    let key: Key<'_> = ("attention.shared_kv_layers", &["num_kv_shared_layers"]);
    let shared_layers: usize = source.get(key)?.unwrap_or(0);
    let (owners, sharers) = is_sliding.split_at(is_sliding.len().saturating_sub(shared_layers));
    ensure!(
        sharers.iter().all(|kind| owners.contains(kind)),
        "{} is {shared_layers}, which leaves a layer no earlier one of its kind to share keys and values with",
        source.spelling(key)
    );
    Ok(owners.len())
}

/// Refuses a flag in `config.json` that contradicts the tensors.
fn check_flag(source: &Source<'_>, field: &str, by_tensors: bool) -> BuildResult<()> {
    let stated = source.get(("", &[field]))?.unwrap_or(false);
    ensure!(stated == by_tensors, "{field} is {stated}, but the tensors are those of a model where it is {by_tensors}");
    Ok(())
}

fn read_whole_head_rope(settings: &RopeSettings<'_, '_>, head_dim: usize) -> BuildResult<RopeFrequencies> {
    settings.require_whole_heads()?;
    settings.frequencies(settings.rotary_dim(head_dim)?)
}

/// A layer's head dim, from the size of its query norm.
fn head_dim_of(source: &Source<'_>, layer: usize) -> BuildResult<usize> {
    Ok(source.tensor_shape(layer, "attn_q_norm.weight")?.axes()[0])
}

/// The number of KV heads in each of the first `layers` layers. In a folder, the tensors' shapes give it.
fn read_kv_heads(source: &Source<'_>, layers: usize) -> BuildResult<Vec<usize>> {
    if source.is_gguf() {
        return source.sizes_per_layer(("attention.head_count_kv", &[]));
    }
    let kv_heads = |layer| Ok(source.tensor_shape(layer, "attn_k.weight")?.axes()[0] / head_dim_of(source, layer)?);
    (0..layers).map(kv_heads).collect()
}

pub(super) fn read_is_sliding(source: &Source<'_>, layers: usize) -> BuildResult<Vec<bool>> {
    if source.is_gguf() {
        let pattern: Key<'_> = ("attention.sliding_window_pattern", &[]);
        return source.per_layer(pattern)?.map_or_else(|| source.require(pattern), Ok);
    }
    let mut is_sliding = windows::read_is_sliding(source, |layer| layer % 6 != 5)?;
    // transformers always makes the last layer global.
    is_sliding[layers - 1] = false;
    Ok(is_sliding)
}

pub(super) const NAMES: NameTable = &[
    ("per_layer_token_embd", "embed_tokens_per_layer"),
    ("per_layer_model_proj", "per_layer_model_projection"),
    ("per_layer_proj_norm", "per_layer_projection_norm"),
    ("inp_gate", "per_layer_input_gate"),
    ("proj", "per_layer_projection"),
    ("post_norm", "post_per_layer_input_norm"),
    ("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
    ("post_ffw_norm_1", "post_feedforward_layernorm_1"),
    ("post_ffw_norm_2", "post_feedforward_layernorm_2"),
    ("layer_output_scale.weight", "layer_scalar"),
    ("ffn_gate_inp.scale", "router.scale"),
    ("ffn_gate_inp", "router.proj"),
    ("ffn_gate_inp.per_expert_scale", "router.per_expert_scale"),
    ("ffn_gate_up_exps.weight", "experts.gate_up_proj"),
    ("ffn_down_exps.weight", "experts.down_proj"),
    ("ffn_gate_exps", "experts.switch_glu.gate_proj"),
    ("ffn_up_exps", "experts.switch_glu.up_proj"),
    ("ffn_down_exps", "experts.switch_glu.down_proj"),
    ("ffn_gate_exps", "experts.gate_proj"),
    ("ffn_up_exps", "experts.up_proj"),
    ("ffn_down_exps", "experts.down_proj"),
];
