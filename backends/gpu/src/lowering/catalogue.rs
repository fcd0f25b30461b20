//! The distinct kernels of a model's plans.

use std::collections::HashMap;

use rayon::prelude::*;
use tensorweld_codegen::Program;
use tensorweld_driver::{Source, Target};
use tensorweld_graph::Result;

use crate::definition::Kernel;
use crate::emit::emit;
use crate::kernels::rows::RowProgram;

/// Kernels keep their indices as others are added.
#[derive(Default)]
pub(crate) struct Catalogue {
    kernels: Vec<Box<dyn Kernel>>,
    indices: HashMap<String, usize>,
    /// The row programs that have been planned, launched or not, by their programs and the text of all else that matters.
    pub row_programs: HashMap<(Program, String), RowProgram>,
}

impl Catalogue {
    pub fn add(&mut self, kernel: Box<dyn Kernel>) -> usize {
        *self.indices.entry(format!("{kernel:?}")).or_insert_with(|| {
            self.kernels.push(kernel);
            self.kernels.len() - 1
        })
    }

    pub fn len(&self) -> usize {
        self.kernels.len()
    }

    pub fn truncate(&mut self, length: usize) {
        self.kernels.truncate(length);
        self.indices.retain(|_, index| *index < length);
    }

    /// A kernel's entry point.
    pub fn name(&self, index: usize) -> String {
        format!("{}_{index}", self.kernels[index].name())
    }

    pub fn describe(&self, index: usize) -> String {
        format!("{}: {}", self.name(index), self.kernels[index].describe())
    }

    pub fn sources(&self, indices: Vec<usize>, target: Target) -> Result<Vec<Source>> {
        indices.into_par_iter().map(|index| emit(&*self.kernels[index], target, &self.name(index))).collect()
    }
}
