//! The distinct kernels of a model, over all its layers and buckets.

use std::collections::HashMap;

use rayon::prelude::*;
use tensorweld_codegen::Program;
use tensorweld_driver::{Source, Target};
use tensorweld_graph::Result;

use crate::definition::Kernel;
use crate::emit::emit;
use crate::kernels::rows::RowProgram;

/// A list of distinct kernels. Each keeps its index as others are added.
#[derive(Default)]
pub(crate) struct KernelRegistry {
    kernels: Vec<Box<dyn Kernel>>,
    /// The index of each kernel, by its `Debug` text.
    indices: HashMap<String, usize>,
    /// The row programs that have been planned, launched or not. The key is the program, and a text of all else that
    /// its plan depends on.
    pub row_programs: HashMap<(Program, String), RowProgram>,
}

impl KernelRegistry {
    /// Returns the kernel's index, adding it unless an equal one is there.
    pub fn add(&mut self, kernel: Box<dyn Kernel>) -> usize {
        *self.indices.entry(format!("{kernel:?}")).or_insert_with(|| {
            self.kernels.push(kernel);
            self.kernels.len() - 1
        })
    }

    pub fn len(&self) -> usize {
        self.kernels.len()
    }

    /// A kernel's entry point: its kind and its index, such as `gemm_12`.
    pub fn name(&self, index: usize) -> String {
        format!("{}_{index}", self.kernels[index].name())
    }

    pub fn describe(&self, index: usize) -> String {
        format!("{}: {}", self.name(index), self.kernels[index].describe())
    }

    /// Writes the source of these kernels, in parallel.
    pub fn sources(&self, indices: Vec<usize>, target: Target) -> Result<Vec<Source>> {
        indices.into_par_iter().map(|index| emit(&*self.kernels[index], target, &self.name(index))).collect()
    }
}
