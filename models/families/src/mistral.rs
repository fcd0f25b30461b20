//! Mistral: Llama's decoder, with a sliding window in the first models. Ministral 3 and Devstral 2 scale their queries
//! by position instead. The GGUF files of the older models have the architecture `llama`.

use tensorweld_extend::{BuildResult, Family, Key, LAYER_NAMES, RopeSettings, Source, ensure};

use crate::layers::feed_forward::FeedForward;
use crate::layers::windows;
use crate::llama::{Config, Temperature, build, permuted_heads, permuted_pairing};

pub(crate) const FAMILY: Family = Family::new("mistral", |s, source| build(s, source, &read_config(source)?))
    .with_safetensors(&["mistral", "ministral"], &[LAYER_NAMES])
    .with_config_defaults(CONFIG_DEFAULTS)
    .with_reorderings(permuted_heads)
    .with_adapters_of(&["llama"])
    .with_strict_checks(&[]);

/// A `mistral3` folder wraps either kind of model, so it gets only the defaults that they share.
pub(crate) const MISTRAL3_FAMILY: Family = Family::new("mistral3", |s, source| build(s, source, &read_config(source)?))
    .with_safetensors(&["mistral3", "ministral3"], &[LAYER_NAMES])
    .with_config_defaults(
        r#"{"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}"#,
    )
    .with_reorderings(permuted_heads)
    .with_adapters_of(&["llama"])
    .with_strict_checks(&[]);

const CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-06
}"#;

/// The `sliding_window` of a `mistral` config that has no such field, not even as `null`.
const DEFAULT_WINDOW: usize = 4096;
/// The maximum number of times that the context may hold the original one, under an attention temperature.
const MAX_PERIODS: usize = 4096;

fn read_config(source: &Source<'_>) -> BuildResult<Config> {
    let is_ministral3 = source.is_gguf() || source.get(("", &["model_type"]))? == Some("ministral3");
    let default_window = (!is_ministral3 && !source.is_null("sliding_window")).then_some(DEFAULT_WINDOW);
    let window = windows::read_window(source, ("", &["sliding_window"]))?.or(default_window);
    let mut config = Config {
        rope_pairing: permuted_pairing(source),
        sliding_windows: windows::by_layer_types(source, window, |_| true)?,
        temperature: if is_ministral3 { read_temperature(source)? } else { None },
        ..Config::read_with_whole_rope(source, FeedForward::dense(source)?)?
    };

    // GGUF has `mscale_all_dim` under this key, and takes `mscale` to be 1.
    let rope = RopeSettings::read(source)?;
    let mscale_all_dim = rope.get("scaling.yarn_log_multiplier", "")?.unwrap_or(0.0);
    if mscale_all_dim != 0.0 && rope.get::<f32>("scaling.yarn_attn_factor", "")?.is_none() {
        let attention_factor = rope.attn_factor()? * rope.yarn_mscale(1.0)? / rope.yarn_mscale(mscale_all_dim)?;
        config.rope = config.rope.with_attention_factor(attention_factor);
    }
    Ok(config)
}

fn read_temperature(source: &Source<'_>) -> BuildResult<Option<Temperature>> {
    let fields = ["rope_parameters.llama_4_scaling_beta", "rope_scaling.llama_4_scaling_beta"];
    let key: Key<'_> = ("attention.temperature_scale", &fields);
    let beta: f32 = if source.is_gguf() { source.get(key)?.unwrap_or(0.0) } else { source.require(key)? };
    if beta == 0.0 {
        return Ok(None);
    }
    let period = (RopeSettings::read(source)?.original_context()? as usize).max(1);
    let periods = source.context_length()?.div_ceil(period);
    ensure!(periods <= MAX_PERIODS, "the context is more than {MAX_PERIODS} times the original context of {period}");
    Ok(Some(Temperature { beta, period, periods }))
}
