//! Runs the matmuls of [offloaded](tensorweld_codegen::offload) experts, in one of two ways that give the same bits.
//!
//! - In a short forward pass the host reads which experts were chosen. The GPU multiplies by those in its expert
//!   [`cache`] while the CPU multiplies by the others, whose results are then written in between.
//! - A long forward pass needs nearly every expert, so all are [streamed](stream) through the GPU. The host waits for
//!   nothing.
//!
//! At load, [`calibration`] compares the bits of both devices, and measures from what length streaming is quicker.

mod cache;
mod calibration;
mod offloader;
mod pass;
mod policy;
mod stream;
mod weights;

pub(super) use calibration::calibrate;
pub(super) use offloader::Offloader;
pub(super) use pass::{Pass, launch_once};
