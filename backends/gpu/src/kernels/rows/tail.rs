//! A row program that runs in the launch that produces its input, on CUDA and for one row.
//!
//! Each of the program's cubes has a counter, of the elements that it needs. When a cube of the producer has stored its
//! own, it adds them to those counters, and then does the job of any that it filled. So nothing spins, and the order in
//! which cubes run does not matter. The counter's atomic releases the stores and acquires everyone else's, and the barriers
//! around it extend that to the whole cube. A counter that is full is reset for the next launch.

use std::ops::Range;

use cubecl::frontend::branch::{break_expand, if_expand, loop_expand};
use cubecl::prelude::*;
use tensorweld_driver::Access;

use super::ends::Reader;
use super::expand::Index;
use super::jobs::Job;
use super::{RowProgram, Sink, Source, Values, shared};
use crate::definition::{Definition, UNITS};
use crate::intrinsics::count_arrival;
use crate::kernels::table::TableExpand;
use crate::kernels::team::Teams;

/// A bit of a word stands for each of the program's cubes.
const MAX_CUBES: usize = 32;
/// Cubes that need elements from more places than this wait for the gaps between them too.
const MAX_PERIODS: usize = 64;
/// The most cubes that may wait for one element. Whoever stores it last would do all their jobs, one after another.
const MAX_READERS: usize = 2;

/// Its buffers follow the producer's: the program's, without the table and the produced input, and then the counters.
#[derive(Debug, Clone)]
pub(crate) struct Tail {
    program: RowProgram,
    input: usize,
    needs: Needs,
}

/// The produced elements that each cube waits for: a range of each period. That covers all that it reads.
#[derive(Debug, Clone)]
struct Needs {
    period: usize,
    periods: usize,
    ranges: Vec<Range<usize>>,
}

impl Tail {
    /// The most shared memory that it takes, from the start.
    pub const SHARED_BYTES: usize = Teams::SHARED_BYTES + 4 * MAX_CUBES + 16;

    /// None unless each of the program's cubes is light, and reads elements of `input` that do not depend on data.
    pub fn new(program: RowProgram, input: usize) -> Option<Self> {
        let width = program.schedule.width(input);
        let is_plain = program.ends.sources.iter().all(|source| matches!(source, Source::Memory))
            && program.ends.sinks.iter().all(|sink| !matches!(sink, Sink::TopK { .. }));
        if !is_plain || program.cubes() > MAX_CUBES || program.jobs.iter().any(Job::repeats_work) {
            return None;
        }
        let mut quads_read = Vec::<Vec<u32>>::new();
        for job in program.jobs.iter() {
            for round in 0..job.rounds {
                let loads = job.loads(input).map(|quad| job.code.values(quad, round));
                quads_read.push(loads.collect::<Option<Vec<_>>>().filter(|loads| !loads.is_empty())?.concat());
            }
        }
        let needs = |periods: usize| {
            let period = width / periods;
            let range = |quads: &Vec<u32>| {
                let places = quads.iter().map(|&quad| 4 * quad as usize % period);
                places.clone().fold(period, usize::min)..places.fold(0, usize::max) + 4
            };
            Needs { period, periods, ranges: quads_read.iter().map(range).collect() }
        };
        let choices = (1..=MAX_PERIODS).filter(|periods| width.is_multiple_of(4 * periods)).map(needs);
        let needs = choices.min_by_key(|it| it.periods * it.ranges.iter().map(Range::len).sum::<usize>())?;
        let readers = |element: usize| needs.ranges.iter().filter(|range| range.contains(&element)).count();
        let is_spread = needs.ranges.iter().all(|range| readers(range.start) <= MAX_READERS);
        is_spread.then_some(Self { program, input, needs })
    }

    /// To follow the producer's description.
    pub fn describe(&self) -> String {
        let strips = self.needs.ranges.len();
        format!("; the last cubes to arrive run a row program of {strips} strip{}", if strips == 1 { "" } else { "s" })
    }

    /// Declares its buffers, and expands its body. All of a cube's units get here, after they have waited for earlier
    /// launches and stored these `elements` of the buffer that was declared last. No other cube stores those.
    pub fn define(&self, definition: &mut Definition, table: TableExpand, elements: Range<Index>) {
        let produced = definition.last_buffer();
        let ty = self.program.schedule.types[self.input];
        let program = self.program.declare(definition, |definition, input| {
            (input == self.input).then(|| Reader::of_buffer(definition.pointer(&produced), ty))
        });
        let counters = definition.buffer(Access::Write);
        let staged = shared::expand(definition.scope(), 1);
        let values = Values::assemble(definition, table, 0usize.into(), staged, program);

        let scope = definition.scope();
        let filled = arrive::expand(scope, counters, elements.start, elements.end, self.needs.clone());
        loop_expand(scope, |scope| {
            let is_done = is_empty::expand(scope, filled.clone());
            if_expand(scope, is_done, break_expand);
            let cube = take_lowest::expand(scope, filled.clone());
            self.program.expand_jobs(scope, &values, &cube, false);
        });
    }
}

/// Counts the elements from `first` to `end` as stored. Returns a bit for each counter that they filled.
#[cube]
fn arrive(counters: &mut Array<u32>, first: usize, end: usize, #[comptime] needs: Needs) -> Array<u32> {
    let unit = UNIT_POS_X as usize;
    let cubes = comptime![needs.ranges.len()];
    let mut start = 0usize.runtime();
    let mut length = 0usize.runtime();
    #[unroll]
    for cube in 0..cubes {
        start = select(unit == cube, comptime![needs.ranges[cube].start], start);
        length = select(unit == cube, comptime![needs.ranges[cube].len()], length);
    }
    let period = comptime![needs.period];
    let share = needed_before(end, start, length, period) - needed_before(first, start, length, period);

    let mut bits = SharedMemory::<u32>::new(MAX_CUBES);
    sync_cube();
    if unit >= UNITS {
        terminate!();
    }
    if unit < cubes {
        let mut is_last = 0u32.runtime();
        if share > 0 {
            is_last = count_arrival(counters, UNIT_POS_X, share as u32, (length * comptime![needs.periods]) as u32);
        }
        bits[unit] = is_last << UNIT_POS_X;
    }
    sync_cube();
    let mut filled = Array::<u32>::new(1usize);
    filled[0] = 0;
    #[unroll]
    for cube in 0..cubes {
        filled[0] |= bits[cube];
    }
    filled
}

/// How many of the elements before `at` lie in the range of each period that has this start and length.
#[cube]
fn needed_before(at: usize, start: usize, length: usize, #[comptime] period: usize) -> usize {
    at / period * length + ((at % period).max(start) - start).min(length)
}

#[cube]
fn is_empty(bits: &Array<u32>) -> bool {
    bits[0] == 0
}

/// Clears the lowest bit that is set, and returns its index.
#[cube]
fn take_lowest(bits: &mut Array<u32>) -> usize {
    let all = bits[0];
    bits[0] = all & (all - 1);
    u32::count_ones((all ^ bits[0]) - 1) as usize
}
