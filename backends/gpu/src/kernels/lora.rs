//! The two kernels of a step of LoRA updates. The *shrink* multiplies the input by each `A`, into scratch, and the
//! *expand* multiplies those hidden values by each `B`. Both read only the matrices of their rows' adapters.
//!
//! In the shrink, a cube takes one group of four ranks and one split of the inputs. A unit sums every 256th input in
//! ascending order, and the units are added in two rounds. In the expand, a unit takes one output. It adds the splits in
//! order, and sums the ranks in ascending order.
//!
//! The z axis counts a row's heads or experts. In a large batch a cube takes several rows, and makes one pass over the
//! weights for each adapter among them.

use cubecl::prelude::*;
use tensorweld_driver::Access;
use tensorweld_formats::Format;
use tensorweld_graph::Rows;
use tensorweld_ops::Lora;

use super::batch_table::BatchTable;
use super::matmul::matrix::widen;
use super::quads::{filled, quad};
use crate::definition::{Definition, Kernel, Quad, UNITS};

/// The inputs in a split. A unit has the loads for all of its share in flight at once.
const SPLIT_INPUTS: usize = 16 * UNITS;

/// The units' shares of a dot product are added in two rounds, each of this many at a time.
const FAN_IN: usize = UNITS.isqrt();

/// The update of one linear layer.
#[derive(Debug, Clone)]
pub(crate) struct Update {
    pub op: Lora,
    pub outputs: usize,
    pub a_format: Format,
    pub b_format: Format,
}

/// The updates that one shrink and one expand compute.
#[derive(Debug, Clone)]
pub(crate) struct Updates {
    pub updates: Vec<Update>,
    pub axis: Rows,
    pub inputs: usize,
    /// The results for each row: its heads, its chosen experts, or one.
    pub results_per_row: usize,
    /// Whether each of those has an input of its own.
    pub has_own_inputs: bool,
    pub is_routed: bool,
    /// It is one unless the layers have a single matrix.
    pub rows_per_cube: usize,
}

/// One of the two kernels. Its buffers are the batch table, any chosen experts and the scratch. The shrink then has the
/// input, and each update's `A` and scales. The expand has each update's `B` and result.
#[derive(Debug, Clone)]
pub(crate) struct LoraKernel {
    pub updates: Updates,
    pub phase: Phase,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Shrink,
    Expand,
}

impl Updates {
    fn splits(&self) -> usize {
        self.inputs.div_ceil(SPLIT_INPUTS)
    }

    /// The cubes on the y axis that the first `count` updates have. The shrink has one for each quad that it writes.
    fn cubes_before(&self, count: usize, phase: Phase) -> usize {
        let cubes = |update: &Update| match phase {
            Phase::Shrink => update.op.max_groups() * self.splits(),
            Phase::Expand => update.outputs.div_ceil(UNITS),
        };
        self.updates[..count].iter().map(cubes).sum()
    }

    /// The cubes on the y axis.
    pub fn cubes(&self, phase: Phase) -> usize {
        self.cubes_before(self.updates.len(), phase)
    }

    pub fn scratch_bytes(&self, rows: usize) -> usize {
        rows * self.results_per_row * self.cubes(Phase::Shrink) * 4 * Lora::GROUP
    }
}

impl Kernel for LoraKernel {
    fn name(&self) -> &'static str {
        if self.phase == Phase::Shrink { "lora_shrink" } else { "lora_expand" }
    }

    fn describe(&self) -> String {
        let Updates { updates, rows_per_cube, .. } = &self.updates;
        let ranks = Vec::from_iter(updates.iter().map(|update| update.op.max_groups() * Lora::GROUP));
        format!("ranks up to {ranks:?}, {} splits, {rows_per_cube} rows per cube", self.updates.splits())
    }

    fn define(&self, definition: &mut Definition) {
        let all = &self.updates;
        let table = BatchTable::declare(definition);
        let chosen = definition.sequence(all.is_routed.then_some(()), |definition, ()| definition.buffer(Access::Read));
        let is_shrink = self.phase == Phase::Shrink;
        let hidden = definition.buffer(if is_shrink { Access::Write } else { Access::Read });
        if is_shrink {
            let x = definition.buffer(Access::Read);
            let factors =
                definition.sequence(&all.updates, |definition, own| Factor::declare(definition, own.a_format));
            let scales = definition.sequence(&all.updates, |definition, _| definition.buffer(Access::Constant));
            shrink::expand(definition.scope(), table, chosen, hidden, x, factors, scales, all.clone());
        } else {
            let factors =
                definition.sequence(&all.updates, |definition, own| Factor::declare(definition, own.b_format));
            let results = definition.sequence(&all.updates, |definition, _| definition.buffer(Access::Write));
            expand_hidden::expand(definition.scope(), table, chosen, hidden, factors, results, all.clone());
        }
    }
}

/// `A` or `B`, as the graph's weight holds it.
#[derive(CubeType)]
struct Factor {
    pairs: Array<Vector<u32, Const<2>>>,
    #[cube(comptime)]
    format: Format,
}

