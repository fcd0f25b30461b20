//! The scan for prefill, whose operands are double-buffered in shared memory.
//!
//! A cube takes columns of one key head. The first half of its units are the *consumers*, a plane to each scheduler of
//! a multiprocessor. Each of their sub-warps holds up to four columns, so that a quad of a key is read once for sixteen
//! FMAs. The other half are the *producers*. While the consumers scan one *run* of tokens, they copy the next into the
//! other half of shared memory, so a consumer's loop has no address to work out and never waits for device memory.

use cubecl::prelude::*;
use tensorweld_driver::{Access, Target};
use tensorweld_ops::ScanShape;

use super::columns::Columns;
use super::layout::{SUBWARP, ScanLayout};
use super::operands::{KeyShaped, Operands, TokenOperands, column_of_key_head};
use crate::definition::{Definition, Kernel, Quad, Start, UNITS};
use crate::intrinsics::await_inputs;
use crate::kernels::banks::{Banking, Banks};
use crate::kernels::batch_table::BatchTable;
use crate::kernels::subwarp::SubWarps;

const CONSUMERS: usize = UNITS / 2;
const PRODUCERS: usize = UNITS - CONSUMERS;
/// The most columns that one sub-warp holds.
const MAX_COLUMNS_PER_SUBWARP: usize = 4;
/// The most quads of state in a consumer's registers.
const MAX_STATE_QUADS: usize = 16;
/// The most tokens in a run. A producer has its whole share of a run in flight at once.
const MAX_RUN: usize = 15;
/// The multiprocessors that are assumed of a device that does not say.
const TYPICAL_MULTIPROCESSORS: usize = 32;

/// How the columns and the tokens are cut up.
#[derive(Debug, Clone, Copy)]
struct Tiling {
    shape: ScanShape,
    columns_per_subwarp: usize,
    /// The tokens of a run. It is odd, since consumers take all but the last in pairs.
    run: usize,
}

impl Tiling {
    fn cube_columns(self) -> usize {
        CONSUMERS / SUBWARP * self.columns_per_subwarp
    }

    /// The cubes that share a key head.
    fn cubes_per_key_head(self) -> usize {
        self.shape.columns_per_key_head().div_ceil(self.cube_columns())
    }

    fn cubes(self) -> usize {
        self.shape.key_heads * self.cubes_per_key_head()
    }

    /// The quads of a padded key.
    fn key_quads(self) -> usize {
        self.shape.unit_quads() * SUBWARP
    }

    /// The operands that are shaped like keys.
    fn key_shaped(self) -> &'static [KeyShaped] {
        &[KeyShaped::Query, KeyShaped::Key, KeyShaped::Decays][..2 + usize::from(self.shape.decays_by_row)]
    }

    /// Where a token's gates start. In shared memory a token is its key-shaped operands, and then the gates of the
    /// cube's columns.
    fn gates_at(self) -> usize {
        self.key_shaped().len() * self.key_quads()
    }

    /// The quads of shared memory that one token takes.
    fn token_quads(self) -> usize {
        self.gates_at() + self.cube_columns()
    }
}

/// The scan for large batches. Its buffers are the batch table, the anchor's operands and the result. Cubes on the x
/// axis share out the segments.
#[derive(Debug)]
pub(crate) struct PrefillScan {
    tiling: Tiling,
    state_banks: Banking,
}

impl PrefillScan {
    /// Returns `None` if a sub-warp is wider than the device's planes, or if shared memory holds too few tokens.
    pub fn new(shape: ScanShape, state_banks: Banking, target: Target) -> Option<Self> {
        let tiling = |columns_per_subwarp: usize| {
            let single = Tiling { shape, columns_per_subwarp, run: 1 };
            let max_run = MAX_RUN.min(target.shared_bytes / (2 * 16 * single.token_quads()));
            let fits = max_run >= 3
                && (columns_per_subwarp == 1 || columns_per_subwarp * shape.unit_quads() <= MAX_STATE_QUADS);
            (fits && shape.columns_per_key_head().is_multiple_of(columns_per_subwarp))
                .then(|| Tiling { run: (max_run - 1) | 1, ..single })
        };
        // The busiest multiprocessor sets the time. Reading a token costs a consumer about a quarter of a column.
        let multiprocessors = target.card.map_or(TYPICAL_MULTIPROCESSORS, |card| card.multiprocessors);
        let time = |tiling: &Tiling| tiling.cubes().div_ceil(multiprocessors) * (4 * tiling.columns_per_subwarp + 1);
        let tiling = (1..=MAX_COLUMNS_PER_SUBWARP).filter_map(tiling).min_by_key(time)?;
        (target.plane >= SUBWARP).then_some(Self { tiling, state_banks })
    }

    /// The cubes on the y axis, which share out the columns.
    pub fn cubes(&self) -> usize {
        self.tiling.cubes()
    }
}

