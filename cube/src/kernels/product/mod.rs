//! Matrix products. Those of a step mostly share one launch, whose cubes are shared out among its results.
//!
//! The inputs are cut into *splits* at points that depend only on the weight's shape and the device. Each split is
//! summed from zero, first input to last, and the splits are added in order. [`few`] runs them side by side and
//! [`many`] one after another, so both give the same bits.

pub(crate) mod activations;
pub(crate) mod block;
mod engines;
mod few;
mod many;
pub(crate) mod matrix;
mod piece;
pub(crate) mod scales;
mod simdgroup;
pub(crate) mod tensor_core;
mod trellis;
mod unpack;

use std::ops::Range;

use activations::Stages;
use block::{Block, Selection};
use cubecl::prelude::*;
use many::{Shape, Workspace};
use piece::Piece;
use tensorweld_codegen::{Bounds, Program};
use tensorweld_devices::{Access, Language, MatrixUnit, Target};
use tensorweld_graph::{DType, Rows, Type};

use super::quads::UNMEASURED;
use super::table::Table;
use crate::definition::{Definition, Kernel, Quad, Start, UNITS};
use crate::weights::layout::{Layout, PAIRS, TILE};

/// See [`PieceSpec::is_narrow`].
const NARROW_TILES: usize = 16;
const NARROW_ROWS: usize = 8;
/// From this many on, a launch fills a large device even if each plane takes two.
const TALL_TILES: usize = 512;
/// A longer row would take shared memory that the next launch needs for its early start.
const MOST_STAGED_QUADS: usize = 2048;

/// The arithmetic of a product.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Engine {
    TensorCore,
    Simdgroup,
    Dots,
    Floats,
}

impl Engine {
    /// As many as a cube runs side by side.
    fn most_splits(self) -> usize {
        if self == Self::TensorCore { UNITS / 32 } else { UNITS / PAIRS }
    }
}

/// Whether int8 activations, and the weights that they meet, have the order that tensor cores take.
pub(crate) fn interleaves(target: Target, input: Type) -> bool {
    matches!(input.dtype, DType::Int8 { .. }) && target.matrix == Some(MatrixUnit::TensorCore)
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
            (DType::Int8 { group }, Some(MatrixUnit::TensorCore)) => (group, Engine::TensorCore),
            (DType::Int8 { group }, Some(MatrixUnit::Simdgroup))
                if bound > Bounds::FEW && layout.scheme().scaling.parts() == 1 =>
            {
                (group, Engine::Simdgroup)
            }
            (DType::Int8 { group }, _) => (group, Engine::Dots),
            _ => (0, Engine::Floats),
        };
        Self { layout, stages: Stages::of(input), group, engine, uses: slots * input.shape.last() / input.width() }
    }

    fn split_stages(self) -> usize {
        self.stages.count().div_ceil(self.engine.most_splits())
    }

    fn splits(self) -> usize {
        self.stages.count().div_ceil(self.split_stages())
    }

    /// The quads of the input that a cube of `rows` keeps whole in shared memory, if any.
    fn staged_quads(self, rows: usize) -> usize {
        let quads = self.stages.count() * self.stages.quads();
        if rows == 1 && self.engine == Engine::TensorCore && quads <= MOST_STAGED_QUADS { quads } else { 0 }
    }

    /// The words that a tensor core's lane loads for a tile and span.
    fn lane_words(self) -> usize {
        if self.engine == Engine::TensorCore { self.layout.loaded_words().iter().sum() } else { 1 }
    }
}

/// A run of tiles of one result.
#[derive(Debug, Clone)]
pub(crate) struct PieceSpec {
    pub products: Vec<ProductSpec>,
    /// Whether they all read the same value.
    pub has_one_input: bool,
    pub epilogue: Program,
    pub tiles: Range<usize>,
}

impl PieceSpec {
    pub fn is_float(&self) -> bool {
        self.products.iter().any(|product| product.engine == Engine::Floats)
    }

    /// The products that share a pass over their input.
    fn together(&self) -> usize {
        if self.has_one_input && self.products[0].engine == Engine::TensorCore { self.products.len() } else { 1 }
    }

    /// Whether it is in floats and has so few outputs that blocks of many rows would leave most of the device idle.
    pub fn is_narrow(&self) -> bool {
        self.products.iter().all(|product| product.engine == Engine::Floats) && self.tiles.len() <= NARROW_TILES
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
    /// If it is for many rows.
    shape: Option<Shape>,
}

impl Products {
    /// For steps of up to `bound` rows.
    pub fn new(pieces: Vec<PieceSpec>, stack: Stack, axis: Rows, bound: usize) -> Self {
        let mut kernel = Self { pieces, stack, axis, rows: 1, shape: None };
        let selection = kernel.stack.selection;
        if selection == Selection::InOrder && kernel.pieces.iter().all(PieceSpec::is_narrow) {
            kernel.rows = if bound > Bounds::FEW { NARROW_ROWS } else { 1 };
        } else if bound > Bounds::FEW {
            let shape = kernel.best_shape();
            (kernel.rows, kernel.shape) = (shape.rows(), Some(shape));
        } else if bound > 1 && selection != Selection::Named {
            kernel.rows = if kernel.uses(Engine::TensorCore) { tensor_core::ROWS } else { 4 };
        }
        kernel
    }