impl Factor {
    fn declare(definition: &mut Definition, format: Format) -> FactorExpand {
        FactorExpand { pairs: definition.buffer(Access::Constant), format }
    }
}

#[cube]
impl Factor {
    /// The four ranks of one column of a group. Columns are counted through all groups.
    fn column(&self, index: usize) -> Quad<f32> {
        if comptime![self.format == Format::F32] {
            let low = self.pairs[2 * index];
            let high = self.pairs[2 * index + 1];
            Quad::<f32>::reinterpret(quad::<u32>(low[0], low[1], high[0], high[1]))
        } else {
            let pair = self.pairs[index];
            widen(pair[0], pair[1], self.format)
        }
    }
}

/// The rows that a cube takes, and the head or expert that it takes of each.
#[derive(CubeType, Clone)]
struct CubeRows {
    first: usize,
    count: usize,
    matrix: usize,
    #[cube(comptime)]
    all: Updates,
}

/// The groups with which one adapter changes a cube's matrix.
#[derive(CubeType)]
struct Groups {
    first: usize,
    count: usize,
}

#[cube]
impl CubeRows {
    /// Ends the cube if the batch has none of its rows.
    fn new(table: &BatchTable, chosen: &Sequence<Array<u32>>, #[comptime] all: Updates) -> CubeRows {
        let first = CUBE_POS_X as usize * comptime![all.rows_per_cube];
        table.exit_unless_row_exists(first, comptime![all.axis]);
        let count = (table.rows(comptime![all.axis]) - first).min(comptime![all.rows_per_cube]);
        let mut matrix = CUBE_POS_Z as usize;
        if comptime![all.is_routed] {
            let expert = chosen[0][first * comptime![all.results_per_row] + matrix] as usize;
            matrix = expert.min(comptime![all.updates[0].op.matrices() - 1]);
        }
        CubeRows { first, count, matrix, all }
    }

    /// The cube's `nth` row, or its last if it has fewer.
    fn row(&self, nth: usize) -> usize {
        self.first + nth.min(self.count - 1)
    }

    /// The index of that row's result for this cube's head or expert.
    fn result_row(&self, nth: usize) -> usize {
        let results_per_row = comptime![self.all.results_per_row];
        self.row(nth) * results_per_row + CUBE_POS_Z as usize
    }

    fn adapter(&self, table: &BatchTable, nth: usize) -> usize {
        let axis = comptime![self.all.axis];
        table.adapter(self.row(nth), axis)
    }

    /// Whether the `nth` row has another adapter than the row before it, and so needs a pass over the weights.
    fn starts_pass(&self, table: &BatchTable, nth: usize) -> bool {
        nth == 0 || self.adapter(table, nth) != self.adapter(table, nth.max(1) - 1)
    }

    fn groups(&self, adapter: usize, #[comptime] op: Lora) -> Groups {
        let mut first = 0usize.runtime();
        let mut count = 0usize.runtime();
        #[unroll]
        for known in 0..comptime![op.groups.len()] {
            if adapter == known {
                first = comptime![op.groups_of(known, 0).start].runtime();
                count = comptime![op.groups[known]].runtime();
            }
        }
        Groups { first: first + self.matrix * count, count }
    }
}

#[cube]
fn shrink(
    table: &BatchTable,
    chosen: &Sequence<Array<u32>>,
    hidden: &mut Array<Quad<f32>>,
    x: &Array<f32>,
    factors: &Sequence<Factor>,
    scales: &Sequence<Array<Quad<f32>>>,
    #[comptime] all: Updates,
) {
    let rows = CubeRows::new(table, chosen, comptime![all.clone()]);
    let rows_per_cube = comptime![all.rows_per_cube];
    let splits = comptime![all.splits()];
    let cube = CUBE_POS_Y as usize;
    let unit = UNIT_POS_X as usize;
    let mut shares = SharedMemory::<Quad<f32>>::new(comptime![rows_per_cube * UNITS]);
    #[unroll]
    for nth in 0..rows_per_cube {
        shares[nth * UNITS + unit] = Quad::new(0.0f32);
    }
    #[unroll]
    for update in 0..comptime![all.updates.len()] {
        let first_cube = comptime![all.cubes_before(update, Phase::Shrink)];
        if cube >= first_cube && cube < comptime![all.cubes_before(update + 1, Phase::Shrink)] {
            let nth_group = (cube - first_cube) / splits;
            for lead in 0..rows.count {
                let adapter = rows.adapter(table, lead);
                let groups = rows.groups(adapter, comptime![all.updates[update].op.clone()]);
                if rows.starts_pass(table, lead) && nth_group < groups.count {
                    let group = groups.first + nth_group;
                    let sums = sum_split(&rows, x, &factors[update], group, (cube - first_cube) % splits);
                    #[unroll]
                    for nth in 0..rows_per_cube {
                        if rows.adapter(table, nth) == adapter {
                            shares[nth * UNITS + unit] = sums[nth] * scales[update][group];
                        }
                    }
                }
            }
        }
    }

    sync_cube();
    if unit < rows.count * FAN_IN {
        let first = unit / FAN_IN * UNITS + unit % FAN_IN;
        shares[first] = sum_shares(table, &shares, first, FAN_IN);
    }
    sync_cube();
    if unit < rows.count {
        let at = rows.result_row(unit) * comptime![all.cubes(Phase::Shrink)] + cube;
        hidden[at] = sum_shares(table, &shares, unit * UNITS, 1usize);
    }
}

