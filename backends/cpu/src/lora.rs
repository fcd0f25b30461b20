//! The kernel for a step of LoRA updates that share their input.
//!
//! It works in two parallel phases. The *shrink* multiplies the input by each `A`, and the *expand* multiplies those
//! hidden values by each `B`. Only the matrices of the adapters in the batch are read.
//!
//! A group of `A` is repacked as four vectors, one of each rank, for every 16 inputs. Each lane sums every 16th input in
//! ascending order, and the lanes are then added as a tree. `B` is repacked into the tiles of a float matmul, and so
//! sums its ranks in ascending order.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};
use parking_lot::Mutex;
use smallvec::SmallVec;
use tensorweld_codegen::{Result, Step};
use tensorweld_formats::{Checkpoint, Format};
use tensorweld_graph::{Batch, Error, Graph, NodeId, Reduction, Rows};
use tensorweld_ops::Lora;
use tensorweld_reference::host::TILE;

use crate::kernel::{Kernel, Launch};
use crate::math::{fold_lanes, load_partial};
use crate::matmul::WeightStore;
use crate::pool::Pool;
use crate::shared::Grid;
use crate::simd::{LANES, Lanes, Simd};
use crate::tile::{self, Element, TileRow, ZERO_ROW, prefetch_ahead};

const GROUP: usize = Lora::GROUP;
/// The result rows whose hidden values are kept from the shrink to the expand.
const CHUNK_ROWS: usize = 96;
/// The most rows in a [`Run`].
const RUN_ROWS: usize = 12;
/// The fewest tiles that a task of the expand takes, since each is only a few kilobytes.
const MIN_TILES_PER_TASK: usize = 4;

/// One row's dot products with a group of `A`.
type Dots = [f32; GROUP];

/// A fused step of LoRA updates. A *result row* is a row's result for one of its heads or experts.
pub(crate) struct LoraUpdates<S> {
    s: S,
    rows: Rows,
    inputs: usize,
    /// The number of result rows for each row, and for each vector of the input.
    results_per_row: usize,
    results_per_input: usize,
    /// The chosen experts, as an index into the step's reads.
    chosen: Option<usize>,
    updates: Vec<Update<S>>,
    /// The hidden values of a chunk of result rows, with those of every update side by side.
    hidden: Mutex<Vec<f32>>,
}

/// The update of one linear layer.
struct Update<S> {
    op: Lora,
    outputs: usize,
    /// The scales, as an index into the step's reads.
    scales: usize,
    /// Where its hidden values start in a row of them.
    hidden_start: usize,
    a: Factor<S>,
    b: Factor<S>,
}

/// `A` or `B` in the buffer of weights.
struct Factor<S> {
    start: usize,
    group_bytes: usize,
    routines: Routines<S>,
}

/// The functions for one element type.
struct Routines<S> {
    repack_a: fn(&[u8], usize, &mut [u8]),
    repack_b: fn(&[u8], usize, &mut [u8]),
    shrink: fn(S, &[u8], &[f32], &mut [Dots]),
    expand: fn(S, &[u8], &[f32], usize, &mut [TileRow]),
}

/// Consecutive result rows that have the same adapter and matrix, and consecutive inputs.
struct Run {
    rows: Range<usize>,
    adapter: usize,
    matrix: usize,
}

