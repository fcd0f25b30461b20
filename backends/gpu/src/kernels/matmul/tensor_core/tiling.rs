//! Chooses the GEMM's output tile for a launch, a bucket and a card. No choice changes a bit of the result.
//!
//! Every tiling that fits the card's registers and shared memory is timed by a cost model, whose constants were fitted
//! to trials on an H100. Wave quantisation matters most: 160 output tiles on 132 multiprocessors take as long as 264.

use std::ops::RangeInclusive;

use tensorweld_driver::{Card, Pipeline};

use super::arithmetic::Arithmetic;
use super::plan::MatmulPlan;
use super::row_order::{CORE_ROWS, RowOrder};
use super::slice::OutputSlice;
use crate::definition::MAX_COUNTERS;
use crate::template::BARRIER_BYTES;
use crate::weights::layout::LINE_BYTES;
use crate::weights::scheme::Packing;

/// The rows that an output tile may have, each with the numbers of consumer warpgroups that suit it.
const TILE_SHAPES: [(usize, RangeInclusive<usize>); 7] =
    [(8, 1..=5), (16, 1..=5), (32, 1..=5), (64, 1..=3), (96, 2..=2), (128, 2..=2), (176, 2..=2)];
const MAX_STAGES: usize = 16;
/// A stage holds several K blocks only if it stays within this, and the ring still has four stages.
const MAX_LONG_STAGE_BYTES: usize = 56 << 10;
/// The registers that a lane needs besides its accumulators and operands.
const SPARE_REGISTERS: usize = 36;
/// Each of a multiprocessor's four schedulers has this many registers for each lane, which its warps share.
const SCHEDULER_REGISTERS: usize = 512;

/// The size of an output tile, and how its splits of K run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Tiling {
    pub rows: usize,
    /// The consumer warpgroups, each of which takes four weight tiles.
    pub warpgroups: usize,
    /// Whether one cube runs all the parts of an output tile, one after another. Otherwise several cubes run them in
    /// parallel.
    pub is_serial: bool,
    /// Whether the totals of earlier parts wait in shared memory. Otherwise they stay in registers.
    pub totals_in_shared: bool,
    pub pipeline: Pipeline,
    /// The shared memory that a cube may use.
    shared_budget: usize,
}

/// What a tiling is chosen for.
#[derive(Clone, Copy)]
pub(super) struct Workload<'a> {
    pub slices: &'a [OutputSlice],
    pub order: RowOrder,
    /// The most rows in a batch.
    pub rows: usize,
    pub card: Card,
}

