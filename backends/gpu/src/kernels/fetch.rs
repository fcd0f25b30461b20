//! Kernels that only fetch rows: from a table by id, or from elsewhere in the step.

use std::ops::Range;

use cubecl::prelude::*;
use tensorweld_driver::Access;
use tensorweld_graph::Rows;

use super::matmul::matrix::{Matrix, Spot};
use super::matmul::scales::Terms;
use super::table::Table;
use crate::definition::{Definition, Kernel, UNITS};
use crate::weights::layout::{Layout, PAIRS, QUARTER, SLOTS, SPAN, TILE};

/// Looks up the ids that fall in some tiles of a matrix. It reads the layout that products read, so that a tied head
/// is stored once. Its buffers are the table, the ids, the matrix's and the result.
#[derive(Debug, Clone)]
pub(crate) struct Embed {
    pub layout: Layout,
    pub tiles: Range<usize>,
    /// In a row. The third axis counts them.
    pub ids: usize,
    pub axis: Rows,
}

impl Embed {
    /// For each row. A unit takes a quarter of a span.
    pub fn cubes(&self) -> usize {
        (4 * self.layout.spans()).div_ceil(UNITS)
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
        let (table, ids) = (Table::declare(definition), definition.buffer(Access::Read));
        let (matrix, to) = (Matrix::declare(definition, self.layout), definition.buffer(Access::Write));
        embed::expand(definition.scope(), table, ids, matrix, to, self.clone());
    }
}

#[cube]
fn embed(table: &Table, ids: &Array<u32>, matrix: &Matrix, to: &mut Array<f32>, #[comptime] kernel: Embed) {
    let row = table.own_row(comptime![kernel.axis]) * comptime![kernel.ids] + CUBE_POS_Z as usize;
    let unit = CUBE_POS_Y as usize * UNITS + UNIT_POS_X as usize;
    let (layout, id, quarter) = (comptime![kernel.layout], ids[row] as usize, unit % 4);
    let spot = Spot { tile: id / TILE - comptime![kernel.tiles.start], pair: id % PAIRS, span: unit / 4 };
    if spot.tile >= comptime![kernel.tiles.len()] || spot.span >= comptime![layout.spans()] {
        terminate!();
    }
    let is_first = id % TILE < PAIRS;
    let quads = if comptime![layout.format.is_float()] {
        Sequence::<u32>::new()
    } else {
        matrix.unpack(&matrix.load(spot, quarter))
    };
    #[unroll]
    for slot in 0..SLOTS {
        let stride = comptime![4 * (layout.input_quad(1, slot) - layout.input_quad(0, slot))];
        let within = quarter * stride + comptime![4 * layout.input_quad(0, slot)];
        let values = if comptime![layout.format.is_float()] {
            let (first, second) = matrix.floats(spot, quarter, slot);
            select(is_first, first, second)
        } else {
            let (group, scaling) = (within / QUARTER, comptime![layout.scheme().scaling]);
            let (words, mut parts) = (matrix.load_group_scales(spot, group), Sequence::<Terms>::new());
            #[unroll]
            for part in 0..comptime![scaling.parts()] {
                let (first, second) =
                    (matrix.terms(&words, group, part, 0usize), matrix.terms(&words, group, part, 1usize));
                parts.push(first.or(second, is_first));
            }
            let terms = parts[0].or(parts[comptime![scaling.parts() - 1]], within % QUARTER < QUARTER / 2);
            terms.weights(select(is_first, quads[comptime![2 * slot]], quads[comptime![2 * slot + 1]]), layout)
        };
        #[unroll]
        for lane in 0..4usize {
            let at = spot.span * SPAN + within + lane;
            if at < comptime![layout.inputs] {
                to[row * comptime![layout.inputs] + at] = values[lane];
            }
        }
    }
}

/// Its buffers are the table, the ids, the table of indices and the result.
#[derive(Debug, Clone, Copy)]
pub(crate) struct LookUp {
    pub ids: usize,
    pub width: usize,
    pub axis: Rows,
}

impl Kernel for LookUp {
    fn name(&self) -> &'static str {
        "look_up"
    }

    fn describe(&self) -> String {
        "an index to a unit".to_owned()
    }

    fn define(&self, definition: &mut Definition) {
        let (table, ids) = (Table::declare(definition), definition.buffer(Access::Read));
        let (from, to) = (definition.buffer(Access::Constant), definition.buffer(Access::Write));
        look_up::expand(definition.scope(), table, ids, from, to, *self);
    }
}

#[cube]
fn look_up(table: &Table, ids: &Array<u32>, from: &Array<f32>, to: &mut Array<u32>, #[comptime] kernel: LookUp) {
    let row = table.own_row(kernel.axis);
    let first = (ids[row] as usize).min(comptime![kernel.ids - 1]) * kernel.width;
    for at in range_stepped(UNIT_POS_X as usize, kernel.width, UNITS) {
        to[row * kernel.width + at] = u32::cast_from(from[first + at].max(0.0));
    }
}

/// Copies tokens' rows to other places. Its buffers are the table, those rows and the result.
#[derive(Debug, Clone, Copy)]
pub(crate) struct CopyRows {
    /// Of a token's row.
    pub width: usize,
    pub choice: Choice,
}

/// Which rows a row of the result has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Choice {
    /// Each output has those of this many tokens, counted from the end of its segment.
    Requested(usize),
    /// Each token has that of the one so far before it in its segment, or zeros.
    Earlier(usize),
}

impl CopyRows {
    fn run(self) -> usize {
        if let Choice::Requested(run) = self.choice { run } else { 1 }
    }

    /// For each row of the result.
    pub fn cubes(self) -> usize {
        (self.run() * self.width).div_ceil(UNITS)
    }
}

impl Kernel for CopyRows {
    fn name(&self) -> &'static str {
        if let Choice::Earlier(_) = self.choice { "earlier" } else { "select_rows" }
    }

    fn describe(&self) -> String {
        "a float to a unit".to_owned()
    }

    fn define(&self, definition: &mut Definition) {
        let table = Table::declare(definition);
        let (from, to) = (definition.buffer(Access::Read), definition.buffer(Access::Write));
        match self.choice {
            Choice::Requested(run) => select_rows::expand(definition.scope(), table, from, to, self.width, run),
            Choice::Earlier(lag) => earlier::expand(definition.scope(), table, from, to, self.width, lag),
        }
    }
}

#[cube]
fn select_rows(
    table: &Table,
    from: &Array<f32>,
    to: &mut Array<f32>,
    #[comptime] width: usize,
    #[comptime] run: usize,
) {
    let (output, at) = (table.own_row(comptime![Rows::Outputs]), CUBE_POS_Y as usize * UNITS + UNIT_POS_X as usize);
    if at < comptime![run * width] {
        let mut first = table.source(output);
        if comptime![run > 1] {
            first -= table.remaining(first) * comptime![run - 1];
        }
        to[output * comptime![run * width] + at] = from[first * width + at];
    }
}

#[cube]
fn earlier(table: &Table, from: &Array<f32>, to: &mut Array<f32>, #[comptime] width: usize, #[comptime] lag: usize) {
    let (row, at) = (table.own_row(comptime![Rows::Tokens]), CUBE_POS_Y as usize * UNITS + UNIT_POS_X as usize);
    if at < width {
        let mut value = 0.0f32;
        if table.before(row) >= lag {
            value = from[(row - lag) * width + at];
        }
        to[row * width + at] = value;
    }
}