impl<S: Simd> LoraUpdates<S> {
    pub fn new(s: S, graph: &Graph, step: &Step, checkpoint: &Checkpoint, store: &mut WeightStore) -> Result<Self> {
        let read_index = |id: NodeId| step.reads.iter().position(|&read| read == id).expect("the step reads it");
        let mut updates = Vec::new();
        let mut hidden_width = 0;
        for (op, operands) in step.lora_updates(graph) {
            let [a, b] = [1, 2].map(|operand| graph[operands[operand]].op.weight().expect("validation found a weight"));
            let [total_groups, inputs, _] = a.shape.padded();
            let outputs = b.shape.axes()[1];
            let mut a_factor = Factor::new(a.format, inputs.next_multiple_of(LANES))?;
            let mut b_factor = Factor::new(b.format, outputs.next_multiple_of(TILE))?;

            let repack = a_factor.routines.repack_a;
            let repack = Box::new(move |file: &[u8], packed: &mut [u8]| repack(file, inputs, packed));
            a_factor.start = store.place_whole(a, &a.blocks(checkpoint)?, total_groups * a_factor.group_bytes, repack);

            let repack = b_factor.routines.repack_b;
            let file_bytes = b.byte_len() / total_groups;
            let packed_bytes = b_factor.group_bytes;
            let layout = op.clone();
            let repack = Box::new(move |file: &[u8], packed: &mut [u8]| {
                for adapter in 0..layout.groups.len() {
                    for groups in (0..layout.matrices()).map(|matrix| layout.groups_of(adapter, matrix)) {
                        repack(&file[times(&groups, file_bytes)], outputs, &mut packed[times(&groups, packed_bytes)]);
                    }
                }
            });
            b_factor.start = store.place_whole(b, &b.blocks(checkpoint)?, total_groups * packed_bytes, repack);

            let scales = read_index(operands[3]);
            updates.push(Update {
                op: op.clone(),
                outputs,
                scales,
                hidden_start: hidden_width,
                a: a_factor,
                b: b_factor,
            });
            hidden_width += op.max_groups() * GROUP;
        }
        let operands = graph.inputs(step.nodes[0]);
        let x = graph[operands[0]].ty;
        let results_per_row = graph[step.nodes[0]].ty.shape.padded()[1];
        Ok(Self {
            s,
            rows: step.rows,
            inputs: x.shape.last(),
            results_per_row,
            results_per_input: results_per_row * x.shape.last() / x.width(),
            chosen: operands.get(4).map(|&chosen| read_index(chosen)),
            updates,
            hidden: Mutex::new(vec![0.0; CHUNK_ROWS * hidden_width]),
        })
    }

    /// Cuts a chunk of result rows into runs.
    fn runs(&self, batch: &Batch, reads: &[&[f32]], chunk: Range<usize>) -> SmallVec<[Run; CHUNK_ROWS]> {
        let chosen: Option<&[u32]> = self.chosen.map(|read| cast_slice(reads[read]));
        let segments = batch.segments();
        let mut runs = SmallVec::<[Run; CHUNK_ROWS]>::new();
        for result_row in chunk {
            let row = result_row / self.results_per_row;
            let adapter = segments[segments.partition_point(|segment| segment.rows(self.rows).end <= row)].adapter;
            let matrix = chosen.map_or(result_row % self.results_per_row, |chosen| chosen[result_row] as usize);
            let can_grow = |run: &&mut Run| {
                (run.adapter, run.matrix) == (adapter, matrix) && run.rows.len() < RUN_ROWS && self.results_per_row == 1
            };
            match runs.last_mut().filter(can_grow) {
                Some(run) => run.rows.end += 1,
                None => runs.push(Run { rows: result_row..result_row + 1, adapter, matrix }),
            }
        }
        runs
    }

    /// Calls `work(index of an update, piece of it, run)` for every combination, in parallel. A thread takes all the
    /// runs of a piece in a row, so that the piece's weights stay in its cache.
    fn for_pieces(
        &self,
        pool: &mut Pool,
        runs: &[Run],
        min_items: usize,
        pieces: impl Fn(&Update<S>) -> usize + Sync,
        work: impl Fn(usize, usize, &Run) + Sync,
    ) {
        let total: usize = self.updates.iter().map(&pieces).sum();
        pool.for_ranges(total * runs.len(), min_items, |items, _| {
            for item in items {
                let mut update = 0;
                let mut piece = item / runs.len();
                while let Some(later) = piece.checked_sub(pieces(&self.updates[update])) {
                    update += 1;
                    piece = later;
                }
                work(update, piece, &runs[item % runs.len()]);
            }
        });
    }

