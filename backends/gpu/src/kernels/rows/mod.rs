//! A *row program* as one kernel. A row program is the fused elementwise ops, norms, RoPE, Hadamard transforms and
//! quantisation between two anchors, which see only one token's row.
//!
//! Results are computed in *row tiles* of 1,024 elements. A unit has four neighbouring elements of a tile, and
//! transforms and quantises them in registers. The cubes of a row have [`jobs`], most often one tile each, and a cube
//! computes only what its own job needs: straight-line [`code`] in which all loads come first, and in which a sub-warp
//! reduces whatever all its units want reduced. The few values that cannot be had that way are first [staged](staging)
//! in shared memory.
//!
//! A program may also do the work of neighbouring steps: see [`Source`] and [`Sink`]. And it may run in the launch of
//! the step before it, as a [`RowEpilogue`].

mod code;
mod context;
mod elements;
mod epilogue;
mod expand;
mod io;
mod jobs;
mod schedule;
mod staging;
mod tile;

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use context::{ProgramBuffers, RowContext, RowContextExpand};
use cubecl::frontend::branch::{RangeExpand, for_expand, if_expand};
use cubecl::prelude::*;
pub(crate) use epilogue::RowEpilogue;
use expand::Expander;
pub(crate) use io::{AppendedCache, ProgramIo, Sink, Source};
use io::{Reader, Writer};
use jobs::Job;
use schedule::Schedule;
use staging::expand_staging;
use tensorweld_codegen::Program;
use tensorweld_driver::{Access, Language, Target};
use tensorweld_graph::{Result, Rows};

use super::attention::cache::Cache;
use super::batch_table::BatchTable;
use super::conv::Conv;
use super::routing::top_k_shared_bytes;
use super::subwarp::SubWarps;
use crate::definition::{Definition, Index, Kernel, Start, UNITS};
use crate::intrinsics::await_inputs;

/// The elements of a row tile, unless a Hadamard block is longer.
pub(crate) const ROW_TILE: usize = 4 * UNITS;

/// The kernel of a row program. Its buffers are the batch table; those of each source, each KV cache and each sink; and
/// scratch, if it spills.
#[derive(Clone)]
pub(crate) struct RowProgram {
    schedule: Arc<Schedule>,
    io: ProgramIo,
    jobs: Arc<[Job]>,
    /// The index of the first job that runs only while values are being captured.
    first_observed: usize,
    /// The convolutions whose histories the kernel writes, each with the input that it is. Their cubes follow those of
    /// the jobs.
    history_writers: Vec<(usize, Conv)>,
    axis: Rows,
    /// Whether the staged values are too large for shared memory, and go to scratch.
    spills: bool,
    /// A text of all that the kernel's source depends on.
    signature: Arc<str>,
}

impl fmt::Debug for RowProgram {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.signature)
    }
}

impl RowProgram {
    /// Plans the kernel. In a large batch, a convolution's history is left to a [later
    /// launch](super::conv::WriteConvHistory).
    pub fn new(program: &Program, io: ProgramIo, axis: Rows, is_large_batch: bool, target: Target) -> Result<Self> {
        let mut convs = Vec::new();
        for (input, source) in io.sources.iter().enumerate() {
            if let Source::Conv(conv) = *source {
                convs.push((input, conv));
            }
        }
        let schedule = Schedule::new(program, convs.iter().map(|&(input, _)| input).collect())?;
        let values = |is_observed: bool| -> BTreeSet<usize> {
            let results = program.results.iter().zip(&io.sinks);
            results.filter(|(_, sink)| (**sink == Sink::Observed) == is_observed).map(|(&value, _)| value).collect()
        };
        // Other compilers may regroup arithmetic as its surroundings suggest, so with them every bucket gets the same
        // code.
        let shares_work = is_large_batch && target.language == Language::Cuda;
        let mut jobs = Job::distribute(&schedule, values(false), shares_work);
        let first_observed = jobs.len();
        jobs.extend(values(true).into_iter().map(|value| Job::spread(&schedule, value).looped()));

        let ranking = program.results.iter().zip(&io.sinks).map(|(&value, sink)| match *sink {
            Sink::TopK { k } => top_k_shared_bytes(schedule.width(value), k),
            _ => 0,
        });
        let other_bytes = SubWarps::SHARED_BYTES + ranking.sum::<usize>();
        let spills = 4 * staged_floats(&schedule, &jobs) + other_bytes > target.shared_bytes;
        let jobs: Arc<[Job]> =
            jobs.into_iter().map(|job| if spills && !job.staged.is_empty() { job.looped() } else { job }).collect();
        let history_writers = if is_large_batch { Vec::new() } else { convs };
        let distribution = Vec::from_iter(jobs.iter().map(|job| (job.tiles[0].value, job.tiles.len(), job.cubes)));
        let signature =
            format!("RowProgram({program:?}, {io:?}, {axis:?}, {distribution:?}, {})", history_writers.len()).into();
        Ok(Self { schedule: Arc::new(schedule), io, jobs, first_observed, history_writers, axis, spills, signature })
    }

