//! The CPU's side of the experts that a GPU has offloaded: it holds their weights, and multiplies by those that the GPU
//! lacks, with the same kernel as when it runs a whole model.

use std::collections::HashMap;
use std::sync::Arc;

use smallvec::SmallVec;
use tensorweld_codegen::offload::{ExpertInput, HostExpertPlan, HostExperts, InputLayout, OffloadedStep};
use tensorweld_codegen::{Buffer, Fused, ProgressFn, Result, Work};
use tensorweld_formats::Checkpoint;
use tensorweld_graph::Error;

use crate::CpuBackend;
use crate::isa::WithSimd;
use crate::matmul::{ExpertMatmuls, Matmuls, WeightStore};
use crate::pool::Pool;
use crate::simd::Simd;

impl CpuBackend {
    /// Plans the host's side of a GPU's offloaded steps, from the checkpoint's headers alone.
    pub fn host_experts(&self, fused: &Fused, checkpoint: &Checkpoint) -> Result<Arc<dyn HostExpertPlan>> {
        let source = Source { backend: *self, fused: fused.clone(), checkpoint: checkpoint.clone() };
        let Compiled { kernels, .. } = source.compile()?;
        let mut programs = HashMap::new();
        let steps =
            source.offloaded().zip(&kernels).map(|(index, kernel)| kernel.offloaded_step(fused, index, &mut programs));
        let steps = steps.collect();
        Ok(Arc::new(Plan { steps, scratch_words: scratch_words(&kernels), source }))
    }
}

/// All that the kernels are made from. A model may be loaded more than once.
struct Source {
    backend: CpuBackend,
    fused: Fused,
    checkpoint: Checkpoint,
}

/// A kernel for each offloaded step, and the place of their weights.
struct Compiled {
    kernels: Vec<Box<dyn ExpertMatmuls>>,
    store: WeightStore,
}

impl Source {
    /// The indices of the offloaded steps.
    fn offloaded(&self) -> impl Iterator<Item = usize> {
        (0..self.fused.steps.len()).filter(|&index| self.fused.steps[index].is_offloaded())
    }

    fn compile(&self) -> Result<Compiled> {
        let isa = self.backend.isa;
        isa.dispatch(self).ok_or_else(|| Error(format!("this CPU does not have {isa}")))?
    }
}

impl WithSimd for &Source {
    type Output = Result<Compiled>;

    fn with<S: Simd>(self, s: S) -> Self::Output {
        let mut store = WeightStore::new(self.backend.resident_expert_bytes);
        let mut kernels = Vec::<Box<dyn ExpertMatmuls>>::new();
        for step in self.offloaded().map(|index| &self.fused.steps[index]) {
            let Work::Matmuls(groups) = &step.work else { unreachable!("only matmuls are offloaded") };
            // A GPU cannot follow the BF16 dot product to the same bits.
            kernels.push(Box::new(Matmuls::new(
                s,
                &self.fused.graph,
                step,
                groups,
                &self.checkpoint,
                &mut store,
                None,
            )?));
        }
        Ok(Compiled { kernels, store })
    }
}

fn scratch_words(kernels: &[Box<dyn ExpertMatmuls>]) -> usize {
    kernels.iter().map(|kernel| kernel.scratch_words()).max().unwrap_or(0)
}

struct Plan {
    source: Source,
    steps: Vec<OffloadedStep>,
    scratch_words: usize,
}

impl HostExpertPlan for Plan {
    fn steps(&self) -> &[OffloadedStep] {
        &self.steps
    }

    fn working_bytes(&self, tokens: usize) -> usize {
        // Inputs lie in the GPU driver's staging, as the GPU packed them, and in the kernel's own layout.
        let row_words = |step: &OffloadedStep| {
            let inputs: usize = step.inputs.iter().map(|input| input.row_words()).sum();
            3 * inputs + step.top_k * step.stacks.iter().map(|stack| stack.outputs).sum::<usize>()
        };
        let widest = self.steps.iter().map(row_words).max().unwrap_or(0);
        4 * (tokens * widest + self.source.backend.threads * self.scratch_words)
    }