    /// Fills in the hidden values of the runs. Result row `r` has row `r mod CHUNK_ROWS` of `hidden`.
    #[allow(unsafe_code)]
    fn shrink(&self, pool: &mut Pool, runs: &[Run], reads: &[&[f32]], weights: &[u8], hidden: &mut [f32]) {
        let hidden_width = hidden.len() / CHUNK_ROWS;
        let hidden = Grid::new(hidden, hidden_width);
        let work = |update: usize, nth: usize, run: &Run| {
            let Update { op, a, scales, hidden_start, .. } = &self.updates[update];
            let Some(group) = op.groups_of(run.adapter, run.matrix).nth(nth) else { return };
            let x = &reads[0][run.rows.start / self.results_per_input * self.inputs..][..run.rows.len() * self.inputs];
            let dots = &mut [[0.0; GROUP]; RUN_ROWS][..run.rows.len()];
            (a.routines.shrink)(self.s, a.groups(weights, &(group..group + 1)), x, dots);
            let first = hidden_start + nth * GROUP;
            for (row, dots) in run.rows.clone().zip(dots) {
                // SAFETY: a result row belongs to one run, and each group of each run comes up once.
                let cells = unsafe { hidden.cells(row % CHUNK_ROWS, first..first + GROUP) };
                for ((cell, dot), scale) in cells.iter_mut().zip(*dots).zip(&reads[*scales][group * GROUP..]) {
                    *cell = scale * dot;
                }
            }
        };
        self.for_pieces(pool, runs, 1, |update| update.op.max_groups(), work);
    }

    /// Computes the results of the runs from their hidden values.
    #[allow(unsafe_code)]
    fn expand(&self, pool: &mut Pool, runs: &[Run], weights: &[u8], hidden: &[f32], results: &mut [&mut [f32]]) {
        let hidden_width = hidden.len() / CHUNK_ROWS;
        let results: SmallVec<[Grid; 8]> =
            results.iter_mut().zip(&self.updates).map(|(y, update)| Grid::new(y, update.outputs)).collect();
        let work = |index: usize, tile: usize, run: &Run| {
            let update @ Update { op, b, outputs, hidden_start, .. } = &self.updates[index];
            let tiles = b.groups(weights, &op.groups_of(run.adapter, run.matrix));
            let tile_bytes = tiles.len() / update.tiles();
            let mut sums = SmallVec::<[TileRow; RUN_ROWS]>::from_elem(ZERO_ROW, run.rows.len());
            let x = &hidden[run.rows.start % CHUNK_ROWS * hidden_width + hidden_start..];
            (b.routines.expand)(self.s, &tiles[tile * tile_bytes..][..tile_bytes], x, hidden_width, &mut sums);
            let columns = tile * TILE..(*outputs).min((tile + 1) * TILE);
            for (row, sums) in run.rows.clone().zip(&sums) {
                // SAFETY: a result row belongs to one run, and each tile of each run comes up once.
                let cells = unsafe { results[index].cells(row, columns.clone()) };
                cells.copy_from_slice(&sums.as_flattened()[..columns.len()]);
            }
        };
        self.for_pieces(pool, runs, MIN_TILES_PER_TASK, Update::tiles, work);
    }
}

impl<S: Simd> Kernel for LoraUpdates<S> {
    fn describe(&self) -> String {
        let ranks = Vec::from_iter(self.updates.iter().map(|update| update.op.max_groups() * GROUP));
        format!("LoRA shrink and expand, with ranks up to {ranks:?}")
    }

    fn run(&self, Launch { pool, batch, rows, inputs, outputs, weights, .. }: Launch<'_, '_>) {
        let result_rows = rows * self.results_per_row;
        let mut hidden = self.hidden.lock();
        for start in (0..result_rows).step_by(CHUNK_ROWS) {
            let chunk = start..result_rows.min(start + CHUNK_ROWS);
            let runs = self.runs(batch, inputs, chunk.clone());
            let is_adapted = |run: &Run| self.updates.iter().any(|own| !own.op.groups_of(run.adapter, 0).is_empty());
            if runs.iter().any(is_adapted) {
                self.shrink(pool, &runs, inputs, weights, &mut hidden);
                self.expand(pool, &runs, weights, &hidden, outputs);
            } else {
                for (y, update) in outputs.iter_mut().zip(&self.updates) {
                    y[times(&chunk, update.outputs)].fill(0.0);
                }
            }
        }
    }
}

impl<S> Update<S> {
    fn tiles(&self) -> usize {
        self.outputs.div_ceil(TILE)
    }
}

impl<S: Simd> Factor<S> {
    /// A factor that has no place yet. `width` is the number of its inputs or outputs, with their padding.
    fn new(format: Format, width: usize) -> Result<Self> {
        let routines = match format {
            Format::F32 => Routines::of::<f32>(),
            Format::F16 => Routines::of::<f16>(),
            Format::BF16 => Routines::of::<bf16>(),
            _ => return Err(Error(format!("an adapter's matrices must be floats, not {format}")).into()),
        };
        Ok(Self { start: 0, group_bytes: format.row_bytes(width * GROUP), routines })
    }

