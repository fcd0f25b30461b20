//! The second kernel of sampling: a cube for each row turns the summaries of its blocks into a token.

use cubecl::prelude::*;
use tensorweld_driver::Access;
use tensorweld_graph::Reduction;

use super::noise::noise;
use super::params::{MAX_LOGIT, NO_TOKEN, RowParams};
use super::select::{ALL_DIGITS, CandidateList, Cutoff, Selector};
use super::summarise::BLOCK_LOGITS;
use crate::definition::{Definition, Kernel, Quad, UNITS};
use crate::kernels::subwarp::SubWarps;

/// A value below every score with its noise, and below every negated id.
const LOWEST: f32 = -1e30;
/// More than rounding can move a score by.
const ROUNDING_MARGIN: f32 = 1e-3;

/// Writes each row's token, or [`NO_TOKEN`]. Its buffers are the packed parameters, the penalised logits, the
/// summaries, the candidates and the tokens.
#[derive(Debug)]
pub(super) struct ChooseToken {
    pub vocabulary: usize,
}

impl Kernel for ChooseToken {
    fn name(&self) -> &'static str {
        "sample_choose"
    }

    fn describe(&self) -> String {
        "top-k, top-p, min-p and noise, over the blocks that matter".to_owned()
    }

    fn define(&self, definition: &mut Definition) {
        let packed_params = definition.buffer(Access::Constant);
        let penalised = definition.buffer(Access::Read);
        let summaries = definition.buffer(Access::Read);
        let candidates = definition.buffer(Access::Write);
        let tokens = definition.buffer(Access::Write);
        let blocks = self.vocabulary.div_ceil(BLOCK_LOGITS);
        let plane = definition.target.plane;
        choose_token::expand(
            definition.scope(),
            packed_params,
            penalised,
            summaries,
            candidates,
            tokens,
            blocks,
            plane,
        );
    }
}

/// What the summaries tell of a whole row.
#[derive(CubeType, Clone, Copy)]
pub(super) struct RowStats {
    /// The index of the row's first summary.
    pub first_block: usize,
    pub max_logit: f32,
    /// The sum of all probabilities, relative to the likeliest token's.
    pub mass: f32,
    /// The highest score plus noise, whether or not its token is kept.
    best_noisy: f32,
}

#[cube]
fn choose_token(
    packed_params: &Array<u32>,
    penalised: &Array<Quad<f32>>,
    summaries: &Array<Quad<f32>>,
    candidates: &mut Array<u32>,
    tokens: &mut Array<u32>,
    #[comptime] blocks: usize,
    #[comptime] plane: usize,
) {
    let params = RowParams::read(packed_params);
    let subwarps = SubWarps::new(plane);
    let row = RowStats::new(&params, &subwarps, summaries, blocks);
    let has_top_k = params.top_k > 0;
    let has_top_p = params.top_p < 1.0;
    let selector = Selector::new(params, select(has_top_k, row.mass.min(f32::cast_from(params.top_k)), row.mass));

    let max_gap = find_max_gap(&params, &row, &selector, summaries, candidates, blocks);
    let list = gather(&params, &row, max_gap, penalised, summaries, candidates, blocks);

    let top_k = selector.cut(candidates, list, Cutoff::at_gap(max_gap), false, params.top_k, digits_if(has_top_k));
    let mut mass = row.mass * selector.fixed_point_one;
    if has_top_k && has_top_p {
        mass = f32::cast_from(selector.mass(candidates, list, top_k));
    }
    let kept = selector.cut(candidates, list, top_k, true, top_p_weight(mass, params.top_p), digits_if(has_top_p));

    let token = argmax(&params, &subwarps, candidates, list, kept);
    if UNIT_POS_X == 0 {
        tokens[params.row] = select(row.max_logit.abs() <= MAX_LOGIT, token, NO_TOKEN);
    }
}

#[cube]
impl RowStats {
    /// Reduces the row's summaries. Each unit sums every 256th block in ascending order, and the units' sums are added
    /// as a tree.
    pub fn new(
        params: &RowParams,
        subwarps: &SubWarps,
        summaries: &Array<Quad<f32>>,
        #[comptime] blocks: usize,
    ) -> RowStats {
        let first_block = CUBE_POS_X as usize * blocks;
        let mut unit_max = f32::new(comptime![-2.0 * MAX_LOGIT]);
        for block in range_stepped(UNIT_POS_X as usize, blocks, UNITS) {
            unit_max = unit_max.max(summaries[first_block + block][0]);
        }
        let max_logit = subwarps.reduce(unit_max, UNITS, Reduction::Max);
        let mut mass = 0.0f32;
        let mut best_noisy = f32::new(LOWEST);
        for block in range_stepped(UNIT_POS_X as usize, blocks, UNITS) {
            let summary = summaries[first_block + block];
            let score = params.score(max_logit - summary[0]);
            mass = fma(score.exp(), summary[1], mass);
            best_noisy = best_noisy.max(score + summary[2]);
        }
        RowStats {
            first_block,
            max_logit,
            mass: subwarps.reduce(mass, UNITS, Reduction::Sum),
            best_noisy: subwarps.reduce(best_noisy, UNITS, Reduction::Max),
        }
    }

    /// The bits of a logit's gap below the maximum. A zero has no sign.
    fn gap(&self, logit: f32) -> u32 {
        u32::reinterpret(self.max_logit - logit) & 0x7fff_ffffu32
    }

    /// The row's list of `length` candidates, which has space for every token.
    fn list(&self, length: usize) -> CandidateList {
        CandidateList { start: 2 * BLOCK_LOGITS * self.first_block, length }
    }
}