    /// The scratch that each row needs.
    pub fn scratch_bytes(&self) -> usize {
        if self.spills { 4 * self.jobs.len() * staged_floats(&self.schedule, &self.jobs) } else { 0 }
    }

    /// The cubes for each row.
    pub fn cubes(&self) -> usize {
        let jobs = self.jobs.iter().map(|job| job.cubes);
        jobs.chain(self.history_writers.iter().map(|(_, conv)| conv.cubes())).sum()
    }

    /// How many times over the kernel reads an input, when no values are being captured. `None` if it may be very
    /// often.
    pub fn passes_over(&self, input: usize) -> Option<usize> {
        let tiles_read = |job: &Job| {
            let loads = job.loads(input).count();
            (job.staged.is_empty() && (loads == 0 || !job.repeats_work())).then_some(loads * job.rounds)
        };
        let read = self.jobs[..self.first_observed].iter().map(tiles_read).sum::<Option<usize>>()?;
        Some(read.div_ceil(self.schedule.width(input).div_ceil(ROW_TILE)))
    }

    /// Declares the buffers that follow the batch table. `given` may supply an input's reader, and that input then has
    /// no buffer.
    fn declare(
        &self,
        definition: &mut Definition,
        given: impl Fn(&mut Definition, usize) -> Option<Reader>,
    ) -> Rc<ProgramBuffers> {
        let Schedule { program, types, .. } = &*self.schedule;
        let mut readers = Vec::new();
        for (input, &source) in self.io.sources.iter().enumerate() {
            readers.push(given(definition, input).unwrap_or_else(|| Reader::declare(definition, source, types[input])));
        }
        let caches =
            self.io.caches.iter().map(|cache| Cache::declare(definition, cache.shape, cache.pages, Access::Write));
        let caches = Vec::from_iter(caches);
        let sinks = program.results.iter().zip(&self.io.sinks);
        let writers = sinks.map(|(&value, &sink)| Writer::declare(definition, sink, types[value], &caches)).collect();
        let pins_loads = definition.target.language == Language::Cuda;
        Rc::new(ProgramBuffers { schedule: self.schedule.clone(), readers, writers, pins_loads })
    }

    /// Expands every job, for the cube with this index in its row. If it `waits`, each job waits for earlier launches.
    /// Returns the index after the jobs' last cube.
    fn expand_jobs(&self, scope: &mut Scope, context: &RowContextExpand, cube: &Index, waits: bool) -> usize {
        let floats = staged_floats(&self.schedule, &self.jobs);
        let mut first = 0;
        for (index, job) in self.jobs.iter().enumerate() {
            let is_observed = index >= self.first_observed;
            let mut context = context.clone();
            let job_cubes = first..first + job.cubes;
            let runs = runs_job::expand(scope, context.table.clone(), cube.clone(), job_cubes, is_observed);
            if_expand(scope, runs, |scope| {
                if self.spills {
                    context.staged = sub_slice::expand(scope, context.staged.clone(), index * floats, floats);
                }
                let round = (job.cubes == job.rounds).then(|| subtract::expand(scope, cube.clone(), first));
                self.expand_job(scope, job, is_observed, &context, round, waits);
            });
            first += job.cubes;
        }
        first
    }

    /// Expands one job. A cube that is given no `round` loops over them all.
    fn expand_job(
        &self,
        scope: &mut Scope,
        job: &Job,
        is_observed: bool,
        context: &RowContextExpand,
        round: Option<Index>,
        waits: bool,
    ) {
        let mut expander = Expander::new(&job.code, context, round);
        expander.prefetch(scope, false);
        let outputs = self.schedule.program.results.iter().zip(&self.io.sinks).zip(&context.program.writers);
        let outputs = outputs.filter(|&((&value, &sink), _)| {
            (sink == Sink::Observed) == is_observed && job.tiles.iter().any(|row_tile| row_tile.value == value)
        });
        let outputs = outputs.map(|((&value, _), writer)| {
            (
                value,
                writer,
                writer.prepare(scope, context.table.clone(), context.row.clone(), context.program.pins_loads),
            )
        });
        let outputs = Vec::from_iter(outputs);
        let compute_tiles = |scope: &mut Scope, mut expander: Expander<'_>| {
            for row_tile in &job.tiles {
                let quads = expander.row_tile(scope, row_tile);
                for (_, writer, metadata) in outputs.iter().filter(|(value, ..)| *value == row_tile.value) {
                    writer.write(scope, quads.clone(), metadata);
                }
            }
        };

