//! Kernels that only gather rows: from an embedding table by id, or from elsewhere in the batch.

use std::ops::Range;

use cubecl::prelude::*;
use tensorweld_driver::Access;
use tensorweld_graph::Rows;

use super::batch_table::BatchTable;
use super::matmul::matrix::{Matrix, WeightCoord};
use super::matmul::scales::ScaleOffset;
use crate::definition::{Definition, Kernel, UNITS};
use crate::weights::layout::{K_BLOCK, Layout, PAIRS, QUARTER, QUARTER_QUADS, TILE};

/// The embedding lookup, for the ids that fall in some weight tiles of a table. It reads the layout that matmuls read,
/// so that a tied LM head is stored once. Its buffers are the batch table, the ids, the matrix's buffers and the
/// result.
#[derive(Debug, Clone)]
pub(crate) struct Embed {
    pub layout: Layout,
    /// The weight tiles that are bound. Other ids are left to other launches.
    pub tiles: Range<usize>,
    /// The ids in each row. The z axis counts them.
    pub ids: usize,
    pub axis: Rows,
}

impl Embed {
    /// The cubes for each id. A unit dequantises a quarter of a K block.
    pub fn cubes(&self) -> usize {
        (4 * self.layout.k_blocks()).div_ceil(UNITS)
    }
}

impl Kernel for Embed {
    fn name(&self) -> &'static str {
        "embed"
    }

    fn describe(&self) -> String {
        format!("{} rows from {}", self.layout.format, self.tiles.start * TILE)
    }

    fn define(&self, definition: &mut Definition) {
        let table = BatchTable::declare(definition);
        let ids = definition.buffer(Access::Read);
        let matrix = Matrix::declare(definition, self.layout);
        let output = definition.buffer(Access::Write);
        embed::expand(definition.scope(), table, ids, matrix, output, self.clone());
    }
}

#[cube]
fn embed(table: &BatchTable, ids: &Array<u32>, matrix: &Matrix, output: &mut Array<f32>, #[comptime] kernel: Embed) {
    let row = table.cube_row(comptime![kernel.axis]) * comptime![kernel.ids] + CUBE_POS_Z as usize;
    let unit = CUBE_POS_Y as usize * UNITS + UNIT_POS_X as usize;
    let layout = comptime![kernel.layout];
    let id = ids[row] as usize;
    let quarter = unit % 4;
    let coord = WeightCoord { tile: id / TILE - comptime![kernel.tiles.start], pair: id % PAIRS, k_block: unit / 4 };
    if coord.tile >= comptime![kernel.tiles.len()] || coord.k_block >= comptime![layout.k_blocks()] {
        terminate!();
    }
    // A unit unpacks a pair of the table's rows, of which the id names one.
    let is_first = id % TILE < PAIRS;
    let quads = if comptime![layout.format.is_float()] {
        Sequence::<u32>::new()
    } else {
        matrix.unpack(&matrix.load(coord, quarter))
    };
    #[unroll]
    for k_quad in 0..QUARTER_QUADS {
        let stride = comptime![4 * (layout.input_quad(1, k_quad) - layout.input_quad(0, k_quad))];
        let k_offset = quarter * stride + comptime![4 * layout.input_quad(0, k_quad)];
        let values = if comptime![layout.format.is_float()] {
            let (first, second) = matrix.floats(coord, quarter, k_quad);
            select(is_first, first, second)
        } else {
            let group = k_offset / QUARTER;
            let scaling = comptime![layout.scheme().scaling];
            let words = matrix.load_group_scales(coord, group);
            let mut parts = Sequence::<ScaleOffset>::new();
            #[unroll]
            for part in 0..comptime![scaling.parts()] {
                let first = matrix.scale_offset(&words, group, part, 0usize);
                let second = matrix.scale_offset(&words, group, part, 1usize);
                parts.push(first.select_if(second, is_first));
            }
            let scale_offset =
                parts[0].select_if(parts[comptime![scaling.parts() - 1]], k_offset % QUARTER < QUARTER / 2);
            scale_offset
                .weights(select(is_first, quads[comptime![2 * k_quad]], quads[comptime![2 * k_quad + 1]]), layout)
        };
        #[unroll]
        for lane in 0..4usize {
            let column = coord.k_block * K_BLOCK + k_offset + lane;
            if column < comptime![layout.inputs] {
                output[row * comptime![layout.inputs] + column] = values[lane];
            }
        }
    }
}

