//! Runs a unit's elementwise program on its products while they are still in cache.

use std::ops::Range;

use tensorweld_graph::{Primitive, Rows};

use crate::rows::elementwise::{self, Run};
use crate::simd::Simd;
use crate::tile::TileRow;
use tensorweld_codegen::{Instruction, MatmulGroup, Program};
use tensorweld_reference::host::TILE;

/// The rows that it takes at a time.
pub(super) const ROWS: usize = 16;
const VALUE_WORDS: usize = ROWS * TILE;

pub(super) struct Epilogue {
    program: Program,
    /// The step's reads that are the program's inputs after the products.
    operands: Vec<usize>,
}

impl Epilogue {
    pub fn new(unit: &MatmulGroup) -> Self {
        Self { program: unit.epilogue.clone(), operands: unit.operands.clone() }
    }

    pub fn scratch_words(&self) -> usize {
        self.program.types().count() * VALUE_WORDS
    }

    /// The result for up to [`ROWS`] rows of one tile, as rows of [`TILE`]. `product(i)` gives those rows of product `i`.
    pub fn run<'a, S: Simd>(
        &self,
        s: S,
        product: impl Fn(usize) -> &'a [TileRow],
        reads: &[&[f32]],
        (rows, columns): (&[u32], Range<usize>),
        scratch: &'a mut [f32],
    ) -> &'a [f32] {
        let Program { inputs, instructions, results } = &self.program;
        let (words, products) = (rows.len() * TILE, inputs.len() - self.operands.len());
        let value = |index: usize| index * VALUE_WORDS..index * VALUE_WORDS + words;

        for ((ty, &read), gathered) in
            inputs[products..].iter().zip(&self.operands).zip(scratch.chunks_mut(VALUE_WORDS).skip(products))
        {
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
                index if index < products => product(index).as_flattened().as_flattened(),
                index => &earlier[value(index)],
            };
            match *primitive {
                Primitive::Unary(function) => elementwise::unary(s, function, argument(0), &mut result[..words]),
                Primitive::Binary(function) => {
                    elementwise::binary(
                        s,
                        function,
                        Run::Each(argument(0)),
                        Run::Each(argument(1)),
                        &mut result[..words],
                    );
                }
                other => unreachable!("{} is not elementwise", other.name()),
            }
        }
        if instructions.is_empty() { product(0).as_flattened().as_flattened() } else { &scratch[value(results[0])] }
    }
}
