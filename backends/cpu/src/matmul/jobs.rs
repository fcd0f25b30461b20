//! Divides a step's rows into jobs, each a block of the rows that meet one matrix of a stack.
//!
//! A *member* is one slot of one row, numbered `row · slots + slot`. That is also its row in the result.

use std::ops::Range;

use tensorweld_codegen::Matrices;

/// The most members in a job. Their running sums stay in L2, and unpacking is about a hundredth of the work.
pub(super) const MAX_ROWS: usize = 264;
/// Rows are shared out in multiples of this, which fills the registers on every instruction set.
const ROW_MULTIPLE: usize = 12;
/// With fewer tiles than this for each thread, rows are shared out too.
const TILES_PER_THREAD: usize = 8;

/// How many members a matrix has, and how many jobs it and those before it have.
#[derive(Clone, Copy, Default)]
pub(super) struct Share {
    members: usize,
    end: usize,
}

/// The jobs of one step, ordered by matrix. A matrix that no row meets has none, and is never read.
pub(super) struct Jobs<'a> {
    /// Each member's matrix, if the rows choose.
    chosen: Option<&'a [u32]>,
    shares: &'a [Share],
    /// The most members that one of these jobs has.
    block: usize,
}

impl<'a> Jobs<'a> {
    /// `shares` is memory for each matrix. Each has `tiles` tiles.
    pub fn new(
        (matrices, shares): (Matrices, &'a mut [Share]),
        inputs: &[&'a [f32]],
        [rows, tiles, threads]: [usize; 3],
    ) -> Self {
        let chosen = match matrices {
            Matrices::Routed { chosen } => Some(bytemuck::cast_slice::<f32, u32>(inputs[chosen])),
            Matrices::One | Matrices::PerHead => None,
        };
        shares.fill(Share { members: if chosen.is_some() { 0 } else { rows }, end: 0 });
        let last = shares.len() - 1;
        chosen.into_iter().flatten().for_each(|&matrix| shares[last.min(matrix as usize)].members += 1);

        let for_threads = (threads * TILES_PER_THREAD).div_ceil(tiles * shares.len()).min(rows / (4 * ROW_MULTIPLE));
        let block = rows.div_ceil(rows.div_ceil(MAX_ROWS).max(for_threads)).next_multiple_of(ROW_MULTIPLE);
        let mut end = 0;
        for share in &mut *shares {
            end += share.members.div_ceil(block);
            share.end = end;
        }
        Self { chosen, shares, block }
    }

    pub fn count(&self) -> usize {
        self.shares[self.shares.len() - 1].end
    }

    /// A job's matrix, and its members in ascending order, which are written to the start of `memory`.
    pub fn members<'m>(&self, job: usize, memory: &'m mut [u32]) -> (usize, &'m [u32]) {
        let matrix = self.shares.partition_point(|share| share.end <= job);
        let Share { members, end } = self.shares[matrix];
        let first = (job + members.div_ceil(self.block) - end) * self.block;
        let (memory, matrices) = (&mut memory[..self.block.min(members - first)], self.shares.len());
        match self.chosen {
            None => memory.iter_mut().zip(first..).for_each(|(member, row)| *member = (row * matrices + matrix) as u32),
            Some(chosen) => {
                let meeting = (0..).zip(chosen).filter(|&(_, &chosen)| (chosen as usize).min(matrices - 1) == matrix);
                memory.iter_mut().zip(meeting.skip(first)).for_each(|(member, (at, _))| *member = at);
            }
        }
        (matrix, memory)
    }
}

/// Splits a range of items, of which each job has `tiles`, into each job and its tiles.
pub(super) fn by_job(items: Range<usize>, tiles: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    (items.start / tiles..items.end.div_ceil(tiles))
        .map(move |job| (job, items.start.saturating_sub(job * tiles)..tiles.min(items.end - job * tiles)))
}
