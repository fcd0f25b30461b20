//! Deals a row program's results out to the cubes of a row, and writes each cube's code.

use std::collections::BTreeSet;

use super::code::{Code, Id, Node};
use super::elements::{Elements, MustStage};
use super::schedule::{Schedule, Strips};

/// The most strips of a result that one cube makes in straight-line code.
const MAX_UNROLLED_STRIPS: usize = 8;

/// One strip of a value, as a unit has it before any rotation.
#[derive(Debug)]
pub(super) struct Strip {
    pub value: usize,
    pub strips: Strips,
    /// Which of the value's strips it is.
    pub index: Id,
    pub layers: Vec<[Id; 4]>,
}

/// What some of a row's cubes do: stage values, and then run the same code for each of `rounds` arguments.
#[derive(Debug)]
pub(super) struct Job {
    pub staged: BTreeSet<usize>,
    pub code: Code,
    /// What each round makes.
    pub made: Vec<Strip>,
    pub rounds: usize,
    /// One for each round, or one for all.
    pub cubes: usize,
    reduces_whole_rows: bool,
}

impl Job {
    /// A cube for each strip of one value. It computes only what that strip needs.
    pub fn spread(schedule: &Schedule, value: usize) -> Self {
        let strips = schedule.strips(value);
        Self::write(schedule, strips.count(), |elements| {
            let index = elements.code.strip(strips.count());
            Ok(vec![Strip { value, strips, index, layers: elements.of_strip(strips, index)? }])
        })
    }

    /// One cube for all strips of these values. What they have in common stays in its registers.
    fn unrolled(schedule: &Schedule, values: &[usize]) -> Self {
        Self::write(schedule, 1, |elements| {
            let mut made = Vec::new();
            for &value in values {
                let strips = schedule.strips(value);
                for nth in 0..strips.count() {
                    let index = elements.code.constant(nth);
                    made.push(Strip { value, strips, index, layers: elements.of_strip(strips, index)? });
                }
            }
            Ok(made)
        })
    }

    /// The same job in a single cube, which computes what its rounds have in common once.
    pub fn looped(self) -> Self {
        Self { cubes: 1, ..self }
    }

    /// Stages only what `write` finds that it must.
    fn write(
        schedule: &Schedule,
        rounds: usize,
        write: impl Fn(&mut Elements<'_>) -> Result<Vec<Strip>, MustStage>,
    ) -> Self {
        let mut staged = BTreeSet::new();
        loop {
            let mut elements = Elements::new(schedule, &staged);
            match write(&mut elements) {
                Ok(made) => {
                    let Elements { code, reduces_whole_rows, .. } = elements;
                    return Self { staged, code, made, rounds, cubes: rounds, reduces_whole_rows };
                }
                Err(MustStage(value)) => schedule.stage(value, &mut staged),
            }
        }
    }

    /// The jobs for `values`. Cubes repeat work in order to finish sooner, unless it `shares_work`: then what a row's
    /// strips have in common is done once, which suits rows that fill the device by themselves.
    pub fn deal(schedule: &Schedule, values: impl IntoIterator<Item = usize>, shares_work: bool) -> Vec<Self> {
        let mut jobs = Vec::new();
        let mut unrolled = Vec::new();
        for value in values {
            let job = Self::spread(schedule, value);
            if !shares_work || !job.repeats_work() {
                jobs.push(job);
            } else if job.staged.is_empty() && job.rounds * job.made[0].layers.len() <= MAX_UNROLLED_STRIPS {
                unrolled.push(value);
            } else {
                jobs.push(job.looped());
            }
        }
        jobs.extend((!unrolled.is_empty()).then(|| Self::unrolled(schedule, &unrolled)));
        jobs
    }

    /// Whether each of its cubes does much that the others do too.
    pub fn repeats_work(&self) -> bool {
        self.reduces_whole_rows || !self.staged.is_empty()
    }

    /// The index of each quad of an input that a round loads.
    pub fn loads(&self, wanted: usize) -> impl Iterator<Item = Id> {
        self.code.nodes.iter().filter_map(move |node| match *node {
            Node::Load { input, quad, .. } if input == wanted => Some(quad),
            _ => None,
        })
    }
}
