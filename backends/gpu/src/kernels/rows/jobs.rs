//! Distributes a row program's results over the cubes of a row, and writes each cube's code.

use std::collections::BTreeSet;

use super::code::{Code, Id, Node};
use super::elements::{Elements, MustStage};
use super::schedule::{RowTiling, Schedule};

/// The most row tiles of a result that one cube computes in straight-line code.
const MAX_UNROLLED_TILES: usize = 8;

/// One row tile of a value that a job computes.
#[derive(Debug)]
pub(super) struct JobTile {
    pub value: usize,
    pub tiling: RowTiling,
    /// The node of the tile's index in its row.
    pub index: Id,
    /// The nodes of each of the unit's quads, before any Hadamard transform.
    pub quads: Vec<[Id; 4]>,
}

/// What some of a row's cubes do: they stage values, and then run the same code for each of `rounds` arguments.
#[derive(Debug)]
pub(super) struct Job {
    /// The values that are staged in shared memory first.
    pub staged: BTreeSet<usize>,
    pub code: Code,
    /// The row tiles that each round computes.
    pub tiles: Vec<JobTile>,
    pub rounds: usize,
    /// The cubes that run the job: one for each round, or one that loops over all.
    pub cubes: usize,
    reduces_whole_rows: bool,
}

impl Job {
    /// A job with a cube for each row tile of one value. Each computes only what its tile needs.
    pub fn spread(schedule: &Schedule, value: usize) -> Self {
        let tiling = schedule.tiling(value);
        Self::write_code(schedule, tiling.count(), |elements| {
            let index = elements.code.row_tile(tiling.count());
            Ok(vec![JobTile { value, tiling, index, quads: elements.of_row_tile(tiling, index)? }])
        })
    }

    /// A job with one cube for all row tiles of these values. What they have in common stays in its registers.
    fn unrolled(schedule: &Schedule, values: &[usize]) -> Self {
        Self::write_code(schedule, 1, |elements| {
            let mut tiles = Vec::new();
            for &value in values {
                let tiling = schedule.tiling(value);
                for nth in 0..tiling.count() {
                    let index = elements.code.constant(nth);
                    tiles.push(JobTile { value, tiling, index, quads: elements.of_row_tile(tiling, index)? });
                }
            }
            Ok(tiles)
        })
    }

    /// Puts the job in a single cube, which loops over its rounds and computes what its rounds have in common once.
    pub fn looped(self) -> Self {
        Self { cubes: 1, ..self }
    }

    /// Makes a job from the code that `write_code` writes, staging only the values that it finds must be staged.
    fn write_code(
        schedule: &Schedule,
        rounds: usize,
        write_code: impl Fn(&mut Elements<'_>) -> Result<Vec<JobTile>, MustStage>,
    ) -> Self {
        let mut staged = BTreeSet::new();
        loop {
            let mut elements = Elements::new(schedule, &staged);
            match write_code(&mut elements) {
                Ok(tiles) => {
                    let Elements { code, reduces_whole_rows, .. } = elements;
                    return Self { staged, code, tiles, rounds, cubes: rounds, reduces_whole_rows };
                }
                Err(MustStage(value)) => schedule.stage(value, &mut staged),
            }
        }
    }

    /// The jobs that compute `values`. Cubes repeat work in order to finish sooner, unless `shares_work` is set. Then
    /// what a row's tiles have in common is done once, which suits batches that fill the device by themselves.
    pub fn distribute(schedule: &Schedule, values: impl IntoIterator<Item = usize>, shares_work: bool) -> Vec<Self> {
        let mut jobs = Vec::new();
        let mut unrolled = Vec::new();
        for value in values {
            let job = Self::spread(schedule, value);
            if !shares_work || !job.repeats_work() {
                jobs.push(job);
            } else if job.staged.is_empty() && job.rounds * job.tiles[0].quads.len() <= MAX_UNROLLED_TILES {
                unrolled.push(value);
            } else {
                jobs.push(job.looped());
            }
        }
        jobs.extend((!unrolled.is_empty()).then(|| Self::unrolled(schedule, &unrolled)));
        jobs
    }

    /// Whether each of the job's cubes does much that the others do too.
    pub fn repeats_work(&self) -> bool {
        self.reduces_whole_rows || !self.staged.is_empty()
    }

    /// The node of the index of each quad that a round loads from the input `wanted`.
    pub fn loads(&self, wanted: usize) -> impl Iterator<Item = Id> {
        self.code.nodes.iter().filter_map(move |node| match *node {
            Node::Load { input, quad, .. } if input == wanted => Some(quad),
            _ => None,
        })
    }
}
