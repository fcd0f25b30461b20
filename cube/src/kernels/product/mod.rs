//! Matrix products. All those of a step are one launch, whose cubes are shared out among its results.
//!
//! The inputs are cut into *splits* at points that depend only on the weight's shape and the device. Each split is
//! summed from zero, first input to last, and the splits are added in order. [`few`] runs them side by side and
//! [`many`] one after another, so both give the same bits.

pub(crate) mod activations;
mod engines;
mod few;
mod many;
pub(crate) mod matrix;
mod piece;
mod simdgroup;
pub(crate) mod tensor_core;

use std::ops::Range;

use activations::Stages;
use cubecl::prelude::*;
use many::Workspace;
use piece::Piece;
use tensorweld_codegen::{Bounds, Program};
use tensorweld_devices::{Language, MatrixUnit, Target};
use tensorweld_graph::{DType, Rows, Type};

use super::table::Table;
use crate::definition::{Definition, Kernel, UNITS};
use crate::weights::layout::{Layout, PAIRS, Packing, TILE};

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
}

impl ProductSpec {
    pub fn new(layout: Layout, input: Type, target: Target, bound: usize) -> Self {
        let (group, engine) = match (input.dtype, target.matrix) {
            (DType::Int8 { group }, Some(MatrixUnit::TensorCore)) => (group, Engine::TensorCore),
            (DType::Int8 { group }, Some(MatrixUnit::Simdgroup)) if bound > Bounds::FEW => (group, Engine::Simdgroup),
            (DType::Int8 { group }, _) => (group, Engine::Dots),
            _ => (0, Engine::Floats),
        };
        Self { layout, stages: Stages::of(input), group, engine }
    }

    fn split_stages(self) -> usize {
        self.stages.count().div_ceil(self.engine.most_splits())
    }

    fn splits(self) -> usize {
        self.stages.count().div_ceil(self.split_stages())
    }

    /// The words that a tensor core's lane loads for a tile and span.
    fn lane_words(self) -> usize {
        let codes = self.layout.unit_words() + usize::from(self.layout.packing() == Packing::BaseThree);
        if self.engine == Engine::TensorCore { codes + self.layout.blocks() } else { 1 }
    }
}

/// A run of tiles of one result.
#[derive(Debug, Clone)]
pub(crate) struct PieceSpec {
    pub products: Vec<ProductSpec>,
    pub epilogue: Program,
    pub tiles: Range<usize>,
}

impl PieceSpec {
    pub fn is_float(&self) -> bool {
        self.products.iter().any(|product| product.engine == Engine::Floats)
    }
}

#[derive(Debug)]
pub(crate) struct Products {
    pieces: Vec<PieceSpec>,
    axis: Rows,
    /// The rows of a cube.
    rows: usize,
}

impl Products {
    /// For steps of up to `bound` rows.
    pub fn new(pieces: Vec<PieceSpec>, axis: Rows, bound: usize) -> Self {
        let mut kernel = Self { pieces, axis, rows: many::ROWS };
        if bound <= Bounds::FEW {
            let most = if kernel.uses(Engine::TensorCore) { tensor_core::ROWS } else { 4 };
            kernel.rows = if bound == 1 { 1 } else { most };
        }
        kernel
    }

    fn products(&self) -> impl Iterator<Item = &ProductSpec> {
        self.pieces.iter().flat_map(|piece| &piece.products)
    }

    fn uses(&self, engine: Engine) -> bool {
        self.products().any(|product| product.engine == engine)
    }

    fn is_many(&self) -> bool {
        self.rows == many::ROWS
    }

    fn cubes_of(&self, piece: &PieceSpec) -> usize {
        piece.tiles.len().div_ceil(if self.is_many() { many::TILES } else { 1 })
    }

    /// The rows of a cube, and the cubes for each block of rows.
    pub fn grid(&self) -> (usize, usize) {
        (self.rows, self.pieces.iter().map(|piece| self.cubes_of(piece)).sum())
    }
}

impl Kernel for Products {
    fn name(&self) -> &'static str {
        if self.is_many() { "product_many" } else { "product_few" }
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
        let outputs = if self.is_many() { many::TILES * TILE } else { TILE };
        let products: Vec<String> = self.products().map(product).collect();
        format!("{outputs} outputs by {} rows to a cube; {}", self.rows, products.join(", "))
    }

    fn language(&self, target: Target) -> Language {
        if target.language == Language::Wgsl && self.uses(Engine::Simdgroup) { Language::Msl } else { target.language }
    }

    fn define(&self, definition: &mut Definition) {
        let table = Table::declare(definition);
        let pieces = definition.sequence(&self.pieces, Piece::declare);
        let cubes = self.pieces.iter().map(|piece| self.cubes_of(piece)).collect();
        let turns = if self.uses(Engine::Simdgroup) { 1 } else { 2 };
        let splits = self.products().map(|product| product.engine.most_splits()).max().unwrap_or(1);
        products::expand(
            definition.scope(),
            table,
            pieces,
            Grid { cubes, axis: self.axis, rows: self.rows, turns, splits },
        );
    }
}

#[derive(Clone)]
struct Grid {
    /// For each piece.
    cubes: Vec<usize>,
    axis: Rows,
    rows: usize,
    turns: usize,
    splits: usize,
}

#[cube]
fn products(table: &Table, pieces: &mut Sequence<Piece>, #[comptime] grid: Grid) {
    let (rows, first_row) = (table.rows(grid.axis), CUBE_POS_X as usize * grid.rows);
    if first_row >= rows {
        terminate!();
    }
    let (cube, one) = (CUBE_POS_Y as usize, table.one());
    let work = Workspace::new(grid.turns);
    let mut board = SharedMemory::<f32>::new(comptime![grid.splits * grid.rows * TILE]);
    #[unroll]
    for index in 0..pieces.len() {
        let first = comptime![grid.cubes[..index].iter().sum::<usize>()];
        if cube - first < comptime![grid.cubes[index]] {
            if comptime![grid.rows == many::ROWS] {
                many::block(pieces.index_mut(index), cube - first, first_row, rows - 1, one, &work);
            } else {
                few::tile(pieces.index_mut(index), cube - first, first_row, rows - 1, one, &mut board, grid.rows);
            }
        }
    }
}
