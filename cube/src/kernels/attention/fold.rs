//! Folds the softmaxes of pages into one.

use cubecl::prelude::*;
use tensorweld_devices::Access;
use tensorweld_graph::{PAGE_TOKENS, Rows};

use super::Tiling;
use super::cache::rows_added;
use crate::definition::{Definition, Kernel, Quad, UNITS};
use crate::kernels::quads::quad;
use crate::kernels::table::Table;

/// Below every score.
pub(super) const NO_SCORE: f32 = tensorweld_ops::Attend::NO_SCORE;
/// The pages that a unit requests before it folds any.
const IN_FLIGHT: usize = 8;

/// One query's attention to some tokens, before it is normalised.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Softmax {
    /// The highest score.
    pub peak: f32,
    /// The sum of `exp(score − peak)`.
    pub mass: f32,
    /// One quad of the values, summed with those weights.
    pub sums: Quad<f32>,
}

#[cube]
impl Softmax {
    pub fn fold(&self, later: Softmax) -> Softmax {
        let peak = self.peak.max(later.peak);
        let (old, new) = ((self.peak - peak).exp(), (later.peak - peak).exp());
        let sums = fma(later.sums, Quad::new(new), self.sums * Quad::new(old));
        Softmax { peak, mass: fma(later.mass, new, self.mass * old), sums }
    }
}

/// Where a token's keys end, among the rows of its sequence or of its list.
#[cube]
pub(super) fn keys_seen(table: &Table, row: usize, #[comptime] tiling: Tiling) -> usize {
    let (rows, listed) = (rows_added(table, row, tiling.attention.page), comptime![tiling.attention.listed]);
    let run = comptime![tiling.attention.run()];
    if comptime![listed.is_some()] { (rows / run).min(comptime![listed.unwrap()]) * run + rows % run } else { rows }
}

/// How many it sees beyond those.
#[cube]
pub(super) fn keys_ahead(table: &Table, row: usize, #[comptime] tiling: Tiling) -> usize {
    if comptime![tiling.attention.settings.sees_ahead] { table.remaining(row) - 1 } else { 0usize.runtime() }
}

/// Where they start, if they end at `keys`.
#[cube]
pub(super) fn first_seen(keys: usize, #[comptime] tiling: Tiling) -> usize {
    let (mut first, window) = (0usize.runtime(), comptime![tiling.attention.window()]);
    if comptime![tiling.attention.settings.skips_first] {
        first = select(keys > 1, 1usize, 0usize);
    }
    if comptime![window.is_some()] {
        first = first.max(keys - keys.min(comptime![window.unwrap()]));
    }
    first
}

/// The first page of those keys, and the one after their last.
#[cube]
pub(super) fn pages_seen(keys: usize, ahead: usize, #[comptime] tiling: Tiling) -> (usize, usize) {
    (first_seen(keys, tiling) / PAGE_TOKENS, (keys + ahead + comptime![PAGE_TOKENS - 1]) / PAGE_TOKENS)
}

/// Partial results are `[row, head, page]`, with room for the pages of the step's longest sequence. A window's are a ring.
#[cube]
pub(super) fn first_partial(table: &Table, query: usize, page: usize, #[comptime] tiling: Tiling) -> usize {
    let (most, block) = (comptime![tiling.attention.most_pages()], comptime![tiling.attention.page.extent.block()]);
    let room = ((table.longest() + comptime![block - 1]) / block).min(most);
    let nth = if comptime![tiling.attention.window().is_some()] { page % most } else { page };
    (query * room + nth) * comptime![tiling.partial_quads()]
}

/// Stores one quad of the result for the step's query of this index, and with the first, any trailer.
#[cube]
#[allow(clippy::collapsible_if, reason = "the outer one is settled at compile time")]
pub(super) fn store_quad(y: &mut Array<f32>, query: usize, nth: usize, softmax: Softmax, #[comptime] tiling: Tiling) {
    let (width, trailer) = (comptime![tiling.attention.value_width], comptime![tiling.attention.settings.trailer()]);
    // The mass is at least one, unless nothing was seen.
    let (first, result) = (query * comptime![width + trailer], softmax.sums * Quad::new(1.0 / softmax.mass.max(0.5)));
    #[unroll]
    for lane in 0..4usize {
        if 4 * nth + lane < width {
            y[first + 4 * nth + lane] = result[lane];
        }
    }
    if comptime![trailer > 0] {
        if nth == 0 {
            let numbers = quad::<f32>(softmax.peak, softmax.mass, 0.0f32, 0.0f32);
            #[unroll]
            for lane in 0..trailer {
                y[first + comptime![width + lane]] = numbers[lane];
            }
        }
    }
}

