//! Folds the softmaxes of pages into one.

use cubecl::prelude::*;
use tensorweld_devices::Access;
use tensorweld_graph::{PAGE_TOKENS, Rows};

use super::Tiling;
use crate::definition::{Definition, Kernel, Quad, UNITS};
use crate::kernels::table::Table;

/// Below every score, and finite, since some drivers assume that all values are.
pub(super) const NO_SCORE: f32 = -1e30;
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

/// How many keys a token attends to.
#[cube]
pub(super) fn keys_seen(table: &Table, row: usize, #[comptime] tiling: Tiling) -> usize {
    (table.position(row) + 1).min(comptime![tiling.attention.listed.unwrap_or(i32::MAX as usize)])
}

/// Partial results are `[row, head, page]`, with room for the pages of the step's longest sequence.
#[cube]
pub(super) fn first_partial(table: &Table, query: usize, page: usize, #[comptime] tiling: Tiling) -> usize {
    (query * table.longest().min(comptime![tiling.attention.most_pages()]) + page) * comptime![tiling.partial_quads()]
}

/// Stores one quad of the result for the step's query of this index.
#[cube]
pub(super) fn store_quad(y: &mut Array<f32>, query: usize, quad: usize, softmax: Softmax, #[comptime] tiling: Tiling) {
    let (width, result) = (comptime![tiling.attention.value_width], softmax.sums * Quad::new(1.0 / softmax.mass));
    #[unroll]
    for lane in 0..4usize {
        if 4 * quad + lane < width {
            y[query * width + 4 * quad + lane] = result[lane];
        }
    }
}

/// Finishes split attention. Its buffers are the table, the scratch and the result.
#[derive(Debug)]
pub(crate) struct Combine(Tiling);

impl Combine {
    pub fn new(tiling: Tiling) -> Self {
        Self(Tiling { cube_heads: 1, cube_tokens: 1, ..tiling })
    }

    /// For each token.
    pub fn cubes(&self) -> usize {
        (self.0.attention.heads * self.0.value_quads()).div_ceil(UNITS)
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
        let (partials, y) = (definition.buffer(Access::Read), definition.buffer(Access::Write));
        combine::expand(definition.scope(), table, partials, y, self.0);
    }
}

#[cube]
fn combine(table: &Table, partials: &Array<Quad<f32>>, y: &mut Array<f32>, #[comptime] tiling: Tiling) {
    let (row, unit) = (table.own_row(comptime![Rows::Tokens]), CUBE_POS_Y as usize * UNITS + UNIT_POS_X as usize);
    let quads = comptime![tiling.value_quads()];
    if unit / quads >= tiling.attention.heads {
        terminate!();
    }
    let (query, pages) =
        (row * tiling.attention.heads + unit / quads, (keys_seen(table, row, tiling) - 1) / PAGE_TOKENS + 1);
    let (mut peak, mut mass, mut sums) = (NO_SCORE.runtime(), 0.0f32.runtime(), Quad::new(0.0f32));
    for first in range_stepped(0usize, pages, IN_FLIGHT) {
        let mut loaded = Sequence::<Softmax>::new();
        #[unroll]
        for nth in 0..IN_FLIGHT {
            let at = first_partial(table, query, (first + nth).min(pages - 1), tiling);
            let trailer = partials[at + quads];
            loaded.push(Softmax { peak: trailer[0], mass: trailer[1], sums: partials[at + unit % quads] });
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
    store_quad(y, query, unit % quads, Softmax { peak, mass, sums }, tiling);
}
