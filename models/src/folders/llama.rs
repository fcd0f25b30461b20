//! Llama's folders.

use super::{Folder, derive_nothing};
use crate::LAYER_NAMES;

pub(crate) const FOLDER: Folder =
    Folder { model_types: &["llama"], names: &[LAYER_NAMES], keys: &[], defaults: DEFAULTS, derive: derive_nothing };

const DEFAULTS: &str = r#"{
    "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32,
    "max_position_embeddings": 2048, "rms_norm_eps": 1e-06
}"#;