/// How an attention leaves its partial results in scratch.
#[derive(Debug, Clone, Copy)]
pub(crate) struct SplitKv(Tiling);

impl SplitKv {
    pub fn new(tiling: Tiling) -> Self {
        Self(Tiling { cube_heads: 1, cube_tokens: 1, ..tiling })
    }
}

/// The partial results of split-KV attention, for a kernel that combines them. Its one buffer is the scratch.
#[derive(CubeType)]
pub(crate) struct Partials {
    quads: Array<Quad<f32>>,
    #[cube(comptime)]
    tiling: Tiling,
}

impl Partials {
    pub fn declare(definition: &mut Definition, split: SplitKv) -> PartialsExpand {
        PartialsExpand { quads: definition.buffer(Access::Read), tiling: split.0 }
    }
}

#[cube]
impl Partials {
    /// The `nth` quad of the result for one head of a token. The quad after those of the values is the trailer.
    pub fn result_quad(&self, table: &Table, row: usize, head: usize, nth: usize) -> Quad<f32> {
        let quads = comptime![self.tiling.value_quads()];
        let softmax = self.combine(table, row, head, nth.min(quads - 1));
        let values = softmax.sums * Quad::new(1.0 / softmax.mass.max(0.5));
        select(nth < quads, values, quad::<f32>(softmax.peak, softmax.mass, 0.0f32, 0.0f32))
    }

    fn combine(&self, table: &Table, row: usize, head: usize, own: usize) -> Softmax {
        let tiling = comptime![self.tiling];
        let quads = comptime![tiling.value_quads()];
        let query = row * tiling.attention.heads + head;
        let (start, pages) = pages_seen(keys_seen(table, row, tiling), keys_ahead(table, row, tiling), tiling);
        let (mut peak, mut mass, mut sums) = (NO_SCORE.runtime(), 0.0f32.runtime(), Quad::new(0.0f32));
        for first in range_stepped(start, pages, IN_FLIGHT) {
            let mut loaded = Sequence::<Softmax>::new();
            #[unroll]
            for nth in 0..IN_FLIGHT {
                let at = first_partial(table, query, (first + nth).min(pages - 1), tiling);
                let trailer = self.quads[at + quads];
                loaded.push(Softmax { peak: trailer[0], mass: trailer[1], sums: self.quads[at + own] });
            }
            #[unroll]
            for nth in 0..IN_FLIGHT {
                if first + nth < pages {
                    let folded = Softmax { peak, mass, sums }.fold(loaded[nth]);
                    peak = folded.peak;
                    mass = folded.mass;
                    sums = folded.sums;
                }
            }
        }
        Softmax { peak, mass, sums }
    }
}

/// Finishes split attention. Its buffers are the table, the scratch and the result.
#[derive(Debug)]
pub(crate) struct Combine(pub SplitKv);

impl Combine {
    /// For each token.
    pub fn cubes(&self) -> usize {
        (self.0.0.attention.heads * self.0.0.value_quads()).div_ceil(UNITS)
    }
}

impl Kernel for Combine {
    fn name(&self) -> &'static str {
        "attend_combine"
    }

    fn describe(&self) -> String {
        "folds the pages, a quad to a unit".to_owned()
    }

    fn define(&self, definition: &mut Definition) {
        let table = Table::declare(definition);
        let (partials, y) = (Partials::declare(definition, self.0), definition.buffer(Access::Write));
        combine::expand(definition.scope(), table, partials, y, self.0.0);
    }
}

#[cube]
fn combine(table: &Table, partials: &Partials, y: &mut Array<f32>, #[comptime] tiling: Tiling) {
    let (row, unit) = (table.own_row(comptime![Rows::Tokens]), CUBE_POS_Y as usize * UNITS + UNIT_POS_X as usize);
    let quads = comptime![tiling.value_quads()];
    if unit / quads >= tiling.attention.heads {
        terminate!();
    }
    let softmax = partials.combine(table, row, unit / quads, unit % quads);
    store_quad(y, row * tiling.attention.heads + unit / quads, unit % quads, softmax, tiling);
}
