//! Qwen2.5, QwQ and DeepSeek-R1's distillations of them: Llama's decoder, with biases on the queries, keys and values.

use tensorweld_extend::{Family, LAYER_NAMES};

use crate::llama::{Config, build};

/// Published configs give a `sliding_window` that is not in use.
const WINDOWS_BY_DEFAULT: bool = false;

pub(crate) const FAMILY: Family =
    Family::new("qwen2", |s, source| build(s, source, &Config::read_dense(source, WINDOWS_BY_DEFAULT)?))
        .with_safetensors(&["qwen2"], &[LAYER_NAMES])
        .with_config_defaults(CONFIG_DEFAULTS)
        .with_strict_checks(&[]);

const CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": 32, "max_position_embeddings": 32768, "rms_norm_eps": 1e-06, "sliding_window": 4096,
    "max_window_layers": 28, "attention_bias": true
}"#;
