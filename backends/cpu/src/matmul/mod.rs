//! The kernel for a step of matmuls, with its epilogues.
//!
//! Weights are repacked at load into *tiles* of 64 outputs, in which each vector lane is one output, so no matmul needs
//! a horizontal sum. A tile takes exactly the bytes that its rows take in the file. [`formats`] picks each format's
//! tile layout and its inner loops. A task computes whole tiles of outputs, epilogue included.
//!
//! Decode is bound by memory, so weights stream in address order, with a prefetch beside each load. Prefetches in any
//! other order make the hardware's own prefetcher lose the stream.
//!
//! The experts of an MoE layer are a stack of matrices. A batch's rows are grouped by the expert that they chose, so
//! each expert's weights are read once for all its tokens.
//! When a GPU offloads its [`experts`], each format's loop is also traced as a program that the GPU follows.
//!
//! Quantised safetensors keep codes and scales in tensors of their own. `Blocks` joins
//! them a tile at a time, so they are repacked as GGUF's are. NVFP4's scale for a whole layer is applied in the epilogue.

mod affine;
mod epilogue;
mod experts;
mod float;
mod formats;
mod fp8;
mod input;
mod jobs;
mod kernel;
mod programs;
mod routines;
mod store;
mod symmetric;
mod trellis;
mod unroll;

pub(crate) use experts::ExpertMatmuls;
pub(crate) use kernel::Matmuls;
pub(crate) use store::WeightStore;
