//! Finds the activations that a job multiplies, rounds them to BF16 if it takes that, and gathers them if they are scattered, as an expert's tokens are.

use tensorweld_codegen::group_words;
use tensorweld_graph::{DType, Type};

use super::jobs::MAX_ROWS;
use super::routines::Operand;
use crate::pool::Pool;
use crate::shared::carve;
use crate::simd::{Bf16Dot, LANES, Lanes, Simd};

/// Activations can be rounded to pairs if a vector's length is a multiple of this.
pub(super) const PAIRED_MULTIPLE: usize = 2 * LANES;
/// So much that one thread rounds the inputs of a decode step, with no barrier.
const WORDS_PER_ROUNDING_TASK: usize = 1 << 15;

/// The sizes of one launch of a matmul.
#[derive(Clone, Copy)]
pub(super) struct ResultShape {
    pub rows: usize,
    /// The number of results that each row has: one for each of its experts or heads.
    pub matrices_per_row: usize,
}

/// A value that a step's matmuls multiply. Floats lie as `[row][vector]`, and int8 as `[vector][group][row]`.
#[derive(PartialEq)]
pub(super) struct Input {
    /// An index into the step's reads.
    pub read: usize,
    pub dtype: DType,
    /// The number of vectors in a row: one for each of its experts or heads, or 1 if they all share it.
    vectors_per_row: usize,
    /// The number of contiguous runs of words in a vector: its int8 groups, or one run of floats.
    runs: usize,
    run_words: usize,
    /// Present if the matmuls read a copy that is rounded to pairs of BF16.
    pub pairs: Option<Bf16Dot>,
}

impl Input {
    pub fn new(read: usize, ty: Type, pairs: Option<Bf16Dot>) -> Self {
        let width = ty.shape.last();
        let (runs, run_words) = match ty.dtype {
            DType::Int8 { group } => (width / group, group_words(group)),
            _ if pairs.is_some() => (1, width / 2),
            _ => (1, width),
        };
        Self { read, dtype: ty.dtype, vectors_per_row: ty.width() / width, runs, run_words, pairs }
    }

    /// The words that its rounded copy takes for each row, if it has one.
    pub fn staged_words(&self) -> usize {
        if self.pairs.is_some() { self.vectors_per_row * self.run_words } else { 0 }
    }

    /// The words that the matmuls read: the value itself, or a rounded copy that this makes at the start of `staging`.
    pub fn staged<'a, S: Simd>(
        &self,
        s: S,
        pool: &mut Pool,
        value: &'a [f32],
        staging: &mut &'a mut [f32],
    ) -> &'a [f32] {
        let Some(proof) = self.pairs else { return value };
        let copy = staging.split_off_mut(..value.len() / 2).expect("the staging memory holds every input");
        pool.for_chunks(copy, WORDS_PER_ROUNDING_TASK, |task, pairs, _| {
            let floats = bytemuck::cast_slice::<f32, [Lanes; 2]>(&value[2 * task * WORDS_PER_ROUNDING_TASK..]);
            s.enter(
                #[inline(always)]
                move || {
                    for (pairs, [first, second]) in pairs.as_chunks_mut().0.iter_mut().zip(floats) {
                        s.store(s.round_bf16(proof, [s.load(first), s.load(second)]), pairs);
                    }
                },
            );
        });
        copy
    }

    /// The scratch memory that [`Input::gathered`] needs.
    pub fn scratch_words(&self) -> usize {
        (MAX_ROWS * self.runs * self.run_words).next_multiple_of(16)
    }

    /// The activations of `result_row` and of the following rows for the same matrix, where they lie.
    pub fn in_place<'a>(&self, words: &'a [f32], shape: ResultShape, result_row: u32) -> Operand<'a> {
        let row = result_row as usize / shape.matrices_per_row;
        let vector = result_row as usize % self.vectors_per_row;
        let (run, stride) = match self.dtype {
            DType::Int8 { .. } => (vector * self.runs * shape.rows + row, shape.rows),
            _ => (row * self.vectors_per_row + vector, self.vectors_per_row * self.run_words),
        };
        Operand { words: &words[run * self.run_words..], stride, pairs: self.pairs }
    }

    /// Copies the activations of these result rows into scratch memory, as consecutive rows.
    pub fn gathered<'a>(
        &self,
        words: &[f32],
        shape: ResultShape,
        result_rows: &[u32],
        scratch: &mut &'a mut [f32],
    ) -> Operand<'a> {
        let count = result_rows.len();
        let length = self.run_words;
        let copy: &mut [f32] = carve(scratch, count * self.runs * length);
        for (row, &result_row) in result_rows.iter().enumerate() {
            let source = self.in_place(words, shape, result_row);
            for (from, to) in source.words.chunks(source.stride * length).zip(copy.chunks_mut(count * length)) {
                to[row * length..][..length].copy_from_slice(&from[..length]);
            }
        }
        Operand { words: copy, stride: if self.dtype == DType::F32 { length } else { count }, pairs: self.pairs }
    }
}