        if waits {
            await_inputs::expand(scope);
        }
        expander.prefetch(scope, true);
        expand_staging(scope, job, context, self.spills);
        if expander.argument.is_some() {
            return compute_tiles(scope, expander);
        }
        expander.invariants(scope);
        for_expand(scope, RangeExpand::<usize>::new(0usize.into(), job.rounds.into(), false), false, |scope, round| {
            let mut expander = expander.clone();
            expander.argument = Some(round);
            expander.prefetch(scope, true);
            compute_tiles(scope, expander);
        });
    }
}

/// The most floats that a job stages.
fn staged_floats(schedule: &Schedule, jobs: &[Job]) -> usize {
    jobs.iter().map(|job| schedule.offset(usize::MAX, &job.staged)).fold(1, usize::max)
}

impl Kernel for RowProgram {
    fn name(&self) -> &'static str {
        "row_program"
    }

    fn describe(&self) -> String {
        let staged = BTreeSet::from_iter(self.jobs.iter().flat_map(|job| &job.staged)).len();
        let place = if self.spills { "device" } else { "shared" };
        let sources = self.io.sources.iter().filter_map(|source| match source {
            Source::Memory => None,
            Source::Conv(_) => Some(", begins with a convolution"),
            Source::Combine(_) => Some(", begins with attention's combine"),
        });
        let appends = self.io.caches.iter().map(|_| ", ends with an append");
        let ranks = self.io.sinks.iter().filter(|sink| matches!(sink, Sink::TopK { .. })).map(|_| ", ends with top-k");
        let merged = String::from_iter(sources.chain(appends).chain(ranks));
        format!("cubes per row {}, values staged in {place} memory {staged}{merged}", self.cubes())
    }

    fn start(&self) -> Start {
        Start::PinsLoads
    }

    fn define(&self, definition: &mut Definition) {
        let table = BatchTable::declare(definition);
        let program = self.declare(definition, |_, _| None);
        let staged = if self.spills {
            let scratch = definition.buffer(Access::Write);
            own_scratch::expand(definition.scope(), scratch, self.scratch_bytes() / 4)
        } else {
            shared_floats::expand(definition.scope(), staged_floats(&self.schedule, &self.jobs))
        };
        let row = table.clone().__expand_cube_row_method(definition.scope(), self.axis);
        let context = RowContext::assemble(definition, table.clone(), row, staged, program);

        let scope = definition.scope();
        let cube = cube_in_row::expand(scope);
        let mut first = self.expand_jobs(scope, &context, &cube, true);
        for &(input, conv) in &self.history_writers {
            let Reader::Conv(conv_buffers) = &context.program.readers[input] else {
                unreachable!("it is a convolution")
            };
            let runs = runs_job::expand(scope, table.clone(), cube.clone(), first..first + conv.cubes(), false);
            if_expand(scope, runs, |scope| {
                let nth = subtract::expand(scope, cube.clone(), first);
                conv_buffers.clone().__expand_write_history_method(scope, table.clone(), nth);
            });
            first += conv.cubes();
        }
    }
}

#[cube]
fn cube_in_row() -> usize {
    CUBE_POS_Y as usize
}

/// Whether this cube is among a job's `cubes`. An observed job runs only while values are being captured.
#[cube]
fn runs_job(table: &BatchTable, cube: usize, #[comptime] cubes: Range<usize>, #[comptime] is_observed: bool) -> bool {
    let is_own = cube >= comptime![cubes.start] && cube < comptime![cubes.end];
    if is_observed { is_own && table.is_observed() } else { is_own }
}

#[cube]
fn subtract(from: usize, #[comptime] amount: usize) -> usize {
    from - amount
}

#[cube]
fn shared_floats(#[comptime] floats: usize) -> SliceMut<f32> {
    let mut memory = SharedMemory::<f32>::new(floats);
    memory.to_slice_mut()
}

/// This row's part of the scratch, for staged values that spill.
#[cube]
fn own_scratch(scratch: &mut Array<f32>, #[comptime] floats: usize) -> SliceMut<f32> {
    scratch.slice_mut(CUBE_POS_X as usize * floats, (CUBE_POS_X as usize + 1) * floats)
}

#[cube]
fn sub_slice(whole: &mut SliceMut<f32>, #[comptime] start: usize, #[comptime] length: usize) -> SliceMut<f32> {
    whole.slice_mut(start, comptime![start + length])
}
