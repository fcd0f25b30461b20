//! The narrow kernel: a cube for each row, which turns the summaries of its blocks into a token.

use cubecl::prelude::*;
use tensorweld_driver::Access;
use tensorweld_graph::Reduction;

use super::noise::noise;
use super::request::Request;
use super::select::{ALL_DIGITS, Cut, List, Selector};
use super::survey::LARGEST_LOGIT;
use super::{BLOCK, NO_TOKEN};
use crate::definition::{Definition, Kernel, Quad, UNITS};
use crate::kernels::team::Teams;

/// Below every noisy score, and every negated id.
const LOWEST: f32 = -1e30;
/// More than rounding can move a score.
const SLACK: f32 = 1e-3;

/// Writes each row's token, or [`NO_TOKEN`].
#[derive(Debug)]
pub(super) struct Choose {
    pub vocabulary: usize,
}

impl Kernel for Choose {
    fn name(&self) -> &'static str {
        "sample_choose"
    }

    fn describe(&self) -> String {
        "top-k, top-p, min-p and noise, over the blocks that matter".to_owned()
    }

    fn define(&self, definition: &mut Definition) {
        let requests = definition.buffer(Access::Constant);
        let (penalised, summaries) = (definition.buffer(Access::Read), definition.buffer(Access::Read));
        let (candidates, tokens) = (definition.buffer(Access::Write), definition.buffer(Access::Write));
        let (blocks, plane) = (self.vocabulary.div_ceil(BLOCK), definition.target.plane);
        choose::expand(definition.scope(), requests, penalised, summaries, candidates, tokens, blocks, plane);
    }
}

/// What the summaries tell of a whole row.
#[derive(CubeType, Clone, Copy)]
struct Row {
    first_block: usize,
    highest: f32,
    /// The sum of all probabilities, over the likeliest token's.
    mass: f32,
    /// The highest score plus noise, whether or not its token is kept.
    best_noisy: f32,
}

#[cube]
fn choose(
    requests: &Array<u32>,
    penalised: &Array<Quad<f32>>,
    summaries: &Array<Quad<f32>>,
    candidates: &mut Array<u32>,
    tokens: &mut Array<u32>,
    #[comptime] blocks: usize,
    #[comptime] plane: usize,
) {
    let (request, teams) = (Request::read(requests), Teams::new(plane));
    let row = Row::new(&request, &teams, summaries, blocks);
    let (has_k, has_p) = (request.top_k > 0, request.top_p < 1.0);
    let selector = Selector::new(request, select(has_k, row.mass.min(f32::cast_from(request.top_k)), row.mass));

    let widest = widest_gap(&request, &row, &selector, summaries, candidates, blocks);
    let list = gather(&request, &row, widest, penalised, summaries, candidates, blocks);

    let top_k = selector.cut(candidates, list, Cut::at_gap(widest), false, request.top_k, digits_if(has_k));
    let mut mass = row.mass * selector.unit_mass;
    if has_k && has_p {
        mass = f32::cast_from(selector.mass(candidates, list, top_k));
    }
    let kept = selector.cut(candidates, list, top_k, true, share(mass, request.top_p), digits_if(has_p));

    let token = winner(&request, &teams, candidates, list, kept);
    if UNIT_POS_X == 0 {
        tokens[CUBE_POS_X as usize] = select(row.highest.abs() <= LARGEST_LOGIT, token, NO_TOKEN);
    }
}

#[cube]
impl Row {
    /// Each unit sums every 256th block in ascending order, and the units' sums are folded as a tree.
    fn new(request: &Request, teams: &Teams, summaries: &Array<Quad<f32>>, #[comptime] blocks: usize) -> Row {
        let first_block = CUBE_POS_X as usize * blocks;
        let mut own_highest = f32::new(comptime![-2.0 * LARGEST_LOGIT]);
        for block in range_stepped(UNIT_POS_X as usize, blocks, UNITS) {
            own_highest = own_highest.max(summaries[first_block + block][0]);
        }
        let highest = teams.fold(own_highest, UNITS, Reduction::Max);
        let mut mass = 0.0f32;
        let mut best_noisy = f32::new(LOWEST);
        for block in range_stepped(UNIT_POS_X as usize, blocks, UNITS) {
            let summary = summaries[first_block + block];
            let score = request.score(highest - summary[0]);
            mass = fma(score.exp(), summary[1], mass);
            best_noisy = best_noisy.max(score + summary[2]);
        }
        Row {
            first_block,
            highest,
            mass: teams.fold(mass, UNITS, Reduction::Sum),
            best_noisy: teams.fold(best_noisy, UNITS, Reduction::Max),
        }
    }

    /// The bits of a logit's gap. Zero has no sign.
    fn gap(&self, logit: f32) -> u32 {
        u32::reinterpret(self.highest - logit) & 0x7fff_ffffu32
    }

    /// Its candidates have room for every token.
    fn list(&self, length: usize) -> List {
        List { start: 2 * BLOCK * self.first_block, length }
    }
}