/// Adds [`FAN_IN`] quads that lie `stride` apart, in order.
#[cube]
fn sum_shares(
    table: &BatchTable,
    shares: &SharedMemory<Quad<f32>>,
    first: usize,
    #[comptime] stride: usize,
) -> Quad<f32> {
    let one = Quad::new(table.opaque_one());
    let mut sum = shares[first];
    #[unroll]
    for nth in 1..FAN_IN {
        sum = fma(shares[first + nth * stride], one, sum);
    }
    sum
}

/// For each of the cube's rows, this unit's share of the dot products of one split of the inputs with a group of `A`.
#[cube]
fn sum_split(rows: &CubeRows, x: &Array<f32>, a: &Factor, group: usize, split: usize) -> Array<Quad<f32>> {
    let inputs = comptime![rows.all.inputs];
    let is_one_row = comptime![rows.all.rows_per_cube == 1];
    let mut sums = filled::<Quad<f32>>(Quad::new(0.0f32), comptime![rows.all.rows_per_cube]);
    #[unroll(is_one_row)]
    for round in 0..comptime![inputs.min(SPLIT_INPUTS).div_ceil(UNITS)] {
        let input = split * SPLIT_INPUTS + round * UNITS + UNIT_POS_X as usize;
        let existing = input.min(comptime![inputs - 1]);
        let weights = a.column(group * inputs + existing);
        #[unroll]
        for nth in 0..comptime![rows.all.rows_per_cube] {
            let vector = if comptime![rows.all.has_own_inputs] { rows.result_row(nth) } else { rows.row(nth) };
            let value = select(input < inputs, x[vector * inputs + existing], 0.0f32);
            sums[nth] = fma(weights, Quad::new(value), sums[nth]);
        }
    }
    sums
}

#[cube]
fn expand_hidden(
    table: &BatchTable,
    chosen: &Sequence<Array<u32>>,
    hidden: &Array<Quad<f32>>,
    factors: &Sequence<Factor>,
    results: &mut Sequence<Array<f32>>,
    #[comptime] all: Updates,
) {
    let rows = CubeRows::new(table, chosen, comptime![all.clone()]);
    let cube = CUBE_POS_Y as usize;
    #[unroll]
    for update in 0..comptime![all.updates.len()] {
        let first_cube = comptime![all.cubes_before(update, Phase::Expand)];
        let outputs = comptime![all.updates[update].outputs];
        let output = (cube.max(first_cube) - first_cube) * UNITS + UNIT_POS_X as usize;
        if cube >= first_cube && output < outputs {
            for lead in 0..rows.count {
                if rows.starts_pass(table, lead) {
                    let adapter = rows.adapter(table, lead);
                    let groups = rows.groups(adapter, comptime![all.updates[update].op.clone()]);
                    let sums = sum_ranks(table, &rows, hidden, &factors[update], groups, output, update);
                    let result = results.index_mut(update);
                    #[unroll]
                    for nth in 0..comptime![all.rows_per_cube] {
                        if nth < rows.count && rows.adapter(table, nth) == adapter {
                            result[rows.result_row(nth) * outputs + output] = sums[nth];
                        }
                    }
                }
            }
        }
    }
}

/// For each of the cube's rows, one output of an update. Only those of the rows whose adapter has `groups` mean anything.
#[cube]
fn sum_ranks(
    table: &BatchTable,
    rows: &CubeRows,
    hidden: &Array<Quad<f32>>,
    b: &Factor,
    groups: Groups,
    output: usize,
    #[comptime] update: usize,
) -> Array<f32> {
    let splits = comptime![rows.all.splits()];
    let one = Quad::new(table.opaque_one());
    let mut sums = filled::<f32>(0.0f32, comptime![rows.all.rows_per_cube]);
    for nth_group in 0..groups.count {
        let weights = b.column((groups.first + nth_group) * comptime![rows.all.updates[update].outputs] + output);
        let in_row = comptime![rows.all.cubes_before(update, Phase::Shrink)] + nth_group * splits;
        #[unroll]
        for nth in 0..comptime![rows.all.rows_per_cube] {
            let first = rows.result_row(nth) * comptime![rows.all.cubes(Phase::Shrink)] + in_row;
            let mut values = hidden[first];
            #[unroll]
            for split in 1..splits {
                values = fma(hidden[first + split], one, values);
            }
            #[unroll]
            for rank in 0..4usize {
                sums[nth] = fma(weights[rank], values[rank], sums[nth]);
            }
        }
    }
    sums
}
