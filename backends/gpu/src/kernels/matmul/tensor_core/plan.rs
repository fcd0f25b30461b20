//! How one matmul runs on tensor cores: its arithmetic, and its splits of K.

use std::fmt;

use tensorweld_driver::{Card, Pipeline};

use super::arithmetic::Arithmetic;
use super::packed::PackedLayout;
use crate::weights::layout::{LINE_BYTES, Layout};

/// The GEMV has a warp for each split of each weight tile, and a multiprocessor should have about this many warps.
const WARPS_PER_MULTIPROCESSOR: usize = 8;
const MAX_SPLITS: usize = 4;
/// The most K blocks in a *run*, which is what one asynchronous copy brings of a weight tile.
const MAX_RUN: usize = 4;

/// A card, with the instructions that its matmuls use.
#[derive(Debug, Clone, Copy)]
pub(crate) struct TensorCores {
    pub card: Card,
    pub pipeline: Pipeline,
}

/// One matmul on tensor cores.
#[derive(Debug, Clone, Copy)]
pub(crate) struct MatmulPlan {
    pub layout: Layout,
    pub arithmetic: Arithmetic,
    /// The K blocks of every split but the last.
    pub(super) split_k_blocks: usize,
}

impl MatmulPlan {
    /// Splits K only as far as is needed to fill the card. `tiles` counts the weight tiles of all the matrices that one
    /// row meets.
    pub fn new(layout: Layout, arithmetic: Arithmetic, tiles: usize, card: Card) -> Self {
        let wanted = (WARPS_PER_MULTIPROCESSOR * card.multiprocessors) as f64 / tiles as f64;
        let splits = (wanted.log2().round().exp2() as usize).clamp(1, MAX_SPLITS);
        let longest_run = MAX_RUN.min(1 << layout.k_blocks().trailing_zeros());
        Self { layout, arithmetic, split_k_blocks: layout.k_blocks().div_ceil(splits).next_multiple_of(longest_run) }
    }

    /// The layout in which the matmul takes its activations.
    pub fn packed(self) -> PackedLayout {
        PackedLayout { arithmetic: self.arithmetic, width: self.layout.inputs }
    }

    /// The number of splits of K.
    pub(super) fn splits(self) -> usize {
        self.layout.k_blocks().div_ceil(self.split_k_blocks)
    }

    /// The possible lengths of a run: the numbers of K blocks that divide every split, longest first. The last is 1.
    pub(super) fn runs(self) -> impl Iterator<Item = usize> {
        (0..=MAX_RUN.ilog2().min(self.layout.k_blocks().trailing_zeros())).rev().map(|power| 1 << power)
    }

    /// The bytes that are copied of a weight tile for a run of `run` K blocks.
    pub(super) fn run_bytes(self, run: usize) -> usize {
        LINE_BYTES * self.layout.lines().run(run)
    }
}

impl fmt::Display for MatmulPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} by {} in {} splits", self.layout.format, self.arithmetic, self.splits())
    }
}