    fn best_shape(&self) -> Shape {
        let is_tall = matches!(&self.pieces[..], [only] if only.tiles.len() >= TALL_TILES);
        if self.products().any(|product| product.engine != Engine::TensorCore) {
            Shape::PLAIN
        } else if is_tall && self.stack.selection != Selection::Listed {
            // Two tiles would spill with more rows, or beside other pieces.
            Shape::for_tensor_cores(2, 48)
        } else {
            // Several such cubes fit a multiprocessor, and hide each other's waits.
            Shape::for_tensor_cores(1, 32)
        }
    }

    fn products(&self) -> impl Iterator<Item = &ProductSpec> {
        self.pieces.iter().flat_map(|piece| &piece.products)
    }

    fn uses(&self, engine: Engine) -> bool {
        self.products().any(|product| product.engine == engine)
    }

    fn is_many(&self) -> bool {
        self.shape.is_some()
    }

    /// The products of a piece share the registers.
    fn shape_of(&self, piece: &PieceSpec) -> Option<Shape> {
        let sharing = if self.uses(Engine::TensorCore) { piece.products.len() } else { 1 };
        self.shape.map(|shape| Shape { plane_tiles: shape.plane_tiles.div_ceil(sharing), ..shape })
    }

    fn cubes_of(&self, piece: &PieceSpec) -> usize {
        piece.tiles.len().div_ceil(self.shape_of(piece).map_or(1, Shape::tiles))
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
        match self.shape {
            Some(_) => "product_many",
            None if self.pieces.iter().all(PieceSpec::is_narrow) => "product_narrow",
            None => "product_few",
        }
    }

    fn describe(&self) -> String {
        let product = |product: &ProductSpec| {
            let engine = match product.engine {
                Engine::TensorCore => "tensor cores",
                Engine::Simdgroup => "simdgroup matrices",
                Engine::Dots => "integer dots",
                Engine::Floats => "floats",
            };
            format!("{} by {engine} in {} splits", product.layout.format, product.splits())
        };
        let outputs = self.shape_of(&self.pieces[0]).map_or(1, Shape::tiles) * TILE;
        let products: Vec<String> = self.products().map(product).collect();
        format!("{outputs} outputs by {} rows to a cube; {}", self.rows, products.join(", "))
    }

    fn language(&self, target: Target) -> Language {
        if target.language == Language::Wgsl && self.uses(Engine::Simdgroup) { Language::Msl } else { target.language }
    }

    fn start(&self) -> Start {
        match self.stack.selection {
            _ if self.is_many() => Start::Late,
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
            shapes: self.pieces.iter().map(|piece| self.shape_of(piece)).collect(),
            staged_quads: self.products().map(|product| product.staged_quads(self.rows)).fold(1, usize::max),
            turns: if self.uses(Engine::Simdgroup) { 1 } else { 2 },
            splits: self.products().map(|product| product.engine.most_splits()).max().unwrap_or(1),
        };
        products::expand(definition.scope(), table, list, pieces, grid);
    }
}

#[derive(Clone)]
struct Grid {
    /// For each piece.
    cubes: Vec<usize>,
    shapes: Vec<Option<Shape>>,
    stack: Stack,
    axis: Rows,
    rows: usize,
    staged_quads: usize,
    turns: usize,
    splits: usize,
}

#[cube]
fn products(table: &Table, list: &Array<u32>, pieces: &mut Sequence<Piece>, #[comptime] grid: Grid) {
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
    let mut board = SharedMemory::<f32>::new(comptime![grid.splits * grid.rows * TILE]);
    let mut row = SharedMemory::<Quad<u32>>::new(grid.staged_quads);
    #[unroll]
    for index in 0..pieces.len() {
        let first = comptime![grid.cubes[..index].iter().sum::<usize>()];
        if cube - first < comptime![grid.cubes[index]] {
            if comptime![grid.shapes[index].is_some()] {
                many::tiles(
                    pieces.index_mut(index),
                    cube - first,
                    block,
                    one,
                    &work,
                    comptime![grid.shapes[index].unwrap()],
                );
            } else {
                few::tile(pieces.index_mut(index), cube - first, block, one, &mut board, &mut row, grid.rows);
            }
        }
    }
}
