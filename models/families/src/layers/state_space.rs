//! The convention that all recurrent layers share: `ssm_a` is the negative rate of their decay.

use tensorweld_extend::{BuildResult, Source, Transform};

/// The transform for `ssm_a`. Safetensors hold `A_log`, and llama.cpp's converter has already made that `−exp(A_log)`.
pub(crate) fn decay_transforms(source: &Source<'_>) -> BuildResult<Vec<(&'static str, Transform)>> {
    Ok(if source.is_gguf() { Vec::new() } else { vec![("ssm_a", Transform::NegExp)] })
}