/// The bits of a gap beyond which no token can affect the result.
#[cube]
fn widest_gap(
    request: &Request,
    row: &Row,
    selector: &Selector,
    summaries: &Array<Quad<f32>>,
    candidates: &mut Array<u32>,
    #[comptime] blocks: usize,
) -> u32 {
    let (has_k, has_p) = (request.top_k > 0, request.top_p < 1.0);
    // After top-k, top-p needs the mass of tokens that min-p will drop. Without top-k, the summaries hold it.
    let mut widest = select(has_k && has_p, request.hopeless_gap, request.min_p_gap);
    if has_p && !has_k {
        // Tokens below this score hold less than 1 − p between them, however many they are.
        let negligible = (row.mass * (1.0 - request.top_p) / comptime![(blocks * BLOCK) as f32]).ln().min(0.0);
        widest = widest.min((SLACK - negligible) / request.sharpness);
    }

    // Where the blocks' highest logits alone reach k tokens or p of the mass, all logits do.
    let list = row.list(blocks.runtime());
    for block in range_stepped(UNIT_POS_X as usize, blocks, UNITS) {
        candidates[list.start + 2 * block] = row.gap(summaries[row.first_block + block][0]);
        candidates[list.start + 2 * block + 1] = block as u32;
    }
    sync_storage();
    let needed = select(has_k, request.top_k, share(row.mass * selector.unit_mass, request.top_p));
    let digits = select(has_k || has_p, 2u32, 0u32);
    selector.cut(candidates, list, Cut::at_gap(u32::reinterpret(widest)), !has_k, needed, digits).gap
}

/// Lists the tokens whose gaps are at most `widest`, in any order.
#[cube]
fn gather(
    request: &Request,
    row: &Row,
    widest: u32,
    penalised: &Array<Quad<f32>>,
    summaries: &Array<Quad<f32>>,
    candidates: &mut Array<u32>,
    #[comptime] blocks: usize,
) -> List {
    let (unit, start) = (UNIT_POS_X as usize, row.list(0).start);
    let mut live = SharedMemory::<u32>::new(blocks);
    // Of live blocks, and of candidates.
    let counts = SharedMemory::<Atomic<u32>>::new(2usize);
    if unit < 2 {
        counts[unit].store(0);
    }
    sync_cube();

    // If nothing is filtered, the summaries already show which block holds the winner.
    let unfiltered = request.top_k == 0 && request.top_p >= 1.0 && request.min_p_gap >= request.hopeless_gap;
    let bar = select(unfiltered, row.best_noisy - SLACK, LOWEST);
    for block in range_stepped(unit, blocks, UNITS) {
        let summary = summaries[row.first_block + block];
        if row.gap(summary[0]) <= widest && request.score(row.highest - summary[0]) + summary[2] >= bar {
            let place = counts[0].fetch_add(1) as usize;
            live[place] = block as u32;
        }
    }
    sync_cube();
    sync_storage();

    let quads = comptime![BLOCK / 4];
    for at in range_stepped(unit, counts[0].load() as usize * quads, UNITS) {
        let quad = live[at / quads] as usize * quads + at % quads;
        let logits = penalised[row.first_block * quads + quad];
        #[unroll]
        for lane in 0..4usize {
            let gap = row.gap(logits[lane]);
            if gap <= widest {
                let place = start + 2 * counts[1].fetch_add(1) as usize;
                candidates[place] = gap;
                candidates[place + 1] = (4 * quad + lane) as u32;
            }
        }
    }
    sync_cube();
    sync_storage();
    row.list(counts[1].load() as usize)
}

/// The lowest id with the highest score plus noise, among those that `kept` and min-p keep.
#[cube]
fn winner(request: &Request, teams: &Teams, candidates: &Array<u32>, list: List, kept: Cut) -> u32 {
    let mut best = f32::new(LOWEST);
    let mut best_id = 0u32;
    for at in range_stepped(UNIT_POS_X as usize, list.length, UNITS) {
        let (gap, id) = (candidates[list.start + 2 * at], candidates[list.start + 2 * at + 1]);
        if kept.keeps(gap, id) && gap <= u32::reinterpret(request.min_p_gap) {
            let noisy = request.score(f32::reinterpret(gap)) + noise(request, id);
            if noisy > best || (noisy == best && id < best_id) {
                best = noisy;
                best_id = id;
            }
        }
    }
    let highest = teams.fold(best, UNITS, Reduction::Max);
    // A grid has fewer than 2²⁴ units, so ids are exact as floats.
    u32::cast_from(-teams.fold(select(best == highest, -f32::cast_from(best_id), LOWEST), UNITS, Reduction::Max))
}

/// The weight that top-p keeps, which takes in at least one token.
#[cube]
fn share(mass: f32, top_p: f32) -> u32 {
    u32::cast_from((mass * top_p).ceil().max(1.0))
}

#[cube]
fn digits_if(filtered: bool) -> u32 {
    select(filtered, ALL_DIGITS, 0u32)
}
