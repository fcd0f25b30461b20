//! The scan for prefill, whose operands pass through shared memory.
//!
//! A cube takes columns of one key head. Its first half are the *workers*, a plane to each scheduler of a multiprocessor,
//! and each team of them holds up to four columns, so that a quad of a key is read once for sixteen FMAs. The other half
//! are the *loaders*. While the workers take in one *run* of tokens, they copy the next into the other half of shared
//! memory, so a worker's loop has no address to work out and never waits for device memory.

use cubecl::prelude::*;
use tensorweld_driver::{Access, Target};
use tensorweld_ops::ScanShape;

use super::columns::Columns;
use super::operands::{Keyed, Operands, Token, column_of_group};
use super::{Stored, TEAM};
use crate::definition::{Definition, Kernel, Quad, Start, UNITS};
use crate::intrinsics::await_inputs;
use crate::kernels::banks::{Banking, Banks};
use crate::kernels::table::Table;
use crate::kernels::team::Teams;

const WORKERS: usize = UNITS / 2;
const LOADERS: usize = UNITS - WORKERS;
/// The most columns of a team.
const MAX_ABREAST: usize = 4;
/// The most quads of state in a worker's registers.
const MAX_STATE_QUADS: usize = 16;
/// The most tokens in a run. A loader has its whole share of a run in flight at once.
const MAX_RUN: usize = 15;
/// What is assumed of a device that does not say.
const TYPICAL_MULTIPROCESSORS: usize = 32;

/// How the columns and the tokens are cut up.
#[derive(Debug, Clone, Copy)]
struct Tiling {
    shape: ScanShape,
    /// The columns of a team.
    abreast: usize,
    /// The tokens of a run. It is odd, since workers take all but the last in pairs.
    run: usize,
}

impl Tiling {
    fn cube_columns(self) -> usize {
        WORKERS / TEAM * self.abreast
    }

    /// The cubes that share a key head.
    fn group_cubes(self) -> usize {
        self.shape.group_columns().div_ceil(self.cube_columns())
    }

    fn cubes(self) -> usize {
        self.shape.key_heads * self.group_cubes()
    }

    /// The quads of a padded key.
    fn key_quads(self) -> usize {
        self.shape.unit_quads() * TEAM
    }

    /// The operands that are shaped like keys.
    fn keyed(self) -> &'static [Keyed] {
        &[Keyed::Query, Keyed::Key, Keyed::Decays][..2 + usize::from(self.shape.decays_by_row)]
    }

    /// In shared memory a token is each of those, and then the gates of the cube's columns.
    fn gates_at(self) -> usize {
        self.keyed().len() * self.key_quads()
    }

    fn token_quads(self) -> usize {
        self.gates_at() + self.cube_columns()
    }
}

/// Its buffers are the table, the anchor's operands and the result. Cubes on the first axis share out the segments.
#[derive(Debug)]
pub(crate) struct StagedScan {
    tiling: Tiling,
    memory: Banking,
}

impl StagedScan {
    /// None if a team is wider than the device's planes, or its shared memory holds too few tokens.
    pub fn new(shape: ScanShape, memory: Banking, target: Target) -> Option<Self> {
        let tiling = |abreast: usize| {
            let single = Tiling { shape, abreast, run: 1 };
            let most = MAX_RUN.min(target.shared_bytes / (2 * 16 * single.token_quads()));
            let fits = most >= 3 && (abreast == 1 || abreast * shape.unit_quads() <= MAX_STATE_QUADS);
            (fits && shape.group_columns().is_multiple_of(abreast)).then(|| Tiling { run: (most - 1) | 1, ..single })
        };
        // The busiest multiprocessor sets the time. Reading a token costs a worker about a quarter of a column.
        let multiprocessors = target.card.map_or(TYPICAL_MULTIPROCESSORS, |card| card.multiprocessors);
        let time = |tiling: &Tiling| tiling.cubes().div_ceil(multiprocessors) * (4 * tiling.abreast + 1);
        let tiling = (1..=MAX_ABREAST).filter_map(tiling).min_by_key(time)?;
        (target.plane >= TEAM).then_some(Self { tiling, memory })
    }

    /// For each segment.
    pub fn cubes(&self) -> usize {
        self.tiling.cubes()
    }
}

