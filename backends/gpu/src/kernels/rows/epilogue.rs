//! A *row epilogue*: a row program that runs in the launch that produces its input, on CUDA and for one row. It saves a
//! launch in decode.
//!
//! Each of the program's cubes has a counter of the produced elements that it needs. When a cube of the producer has
//! stored its own elements, it adds them to those counters, and then does the job of any cube whose counter it filled.
//! So nothing spins, and the order in which cubes run does not matter. The counter's atomic releases the stores and
//! acquires everyone else's, and the barriers around it extend that to the whole cube. A counter that is full is reset
//! for the next launch.

use std::ops::Range;

use cubecl::frontend::branch::{break_expand, if_expand, loop_expand};
use cubecl::prelude::*;
use tensorweld_driver::Access;

use super::context::RowContext;
use super::io::{Reader, Sink, Source};
use super::jobs::Job;
use super::{RowProgram, shared_floats};
use crate::definition::{Definition, Index, UNITS};
use crate::intrinsics::count_arrival;
use crate::kernels::batch_table::BatchTableExpand;
use crate::kernels::subwarp::SubWarps;

/// The most cubes of the program, each of which is a bit of one word.
const MAX_CUBES: usize = 32;
/// Cubes that need elements from more ranges than this wait for the gaps between them too.
const MAX_PERIODS: usize = 64;
/// The most cubes that may wait for one element. Whoever stores it last would do all their jobs, one after another.
const MAX_READERS: usize = 2;

/// A row program as the epilogue of its producer. Its buffers follow the producer's: the program's, without the batch
/// table and the produced input, and then the counters.
#[derive(Debug, Clone)]
pub(crate) struct RowEpilogue {
    program: RowProgram,
    /// The input of the program that the producer writes.
    input: usize,
    dependencies: Dependencies,
}

/// The produced elements that each cube of the program waits for, which cover all that it reads. The row is cut into
/// `periods` of `period` elements, and a cube waits for the same range of each.
#[derive(Debug, Clone)]
struct Dependencies {
    period: usize,
    periods: usize,
    /// The range of each cube.
    ranges: Vec<Range<usize>>,
}

impl RowEpilogue {
    /// The most shared memory that a row epilogue takes, from the start of that memory.
    pub const SHARED_BYTES: usize = SubWarps::SHARED_BYTES + 4 * MAX_CUBES + 16;

    /// Returns `None` unless each of the program's cubes is light, and reads elements of `input` whose positions do not
    /// depend on data.
    pub fn new(program: RowProgram, input: usize) -> Option<Self> {
        let width = program.schedule.width(input);
        let is_plain = program.io.sources.iter().all(|source| matches!(source, Source::Memory))
            && program.io.sinks.iter().all(|sink| !matches!(sink, Sink::TopK { .. }));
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
        let dependencies = |periods: usize| {
            let period = width / periods;
            let range = |quads: &Vec<u32>| {
                let positions = quads.iter().map(|&quad| 4 * quad as usize % period);
                positions.clone().fold(period, usize::min)..positions.fold(0, usize::max) + 4
            };
            Dependencies { period, periods, ranges: quads_read.iter().map(range).collect() }
        };
        let choices = (1..=MAX_PERIODS).filter(|periods| width.is_multiple_of(4 * periods)).map(dependencies);
        let dependencies =
            choices.min_by_key(|choice| choice.periods * choice.ranges.iter().map(Range::len).sum::<usize>())?;
        let readers = |element: usize| dependencies.ranges.iter().filter(|range| range.contains(&element)).count();
        let is_spread = dependencies.ranges.iter().all(|range| readers(range.start) <= MAX_READERS);
        is_spread.then_some(Self { program, input, dependencies })
    }

    /// A description to follow the producer's, in dumps.
    pub fn describe(&self) -> String {
        let tiles = self.dependencies.ranges.len();
        format!("; the last cubes to arrive run a row program of {tiles} row tile{}", if tiles == 1 { "" } else { "s" })
    }

    /// Declares the epilogue's buffers, and expands its body. All of a cube's units get here, after they have waited
    /// for earlier launches and stored these `elements` of the buffer that was declared last. No other cube stores
    /// those elements.
    pub fn define(&self, definition: &mut Definition, table: BatchTableExpand, elements: Range<Index>) {
        let produced = definition.last_buffer();
        let ty = self.program.schedule.types[self.input];
        let program = self.program.declare(definition, |definition, input| {
            (input == self.input).then(|| Reader::of_buffer(definition.pointer(&produced), ty))
        });
        let counters = definition.buffer(Access::Write);
        let staged = shared_floats::expand(definition.scope(), 1);
        let context = RowContext::assemble(definition, table, 0usize.into(), staged, program);

        let scope = definition.scope();
        let filled = arrive::expand(scope, counters, elements.start, elements.end, self.dependencies.clone());
        loop_expand(scope, |scope| {
            let is_done = is_empty::expand(scope, filled.clone());
            if_expand(scope, is_done, break_expand);
            let cube = take_lowest::expand(scope, filled.clone());
            self.program.expand_jobs(scope, &context, &cube, false);
        });
    }
}

/// Counts the elements from `first` to `end` as stored. Returns a bit for each counter that they filled.
#[cube]
fn arrive(counters: &mut Array<u32>, first: usize, end: usize, #[comptime] dependencies: Dependencies) -> Array<u32> {
    let unit = UNIT_POS_X as usize;
    let cubes = comptime![dependencies.ranges.len()];
    let mut start = 0usize.runtime();
    let mut length = 0usize.runtime();
    #[unroll]
    for cube in 0..cubes {
        start = select(unit == cube, comptime![dependencies.ranges[cube].start], start);
        length = select(unit == cube, comptime![dependencies.ranges[cube].len()], length);
    }
    let period = comptime![dependencies.period];
    let arrived = needed_before(end, start, length, period) - needed_before(first, start, length, period);

    let mut bits = SharedMemory::<u32>::new(MAX_CUBES);
    sync_cube();
    if unit >= UNITS {
        terminate!();
    }
    if unit < cubes {
        let mut is_last = 0u32.runtime();
        if arrived > 0 {
            is_last =
                count_arrival(counters, UNIT_POS_X, arrived as u32, (length * comptime![dependencies.periods]) as u32);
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

/// How many of the elements before `position` a cube needs, whose range of each period has this start and length.
#[cube]
fn needed_before(position: usize, start: usize, length: usize, #[comptime] period: usize) -> usize {
    position / period * length + ((position % period).max(start) - start).min(length)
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
