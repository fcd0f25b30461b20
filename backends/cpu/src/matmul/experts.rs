//! The matmul kernel as it serves a GPU that has offloaded its experts.

use std::collections::HashMap;
use std::sync::Arc;

use smallvec::SmallVec;
use tensorweld_codegen::Fused;
use tensorweld_codegen::offload::{ExpertInput, ExpertStack, OffloadedStep, TileProgram};
use tensorweld_graph::DType;

use super::kernel::{CompiledMatmul, Matmuls, Reads};
use crate::kernel::Kernel;
use crate::pool::Pool;
use crate::simd::Simd;

/// The kernel of an offloaded step, whatever its instruction set. A *stack* is the index of one of its matmuls.
pub(crate) trait ExpertMatmuls: Kernel {
    /// Describes the step at `index` to the GPU. `programs` has those that have been traced, by name.
    fn offloaded_step(
        &self,
        fused: &Fused,
        index: usize,
        programs: &mut HashMap<String, Arc<TileProgram>>,
    ) -> OffloadedStep;

    /// Fills `tiles` with one expert of a stack, from the file.
    fn repack(&self, pool: &mut Pool, stack: usize, expert: usize, tiles: &mut [u8]);

    /// Multiplies each stack's `activations` by the `chosen` experts that are not `skipped`.
    fn multiply(
        &self,
        pool: &mut Pool,
        weights: &[u8],
        chosen: &[u32],
        skipped: &[bool],
        activations: &[&[f32]],
        outputs: &mut [&mut [f32]],
    );
}

impl<S: Simd> ExpertMatmuls for Matmuls<S> {
    fn offloaded_step(
        &self,
        fused: &Fused,
        index: usize,
        programs: &mut HashMap<String, Arc<TileProgram>>,
    ) -> OffloadedStep {
        let graph = &fused.graph;
        let mut inputs = Vec::new();
        let describe = |matmul: &CompiledMatmul<S>| {
            let value = fused.steps[index].reads[self.inputs[matmul.input].read];
            let ty = graph[value].ty;
            let width = ty.shape.last();
            let name =
                format!("{} × {} of {width} inputs to {} outputs", matmul.format, ty.dtype, matmul.stack.outputs);
            let trace = |name: &String| Arc::new(TileProgram { name: name.clone(), ..(matmul.routines.trace)(width) });
            let program = programs.entry(name).or_insert_with_key(trace).clone();
            let input = ExpertInput {
                floats: if ty.dtype == DType::F32 { value } else { graph.inputs(value)[0] },
                layout: program.input,
                vectors: ty.width() / width,
                groups: width / program.input.group(),
            };
            let input = inputs.iter().position(|&known| known == input).unwrap_or_else(|| {
                inputs.push(input);
                inputs.len() - 1
            });
            ExpertStack {
                input,
                outputs: matmul.stack.outputs,
                expert_bytes: matmul.stack.matrix_bytes(),
                resident: matmul.resident.matrices,
                start: matmul.resident.start,
                program,
            }
        };
        let stacks = self.matmuls().map(describe).collect();
        let experts = self.matmuls().next().expect("a step has a matmul").stack.matrices;
        OffloadedStep { index, experts, top_k: self.matrices_per_row, inputs, stacks }
    }

    fn repack(&self, pool: &mut Pool, stack: usize, expert: usize, tiles: &mut [u8]) {
        let matmul = self.matmuls().nth(stack).expect("the step has this stack");
        let first = expert * matmul.stack.tiles_per_matrix();
        pool.for_chunks(tiles, matmul.stack.tile_bytes(), |nth, tile, _| {
            matmul.repack_from_file(self.s, first + nth, tile)
        });
    }

    fn multiply(
        &self,
        pool: &mut Pool,
        weights: &[u8],
        chosen: &[u32],
        skipped: &[bool],
        activations: &[&[f32]],
        outputs: &mut [&mut [f32]],
    ) {
        let mut inputs = SmallVec::<[&[f32]; 4]>::from_elem(&[], self.inputs.len());
        for (matmul, &activations) in self.matmuls().zip(activations) {
            inputs[matmul.input] = activations;
        }
        // An offloaded step's first read is the chosen experts, and it has no epilogue to read any other.
        let reads = Reads { values: &[bytemuck::cast_slice(chosen)], activations: &inputs };
        self.run_skipping(pool, chosen.len() / self.matrices_per_row, reads, outputs, weights, skipped);
    }
}
