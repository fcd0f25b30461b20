//! A row program as one kernel.
//!
//! Results are made in *strips* of 1,024 elements. A unit has four neighbouring elements of a strip, and rotates and
//! quantises them in registers. The cubes of a row have [jobs](jobs), most often one strip each, and a cube computes only
//! what its own job needs: straight-line [code] in which all loads come first, and a team of units sums whatever they all
//! want summed. The few values that cannot be had that way are *staged* in shared memory, each followed by a barrier.
//!
//! A program may also do the work of its neighbours: see [`Source`], [`Sink`] and [`Tail`].

mod code;
mod elements;
mod ends;
mod expand;
mod jobs;
mod reduce;
mod schedule;
mod strips;
mod tail;

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use cubecl::frontend::branch::{RangeExpand, for_expand, if_expand};
use cubecl::prelude::*;
pub(crate) use ends::{Appended, Sink, Source};
use ends::{Reader, Writer};
use expand::{Expander, Index};
use jobs::Job;
use schedule::Schedule;
pub(crate) use tail::Tail;
use tensorweld_codegen::Program;
use tensorweld_driver::{Access, Language, Target};
use tensorweld_graph::{Result, Rows};

use super::attention::cache::Cache;
use super::conv::Conv;
use super::routing::rank_shared_bytes;
use super::table::{Table, TableExpand};
use super::team::Teams;
use crate::definition::{Definition, Kernel, Start, UNITS};
use crate::intrinsics::await_inputs;

/// The elements of a strip, unless a Hadamard block is longer.
pub(crate) const STRIP: usize = 4 * UNITS;

/// How a program meets memory.
#[derive(Debug, Clone, Default)]
pub(crate) struct Ends {
    /// For each input.
    pub sources: Vec<Source>,
    pub caches: Vec<Appended>,
    /// For each result.
    pub sinks: Vec<Sink>,
}

/// Its buffers are the table, those of each source, each cache and each sink and, if it needs any, scratch.
#[derive(Clone)]
pub(crate) struct RowProgram {
    schedule: Arc<Schedule>,
    ends: Ends,
    jobs: Arc<[Job]>,
    /// The jobs from this one on run only when values are watched.
    first_watched: usize,
    /// The inputs whose convolutions' histories it writes, in cubes after those of the jobs.
    remembered: Vec<(usize, Conv)>,
    axis: Rows,
    /// Whether the staged values are too large for shared memory.
    spills: bool,
    /// All that its source depends on.
    signature: Arc<str>,
}

impl fmt::Debug for RowProgram {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.signature)
    }
}

impl RowProgram {
    /// With `has_many_rows`, a convolution's history is left to a [later launch](super::conv::Remember).
    pub fn new(program: &Program, ends: Ends, axis: Rows, has_many_rows: bool, target: Target) -> Result<Self> {
        let conv =
            |(input, source): (usize, &Source)| if let Source::Conv(it) = *source { Some((input, it)) } else { None };
        let convs = Vec::from_iter(ends.sources.iter().enumerate().filter_map(conv));
        let schedule = Schedule::new(program, convs.iter().map(|&(input, _)| input).collect())?;
        let values = |is_watched: bool| -> BTreeSet<usize> {
            let results = program.results.iter().zip(&ends.sinks);
            results.filter(|(_, sink)| (**sink == Sink::Watched) == is_watched).map(|(&value, _)| value).collect()
        };
        // Other compilers may regroup arithmetic as its surroundings suggest, so there all steps get the same code.
        let shares_work = has_many_rows && target.language == Language::Cuda;
        let mut jobs = Job::deal(&schedule, values(false), shares_work);
        let first_watched = jobs.len();
        jobs.extend(values(true).into_iter().map(|value| Job::spread(&schedule, value).looped()));

        let ranking = program.results.iter().zip(&ends.sinks).map(|(&value, sink)| match *sink {
            Sink::TopK { k } => rank_shared_bytes(schedule.width(value), k),
            _ => 0,
        });
        let other_bytes = Teams::SHARED_BYTES + ranking.sum::<usize>();
        let spills = 4 * staged_floats(&schedule, &jobs) + other_bytes > target.shared_bytes;
        let jobs: Arc<[Job]> =
            jobs.into_iter().map(|job| if spills && !job.staged.is_empty() { job.looped() } else { job }).collect();
        let remembered = if has_many_rows { Vec::new() } else { convs };
        let deal = Vec::from_iter(jobs.iter().map(|job| (job.made[0].value, job.made.len(), job.cubes)));
        let signature = format!("RowProgram({program:?}, {ends:?}, {axis:?}, {deal:?}, {})", remembered.len()).into();
        Ok(Self { schedule: Arc::new(schedule), ends, jobs, first_watched, remembered, axis, spills, signature })
    }

