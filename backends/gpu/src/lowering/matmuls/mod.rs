//! The launches of a step of matmuls, on tensor cores or by the portable kernels.

mod offloaded;
mod portable;
mod slices;
mod tensor_core;

pub(crate) use offloaded::OffloadedLaunches;
use tensorweld_codegen::{MatmulGroup, Step};
use tensorweld_graph::Result;

use super::context::Lowering;
use super::launch::Launch;
use crate::kernels::matmul::tensor_core::TensorCores;

impl Lowering<'_> {
    /// The launches of a step whose `groups` each write one of its results.
    pub(super) fn matmuls(&mut self, step: &Step, groups: &[MatmulGroup]) -> Result<Vec<Launch>> {
        let slices =
            groups.iter().zip(&step.writes).flat_map(|(group, &result)| self.slice(step, group, result)).collect();
        match self.settings.target.card.zip(self.settings.target.gemm) {
            Some((card, pipeline)) => self.tensor_core_matmuls(step, slices, TensorCores { card, pipeline }),
            None => Ok(self.portable_matmuls(step, slices)),
        }
    }
}