/// The bits of a gap beyond which no token can affect the result.
#[cube]
pub(super) fn find_max_gap(
    params: &RowParams,
    row: &RowStats,
    selector: &Selector,
    summaries: &Array<Quad<f32>>,
    candidates: &mut Array<u32>,
    #[comptime] blocks: usize,
) -> u32 {
    let has_top_k = params.top_k > 0;
    let has_top_p = params.top_p < 1.0;
    // After top-k, top-p needs the mass of tokens that min-p will drop. Without top-k, the summaries hold it.
    let mut max_gap = select(has_top_k && has_top_p, params.negligible_gap, params.min_p_gap);
    if has_top_p && !has_top_k {
        // Tokens below this score hold less than 1 − p between them, however many they are.
        let negligible = (row.mass * (1.0 - params.top_p) / comptime![(blocks * BLOCK_LOGITS) as f32]).ln().min(0.0);
        max_gap = max_gap.min((ROUNDING_MARGIN - negligible) / params.inverse_temperature);
    }

    // Where the blocks' highest logits alone reach k tokens or p of the mass, all logits do.
    let list = row.list(blocks.runtime());
    for block in range_stepped(UNIT_POS_X as usize, blocks, UNITS) {
        candidates[list.start + 2 * block] = row.gap(summaries[row.first_block + block][0]);
        candidates[list.start + 2 * block + 1] = block as u32;
    }
    sync_storage();
    let needed = select(has_top_k, params.top_k, top_p_weight(row.mass * selector.fixed_point_one, params.top_p));
    let digits = select(has_top_k || has_top_p, 2u32, 0u32);
    selector.cut(candidates, list, Cutoff::at_gap(u32::reinterpret(max_gap)), !has_top_k, needed, digits).gap
}

/// Lists the tokens whose gaps are at most `max_gap`, in any order.
#[cube]
pub(super) fn gather(
    params: &RowParams,
    row: &RowStats,
    max_gap: u32,
    penalised: &Array<Quad<f32>>,
    summaries: &Array<Quad<f32>>,
    candidates: &mut Array<u32>,
    #[comptime] blocks: usize,
) -> CandidateList {
    let unit = UNIT_POS_X as usize;
    let start = row.list(0).start;
    let mut live = SharedMemory::<u32>::new(blocks);
    // The number of live blocks, and that of candidates.
    let counts = SharedMemory::<Atomic<u32>>::new(2usize);
    if unit < 2 {
        counts[unit].store(0);
    }
    sync_cube();

    // If nothing is filtered, the summaries already show which block holds the winner.
    let unfiltered = params.top_k == 0 && params.top_p >= 1.0 && params.min_p_gap >= params.negligible_gap;
    let threshold = select(unfiltered, row.best_noisy - ROUNDING_MARGIN, LOWEST);
    for block in range_stepped(unit, blocks, UNITS) {
        let summary = summaries[row.first_block + block];
        if row.gap(summary[0]) <= max_gap && params.score(row.max_logit - summary[0]) + summary[2] >= threshold {
            let position = counts[0].fetch_add(1) as usize;
            live[position] = block as u32;
        }
    }
    sync_cube();
    sync_storage();

    let quads = comptime![BLOCK_LOGITS / 4];
    for index in range_stepped(unit, counts[0].load() as usize * quads, UNITS) {
        let quad = live[index / quads] as usize * quads + index % quads;
        let logits = penalised[row.first_block * quads + quad];
        #[unroll]
        for lane in 0..4usize {
            let gap = row.gap(logits[lane]);
            if gap <= max_gap {
                let position = start + 2 * counts[1].fetch_add(1) as usize;
                candidates[position] = gap;
                candidates[position + 1] = (4 * quad + lane) as u32;
            }
        }
    }
    sync_cube();
    sync_storage();
    row.list(counts[1].load() as usize)
}

/// The Gumbel-max choice: the lowest id with the highest score plus noise, among the candidates that `kept` and min-p
/// keep.
#[cube]
fn argmax(params: &RowParams, subwarps: &SubWarps, candidates: &Array<u32>, list: CandidateList, kept: Cutoff) -> u32 {
    let mut best = f32::new(LOWEST);
    let mut best_id = 0u32;
    for index in range_stepped(UNIT_POS_X as usize, list.length, UNITS) {
        let gap = candidates[list.start + 2 * index];
        let id = candidates[list.start + 2 * index + 1];
        if kept.keeps(gap, id) && gap <= u32::reinterpret(params.min_p_gap) {
            let noisy = params.score(f32::reinterpret(gap)) + noise(params, id);
            if noisy > best || (noisy == best && id < best_id) {
                best = noisy;
                best_id = id;
            }
        }
    }
    let max_logit = subwarps.reduce(best, UNITS, Reduction::Max);
    // A grid has fewer than 2²⁴ units, so ids are exact as floats.
    u32::cast_from(-subwarps.reduce(select(best == max_logit, -f32::cast_from(best_id), LOWEST), UNITS, Reduction::Max))
}

/// The fixed-point weight that top-p keeps of `mass`, which takes in at least one token.
#[cube]
fn top_p_weight(mass: f32, top_p: f32) -> u32 {
    u32::cast_from((mass * top_p).ceil().max(1.0))
}

/// The digits of a radix select: all if its filter is on, and otherwise none.
#[cube]
fn digits_if(filtered: bool) -> u32 {
    select(filtered, ALL_DIGITS, 0u32)
}
