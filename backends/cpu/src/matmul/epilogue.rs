//! Runs a matmul's epilogue, an elementwise program, on its results while they are still in cache.

use std::ops::Range;

use tensorweld_codegen::{Instruction, MatmulGroup, Program};
use tensorweld_graph::{Primitive, Rows};
use tensorweld_reference::host::TILE;

use crate::rows::elementwise::{self, Run};
use crate::simd::Simd;
use crate::tile::TileRow;

/// The number of rows that an epilogue processes at a time.
pub(super) const ROWS: usize = 16;
/// The scratch memory for each value of the program.
const VALUE_WORDS: usize = ROWS * TILE;

pub(super) struct Epilogue {
    program: Program,
    /// The indices, among the step's reads, of the program's inputs that follow the matmuls' results.
    operands: Vec<usize>,
}

impl Epilogue {
    pub fn new(group: &MatmulGroup) -> Self {
        Self { program: group.epilogue.clone(), operands: group.operands.clone() }
    }

    pub fn scratch_words(&self) -> usize {
        self.program.types().count() * VALUE_WORDS
    }

    /// Computes up to [`ROWS`] rows of one tile, and returns them as rows of [`TILE`] floats. `matmul_result(i)` gives
    /// those rows of the result of matmul `i`.
    pub fn run<'a, S: Simd>(
        &self,
        s: S,
        matmul_result: impl Fn(usize) -> &'a [TileRow],
        reads: &[&[f32]],
        rows: &[u32],
        columns: Range<usize>,
        scratch: &'a mut [f32],
    ) -> &'a [f32] {
        let Program { inputs, instructions, results } = &self.program;
        let words = rows.len() * TILE;
        let matmul_count = inputs.len() - self.operands.len();
        let value = |index: usize| index * VALUE_WORDS..index * VALUE_WORDS + words;

        // A constant number is not gathered.
        let number = |index: usize| match reads[*self.operands.get(index.checked_sub(matmul_count)?)?] {
            &[number] if inputs[index].rows == Rows::Shared => Some(number),
            _ => None,
        };

        for index in (matmul_count..inputs.len()).filter(|&index| number(index).is_none()) {
            let ty = inputs[index];
            let read = self.operands[index - matmul_count];
            let gathered = &mut scratch[value(index)];
            let width = ty.shape.last();
            let stride = if ty.rows == Rows::Shared { 0 } else { width };
            for (&row, gathered) in rows.iter().zip(gathered.chunks_mut(TILE)) {
                match &reads[read][row as usize * stride..][..width] {
                    [scalar] => gathered.fill(*scalar),
                    whole => gathered[..columns.len()].copy_from_slice(&whole[columns.clone()]),
                }
            }
        }
        for (at, Instruction { primitive, arguments, .. }) in instructions.iter().enumerate() {
            let (earlier, result) = scratch.split_at_mut((inputs.len() + at) * VALUE_WORDS);
            let argument = |at: usize| match arguments[at] {
                index if index < matmul_count => matmul_result(index).as_flattened().as_flattened(),
                index => &earlier[value(index)],
            };
            match *primitive {
                Primitive::Unary(function) => elementwise::unary(s, function, argument(0), &mut result[..words]),
                Primitive::Binary(function) => {
                    let run = |at: usize| number(arguments[at]).map_or_else(|| Run::Each(argument(at)), Run::Broadcast);
                    elementwise::binary(s, function, run(0), run(1), &mut result[..words]);
                }
                other => unreachable!("{} is not elementwise", other.name()),
            }
        }
        if instructions.is_empty() {
            matmul_result(0).as_flattened().as_flattened()
        } else {
            &scratch[value(results[0])]
        }
    }
}
