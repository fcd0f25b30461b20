//! Chooses the size of the GEMM's patches for a launch, a number of rows and a card. No choice changes a bit.
//!
//! Every tiling that fits the card's registers and shared memory is timed by a model, whose constants were fitted to
//! trials on an H100. Whole waves matter most: 160 patches on 132 multiprocessors take as long as 264.

use std::ops::RangeInclusive;

use tensorweld_driver::{Card, Pipeline};

use super::packed::CORE_ROWS;
use super::sort::RowOrder;
use super::{Arithmetic, Matmul, Piece};
use crate::lowering::MAX_COUNTERS;
use crate::weights::layout::LINE_BYTES;
use crate::weights::scheme::Packing;

/// The rows of a patch, each with the warpgroups that it may have.
const PATCHES: [(usize, RangeInclusive<usize>); 7] =
    [(8, 1..=5), (16, 1..=5), (32, 1..=5), (64, 1..=3), (96, 2..=2), (128, 2..=2), (176, 2..=2)];
/// As in `gemm.cuh`.
const BARRIER_BYTES: usize = 256;
const MAX_STAGES: usize = 16;
/// A stage has several spans only if it stays within this, and the ring still has four.
const MAX_LONG_STAGE_BYTES: usize = 56 << 10;
/// The registers that a lane needs besides its sums and operands.
const SPARE_REGISTERS: usize = 36;
/// Each of a multiprocessor's four schedulers has this many for one lane of each of its warps.
const SCHEDULER_REGISTERS: usize = 512;

/// The size of a patch, and the ring that feeds it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Tiling {
    pub rows: usize,
    /// Each takes four tiles.
    pub warpgroups: usize,
    /// Whether one block runs all the parts of a piece. Otherwise they run side by side.
    pub in_turn: bool,
    /// Whether totals wait for later parts in shared memory. Otherwise they stay in registers.
    pub keeps_in_shared: bool,
    pub pipeline: Pipeline,
    /// The shared memory that it may use.
    room: usize,
}

/// What a tiling is chosen for.
#[derive(Clone, Copy)]
pub(super) struct Workload<'a> {
    pub pieces: &'a [Piece],
    pub order: RowOrder,
    /// The most rows in a step.
    pub rows: usize,
    pub card: Card,
}