    /// The scratch that each row needs.
    pub fn scratch_bytes(&self) -> usize {
        if self.spills { 4 * self.jobs.len() * staged_floats(&self.schedule, &self.jobs) } else { 0 }
    }

    /// For each row.
    pub fn cubes(&self) -> usize {
        let jobs = self.jobs.iter().map(|job| job.cubes);
        jobs.chain(self.remembered.iter().map(|(_, conv)| conv.cubes())).sum()
    }

    /// How many times over it reads an input, in the strips of an unwatched step. None if it may be very often.
    pub fn passes_over(&self, input: usize) -> Option<usize> {
        let strips = |job: &Job| {
            let loads = job.loads(input).count();
            (job.staged.is_empty() && (loads == 0 || !job.repeats_work())).then_some(loads * job.rounds)
        };
        let read = self.jobs[..self.first_watched].iter().map(strips).sum::<Option<usize>>()?;
        Some(read.div_ceil(self.schedule.width(input).div_ceil(STRIP)))
    }

    /// Declares the buffers that follow the table. `given` may supply an input's reader, which then has none.
    fn declare(
        &self,
        definition: &mut Definition,
        given: impl Fn(&mut Definition, usize) -> Option<Reader>,
    ) -> Rc<Declared> {
        let Schedule { program, types, .. } = &*self.schedule;
        let mut readers = Vec::new();
        for (input, &source) in self.ends.sources.iter().enumerate() {
            readers.push(given(definition, input).unwrap_or_else(|| Reader::declare(definition, source, types[input])));
        }
        let caches = self.ends.caches.iter().map(|it| Cache::declare(definition, it.shape, it.pages, Access::Write));
        let caches = Vec::from_iter(caches);
        let sinks = program.results.iter().zip(&self.ends.sinks);
        let writers = sinks.map(|(&value, &sink)| Writer::declare(definition, sink, types[value], &caches)).collect();
        let pins_loads = definition.target.language == Language::Cuda;
        Rc::new(Declared { schedule: self.schedule.clone(), readers, writers, pins_loads })
    }

    /// Expands every job, for the cube with this index in its row. Returns the index after the jobs' last cube.
    fn expand_jobs(&self, scope: &mut Scope, values: &ValuesExpand, cube: &Index, waits: bool) -> usize {
        let floats = staged_floats(&self.schedule, &self.jobs);
        let mut first = 0;
        for (index, job) in self.jobs.iter().enumerate() {
            let is_watched = index >= self.first_watched;
            let mut values = values.clone();
            let own = first..first + job.cubes;
            let runs = takes_job::expand(scope, values.table.clone(), cube.clone(), own, is_watched);
            if_expand(scope, runs, |scope| {
                if self.spills {
                    values.staged = part_of::expand(scope, values.staged.clone(), index * floats, floats);
                }
                let round = (job.cubes == job.rounds).then(|| subtract::expand(scope, cube.clone(), first));
                self.expand_job(scope, job, is_watched, &values, round, waits);
            });
            first += job.cubes;
        }
        first
    }

    /// A cube that is given no `round` does them all.
    fn expand_job(
        &self,
        scope: &mut Scope,
        job: &Job,
        is_watched: bool,
        values: &ValuesExpand,
        round: Option<Index>,
        waits: bool,
    ) {
        let mut expander = Expander::new(&job.code, values, round);
        expander.request(scope, false);
        let outputs = self.schedule.program.results.iter().zip(&self.ends.sinks).zip(&values.program.writers);
        let outputs = outputs.filter(|&((&value, &sink), _)| {
            (sink == Sink::Watched) == is_watched && job.made.iter().any(|strip| strip.value == value)
        });
        let outputs = outputs.map(|((&value, _), writer)| (value, writer, writer.prepare(scope, values)));
        let outputs = Vec::from_iter(outputs);
        let make = |scope: &mut Scope, mut expander: Expander<'_>| {
            for strip in &job.made {
                let made = expander.strip(scope, strip);
                for (_, writer, facts) in outputs.iter().filter(|(value, ..)| *value == strip.value) {
                    writer.write(scope, made.clone(), facts);
                }
            }
        };

        if waits {
            await_inputs::expand(scope);
        }
        expander.request(scope, true);
        job.expand_stages(scope, values, self.spills);
        if expander.argument.is_some() {
            return make(scope, expander);
        }
        expander.invariants(scope);
        for_expand(scope, RangeExpand::<usize>::new(0usize.into(), job.rounds.into(), false), false, |scope, round| {
            let mut expander = expander.clone();
            expander.argument = Some(round);
            expander.request(scope, true);
            make(scope, expander);
        });
    }
}