impl Kernel for StagedScan {
    fn name(&self) -> &'static str {
        "scan_staged"
    }

    fn describe(&self) -> String {
        let Tiling { abreast, run, .. } = self.tiling;
        format!("{abreast} columns to a team, operands staged in runs of {run} tokens")
    }

    fn start(&self) -> Start {
        Start::Busy
    }

    fn define(&self, definition: &mut Definition) {
        let table = Table::declare(definition);
        let operands = Operands::declare(definition, self.tiling.shape);
        let memory = Banks::declare(definition, self.memory, Access::Write);
        let y = definition.buffer(Access::Write);
        let plane = definition.target.plane;
        scan::expand(definition.scope(), table, operands, memory, y, self.tiling, plane);
    }
}

/// Two runs of tokens in shared memory, for the columns of one cube.
#[derive(CubeType)]
struct Runs {
    quads: SharedMemory<Quad<f32>>,
    /// The cube's key head.
    group: usize,
    /// The cube's first column, among those of its key head.
    first_column: usize,
    #[cube(comptime)]
    tiling: Tiling,
}

#[cube]
impl Runs {
    /// Where the `nth` run of a segment starts.
    fn place(&self, nth: usize) -> usize {
        nth % 2 * comptime![self.tiling.run * self.tiling.token_quads()]
    }

    /// A loader's share of copying the rows from `start` to `end`, as the `nth` run. All loads come before any store.
    fn fill(&self, operands: &Operands, nth: usize, start: usize, end: usize) {
        let tiling = comptime![self.tiling];
        let loader = UNIT_POS_X as usize % LOADERS;
        let key_quads = comptime![tiling.key_quads()];
        let cube_columns = comptime![tiling.cube_columns()];
        let mut loaded = Sequence::<Quad<f32>>::new();
        let mut places = Sequence::<usize>::new();
        let mut is_wanted = Sequence::<bool>::new();
        #[unroll]
        for turn in 0..comptime![(tiling.run * key_quads).div_ceil(LOADERS)] {
            let token = (turn * LOADERS + loader) / key_quads;
            let quad = (turn * LOADERS + loader) % key_quads;
            #[unroll]
            for operand in 0..comptime![tiling.keyed().len()] {
                let row = (start + token).min(end - 1);
                loaded.push(operands.quad(comptime![tiling.keyed()[operand]], row, self.group, quad));
                places.push(token * comptime![tiling.token_quads()] + comptime![operand * key_quads] + quad);
                is_wanted.push(start + token < end);
            }
        }
        #[unroll]
        for turn in 0..comptime![(tiling.run * cube_columns).div_ceil(LOADERS)] {
            let token = (turn * LOADERS + loader) / cube_columns;
            let own = (turn * LOADERS + loader) % cube_columns;
            let in_group = (self.first_column + own).min(comptime![tiling.shape.group_columns() - 1]);
            let column = column_of_group(self.group, in_group, tiling.shape);
            loaded.push(operands.gates((start + token).min(end - 1), column));
            places.push(token * comptime![tiling.token_quads()] + comptime![tiling.gates_at()] + own);
            is_wanted.push(start + token < end);
        }
        let mut quads = self.quads;
        #[unroll]
        for at in 0..comptime![loaded.len()] {
            if is_wanted[at] {
                let place = self.place(nth) + places[at];
                quads[place] = loaded[at];
            }
        }
    }

    /// A worker's quads of one operand of the token at `place`.
    fn read(&self, place: usize, #[comptime] operand: Keyed, to: &mut Array<Quad<f32>>) {
        let first = small(place + UNIT_POS_X as usize % TEAM);
        #[unroll]
        for nth in 0..comptime![self.tiling.shape.unit_quads()] {
            to[nth] = self.quads[first + comptime![operand as usize * self.tiling.key_quads() + nth * TEAM]];
        }
    }

    /// All that a worker needs of the token at `place`, but for its query.
    fn read_all_but_query(&self, place: usize, to: &mut Token) {
        let tiling = comptime![self.tiling];
        self.read(place, comptime![Keyed::Key], &mut to.key);
        if comptime![tiling.shape.decays_by_row] {
            self.read(place, comptime![Keyed::Decays], &mut to.decays);
        }
        let first = small(place + UNIT_POS_X as usize / TEAM * tiling.abreast);
        #[unroll]
        for column in 0..tiling.abreast {
            to.gates[column] = self.quads[first + comptime![tiling.gates_at() + column]];
        }
    }
}

/// An index into shared memory, unchanged. The compiler now knows that adding a constant cannot wrap it, and folds the
/// constant into the load.
#[cube]
fn small(index: usize) -> usize {
    index & 0xffff
}

