//! Divides a batch's rows into jobs. A job is a block of the rows that are multiplied by one matrix of a stack.
//!
//! Rows are identified by their *result row*, `row · matrices_per_row + nth`, since a token has a result for each of
//! its experts.

use std::ops::Range;

use tensorweld_codegen::Matrices;

/// The most rows in a job. Their running sums stay in L2, and unpacking the weights is about a hundredth of the work.
pub(super) const MAX_ROWS: usize = 264;
/// Rows are shared out in multiples of this, which fills the registers on every instruction set.
const ROW_MULTIPLE: usize = 12;
/// If the threads would have fewer tiles each than this, rows are divided among them too.
const MIN_TILES_PER_THREAD: usize = 8;

/// The work for one matrix of a stack.
#[derive(Clone, Copy, Default)]
pub(super) struct MatrixJobs {
    /// The number of rows that it multiplies.
    result_rows: usize,
    /// The number of jobs that it and the matrices before it have.
    end: usize,
}

/// The jobs of one launch, ordered by matrix. An expert that no token chose has none, and is never read.
pub(super) struct Jobs<'a> {
    /// The expert of each result row, in an MoE layer.
    chosen: Option<&'a [u32]>,
    matrix_jobs: &'a [MatrixJobs],
    /// The most rows that one of these jobs has.
    rows_per_job: usize,
}

impl<'a> Jobs<'a> {
    /// Plans the jobs for `rows` rows and matrices of `tiles` tiles. `matrix_jobs` is memory with an entry for each
    /// matrix. A matrix whose entry in `skipped` is set gets no job.
    pub fn new(
        matrices: Matrices,
        matrix_jobs: &'a mut [MatrixJobs],
        inputs: &[&'a [f32]],
        skipped: &[bool],
        rows: usize,
        tiles: usize,
        threads: usize,
    ) -> Self {
        let chosen = match matrices {
            Matrices::Routed { chosen } => Some(bytemuck::cast_slice::<f32, u32>(inputs[chosen])),
            Matrices::One | Matrices::PerHead => None,
        };
        matrix_jobs.fill(MatrixJobs { result_rows: if chosen.is_some() { 0 } else { rows }, end: 0 });
        let last = matrix_jobs.len() - 1;
        for &matrix in chosen.unwrap_or_default() {
            matrix_jobs[last.min(matrix as usize)].result_rows += 1;
        }
        for (entry, _) in matrix_jobs.iter_mut().zip(skipped).filter(|(_, is_skipped)| **is_skipped) {
            entry.result_rows = 0;
        }

        let jobs_for_threads =
            (threads * MIN_TILES_PER_THREAD).div_ceil(tiles * matrix_jobs.len()).min(rows / (4 * ROW_MULTIPLE));
        let rows_per_job = rows.div_ceil(rows.div_ceil(MAX_ROWS).max(jobs_for_threads)).next_multiple_of(ROW_MULTIPLE);
        let mut end = 0;
        for entry in &mut *matrix_jobs {
            end += entry.result_rows.div_ceil(rows_per_job);
            entry.end = end;
        }
        Self { chosen, matrix_jobs, rows_per_job }
    }

    pub fn count(&self) -> usize {
        self.matrix_jobs[self.matrix_jobs.len() - 1].end
    }

    /// Returns a job's matrix, and its result rows in ascending order, which are written to the start of `buffer`.
    pub fn result_rows<'m>(&self, job: usize, buffer: &'m mut [u32]) -> (usize, &'m [u32]) {
        let matrix = self.matrix_jobs.partition_point(|entry| entry.end <= job);
        let MatrixJobs { result_rows, end } = self.matrix_jobs[matrix];
        let first = (job + result_rows.div_ceil(self.rows_per_job) - end) * self.rows_per_job;
        let buffer = &mut buffer[..self.rows_per_job.min(result_rows - first)];
        let matrices = self.matrix_jobs.len();
        match self.chosen {
            None => {
                for (result_row, row) in buffer.iter_mut().zip(first..) {
                    *result_row = (row * matrices + matrix) as u32;
                }
            }
            Some(chosen) => {
                let routed_here =
                    (0..).zip(chosen).filter(|&(_, &chosen)| (chosen as usize).min(matrices - 1) == matrix);
                for (result_row, (at, _)) in buffer.iter_mut().zip(routed_here.skip(first)) {
                    *result_row = at;
                }
            }
        }
        (matrix, buffer)
    }
}

/// Splits a range of work items, numbered `job · tiles + tile`, into each job that it touches and its tiles of that
/// job.
pub(super) fn by_job(items: Range<usize>, tiles: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    (items.start / tiles..items.end.div_ceil(tiles))
        .map(move |job| (job, items.start.saturating_sub(job * tiles)..tiles.min(items.end - job * tiles)))
}
