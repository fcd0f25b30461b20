//! Llama, and the decoder that many families share with it: pre-norm grouped-query attention with RoPE, and a SwiGLU MLP
//! or a mixture of experts.

use tensorweld_extend::{Attention, BuildResult, Decoder, Family, Heads, LAYER_NAMES, Pairing, RopeFrequencies};
use tensorweld_extend::{
    RMS_NORM_EPS, Reordering, RopeSettings, Scope, SelfAttention, Source, Value, mtp_head, position, select_rows,
};

use crate::layers::feed_forward::FeedForward;
use crate::layers::mrope::MropeSections;
use crate::layers::windows::{self, Windows};

pub(crate) const FAMILY: Family = Family::new("llama", |s, source| build(s, source, &read_config(source)?))
    .with_safetensors(&["llama"], &[LAYER_NAMES])
    .with_config_defaults(CONFIG_DEFAULTS)
    .with_reorderings(permuted_heads)
    .with_strict_checks(&[]);

pub(crate) fn build<'g>(s: Scope<'g>, source: &Source<'_>, config: &Config) -> BuildResult<Value<'g>> {
    let Config { decoder, feed_forward, .. } = config;
    let decoder_layer = |s, layer, attention: SelfAttention<'g>, x: Value<'g>| {
        let x = x + attention.apply(s, decoder.norm(s, "attn_norm", x));
        feed_forward.apply(s, layer, decoder.norm(s, config.ffn_norm, x), Some(x))
    };

    let attention = self_attention(s, config);
    let mut x = decoder.embedding(s);
    for (layer, s) in decoder.blocks(s).enumerate() {
        x = decoder_layer(s, layer, attention.with_sliding_window(config.sliding_windows[layer]), x);
        x = s.tap(decoder.deepstack_features(s, layer).map_or(x, |features| x + features));
    }
    let logits = decoder.head(s, decoder.norm(s, "output_norm", select_rows(x)));

    if source.uses_mtp_head()? {
        let options = Attention::for_head_dim(config.heads.width).skipping_first_token();
        mtp_head(s, decoder, decoder.norm(s, "output_norm", x), |s, x| {
            Ok(decoder_layer(s, decoder.layers, self_attention(s.root(), config).with_options(options), x))
        })?;
    }
    Ok(logits)
}

/// The attention that all layers have, with its RoPE built in the outermost scope `s`.
fn self_attention<'g>(s: Scope<'g>, config: &Config) -> SelfAttention<'g> {
    let axis = |pair| config.mrope.as_ref().map_or(0, |sections| sections.axis(pair));
    let mut attention = SelfAttention::new(config.heads).with_rope(config.rope.build(s, config.rope_pairing, axis));
    if config.has_sinks {
        attention = attention.with_sinks();
    }
    if let Some(temperature) = &config.temperature {
        attention = attention.with_query_scale(temperature.query_scale(s.child("temperature")));
    }
    match config.qk_norm {
        QkNorm::None => attention,
        QkNorm::EachHead => attention.with_qk_norm(config.decoder.eps),
        QkNorm::AllHeads => attention.with_qk_norm_across_heads(config.decoder.eps),
    }
}

/// Llama 4's attention temperature, which multiplies the queries by `1 + beta · ln(1 + ⌊position / period⌋)`.
pub(crate) struct Temperature {
    pub beta: f32,
    pub period: usize,
    /// The number of periods in the longest sequence.
    pub periods: usize,
}

impl Temperature {
    /// `[1]`: the factor, as a staircase that has a step at the start of each period.
    fn query_scale<'g>(&self, s: Scope<'g>) -> Value<'g> {
        let last_before = Vec::from_iter((0..self.periods).map(|nth| (nth * self.period) as f32 - 1.0));
        let rise = |nth: usize| if nth == 0 { 1.0 } else { self.beta * (nth as f32).recip().ln_1p() };
        let has_begun = (position(s) - s.constant(&last_before)).at_least(0.0).at_most(1.0);
        (has_begun * s.constant(&Vec::from_iter((0..self.periods).map(rise)))).sum()
    }
}

