//! Gemma 4: Gemma's decoder with unscaled attention scores, a norm on the values, and wider heads in its global layers.
//! The 26B has experts beside its MLPs. E2B and E4B have per-layer embeddings, and share KV caches between layers.

mod assistant;
mod config;

use tensorweld_extend::{Family, LAYER_NAMES};

use self::assistant::ASSISTANT;
use self::config::{NAMES, read_config};
use crate::gemma::{self, build};

pub(crate) const FAMILY: Family = Family::new("gemma4", |s, source| build(s, source, &read_config(source)?))
    .with_safetensors(&["gemma4", "gemma4_text"], &[gemma::NAMES, NAMES, LAYER_NAMES])
    .with_config_defaults(CONFIG_DEFAULTS)
    .with_assistant(ASSISTANT)
    .with_strict_checks(&[]);

/// The folders of the models without towers. Their language model is the same, but for its defaults.
pub(crate) const UNIFIED_FAMILY: Family = FAMILY
    .with_safetensors(&["gemma4_unified", "gemma4_unified_text"], &[gemma::NAMES, NAMES, LAYER_NAMES])
    .with_config_defaults(UNIFIED_CONFIG_DEFAULTS);

const UNIFIED_CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30, "num_attention_heads": 8,
    "head_dim": 256, "max_position_embeddings": 262144, "rms_norm_eps": 1e-06, "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000000.0}
    }
}"#;

const CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30, "num_attention_heads": 8,
    "head_dim": 256, "max_position_embeddings": 131072, "rms_norm_eps": 1e-06, "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000000.0}
    }
}"#;