    fn load(&self, progress: ProgressFn<'_>) -> Result<Box<dyn HostExperts>> {
        let Compiled { kernels, store } = self.source.compile()?;
        let mut pool = Pool::new(self.source.backend.threads, self.scratch_words)?;
        Ok(Box::new(Loaded {
            weights: Arc::new(store.fill(&mut pool, progress)?),
            steps: self.steps.clone(),
            kernels,
            pool,
            reads: Vec::new(),
            results: Vec::new(),
            repacked: None,
        }))
    }
}

struct Loaded {
    steps: Vec<OffloadedStep>,
    kernels: Vec<Box<dyn ExpertMatmuls>>,
    pool: Pool,
    weights: Arc<Buffer>,
    /// The inputs of the last step, in the kernel's layout.
    reads: Vec<Vec<f32>>,
    results: Vec<Vec<f32>>,
    /// Room for the largest expert, once one has been repacked from the file.
    repacked: Option<Buffer>,
}

impl HostExperts for Loaded {
    fn memory(&self) -> Arc<Buffer> {
        self.weights.clone()
    }

    fn repack(&mut self, step: usize, stack: usize, expert: usize) -> Result<&[u8]> {
        let largest =
            self.steps.iter().flat_map(|step| &step.stacks).map(|stack| stack.expert_bytes).fold(0, usize::max);
        let buffer = self.repacked.take().map_or_else(|| Buffer::new(largest, "an expert"), Ok)?;
        let tiles = &mut self.repacked.insert(buffer).view_mut()[..self.steps[step].stacks[stack].expert_bytes];
        self.kernels[step].repack(&mut self.pool, stack, expert, tiles);
        Ok(tiles)
    }

    fn multiply(&mut self, step: usize, chosen: &[u32], skipped: &[bool], inputs: &[Vec<u32>]) -> &[Vec<f32>] {
        let kernel = &self.kernels[step];
        let step = &self.steps[step];
        let rows = chosen.len() / step.top_k;
        self.reads.resize(self.reads.len().max(step.inputs.len()), Vec::new());
        for ((&input, packed), read) in step.inputs.iter().zip(inputs).zip(&mut self.reads) {
            to_kernel_layout(input, rows, bytemuck::cast_slice(packed), read);
        }
        self.results.resize(self.results.len().max(step.stacks.len()), Vec::new());
        let mut outputs = SmallVec::<[&mut [f32]; 4]>::new();
        for (result, stack) in self.results.iter_mut().zip(&step.stacks) {
            result.resize(result.len().max(chosen.len() * stack.outputs), 0.0);
            outputs.push(&mut result[..chosen.len() * stack.outputs]);
        }
        let of_stack = step.stacks.iter().map(|stack| &self.reads[stack.input][..]);
        let activations = SmallVec::<[&[f32]; 4]>::from_iter(of_stack);
        kernel.multiply(&mut self.pool, self.weights.view(), chosen, skipped, &activations, &mut outputs);
        drop(outputs);
        &self.results
    }
}

/// Turns packed rows into what the matmul kernel reads: floats as `[row][vector]`, and int8 as `[vector][group][row]`.
fn to_kernel_layout(input: ExpertInput, rows: usize, packed: &[f32], read: &mut Vec<f32>) {
    let entry_words = input.layout.entry_words();
    read.clear();
    match input.layout {
        InputLayout::Floats(group) => {
            for entry in packed.chunks(entry_words) {
                read.extend_from_slice(&entry[..group]);
            }
        }
        InputLayout::Int8(_) => {
            for entry in 0..input.vectors * input.groups {
                for row in 0..rows {
                    read.extend_from_slice(&packed[row * input.row_words() + entry * entry_words..][..entry_words]);
                }
            }
        }
    }
}
