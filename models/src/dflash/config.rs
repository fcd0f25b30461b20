//! A DFlash drafter's settings.

use tensorweld_graph::{Extent, MAX_DRAFT_TOKENS, ensure};
use tensorweld_ops::Attend;

use crate::layers::{Decoder, Heads, RMS_NORM_EPS, read_intermediate_size};
use crate::{Key, Result, Source};

/// The scope of a drafter within its target's graph, which is also its architecture in GGUF.
pub(crate) const SCOPE: &str = "dflash";

/// The maximum number of tokens in a block: the last accepted token, and a mask for each draft token. A drafter that
/// was trained on longer blocks is run on blocks of this length.
pub(super) const MAX_BLOCK_SIZE: usize = MAX_DRAFT_TOKENS + 1;

pub(super) struct Config {
    pub decoder: Decoder,
    pub heads: Heads,
    pub intermediate_size: usize,
    /// The layers of the target whose outputs the drafter reads, counted from 0.
    pub target_layer_ids: Vec<usize>,
    /// How each of the drafter's layers attends.
    pub attention: Vec<Attend>,
    /// Present in DFlash2.
    pub convolution: Option<Convolution>,
    pub input_embedding_scale: f32,
    pub output_multiplier: f32,
    pub final_logit_softcapping: Option<f32>,
}

/// DFlash2's dynamic convolution along a block.
#[derive(Clone, Copy)]
pub(super) struct Convolution {
    pub kernel_size: usize,
    /// The number of channels that share an input-dependent change to their taps.
    pub group_size: usize,
}

/// Calls `read` with the key of a setting that `config.json` has in `dflash_config`, or else at its top level.
pub(super) fn setting<T>(gguf_key: &str, field: &str, read: impl FnOnce(Key<'_>) -> T) -> T {
    read((gguf_key, &[&format!("dflash_config.{field}"), field]))
}

impl Config {
    /// Reads the settings. `target_uses_slots` says whether the target keeps any state in a sequence's slot.
    pub fn read(source: &Source<'_>, target_uses_slots: bool) -> Result<Self> {
        source.require_silu("hidden_act")?;
        source.require_if_present(("hidden_activation", &[]), "silu")?;
        let decoder = Decoder::read_sizes(source, RMS_NORM_EPS)?;
        let heads = Heads::read(source, &decoder)?;
        let scale = |gguf_key, field| setting(gguf_key, field, |key| source.positive(key, Some(1.0)));
        let cap = setting("final_logit_softcapping", "final_logit_softcapping", |key| source.get::<f32>(key))?;
        Ok(Self {
            target_layer_ids: read_target_layer_ids(source)?,
            attention: read_attention(source, decoder.layers, heads.width, target_uses_slots)?,
            convolution: Convolution::read(source)?,
            input_embedding_scale: scale("embedding_scale", "input_embedding_scale")?,
            output_multiplier: scale("logit_scale", "output_multiplier")?,
            final_logit_softcapping: cap.filter(|&cap| cap > 0.0),
            intermediate_size: read_intermediate_size(source)?,
            decoder,
            heads,
        })
    }
}

impl Convolution {
    fn read(source: &Source<'_>) -> Result<Option<Self>> {
        if setting("conv_kernel_size", "conv_kernel_size", |key| source.get(key))?.unwrap_or(0usize) == 0 {
            return Ok(None);
        }
        let size = |name| setting(name, name, |key| source.size(key));
        Ok(Some(Self { kernel_size: size("conv_kernel_size")?, group_size: size("conv_group_size")? }))
    }
}

fn read_target_layer_ids(source: &Source<'_>) -> Result<Vec<usize>> {
    let layers: Vec<usize> = setting("target_layers", "target_layer_ids", |key| source.get(key))?.unwrap_or_default();
    let first_id = usize::from(source.is_gguf());
    ensure!(layers.iter().all(|&layer| layer >= first_id), "target_layers must count from 1");
    Ok(layers.into_iter().map(|layer| layer - first_id).collect())
}

/// A sliding window gets a ring buffer only if the target uses slots anyway. Otherwise its KV cache keeps every token,
/// because state in a slot would stop cached prefixes from being cut short.
fn read_attention(source: &Source<'_>, layers: usize, head_dim: usize, target_uses_slots: bool) -> Result<Vec<Attend>> {
    let window = source.get::<usize>(("attention.sliding_window", &["sliding_window"]))?.filter(|&tokens| tokens > 0);
    let is_sliding = match source.get::<Vec<&str>>(("", &["layer_types"]))? {
        Some(layer_types) => layer_types.into_iter().map(|layer_type| layer_type == "sliding_attention").collect(),
        None => source.per_layer(("attention.sliding_window_pattern", &[]))?.unwrap_or_default(),
    };
    let is_causal: Option<bool> = source.get(("attention.causal", &["is_causal"]))?;
    let of_layer = |layer: usize| {
        let window = window.filter(|_| is_sliding.get(layer) == Some(&true));
        Attend {
            sees_ahead: !is_causal.unwrap_or(window.is_some()),
            reach: window.filter(|_| !target_uses_slots),
            extent: window.filter(|_| target_uses_slots).map_or(Extent::Whole, Extent::Window),
            ..Attend::for_width(head_dim)
        }
    };
    Ok((0..layers).map(of_layer).collect())
}
