//! Matrix products. Those of a step mostly share one launch, whose cubes are shared out among its results.
//!
//! NVIDIA's tensor cores have [`pipeline`]. The rest is the portable kernel, and the reading of weights that both share.
//!
//! The inputs are cut into *splits* at points that depend only on the weight's shape and the device. Each split is
//! summed from zero, first input to last, and the splits are added in order. [`few`] runs them side by side and
//! [`many`] one after another, so both give the same bits.

pub(crate) mod activations;
pub(crate) mod block;
mod engines;
mod epilogue;
mod few;
mod many;
pub(crate) mod matrix;
mod piece;
pub(crate) mod pipeline;
pub(crate) mod scales;
mod simdgroup;
mod trellis;
mod unpack;

use std::ops::Range;

use activations::Stages;
use block::{Block, Selection};
use cubecl::prelude::*;
use many::Workspace;
use piece::Piece;
use tensorweld_codegen::{Bucket, Program};
use tensorweld_driver::{Access, Language, MatrixUnit, Target};
use tensorweld_graph::{DType, Rows, Type};

use super::quads::UNMEASURED;
use super::table::Table;
use crate::definition::{Definition, Kernel, Start, UNITS};
use crate::weights::layout::{Layout, PAIRS, TILE};

/// See [`PieceSpec::is_narrow`].
const NARROW_TILES: usize = 16;
const NARROW_ROWS: usize = 8;
/// As many as a cube runs side by side.
const MAX_SPLITS: usize = UNITS / PAIRS;

/// The arithmetic of a product.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Engine {
    Simdgroup,
    Dots,
    Floats,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct ProductSpec {
    layout: Layout,
    stages: Stages,
    /// The int8 activations that share a scale.
    group: usize,
    engine: Engine,
    /// The rows of the result that each row of the input serves.
    uses: usize,
}

impl ProductSpec {
    pub fn new(layout: Layout, input: Type, slots: usize, target: Target, bound: usize) -> Self {
        let (group, engine) = match (input.dtype, target.matrix) {
            (DType::Int8 { group }, Some(MatrixUnit::Simdgroup))
                if bound > Bucket::SMALL_BATCH && layout.scheme().scaling.parts() == 1 =>
            {
                (group, Engine::Simdgroup)
            }
            (DType::Int8 { group }, _) => (group, Engine::Dots),
            _ => (0, Engine::Floats),
        };
        Self { layout, stages: Stages::of(input), group, engine, uses: slots * input.shape.last() / input.width() }
    }

    fn split_stages(self) -> usize {
        self.stages.count().div_ceil(MAX_SPLITS)
    }

    fn splits(self) -> usize {
        self.stages.count().div_ceil(self.split_stages())
    }
}

/// A run of tiles of one result.
#[derive(Debug, Clone)]
pub(crate) struct PieceSpec {
    pub matmuls: Vec<ProductSpec>,
    pub epilogue: Program,
    pub tiles: Range<usize>,
}

impl PieceSpec {
    /// Whether it is in floats and has so few outputs that blocks of many rows would leave most of the device idle.
    pub fn is_narrow(&self) -> bool {
        self.matmuls.iter().all(|product| product.engine == Engine::Floats) && self.tiles.len() <= NARROW_TILES
    }
}

/// The matrices of a launch. A plain weight is a stack of one.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Stack {
    pub selection: Selection,
    /// The results for each row.
    pub slots: usize,
    pub matrices: usize,
    /// Those that are bound.
    pub part: Range<usize>,
}

/// Its buffers are the table, the chosen experts or their lists if it has either, and those of each piece.
#[derive(Debug)]
pub(crate) struct Products {
    pieces: Vec<PieceSpec>,
    stack: Stack,
    axis: Rows,
    /// The rows of a cube.
    rows: usize,
    /// Whether [`many`] computes it. Otherwise [`few`] does.
    is_many: bool,
}

impl Products {
    /// For steps of up to `bound` rows.
    pub fn new(pieces: Vec<PieceSpec>, stack: Stack, axis: Rows, bound: usize) -> Self {
        let mut kernel = Self { pieces, stack, axis, rows: 1, is_many: false };
        let selection = kernel.stack.selection;
        if selection == Selection::InOrder && kernel.pieces.iter().all(PieceSpec::is_narrow) {
            kernel.rows = if bound > Bucket::SMALL_BATCH { NARROW_ROWS } else { 1 };
        } else if bound > Bucket::SMALL_BATCH {
            (kernel.rows, kernel.is_many) = (many::ROWS, true);
        } else if bound > 1 && selection != Selection::Named {
            kernel.rows = 4;
        }
        kernel
    }

    fn matmuls(&self) -> impl Iterator<Item = &ProductSpec> {
        self.pieces.iter().flat_map(|piece| &piece.matmuls)
    }

    fn uses(&self, engine: Engine) -> bool {
        self.matmuls().any(|product| product.engine == engine)
    }

    fn cube_tiles(&self) -> usize {
        if self.is_many { many::TILES } else { 1 }
    }

    fn cubes_of(&self, piece: &PieceSpec) -> usize {
        piece.tiles.len().div_ceil(self.cube_tiles())
    }