    fn groups<'w>(&self, weights: &'w [u8], groups: &Range<usize>) -> &'w [u8] {
        &weights[self.start..][times(groups, self.group_bytes)]
    }
}

impl<S: Simd> Routines<S> {
    fn of<E: Element>() -> Self {
        Self {
            repack_a: repack_a::<E>,
            repack_b: repack_b::<E>,
            shrink: shrink::<S, E>,
            expand: |s, tile, x, stride, y| tile::multiply::<S, E>(s, cast_slice(tile), x, stride, y),
        }
    }
}

fn times(range: &Range<usize>, size: usize) -> Range<usize> {
    range.start * size..range.end * size
}

/// Each column of each group of a factor with `width` columns, as the group's index, the column's and its values.
fn columns<E: Element>(file: &[u8], width: usize) -> impl Iterator<Item = (usize, usize, [E; GROUP])> {
    let values = file.chunks_exact(size_of::<[E; GROUP]>()).map(bytemuck::pod_read_unaligned);
    values.enumerate().map(move |(at, values)| (at / width, at % width, values))
}

fn repack_a<E: Element>(file: &[u8], inputs: usize, packed: &mut [u8]) {
    let packed: &mut [[Lanes<E>; GROUP]] = cast_slice_mut(packed);
    for (group, input, values) in columns::<E>(file, inputs) {
        for (lanes, value) in packed[group * inputs.div_ceil(LANES) + input / LANES].iter_mut().zip(values) {
            lanes[input % LANES] = value;
        }
    }
}

/// Repacks the groups of one matrix.
fn repack_b<E: Element>(file: &[u8], outputs: usize, packed: &mut [u8]) {
    let packed: &mut [TileRow<E>] = cast_slice_mut(packed);
    let ranks = packed.len() / outputs.div_ceil(TILE);
    for (group, output, values) in columns::<E>(file, outputs) {
        for (row, value) in packed[output / TILE * ranks + group * GROUP..].iter_mut().zip(values) {
            row.as_flattened_mut()[output % TILE] = value;
        }
    }
}

/// The dot products of one group of `A` with each row of `x`.
fn shrink<S: Simd, E: Element>(s: S, group: &[u8], x: &[f32], dots: &mut [Dots]) {
    const ROWS_AT_ONCE: usize = 4;
    let group = cast_slice(group);
    let inputs = x.len() / dots.len();
    let blocked = if S::REGISTERS > ROWS_AT_ONCE * GROUP { dots.len() / ROWS_AT_ONCE * ROWS_AT_ONCE } else { 0 };
    for row in (0..blocked).step_by(ROWS_AT_ONCE) {
        shrink_in_registers::<S, E, ROWS_AT_ONCE>(s, group, &x[row * inputs..], inputs, &mut dots[row..]);
    }
    for row in blocked..dots.len() {
        shrink_in_registers::<S, E, 1>(s, group, &x[row * inputs..], inputs, &mut dots[row..]);
    }
}

/// The microkernel of the shrink, for the first `T` rows of `x`.
#[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
fn shrink_in_registers<S: Simd, E: Element, const T: usize>(
    s: S,
    group: &[[Lanes<E>; GROUP]],
    x: &[f32],
    inputs: usize,
    dots: &mut [Dots],
) {
    s.enter(
        #[inline(always)]
        move || {
            let mut sums = [[s.splat(0.0); GROUP]; T];
            for (k, vectors) in group.iter().enumerate() {
                let mut weights = [s.splat(0.0); GROUP];
                for rank in 0..GROUP {
                    weights[rank] = E::load(s, &vectors[rank]);
                    if (rank * size_of::<Lanes<E>>()).is_multiple_of(64) {
                        prefetch_ahead(s, &vectors[rank]);
                    }
                }
                for t in 0..T {
                    let x = load_partial(s, &x[t * inputs + k * LANES..(t + 1) * inputs], 0.0);
                    for rank in 0..GROUP {
                        sums[t][rank] = s.mul_add(weights[rank], x, sums[t][rank]);
                    }
                }
            }
            for t in 0..T {
                for rank in 0..GROUP {
                    dots[t][rank] = fold_lanes(s, Reduction::Sum, sums[t][rank]);
                }
            }
        },
    );
}
