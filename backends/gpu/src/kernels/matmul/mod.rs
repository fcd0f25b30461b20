//! Matmuls of activations by quantised or float weights: [`tensor_core`] kernels for NVIDIA's cards, and [`portable`]
//! ones for every GPU. The other modules are what both share: reading and unpacking weights, quantising activations,
//! and the fused epilogue.
//!
//! The layout of weights, in `weights/layout.rs`, gives these words:
//!
//! - A *weight tile* is 16 outputs, and a *K block* is 128 inputs.
//! - A unit takes a *pair* of a tile's outputs, `p` and `p + 8`, which are its *members* 0 and 1.
//! - It takes one *quarter* of a K block at a time, as eight *K quads* of four inputs.

pub(crate) mod activations;
mod epilogue;
pub(crate) mod matrix;
pub(crate) mod offloaded;
pub(crate) mod portable;
pub(crate) mod scales;
pub(crate) mod tensor_core;
mod trellis;
mod unpack;
