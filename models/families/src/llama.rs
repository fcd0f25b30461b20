//! Llama and the models that share its decoder: pre-norm grouped-query attention with RoPE, and a SwiGLU MLP.

use tensorweld_extend::{
    BuildResult, Decoder, Family, Heads, LAYER_NAMES, Pairing, RopeSettings, Scope, SelfAttention,
};
use tensorweld_extend::{Source, Value, bail, ensure, gated_mlp, read_intermediate_size, read_rope, select_rows};

pub(crate) const FAMILY: Family = Family::new("llama", |s, source| build(s, source, &Config::read(source)?))
    .with_safetensors(&["llama"], &[LAYER_NAMES])
    .with_config_defaults(CONFIG_DEFAULTS)
    .with_strict_checks(&[]);

pub(crate) fn build<'g>(s: Scope<'g>, source: &Source<'_>, config: &Config) -> BuildResult<Value<'g>> {
    let Config { decoder, heads, .. } = config;
    let rope = read_rope(s, source, heads.width, config.rope_pairing, |_| 0)?;
    let mut attention = SelfAttention::new(*heads).with_rope(rope);
    if config.use_qk_norm {
        attention = attention.with_qk_norm(decoder.eps);
    }

    let mut x = decoder.embedding(s);
    for (s, &window) in decoder.blocks(s).zip(&config.sliding_windows) {
        x = x + attention.with_sliding_window(window).apply(s, decoder.norm(s, "attn_norm", x));
        x = s.tap(x + gated_mlp(s, decoder.norm(s, "ffn_norm", x), config.intermediate_size));
    }
    Ok(decoder.head(s, decoder.norm(s, "output_norm", select_rows(x))))
}

pub(crate) struct Config {
    pub decoder: Decoder,
    pub heads: Heads,
    pub intermediate_size: usize,
    /// Each layer's `sliding_window`, or `None` for full attention.
    pub sliding_windows: Vec<Option<usize>>,
    /// Whether each query and key head is normalised.
    pub use_qk_norm: bool,
    /// The order in which the query and key weights have the elements of a head.
    pub rope_pairing: Pairing,
}

const CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32,
    "max_position_embeddings": 2048, "rms_norm_eps": 1e-06
}"#;

impl Config {
    fn read(source: &Source<'_>) -> BuildResult<Self> {
        // llama.cpp's converter interleaves the two halves of each query and key head. RoPE then pairs adjacent
        // elements, so no weight is moved.
        let rope_pairing = if source.is_gguf() { Pairing::Adjacent } else { Pairing::Halves };
        Ok(Self { rope_pairing, ..Self::read_common(source, true)? })
    }

    /// Reads the settings that every family with this decoder has. `windows_by_default` is the value of
    /// `use_sliding_window` in a file that lacks it.
    pub fn read_common(source: &Source<'_>, windows_by_default: bool) -> BuildResult<Self> {
        let decoder = Decoder::read_with_windows(source)?;
        let intermediate_size = read_intermediate_size(source)?;
        let heads = Heads::read(source, &decoder)?;
        RopeSettings::read(source)?.require_whole_heads()?;
        let sliding_windows = read_sliding_windows(source, decoder.layers, windows_by_default)?;
        Ok(Self {
            decoder,
            heads,
            intermediate_size,
            sliding_windows,
            use_qk_norm: false,
            rope_pairing: Pairing::Halves,
        })
    }
}

/// Each layer's sliding window. GGUF files of these families have none.
fn read_sliding_windows(source: &Source<'_>, layers: usize, by_default: bool) -> BuildResult<Vec<Option<usize>>> {
    let use_sliding_window = source.get(("", &["use_sliding_window"]))?.unwrap_or(by_default);
    let stated_window = if use_sliding_window { source.size_if_present(("", &["sliding_window"]))? } else { None };
    // A window that no sequence can outgrow needs no ring buffer.
    let context_length = source.context_length()?;
    let window = stated_window.filter(|&tokens| tokens < context_length);

    let Some(layer_types) = source.get::<Vec<&str>>(("", &["layer_types"]))? else {
        source.require_if_present(("", &["attention_chunk_size"]), context_length)?;
        let max_window_layers = source.get(("", &["max_window_layers"]))?.unwrap_or(0);
        return Ok((0..layers).map(|layer| window.filter(|_| layer >= max_window_layers)).collect());
    };
    ensure!(layer_types.len() >= layers, "layer_types covers {} of the {layers} layers", layer_types.len());
    let window_of = |layer_type: &str| match layer_type {
        "full_attention" => Ok(None),
        "sliding_attention" if stated_window.is_some() => Ok(window),
        "sliding_attention" => bail!("layer_types has sliding_attention, but no sliding_window is in use"),
        other => bail!("layer_types holds {other:?}; expected full_attention or sliding_attention"),
    };
    layer_types.into_iter().map(window_of).collect()
}