/// Looks up a row of indices by id, such as a token's fixed experts. Its buffers are the batch table, the ids, the
/// table of indices (stored as floats) and the result.
#[derive(Debug, Clone, Copy)]
pub(crate) struct LookUp {
    /// The rows of the table.
    pub ids: usize,
    pub width: usize,
    pub axis: Rows,
}

impl Kernel for LookUp {
    fn name(&self) -> &'static str {
        "look_up"
    }

    fn describe(&self) -> String {
        "one index per unit".to_owned()
    }

    fn define(&self, definition: &mut Definition) {
        let table = BatchTable::declare(definition);
        let ids = definition.buffer(Access::Read);
        let input = definition.buffer(Access::Constant);
        let output = definition.buffer(Access::Write);
        look_up::expand(definition.scope(), table, ids, input, output, *self);
    }
}

#[cube]
fn look_up(
    table: &BatchTable,
    ids: &Array<u32>,
    input: &Array<f32>,
    output: &mut Array<u32>,
    #[comptime] kernel: LookUp,
) {
    let row = table.cube_row(kernel.axis);
    let first = (ids[row] as usize).min(comptime![kernel.ids - 1]) * kernel.width;
    for column in range_stepped(UNIT_POS_X as usize, kernel.width, UNITS) {
        output[row * kernel.width + column] = u32::cast_from(input[first + column].max(0.0));
    }
}

/// Copies tokens' rows to other rows. Its buffers are the batch table, the input and the result.
#[derive(Debug, Clone, Copy)]
pub(crate) struct CopyRows {
    /// The floats in a token's row.
    pub width: usize,
    pub source: RowSource,
}

/// Which rows of the input a row of the result is copied from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum RowSource {
    /// Each requested output joins the rows of this many tokens, counted from the end of its segment.
    Outputs(usize),
    /// Each token gets the row of the token that is this far before it in its segment, or zeros.
    Earlier(usize),
}

impl CopyRows {
    fn rows_per_output(self) -> usize {
        if let RowSource::Outputs(rows_per_output) = self.source { rows_per_output } else { 1 }
    }

    /// The cubes for each row of the result.
    pub fn cubes(self) -> usize {
        (self.rows_per_output() * self.width).div_ceil(UNITS)
    }
}

impl Kernel for CopyRows {
    fn name(&self) -> &'static str {
        if let RowSource::Earlier(_) = self.source { "shift_rows" } else { "select_rows" }
    }

    fn describe(&self) -> String {
        "one float per unit".to_owned()
    }

    fn define(&self, definition: &mut Definition) {
        let table = BatchTable::declare(definition);
        let input = definition.buffer(Access::Read);
        let output = definition.buffer(Access::Write);
        match self.source {
            RowSource::Outputs(rows_per_output) => {
                select_rows::expand(definition.scope(), table, input, output, self.width, rows_per_output)
            }
            RowSource::Earlier(lag) => shift_rows::expand(definition.scope(), table, input, output, self.width, lag),
        }
    }
}

#[cube]
fn select_rows(
    table: &BatchTable,
    input: &Array<f32>,
    output: &mut Array<f32>,
    #[comptime] width: usize,
    #[comptime] rows_per_output: usize,
) {
    let output_row = table.cube_row(comptime![Rows::Outputs]);
    let column = CUBE_POS_Y as usize * UNITS + UNIT_POS_X as usize;
    if column < comptime![rows_per_output * width] {
        let mut first = table.output_token(output_row);
        if comptime![rows_per_output > 1] {
            first -= table.remaining_in_segment(first) * comptime![rows_per_output - 1];
        }
        output[output_row * comptime![rows_per_output * width] + column] = input[first * width + column];
    }
}

#[cube]
fn shift_rows(
    table: &BatchTable,
    input: &Array<f32>,
    output: &mut Array<f32>,
    #[comptime] width: usize,
    #[comptime] lag: usize,
) {
    let row = table.cube_row(comptime![Rows::Tokens]);
    let column = CUBE_POS_Y as usize * UNITS + UNIT_POS_X as usize;
    if column < width {
        let mut value = 0.0f32;
        if table.index_in_segment(row) >= lag {
            value = input[(row - lag) * width + column];
        }
        output[row * width + column] = value;
    }
}
