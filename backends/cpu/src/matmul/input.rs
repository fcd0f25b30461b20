//! Finds the activations that a job multiplies, and gathers them if they are scattered, as an expert's tokens are.

use tensorweld_codegen::group_words;
use tensorweld_graph::{DType, Type};

use super::jobs::MAX_ROWS;
use super::routines::Operand;
use crate::shared::carve;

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
}

impl Input {
    pub fn new(read: usize, ty: Type) -> Self {
        let width = ty.shape.last();
        let (runs, run_words) = match ty.dtype {
            DType::Int8 { group } => (width / group, group_words(group)),
            _ => (1, width),
        };
        Self { read, dtype: ty.dtype, vectors_per_row: ty.width() / width, runs, run_words }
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
        Operand { words: &words[run * self.run_words..], stride }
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
        Operand { words: copy, stride: if self.dtype == DType::F32 { length } else { count } }
    }
}