/// The most floats that a job stages.
fn staged_floats(schedule: &Schedule, jobs: &[Job]) -> usize {
    jobs.iter().map(|job| schedule.offset(usize::MAX, &job.staged)).fold(1, usize::max)
}

impl Kernel for RowProgram {
    fn name(&self) -> &'static str {
        "rows"
    }

    fn describe(&self) -> String {
        let staged = BTreeSet::from_iter(self.jobs.iter().flat_map(|job| &job.staged)).len();
        let place = if self.spills { "device" } else { "shared" };
        let sources = self.ends.sources.iter().filter_map(|source| match source {
            Source::Memory => None,
            Source::Conv(_) => Some(", begins with a convolution"),
            Source::Combine(_) => Some(", begins with attention's combine"),
        });
        let appends = self.ends.caches.iter().map(|_| ", ends with an append");
        let ranks =
            self.ends.sinks.iter().filter(|sink| matches!(sink, Sink::TopK { .. })).map(|_| ", ends with top-k");
        let merged = String::from_iter(sources.chain(appends).chain(ranks));
        format!("cubes per row {}, values staged in {place} memory {staged}{merged}", self.cubes())
    }

    fn start(&self) -> Start {
        Start::Prefetching
    }

    fn define(&self, definition: &mut Definition) {
        let table = Table::declare(definition);
        let program = self.declare(definition, |_, _| None);
        let staged = if self.spills {
            let scratch = definition.buffer(Access::Write);
            own_scratch::expand(definition.scope(), scratch, self.scratch_bytes() / 4)
        } else {
            shared::expand(definition.scope(), staged_floats(&self.schedule, &self.jobs))
        };
        let row = table.clone().__expand_own_row_method(definition.scope(), self.axis);
        let values = Values::assemble(definition, table.clone(), row, staged, program);

        let scope = definition.scope();
        let cube = cube_in_row::expand(scope);
        let mut first = self.expand_jobs(scope, &values, &cube, true);
        for &(input, conv) in &self.remembered {
            let Reader::Conv(convolver) = &values.program.readers[input] else { unreachable!("it is a convolution") };
            let runs = takes_job::expand(scope, table.clone(), cube.clone(), first..first + conv.cubes(), false);
            if_expand(scope, runs, |scope| {
                let nth = subtract::expand(scope, cube.clone(), first);
                convolver.clone().__expand_remember_method(scope, table.clone(), nth);
            });
            first += conv.cubes();
        }
    }
}

/// A program with its buffers.
struct Declared {
    schedule: Arc<Schedule>,
    readers: Vec<Reader>,
    writers: Vec<Writer>,
    /// Whether loads that are requested early must be [pinned](crate::intrinsics::pin) there.
    pins_loads: bool,
}

/// What a cube needs in order to compute the values of its row.
#[derive(CubeType)]
#[allow(dead_code, reason = "some fields are read only from its expansion")]
struct Values {
    table: Table,
    row: usize,
    staged: SliceMut<f32>,
    teams: Teams,
    #[cube(comptime)]
    program: Rc<Declared>,
    /// In a pass that stages a value, those that are staged already.
    #[cube(comptime)]
    ready: BTreeSet<usize>,
}

impl Values {
    fn assemble(
        definition: &mut Definition,
        table: TableExpand,
        row: Index,
        staged: SliceExpand<f32, ReadWrite>,
        program: Rc<Declared>,
    ) -> ValuesExpand {
        let plane = definition.target.plane;
        let teams = Teams::__expand_new(definition.scope(), plane);
        ValuesExpand { table, row, staged, teams, program, ready: BTreeSet::new() }
    }
}

#[cube]
fn cube_in_row() -> usize {
    CUBE_POS_Y as usize
}

#[cube]
fn takes_job(table: &Table, cube: usize, #[comptime] cubes: Range<usize>, #[comptime] is_watched: bool) -> bool {
    let is_own = cube >= comptime![cubes.start] && cube < comptime![cubes.end];
    if is_watched { is_own && table.is_watched() } else { is_own }
}

#[cube]
fn subtract(from: usize, #[comptime] amount: usize) -> usize {
    from - amount
}

#[cube]
fn shared(#[comptime] floats: usize) -> SliceMut<f32> {
    let mut memory = SharedMemory::<f32>::new(floats);
    memory.to_slice_mut()
}

#[cube]
fn own_scratch(scratch: &mut Array<f32>, #[comptime] floats: usize) -> SliceMut<f32> {
    scratch.slice_mut(CUBE_POS_X as usize * floats, (CUBE_POS_X as usize + 1) * floats)
}

#[cube]
fn part_of(whole: &mut SliceMut<f32>, #[comptime] start: usize, #[comptime] length: usize) -> SliceMut<f32> {
    whole.slice_mut(start, comptime![start + length])
}
