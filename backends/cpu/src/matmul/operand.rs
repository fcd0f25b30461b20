//! Finds the activations of a job's members, and gathers them if they are scattered.

use tensorweld_graph::{DType, Type};

use super::jobs::MAX_ROWS;
use super::matrix::Operand;
use crate::shared::carve;
use tensorweld_codegen::group_words;

/// One of a step's reads that products take. Floats lie as `[row][slot]`, and int8 as `[slot][group][row]`.
#[derive(PartialEq)]
pub(super) struct Input {
    /// An index into the step's reads.
    pub read: usize,
    pub dtype: DType,
    /// 1 if all slots share it.
    slots: usize,
    /// The runs of words that make a slot: its groups, or one run of floats.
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
        Self { read, dtype: ty.dtype, slots: ty.width() / width, runs, run_words }
    }

    /// The scratch memory that [`Input::gathered`] needs.
    pub fn scratch_words(&self) -> usize {
        (MAX_ROWS * self.runs * self.run_words).next_multiple_of(16)
    }

    /// The rows from that of `member` on, in its slot, where they lie. The step has `rows` rows of `slots` members.
    pub fn in_place<'a>(&self, words: &'a [f32], [rows, slots]: [usize; 2], member: u32) -> Operand<'a> {
        let (row, slot) = (member as usize / slots, member as usize % self.slots);
        let (run, stride) = match self.dtype {
            DType::Int8 { .. } => (slot * self.runs * rows + row, rows),
            _ => (row * self.slots + slot, self.slots * self.run_words),
        };
        Operand { words: &words[run * self.run_words..], stride }
    }

    /// A copy of the members' activations, as consecutive rows.
    pub fn gathered<'a>(
        &self,
        words: &[f32],
        step: [usize; 2],
        members: &[u32],
        scratch: &mut &'a mut [f32],
    ) -> Operand<'a> {
        let (count, length) = (members.len(), self.run_words);
        let copy: &mut [f32] = carve(scratch, count * self.runs * length);
        for (row, &member) in members.iter().enumerate() {
            let source = self.in_place(words, step, member);
            for (from, to) in source.words.chunks(source.stride * length).zip(copy.chunks_mut(count * length)) {
                to[row * length..][..length].copy_from_slice(&from[..length]);
            }
        }
        Operand { words: copy, stride: if self.dtype == DType::F32 { length } else { count } }
    }
}