impl Kernel for PrefillScan {
    fn name(&self) -> &'static str {
        "scan_prefill"
    }

    fn describe(&self) -> String {
        let Tiling { columns_per_subwarp, run, .. } = self.tiling;
        format!("{columns_per_subwarp} columns per sub-warp, operands staged in runs of {run} tokens")
    }

    fn start(&self) -> Start {
        Start::WaitsInBody
    }

    fn define(&self, definition: &mut Definition) {
        let table = BatchTable::declare(definition);
        let operands = Operands::declare(definition, self.tiling.shape);
        let state_banks = Banks::declare(definition, self.state_banks, Access::Write);
        let output = definition.buffer(Access::Write);
        let plane = definition.target.plane;
        scan::expand(definition.scope(), table, operands, state_banks, output, self.tiling, plane);
    }
}

/// Two runs of tokens in shared memory, for the columns of one cube.
#[derive(CubeType)]
struct StagedRuns {
    quads: SharedMemory<Quad<f32>>,
    /// The cube's key head.
    key_head: usize,
    /// The cube's first column, among those of its key head.
    first_column: usize,
    #[cube(comptime)]
    tiling: Tiling,
}

#[cube]
impl StagedRuns {
    /// The quad at which the `nth` run of a segment starts.
    fn offset(&self, nth: usize) -> usize {
        nth % 2 * comptime![self.tiling.run * self.tiling.token_quads()]
    }

    /// Does a producer's share of copying the rows from `start` to `end`, as the `nth` run. All loads come before any
    /// store.
    fn fill(&self, operands: &Operands, nth: usize, start: usize, end: usize) {
        let tiling = comptime![self.tiling];
        let producer = UNIT_POS_X as usize % PRODUCERS;
        let key_quads = comptime![tiling.key_quads()];
        let cube_columns = comptime![tiling.cube_columns()];
        let mut loaded = Sequence::<Quad<f32>>::new();
        let mut offsets = Sequence::<usize>::new();
        let mut is_wanted = Sequence::<bool>::new();
        #[unroll]
        for turn in 0..comptime![(tiling.run * key_quads).div_ceil(PRODUCERS)] {
            let token = (turn * PRODUCERS + producer) / key_quads;
            let quad = (turn * PRODUCERS + producer) % key_quads;
            #[unroll]
            for operand in 0..comptime![tiling.key_shaped().len()] {
                let row = (start + token).min(end - 1);
                loaded.push(operands.quad(comptime![tiling.key_shaped()[operand]], row, self.key_head, quad));
                offsets.push(token * comptime![tiling.token_quads()] + comptime![operand * key_quads] + quad);
                is_wanted.push(start + token < end);
            }
        }
        #[unroll]
        for turn in 0..comptime![(tiling.run * cube_columns).div_ceil(PRODUCERS)] {
            let token = (turn * PRODUCERS + producer) / cube_columns;
            let own = (turn * PRODUCERS + producer) % cube_columns;
            let in_group = (self.first_column + own).min(comptime![tiling.shape.columns_per_key_head() - 1]);
            let column = column_of_key_head(self.key_head, in_group, tiling.shape);
            loaded.push(operands.gates((start + token).min(end - 1), column));
            offsets.push(token * comptime![tiling.token_quads()] + comptime![tiling.gates_at()] + own);
            is_wanted.push(start + token < end);
        }
        let mut quads = self.quads;
        #[unroll]
        for index in 0..comptime![loaded.len()] {
            if is_wanted[index] {
                let offset = self.offset(nth) + offsets[index];
                quads[offset] = loaded[index];
            }
        }
    }

    /// Reads a consumer's quads of one operand of the token at `offset`.
    fn read(&self, offset: usize, #[comptime] operand: KeyShaped, to: &mut Array<Quad<f32>>) {
        let first = bounded(offset + UNIT_POS_X as usize % SUBWARP);
        #[unroll]
        for nth in 0..comptime![self.tiling.shape.unit_quads()] {
            to[nth] = self.quads[first + comptime![operand as usize * self.tiling.key_quads() + nth * SUBWARP]];
        }
    }

    /// Reads all that a consumer needs of the token at `offset`, but for its query.
    fn read_all_but_query(&self, offset: usize, to: &mut TokenOperands) {
        let tiling = comptime![self.tiling];
        self.read(offset, comptime![KeyShaped::Key], &mut to.key);
        if comptime![tiling.shape.decays_by_row] {
            self.read(offset, comptime![KeyShaped::Decays], &mut to.decays);
        }
        let first = bounded(offset + UNIT_POS_X as usize / SUBWARP * tiling.columns_per_subwarp);
        #[unroll]
        for column in 0..tiling.columns_per_subwarp {
            to.gates[column] = self.quads[first + comptime![tiling.gates_at() + column]];
        }
    }
}

/// Returns an index into shared memory unchanged. The compiler then knows that adding a constant cannot wrap it, and
/// folds the constant into the load.
#[cube]
fn bounded(index: usize) -> usize {
    index & 0xffff
}

