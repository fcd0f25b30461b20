//! Qwen3, the base of the first Bonsai generation: Llama's decoder, with RMSNorm on each query and key head.

use tensorweld_extend::{BuildResult, Family, LAYER_NAMES, Source};

use crate::llama::{Config, build};

pub(crate) const FAMILY: Family = Family::new("qwen3", |s, source| build(s, source, &read_config(source)?))
    .with_safetensors(&["qwen3"], &[LAYER_NAMES])
    .with_config_defaults(CONFIG_DEFAULTS)
    .with_strict_checks(&[]);

const CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": 32, "head_dim": 128, "max_position_embeddings": 32768, "rms_norm_eps": 1e-06,
    "sliding_window": 4096, "max_window_layers": 28
}"#;

fn read_config(source: &Source<'_>) -> BuildResult<Config> {
    let windows_by_default = false;
    Ok(Config { use_qk_norm: true, ..Config::read_common(source, windows_by_default)? })
}
