//! Gemma 3: Gemma's decoder with one size of head, and RoPE scaling in its global layers alone.

use tensorweld_extend::{Attention, BuildResult, Decoder, Extent, Family, Heads, Key, LAYER_NAMES, RopeFrequencies};
use tensorweld_extend::{RopeSettings, Source, Transform, read_intermediate_size};

use crate::gemma::{Config, LayerType, NAMES, build};
use crate::layers::windows::{self, SLIDING_WINDOW};

pub(crate) const FAMILY: Family = Family::new("gemma3", |s, source| build(s, source, &read_config(source)?))
    .with_safetensors(&["gemma3", "gemma3_text"], &[NAMES, LAYER_NAMES])
    .with_config_defaults(CONFIG_DEFAULTS)
    .with_transforms(transforms)
    .with_strict_checks(&[]);

const CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
    "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072, "rms_norm_eps": 1e-06,
    "query_pre_attn_scalar": 256, "sliding_window": 4096
}"#;

/// The number of layers of the 27B, by which its GGUF files are recognised.
const LAYERS_OF_27B: usize = 62;

fn read_config(source: &Source<'_>) -> BuildResult<Config> {
    source.require_if_present(("", &["hidden_activation"]), "gelu_pytorch_tanh")?;
    source.require_if_present(("", &["use_bidirectional_attention"]), false)?;
    source.require_if_present(("attn_logit_softcapping", &["attn_logit_softcapping"]), 0f32)?;
    let decoder = Decoder::read(source)?;
    let heads = Heads::read(source, &decoder)?;
    let layers = decoder.layers;

    // GGUF has no key for this. It is the head's size in every model but the 27B.
    let implied = if layers == LAYERS_OF_27B { decoder.width / heads.queries } else { heads.width };
    let query_pre_attn_scalar = source.positive(("", &["query_pre_attn_scalar"]), Some(implied as f32))?;
    let attention = Attention::with_scale(query_pre_attn_scalar.sqrt().recip());
    let attention = if source.sees_images() { attention.bidirectional_in_images() } else { attention };
    let layer_type = |extent, rope| LayerType { head_dim: heads.width, extent, rope, attention };
    let window = windows::read_window(source, SLIDING_WINDOW)?;
    let by_pattern = windows::read_pattern(source, 6)?;
    let [global_rope, sliding_rope] = read_ropes(source, heads.width)?;
    let cap = source.get::<f32>(("final_logit_softcapping", &["final_logit_softcapping"]))?;
    Ok(Config {
        num_attention_heads: heads.queries,
        num_key_value_heads: vec![heads.keys; layers],
        intermediate_sizes: vec![read_intermediate_size(source)?; layers],
        is_sliding: windows::read_is_sliding(source, |layer| window.is_some() && by_pattern[layer])?,
        sliding: layer_type(window.map_or(Extent::Whole, Extent::Window), sliding_rope),
        global: layer_type(Extent::Whole, global_rope),
        norms_values: false,
        first_shared_layer: layers,
        moe: None,
        hidden_size_per_layer_input: None,
        final_logit_softcapping: cap.filter(|&cap| cap > 0.0),
        decoder,
    })
}

/// The RoPE of the global layers, and that of the sliding ones. The published configs have `rope_theta` and
/// `rope_scaling` for the first, and `rope_local_base_freq` for the second.
fn read_ropes(source: &Source<'_>, head_dim: usize) -> BuildResult<[RopeFrequencies; 2]> {
    let global_theta: Key<'_> = ("rope.freq_base", &["rope_parameters.full_attention.rope_theta", "rope_theta"]);
    let sliding_theta: Key<'_> =
        ("rope.freq_base_swa", &["rope_parameters.sliding_attention.rope_theta", "rope_local_base_freq"]);
    let global = match source.has_object("rope_scaling") {
        true => RopeSettings::read(source)?,
        false => RopeSettings::for_layer_type(source, "full_attention"),
    };
    let sliding = RopeSettings::for_layer_type(source, "sliding_attention");
    global.require_whole_heads()?;
    sliding.require_whole_heads()?;
    let rotary_dim = global.rotary_dim(head_dim)?;
    let sliding_theta = source.positive(sliding_theta, Some(10_000.0))?;
    let sliding_rope = if source.is_gguf() {
        RopeFrequencies::unscaled(rotary_dim, sliding_theta).with_attention_factor(sliding.attn_factor()?)
    } else {
        sliding.frequencies_with_theta(rotary_dim, sliding_theta)?
    };
    Ok([global.frequencies_with_theta(rotary_dim, source.positive(global_theta, Some(1e6))?)?, sliding_rope])
}

/// Every norm scales by `1 + weight`. llama.cpp's converter has added the 1 already, and MLX's has not.
fn transforms(source: &Source<'_>) -> BuildResult<Vec<(&'static str, Transform)>> {
    let norms =
        ["attn_norm", "attn_q_norm", "attn_k_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "output_norm"];
    Ok(if source.is_gguf() { Vec::new() } else { norms.map(|norm| (norm, Transform::AddOne)).into() })
}