/// Finishes `token`, which lies at `place` and is `row` of the step, and begins the one after it as `next`.
///
/// The fold of the last row's results comes first and the fold for the corrections last, and each has a column's worth of
/// FMAs or more beside it that do not depend on it.
#[cube]
fn pass_on(
    columns: &mut Columns,
    runs: &Runs,
    token: &mut Token,
    next: &mut Token,
    place: usize,
    row: usize,
    segment_start: usize,
    y: &mut Array<f32>,
) {
    runs.read_all_but_query(place + comptime![runs.tiling.token_quads()], next);
    update(columns, runs, token, place, row, segment_start, y);
    columns.correct(next);
}

/// Stores the results of the row before `row`, if the segment has one, and finishes `token`.
#[cube]
fn update(
    columns: &mut Columns,
    runs: &Runs,
    token: &mut Token,
    place: usize,
    row: usize,
    segment_start: usize,
    y: &mut Array<f32>,
) {
    runs.read(place, comptime![Keyed::Query], &mut token.query);
    columns.store_results(row - 1, row > segment_start, y);
    columns.update(token);
}

/// Takes in the `nth` run, which holds the rows from `start` to `end`. The last one's results are left to be stored.
#[cube]
fn take_run(
    columns: &mut Columns,
    runs: &Runs,
    nth: usize,
    start: usize,
    end: usize,
    segment_start: usize,
    y: &mut Array<f32>,
) {
    let tiling = comptime![runs.tiling];
    let stride = comptime![tiling.token_quads()];
    let mut even = Token::blank(tiling.abreast, tiling.shape);
    let mut odd = Token::blank(tiling.abreast, tiling.shape);
    let mut place = runs.place(nth);
    let mut row = start;
    runs.read_all_but_query(place, &mut even);
    columns.correct(&even);
    while row + 2 < end {
        pass_on(columns, runs, &mut even, &mut odd, place, row, segment_start, y);
        pass_on(columns, runs, &mut odd, &mut even, place + stride, row + 1, segment_start, y);
        place += 2 * stride;
        row += 2;
    }
    if row + 1 < end {
        pass_on(columns, runs, &mut even, &mut odd, place, row, segment_start, y);
        update(columns, runs, &mut odd, place + stride, row + 1, segment_start, y);
    } else {
        update(columns, runs, &mut even, place, row, segment_start, y);
    }
}

#[cube]
fn scan(
    table: &Table,
    operands: &Operands,
    memory: &mut Banks<Quad<f32>>,
    y: &mut Array<f32>,
    #[comptime] tiling: Tiling,
    #[comptime] plane: usize,
) {
    // Cubes start in the order of this number. A lone prompt's come first, so that each finds a multiprocessor empty.
    let cube = (CUBE_POS_Y * CUBE_COUNT_X + CUBE_POS_X) as usize;
    let tile = cube % comptime![tiling.cubes()];
    let group = tile / comptime![tiling.group_cubes()];
    let first_column = tile % comptime![tiling.group_cubes()] * comptime![tiling.cube_columns()];
    let quads = SharedMemory::new(comptime![2 * tiling.run * tiling.token_quads()]);
    let runs = Runs { quads, group, first_column, tiling };

    let is_worker = (UNIT_POS_X as usize) < WORKERS;
    let own = first_column + UNIT_POS_X as usize % WORKERS / TEAM * tiling.abreast;
    let first = own.min(comptime![tiling.shape.group_columns() - tiling.abreast]);
    let mut indices = Sequence::<usize>::new();
    #[unroll]
    for column in 0..tiling.abreast {
        indices.push(column_of_group(group, first + column, tiling.shape));
    }
    let mut columns = Columns::new(indices, group, own == first, Teams::new(plane), tiling.shape);

    for segment in range_stepped(cube / comptime![tiling.cubes()], table.segments(), CUBE_COUNT_X as usize) {
        let start = table.start(segment);
        let end = start + table.remaining(start) - table.drafts(start);
        let count = (end - start + comptime![tiling.run - 1]) / tiling.run;
        if is_worker {
            columns.load(table, memory, start);
        }
        await_inputs();
        // The loaders are a run ahead.
        for nth in 0..count + 1 {
            let boundary = start + nth * tiling.run;
            if is_worker {
                if nth > 0 {
                    take_run(&mut columns, &runs, nth - 1, boundary - tiling.run, boundary.min(end), start, y);
                }
            } else if nth < count {
                runs.fill(operands, nth, boundary, end.min(boundary + tiling.run));
            }
            sync_cube();
        }
        if is_worker {
            columns.store_results(end - 1, end > start, y);
            columns.finish(table, operands, memory, start, y);
        }
    }
}