impl Tiling {
    /// The quickest that fits, if any does.
    pub fn choose(work: Workload<'_>, pipeline: Pipeline) -> Option<Self> {
        let mut candidates = Vec::new();
        for (rows, allowed) in PATCHES {
            for warpgroups in allowed {
                for (in_turn, keeps_in_shared) in [(true, false), (true, true), (false, false)] {
                    let room = work.card.shared_bytes;
                    candidates.push(Self { rows, warpgroups, in_turn, keeps_in_shared, pipeline, room });
                }
            }
        }
        // A plan also serves steps with fewer rows than its bound.
        let time =
            |tiling: Self| tiling.nanoseconds(work, work.rows) + tiling.nanoseconds(work, work.rows.div_ceil(3)) / 4.0;
        let timed = candidates.into_iter().filter(|tiling| tiling.fits(work)).map(|tiling| (tiling, time(tiling)));
        timed.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(tiling, _)| tiling)
    }

    /// The registers of a lane that multiplies, if the copying warp's warpgroup gives up all but 40 of its own.
    pub fn traded_registers(self) -> Option<usize> {
        let trades = self.pipeline == Pipeline::Warpgroup && matches!(self.warpgroups, 2 | 3);
        trades.then(|| (SCHEDULER_REGISTERS - 40) / self.warpgroups / 8 * 8)
    }

    pub fn units(self) -> usize {
        128 * self.warpgroups + if self.traded_registers().is_some() { 128 } else { 32 }
    }

    /// The spans of a product that one stage has.
    pub fn run(self, piece: &Piece, product: Matmul) -> usize {
        let is_short = |run: &usize| self.bytes_of(piece, product, *run) <= MAX_LONG_STAGE_BYTES.min(self.room / 4);
        // A codebook's lookups take the registers that a second span would need beside many sums.
        let max_rows = if matches!(product.layout.scheme().packing, Packing::Points { .. }) { 32 } else { 64 };
        product.runs().find(|run| self.rows <= max_rows && is_short(run)).unwrap_or(1)
    }

    fn bytes_of(self, piece: &Piece, product: Matmul, run: usize) -> usize {
        let activations = run * self.rows / CORE_ROWS * product.packed().chunk_bytes();
        activations + piece.tiles.len().min(4 * self.warpgroups) * product.run_bytes(run)
    }

    pub fn layer_bytes(self, pieces: &[Piece]) -> usize {
        let sizes =
            each_product(pieces).map(|(piece, product)| self.bytes_of(piece, product, self.run(piece, product)));
        sizes.fold(0, usize::max).next_multiple_of(128)
    }

    pub fn stages(self, pieces: &[Piece]) -> usize {
        (self.room.saturating_sub(BARRIER_BYTES + self.kept_bytes(pieces)) / self.layer_bytes(pieces)).min(MAX_STAGES)
    }

    pub fn shared_bytes(self, pieces: &[Piece]) -> usize {
        BARRIER_BYTES + self.stages(pieces) * self.layer_bytes(pieces) + self.kept_bytes(pieces)
    }

    /// The sets of totals that wait in a block while it sums one product of a piece.
    fn kept_sets(self, piece: &Piece, index: usize) -> usize {
        if self.in_turn { index + usize::from(piece.matmuls[index].splits() > 1) } else { 0 }
    }

    fn kept_bytes(self, pieces: &[Piece]) -> usize {
        let sets = pieces.iter().map(|piece| self.kept_sets(piece, piece.matmuls.len() - 1)).fold(0, usize::max);
        if self.keeps_in_shared { sets * 4 * 64 * self.warpgroups * self.rows } else { 0 }
    }

    fn fits(self, work: Workload<'_>) -> bool {
        let registers = self.traded_registers().unwrap_or(SCHEDULER_REGISTERS / (self.warpgroups + 1) / 8 * 8);
        let has_registers = |piece: &Piece| (0..piece.matmuls.len()).all(|it| self.registers(piece, it) <= registers);
        let tiles: usize = work.pieces.iter().map(|piece| piece.tiles.len()).sum();
        let can_meet = !work.order.is_routed && tiles * work.order.max_blocks(work.rows, self.rows) <= MAX_COUNTERS;
        self.stages(work.pieces) >= 2 && work.pieces.iter().all(has_registers) && (self.in_turn || can_meet)
    }

    /// About what a lane needs while it sums one product of a piece.
    fn registers(self, piece: &Piece, index: usize) -> usize {
        let product = piece.matmuls[index];
        let sums = self.rows / 2;
        let kept = if self.keeps_in_shared { 0 } else { sums * self.kept_sets(piece, index) };
        let words = product.layout.unit_words().min(48);
        let working = match product.arithmetic {
            // ptxas gives two spans' operands registers of their own, and unpacks ahead.
            Arithmetic::Halves => 32 * self.run(piece, product).min(2) + words + 12,
            arithmetic => (sums + 16 + 256 / arithmetic.group()) * if self.rows <= 16 { 2 } else { 1 },
        };
        sums + kept + working + SPARE_REGISTERS
    }

    /// The patches of a piece, for each block of rows.
    pub fn columns(self, piece: &Piece) -> usize {
        piece.tiles.len().div_ceil(4 * self.warpgroups) * if self.in_turn { 1 } else { piece.parts() }
    }

    /// The modelled time of a step of `rows`.
    fn nanoseconds(self, work: Workload<'_>, rows: usize) -> f64 {
        let blocks = self.expected_blocks(work.order, rows);
        let mut total = 0.0;
        let mut longest = 0.0f64;
        let mut patches = 0.0;
        for piece in work.pieces {
            let time = self.patch_nanoseconds(work.pieces, piece);
            let count = blocks * self.columns(piece) as f64;
            total += count * time;
            patches += count;
            longest = longest.max(time);
        }
        let waves = (patches / work.card.multiprocessors as f64).ceil();
        longest + (waves - 1.0) * total / patches
    }

    fn expected_blocks(self, order: RowOrder, rows: usize) -> f64 {
        if !order.is_routed {
            return order.max_blocks(rows, self.rows) as f64;
        }
        // Routers are uneven, so an expert's rows are taken to be spread geometrically about their mean.
        let mean = (rows * order.slots) as f64 / order.matrices as f64;
        let another = mean / (1.0 + mean);
        order.matrices as f64 * another / (1.0 - another.powi(self.rows as i32))
    }

    fn patch_nanoseconds(self, pieces: &[Piece], piece: &Piece) -> f64 {
        let rows = self.rows as f64;
        // Warpgroups hide each other's unpacking. A ring of two leaves the tensor cores idle while it is filled.
        let warpgroups = 0.8 * self.warpgroups as f64 + 0.6;
        let stalls = if self.stages(pieces) == 2 { 1.4 } else { 1.0 };
        let span = |product: Matmul| {
            let computing = match product.arithmetic {
                Arithmetic::Halves => 200.0 + 1.8 * rows,
                arithmetic => 70.0 + 2.4 * rows * (64.0 / arithmetic.group() as f64).max(1.0),
            };
            // A multiprocessor reads about 40 bytes of weights in a nanosecond.
            let bytes = piece.tiles.len().min(4 * self.warpgroups) * LINE_BYTES * product.layout.lines().record();
            stalls * (warpgroups * computing).max(bytes as f64 / 40.0)
        };
        let ending = 500.0 + 5.0 * rows * warpgroups;
        if self.in_turn || piece.parts() == 1 {
            ending + piece.matmuls.iter().map(|&it| span(it) * it.layout.spans() as f64).sum::<f64>()
        } else {
            let meeting = 1500.0 + 12.0 * rows * warpgroups;
            ending + meeting + piece.matmuls.iter().map(|&it| span(it) * it.split_spans as f64).fold(0.0, f64::max)
        }
    }
}

fn each_product(pieces: &[Piece]) -> impl Iterator<Item = (&Piece, Matmul)> {
    pieces.iter().flat_map(|piece| piece.matmuls.iter().map(move |&product| (piece, product)))
}