    /// The rows for which it has one cube on the first axis, and its cubes on the other two.
    pub fn grid(&self) -> (usize, [usize; 2]) {
        let (Stack { selection, slots, matrices, part }, across) =
            (&self.stack, self.pieces.iter().map(|it| self.cubes_of(it)).sum());
        match selection {
            Selection::InOrder => (self.rows, [across, part.len()]),
            Selection::Named => (self.rows, [across, *slots]),
            // An expert with more than four times its share of the rows takes its blocks in turns.
            Selection::Listed => (self.rows * (matrices / (4 * slots)).max(1), [across, part.len()]),
        }
    }
}

impl Kernel for Products {
    fn name(&self) -> &'static str {
        match self.is_many {
            true => "product_many",
            false if self.pieces.iter().all(PieceSpec::is_narrow) => "product_narrow",
            false => "product_few",
        }
    }

    fn describe(&self) -> String {
        let product = |product: &ProductSpec| {
            let engine = match product.engine {
                Engine::Simdgroup => "simdgroup matrices",
                Engine::Dots => "integer dots",
                Engine::Floats => "floats",
            };
            format!("{} by {engine} in {} splits", product.layout.format, product.splits())
        };
        let outputs = self.cube_tiles() * TILE;
        let matmuls: Vec<String> = self.matmuls().map(product).collect();
        format!("{outputs} outputs by {} rows to a cube; {}", self.rows, matmuls.join(", "))
    }

    fn language(&self, target: Target) -> Language {
        if target.language == Language::Wgsl && self.uses(Engine::Simdgroup) { Language::Msl } else { target.language }
    }

    fn start(&self) -> Start {
        match self.stack.selection {
            _ if self.is_many => Start::Late,
            Selection::InOrder => Start::Busy,
            _ => Start::Idle,
        }
    }

    fn define(&self, definition: &mut Definition) {
        let table = Table::declare(definition);
        let list = match self.stack.selection {
            Selection::InOrder => table.words.clone(),
            _ => definition.buffer(Access::Read),
        };
        let pieces = definition.sequence(&self.pieces, Piece::declare);
        let grid = Grid {
            cubes: self.pieces.iter().map(|piece| self.cubes_of(piece)).collect(),
            stack: self.stack.clone(),
            axis: self.axis,
            rows: self.rows,
            is_many: self.is_many,
            turns: if self.uses(Engine::Simdgroup) { 1 } else { 2 },
        };
        matmuls::expand(definition.scope(), table, list, pieces, grid);
    }
}

#[derive(Clone)]
struct Grid {
    /// For each piece.
    cubes: Vec<usize>,
    is_many: bool,
    stack: Stack,
    axis: Rows,
    rows: usize,
    turns: usize,
}

#[cube]
fn matmuls(table: &Table, list: &Array<u32>, pieces: &mut Sequence<Piece>, #[comptime] grid: Grid) {
    let (selection, slots) = (comptime![grid.stack.selection], comptime![grid.stack.slots]);
    let (first_matrix, list) = (comptime![grid.stack.part.start], list.slice(0usize, UNMEASURED));
    let (rows, first_row, depth) = (table.rows(grid.axis), CUBE_POS_X as usize * grid.rows, CUBE_POS_Z as usize);
    table.end_unless_within(first_row, grid.axis);
    if comptime![selection == Selection::Listed] {
        let (start, end) = (list[2 * (first_matrix + depth)] as usize, list[2 * (first_matrix + depth) + 1] as usize);
        for first in range_stepped(start + first_row, end, CUBE_COUNT_X as usize * grid.rows) {
            let block = Block { matrix: depth, first, more: end - 1 - first, list, selection, slots };
            multiply(pieces, &block, table.one(), comptime![grid.clone()]);
        }
    } else if comptime![selection == Selection::Named] {
        let first = first_row * slots + depth;
        let matrix = (list[first] as usize).min(comptime![grid.stack.matrices - 1]) - first_matrix;
        if matrix < comptime![grid.stack.part.len()] {
            multiply(pieces, &Block { matrix, first, more: 0usize, list, selection, slots }, table.one(), grid);
        }
    } else {
        let matrix = if comptime![slots == 1] { 0usize.runtime() } else { depth };
        let first = first_row * slots + first_matrix + matrix;
        let more = if comptime![grid.rows == 1] { 0usize.runtime() } else { rows - 1 - first_row };
        multiply(pieces, &Block { matrix, first, more, list, selection, slots }, table.one(), grid);
    }
}

/// This cube's outputs, for one block of rows.
#[cube]
fn multiply(pieces: &mut Sequence<Piece>, block: &Block, one: f32, #[comptime] grid: Grid) {
    let (cube, work) = (CUBE_POS_Y as usize, Workspace::new(grid.turns, grid.rows));
    let mut board = SharedMemory::<f32>::new(comptime![MAX_SPLITS * grid.rows * TILE]);
    #[unroll]
    for index in 0..pieces.len() {
        let first = comptime![grid.cubes[..index].iter().sum::<usize>()];
        if cube - first < comptime![grid.cubes[index]] {
            if comptime![grid.is_many] {
                many::tiles(pieces.index_mut(index), cube - first, block, one, &work);
            } else {
                few::tile(pieces.index_mut(index), cube - first, block, one, &mut board, grid.rows);
            }
        }
    }
}