pub(crate) struct Config {
    pub decoder: Decoder,
    pub heads: Heads,
    pub rope: RopeFrequencies,
    /// The order in which the query and key weights have the elements of a head.
    pub rope_pairing: Pairing,
    pub mrope: Option<MropeSections>,
    pub qk_norm: QkNorm,
    pub temperature: Option<Temperature>,
    /// Whether each head has an attention sink.
    pub has_sinks: bool,
    pub sliding_windows: Windows,
    /// The name of the norm in front of the feed-forward network.
    pub ffn_norm: &'static str,
    pub feed_forward: FeedForward,
}

/// What the RMSNorm of the queries and of the keys spans, if they have one.
#[derive(Clone, Copy)]
pub(crate) enum QkNorm {
    None,
    EachHead,
    AllHeads,
}

const CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32,
    "max_position_embeddings": 2048, "rms_norm_eps": 1e-06
}"#;

fn read_config(source: &Source<'_>) -> BuildResult<Config> {
    Ok(Config { rope_pairing: permuted_pairing(source), ..Config::read_dense(source, true)? })
}

/// The pairing of the families whose query and key weights llama.cpp's converter permutes. It interleaves the two halves
/// of each head, so RoPE pairs adjacent elements, and no weight is moved.
pub(crate) fn permuted_pairing(source: &Source<'_>) -> Pairing {
    if source.is_gguf() { Pairing::Adjacent } else { Pairing::Halves }
}

/// That permutation, which LoRA adapters need too.
pub(crate) fn permuted_heads(source: &Source<'_>) -> BuildResult<Vec<Reordering>> {
    let Heads { queries, keys, width, .. } = Heads::read(source, &Decoder::read_sizes(source, RMS_NORM_EPS)?)?;
    let original = move |row: usize| row / width * width + row % 2 * (width / 2) + row % width / 2;
    let permuted = |(name, heads): (_, usize)| Reordering::of_rows(name, (0..heads * width).map(original));
    Ok([("attn_q", queries), ("attn_k", keys)].map(permuted).into())
}

impl Config {
    /// Reads the plainest decoder, with full attention, which a family then changes where it differs.
    pub fn read(source: &Source<'_>, feed_forward: FeedForward) -> BuildResult<Self> {
        let decoder = Decoder::read_with_windows(source)?;
        let heads = Heads::read(source, &decoder)?;
        let rope = RopeSettings::read(source)?;
        Ok(Self {
            rope: rope.frequencies(rope.rotary_dim(heads.width)?)?,
            rope_pairing: Pairing::Halves,
            mrope: None,
            qk_norm: QkNorm::None,
            temperature: None,
            has_sinks: false,
            sliding_windows: vec![None; decoder.layers],
            ffn_norm: "ffn_norm",
            decoder,
            heads,
            feed_forward,
        })
    }

    /// Like [`read`](Self::read), for a family whose RoPE rotates whole heads in transformers.
    pub fn read_with_whole_rope(source: &Source<'_>, feed_forward: FeedForward) -> BuildResult<Self> {
        RopeSettings::read(source)?.require_whole_heads()?;
        Self::read(source, feed_forward)
    }

    /// Reads a decoder without experts, with any windows that its folder asks for. `windows_by_default` is the value of
    /// `use_sliding_window` in a file that lacks it.
    pub fn read_dense(source: &Source<'_>, windows_by_default: bool) -> BuildResult<Self> {
        let config = Self::read_with_whole_rope(source, FeedForward::dense(source)?)?;
        if source.get::<Vec<&str>>(("", &["layer_types"]))?.is_none() {
            source.require_if_present(("", &["attention_chunk_size"]), source.context_length()?)?;
        }
        let window = windows::read_switched_window(source, windows_by_default)?;
        let max_window_layers = source.get(("", &["max_window_layers"]))?.unwrap_or(0);
        Ok(Self {
            sliding_windows: windows::by_layer_types(source, window, |layer| layer >= max_window_layers)?,
            ..config
        })
    }
}
