//! The settings that a model is compiled with.

use tensorweld_codegen::KvCacheType;
use tensorweld_driver::Target;

/// What a GPU may round the operands of its matmuls and its attention to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Precision {
    /// Nothing is rounded but what the graph quantises. Every kernel is a portable one.
    Single,
    /// Operands are rounded to half precision wherever tensor cores can use that.
    Half,
    /// Operands are rounded to half precision, and the activations in front of FP8 weights to FP8.
    Fp8,
}

/// How a model is compiled for a GPU.
#[derive(Debug, Clone, Copy)]
pub struct Settings {
    /// What the device can do.
    pub target: Target,
    /// The most tokens in a forward pass.
    pub batch: usize,
    /// The most tokens in a sequence.
    pub context: usize,
    /// The most sequences that decode together.
    pub sequences: usize,
    /// The element type of the KV cache.
    pub cache: KvCacheType,
    /// What the operands of matmuls and attention may be rounded to.
    pub precision: Precision,
}
