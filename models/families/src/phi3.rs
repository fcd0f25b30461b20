//! Phi-3 and Phi-4: Llama's decoder with fused projections, LongRoPE, and RoPE that may rotate only part of a head.

use tensorweld_extend::{BuildResult, Family, LAYER_NAMES, NameTable, Source};

use crate::layers::feed_forward::FeedForward;
use crate::layers::windows::{self, SLIDING_WINDOW};
use crate::llama::{Config, build};

pub(crate) const FAMILY: Family = Family::new("phi3", |s, source| build(s, source, &read_config(source)?))
    .with_safetensors(&["phi3"], &[NAMES, LAYER_NAMES])
    .with_config_defaults(CONFIG_DEFAULTS)
    .with_strict_checks(&[]);

const CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 32, "num_attention_heads": 32,
    "max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-05
}"#;

fn read_config(source: &Source<'_>) -> BuildResult<Config> {
    // llama.cpp ignores the window, and transformers applies it.
    let sliding_windows = windows::by_layer_types(source, windows::read_window(source, SLIDING_WINDOW)?, |_| true)?;
    Ok(Config { sliding_windows, ..Config::read(source, FeedForward::dense(source)?)? })
}

const NAMES: NameTable = &[("ffn_up", "mlp.gate_up_proj")];