impl Tiling {
    /// The quickest tiling that fits, if any does.
    pub fn choose(work: Workload<'_>, pipeline: Pipeline) -> Option<Self> {
        let mut candidates = Vec::new();
        for (rows, allowed) in TILE_SHAPES {
            for warpgroups in allowed {
                for (is_serial, totals_in_shared) in [(true, false), (true, true), (false, false)] {
                    let shared_budget = work.card.shared_bytes;
                    candidates.push(Self { rows, warpgroups, is_serial, totals_in_shared, pipeline, shared_budget });
                }
            }
        }
        // A bucket also serves batches with fewer rows than its limit.
        let time =
            |tiling: Self| tiling.nanoseconds(work, work.rows) + tiling.nanoseconds(work, work.rows.div_ceil(3)) / 4.0;
        let timed = candidates.into_iter().filter(|tiling| tiling.fits(work)).map(|tiling| (tiling, time(tiling)));
        timed.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(tiling, _)| tiling)
    }

    /// The registers of a consumer's lane, if the producer's warpgroup gives up all but 40 of its own by `setmaxnreg`.
    pub fn consumer_registers(self) -> Option<usize> {
        let reallocates = self.pipeline == Pipeline::Warpgroup && matches!(self.warpgroups, 2 | 3);
        reallocates.then(|| (SCHEDULER_REGISTERS - 40) / self.warpgroups / 8 * 8)
    }

    /// The units of a cube: the consumers, and a producer warp or a whole producer warpgroup.
    pub fn units(self) -> usize {
        128 * self.warpgroups + if self.consumer_registers().is_some() { 128 } else { 32 }
    }

    /// The K blocks of a matmul that one stage holds.
    pub fn run(self, slice: &OutputSlice, matmul: MatmulPlan) -> usize {
        let is_short =
            |run: &usize| self.run_stage_bytes(slice, matmul, *run) <= MAX_LONG_STAGE_BYTES.min(self.shared_budget / 4);
        // A codebook's lookups take the registers that a second K block would need beside many sums.
        let max_rows = if matches!(matmul.layout.scheme().packing, Packing::Points { .. }) { 32 } else { 64 };
        matmul.runs().find(|run| self.rows <= max_rows && is_short(run)).unwrap_or(1)
    }

    /// The activations and weights of a stage of `run` K blocks.
    fn run_stage_bytes(self, slice: &OutputSlice, matmul: MatmulPlan, run: usize) -> usize {
        let activations = run * self.rows / CORE_ROWS * matmul.packed().chunk_bytes();
        activations + slice.tiles.len().min(4 * self.warpgroups) * matmul.run_bytes(run)
    }

    /// The size of a stage, which must suit every matmul of the launch.
    pub fn stage_bytes(self, slices: &[OutputSlice]) -> usize {
        let sizes =
            each_matmul(slices).map(|(slice, matmul)| self.run_stage_bytes(slice, matmul, self.run(slice, matmul)));
        sizes.fold(0, usize::max).next_multiple_of(128)
    }

    /// The stages of the ring: as many as fit.
    pub fn stages(self, slices: &[OutputSlice]) -> usize {
        (self.shared_budget.saturating_sub(BARRIER_BYTES + self.waiting_bytes(slices)) / self.stage_bytes(slices))
            .min(MAX_STAGES)
    }

    pub fn shared_bytes(self, slices: &[OutputSlice]) -> usize {
        BARRIER_BYTES + self.stages(slices) * self.stage_bytes(slices) + self.waiting_bytes(slices)
    }

    /// The sets of totals that wait in a cube while it sums the matmul `index` of a slice.
    fn waiting_totals(self, slice: &OutputSlice, index: usize) -> usize {
        if self.is_serial { index + usize::from(slice.matmuls[index].splits() > 1) } else { 0 }
    }

    fn waiting_bytes(self, slices: &[OutputSlice]) -> usize {
        let sets = slices.iter().map(|slice| self.waiting_totals(slice, slice.matmuls.len() - 1)).fold(0, usize::max);
        if self.totals_in_shared { sets * 4 * 64 * self.warpgroups * self.rows } else { 0 }
    }

    /// Whether the tiling has the shared memory, the registers and the counters that it needs.
    fn fits(self, work: Workload<'_>) -> bool {
        let registers = self.consumer_registers().unwrap_or(SCHEDULER_REGISTERS / (self.warpgroups + 1) / 8 * 8);
        let has_registers =
            |slice: &OutputSlice| (0..slice.matmuls.len()).all(|index| self.registers(slice, index) <= registers);
        let tiles: usize = work.slices.iter().map(|slice| slice.tiles.len()).sum();
        let can_run_parallel =
            !work.order.is_routed && tiles * work.order.max_blocks(work.rows, self.rows) <= MAX_COUNTERS;
        self.stages(work.slices) >= 2 && work.slices.iter().all(has_registers) && (self.is_serial || can_run_parallel)
    }

    /// About how many registers a lane needs while it sums the matmul `index` of a slice.
    fn registers(self, slice: &OutputSlice, index: usize) -> usize {
        let matmul = slice.matmuls[index];
        let sums = self.rows / 2;
        let waiting = if self.totals_in_shared { 0 } else { sums * self.waiting_totals(slice, index) };
        let words = matmul.layout.unit_words().min(48);
        let working = match matmul.arithmetic {
            // ptxas gives two K blocks' operands registers of their own, and unpacks ahead.
            Arithmetic::Halves => 32 * self.run(slice, matmul).min(2) + words + 12,
            arithmetic => (sums + 16 + 256 / arithmetic.group()) * if self.rows <= 16 { 2 } else { 1 },
        };
        sums + waiting + working + SPARE_REGISTERS
    }

    /// The output tiles of a slice for each block of rows. With parallel splits, each part counts as one.
    pub fn tiles_per_row_block(self, slice: &OutputSlice) -> usize {
        slice.tiles.len().div_ceil(4 * self.warpgroups) * if self.is_serial { 1 } else { slice.parts() }
    }

    /// The modelled time of a batch of `rows`.
    fn nanoseconds(self, work: Workload<'_>, rows: usize) -> f64 {
        let blocks = self.expected_blocks(work.order, rows);
        let mut total = 0.0;
        let mut longest = 0.0f64;
        let mut output_tiles = 0.0;
        for slice in work.slices {
            let time = self.tile_nanoseconds(work.slices, slice);
            let count = blocks * self.tiles_per_row_block(slice) as f64;
            total += count * time;
            output_tiles += count;
            longest = longest.max(time);
        }
        let waves = (output_tiles / work.card.multiprocessors as f64).ceil();
        longest + (waves - 1.0) * total / output_tiles
    }

    /// The blocks of rows that a batch of `rows` is expected to make.
    fn expected_blocks(self, order: RowOrder, rows: usize) -> f64 {
        if !order.is_routed {
            return order.max_blocks(rows, self.rows) as f64;
        }
        // Routers are uneven, so an expert's rows are taken to be spread geometrically about their mean.
        let mean = (rows * order.matrices_per_row) as f64 / order.matrices as f64;
        let continue_chance = mean / (1.0 + mean);
        order.matrices as f64 * continue_chance / (1.0 - continue_chance.powi(self.rows as i32))
    }

    /// The modelled time of one output tile of `slice`.
    fn tile_nanoseconds(self, slices: &[OutputSlice], slice: &OutputSlice) -> f64 {
        let rows = self.rows as f64;
        // Warpgroups hide each other's unpacking. A ring of two leaves the tensor cores idle while it is filled.
        let warpgroups = 0.8 * self.warpgroups as f64 + 0.6;
        let stalls = if self.stages(slices) == 2 { 1.4 } else { 1.0 };
        let k_block_time = |matmul: MatmulPlan| {
            let computing = match matmul.arithmetic {
                Arithmetic::Halves => 200.0 + 1.8 * rows,
                arithmetic => 70.0 + 2.4 * rows * (64.0 / arithmetic.group() as f64).max(1.0),
            };
            // A multiprocessor reads about 40 bytes of weights in a nanosecond.
            let bytes = slice.tiles.len().min(4 * self.warpgroups) * LINE_BYTES * matmul.layout.lines().record();
            stalls * (warpgroups * computing).max(bytes as f64 / 40.0)
        };
        let epilogue = 500.0 + 5.0 * rows * warpgroups;
        if self.is_serial || slice.parts() == 1 {
            epilogue
                + slice
                    .matmuls
                    .iter()
                    .map(|&matmul| k_block_time(matmul) * matmul.layout.k_blocks() as f64)
                    .sum::<f64>()
        } else {
            let reduction = 1500.0 + 12.0 * rows * warpgroups;
            epilogue
                + reduction
                + slice
                    .matmuls
                    .iter()
                    .map(|&matmul| k_block_time(matmul) * matmul.split_k_blocks as f64)
                    .fold(0.0, f64::max)
        }
    }
}

fn each_matmul(slices: &[OutputSlice]) -> impl Iterator<Item = (&OutputSlice, MatmulPlan)> {
    slices.iter().flat_map(|slice| slice.matmuls.iter().map(move |&matmul| (slice, matmul)))
}