/// Finishes `token`, which lies at `offset` and is `row` of the batch, and begins the one after it as `next`.
///
/// The reduction of the last row's results comes first and that for the deltas last, and each has a column's worth of
/// FMAs or more beside it that do not depend on it.
#[cube]
fn finish_and_begin(
    columns: &mut Columns,
    runs: &StagedRuns,
    token: &mut TokenOperands,
    next: &mut TokenOperands,
    offset: usize,
    row: usize,
    segment_start: usize,
    output: &mut Array<f32>,
) {
    runs.read_all_but_query(offset + comptime![runs.tiling.token_quads()], next);
    finish_token(columns, runs, token, offset, row, segment_start, output);
    columns.compute_deltas(next);
}

/// Stores the results of the row before `row`, if the segment has one, and finishes `token`.
#[cube]
fn finish_token(
    columns: &mut Columns,
    runs: &StagedRuns,
    token: &mut TokenOperands,
    offset: usize,
    row: usize,
    segment_start: usize,
    output: &mut Array<f32>,
) {
    runs.read(offset, comptime![KeyShaped::Query], &mut token.query);
    columns.store_results(row - 1, row > segment_start, output);
    columns.update(token);
}

/// Scans the `nth` run, which holds the rows from `start` to `end`. The last row's results are left to be stored.
#[cube]
fn scan_run(
    columns: &mut Columns,
    runs: &StagedRuns,
    nth: usize,
    start: usize,
    end: usize,
    segment_start: usize,
    output: &mut Array<f32>,
) {
    let tiling = comptime![runs.tiling];
    let stride = comptime![tiling.token_quads()];
    let mut even = TokenOperands::uninitialised(tiling.columns_per_subwarp, tiling.shape);
    let mut odd = TokenOperands::uninitialised(tiling.columns_per_subwarp, tiling.shape);
    let mut offset = runs.offset(nth);
    let mut row = start;
    runs.read_all_but_query(offset, &mut even);
    columns.compute_deltas(&even);
    while row + 2 < end {
        finish_and_begin(columns, runs, &mut even, &mut odd, offset, row, segment_start, output);
        finish_and_begin(columns, runs, &mut odd, &mut even, offset + stride, row + 1, segment_start, output);
        offset += 2 * stride;
        row += 2;
    }
    if row + 1 < end {
        finish_and_begin(columns, runs, &mut even, &mut odd, offset, row, segment_start, output);
        finish_token(columns, runs, &mut odd, offset + stride, row + 1, segment_start, output);
    } else {
        finish_token(columns, runs, &mut even, offset, row, segment_start, output);
    }
}

#[cube]
fn scan(
    table: &BatchTable,
    operands: &Operands,
    state_banks: &mut Banks<Quad<f32>>,
    output: &mut Array<f32>,
    #[comptime] tiling: Tiling,
    #[comptime] plane: usize,
) {
    // Cubes start in the order of this number. Those of a lone prefill come first, so that each finds a multiprocessor
    // empty.
    let cube = (CUBE_POS_Y * CUBE_COUNT_X + CUBE_POS_X) as usize;
    let tile = cube % comptime![tiling.cubes()];
    let key_head = tile / comptime![tiling.cubes_per_key_head()];
    let first_column = tile % comptime![tiling.cubes_per_key_head()] * comptime![tiling.cube_columns()];
    let quads = SharedMemory::new(comptime![2 * tiling.run * tiling.token_quads()]);
    let runs = StagedRuns { quads, key_head, first_column, tiling };

    let is_consumer = (UNIT_POS_X as usize) < CONSUMERS;
    let own = first_column + UNIT_POS_X as usize % CONSUMERS / SUBWARP * tiling.columns_per_subwarp;
    let first = own.min(comptime![tiling.shape.columns_per_key_head() - tiling.columns_per_subwarp]);
    let mut indices = Sequence::<usize>::new();
    #[unroll]
    for column in 0..tiling.columns_per_subwarp {
        indices.push(column_of_key_head(key_head, first + column, tiling.shape));
    }
    let mut columns = Columns::new(indices, key_head, own == first, SubWarps::new(plane), tiling.shape);

    for segment in range_stepped(cube / comptime![tiling.cubes()], table.segments(), CUBE_COUNT_X as usize) {
        let start = table.segment_start(segment);
        let end = start + table.remaining_in_segment(start) - table.drafts(start);
        let count = (end - start + comptime![tiling.run - 1]) / tiling.run;
        if is_consumer {
            columns.load(table, state_banks, start);
        }
        await_inputs();
        // The producers are a run ahead.
        for nth in 0..count + 1 {
            let boundary = start + nth * tiling.run;
            if is_consumer {
                if nth > 0 {
                    scan_run(&mut columns, &runs, nth - 1, boundary - tiling.run, boundary.min(end), start, output);
                }
            } else if nth < count {
                runs.fill(operands, nth, boundary, end.min(boundary + tiling.run));
            }
            sync_cube();
        }
        if is_consumer {
            columns.store_results(end - 1, end > start, output);
            columns.finish(table, operands, state_banks, start, output);
        }
    }
}
