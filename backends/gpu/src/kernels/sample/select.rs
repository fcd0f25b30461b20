//! A list of candidates, and a weighted radix select over it by one cube.
//!
//! A candidate is two words: the bits of its gap, which order as gaps do, and its id. The lower pair is the better one.
//! Nothing here depends on the order of the list.

use cubecl::prelude::*;

use super::request::Request;
use crate::definition::UNITS;

/// The bytes of a gap and of an id, by which [`Selector::cut`] goes.
pub(super) const ALL_DIGITS: u32 = 7;
/// Weights are added up in runs of this many, and there are as many runs.
const RUN: usize = UNITS.isqrt();

/// The worst pair that is kept.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Cut {
    pub gap: u32,
    pub id: u32,
}

#[cube]
impl Cut {
    /// Keeps every gap up to this one.
    pub fn at_gap(gap: u32) -> Cut {
        Cut { gap, id: 0xffff_ffffu32.runtime() }
    }

    pub fn keeps(&self, gap: u32, id: u32) -> bool {
        gap < self.gap || (gap == self.gap && id <= self.id)
    }
}

/// The candidates of one row, within a buffer of them.
#[derive(CubeType, Clone, Copy)]
pub(super) struct List {
    /// In words.
    pub start: usize,
    pub length: usize,
}

/// Weighs candidates in fixed point. All units of the cube must make the same calls, and get the same results.
#[derive(CubeType, Clone)]
pub(super) struct Selector {
    /// One for each value of a byte. They are zero between uses.
    bins: SharedMemory<Atomic<u32>>,
    /// A weight from each unit, and then the sum of each run of those.
    board: SharedMemory<u32>,
    /// What one unit tells the others.
    verdict: SharedMemory<u32>,
    request: Request,
    /// The weight of the likeliest token, when weighing by mass: a power of two.
    pub unit_mass: f32,
}

#[cube]
impl Selector {
    /// The candidates that it weighs together may have at most `mass` times the likeliest one's probability.
    pub fn new(request: Request, mass: f32) -> Selector {
        let exponent = u32::reinterpret(mass) >> 23;
        let unit_mass = f32::reinterpret((2 * 127 + 30 - exponent) << 23);
        let bins = SharedMemory::<Atomic<u32>>::new(UNITS);
        bins[UNIT_POS_X as usize].store(0);
        sync_cube();
        Selector { bins, board: SharedMemory::new(UNITS + RUN), verdict: SharedMemory::new(2usize), request, unit_mass }
    }

    /// The mass of the candidates that `within` keeps.
    pub fn mass(&self, candidates: &Array<u32>, list: List, within: Cut) -> u32 {
        let mut verdict = self.verdict;
        let mut own = 0u32;
        for at in range_stepped(UNIT_POS_X as usize, list.length, UNITS) {
            let (gap, id) = (candidates[list.start + 2 * at], candidates[list.start + 2 * at + 1]);
            own += select(within.keeps(gap, id), self.mass_of(gap), 0u32);
        }
        let before = self.sum_before(own);
        if UNIT_POS_X as usize == UNITS - 1 {
            verdict[0] = before + own;
        }
        sync_cube();
        verdict[0]
    }

    /// Keeps the fewest best of the candidates `within` that weigh `needed`, by mass or else one each. If they all weigh
    /// less, the result is `within`. With fewer than [`ALL_DIGITS`], it may keep more.
    pub fn cut(
        &self,
        candidates: &Array<u32>,
        list: List,
        within: Cut,
        by_mass: bool,
        needed: u32,
        digits: u32,
    ) -> Cut {
        let (unit, mut verdict) = (UNIT_POS_X as usize, self.verdict);
        // The digits of the result so far, and which bits those are.
        let mut gap_found = 0u32;
        let mut gap_mask = 0u32;
        let mut id_found = 0u32;
        let mut id_mask = 0u32;
        let mut missing = needed;
        for digit in 0..digits {
            let in_gap = digit < 4;
            let shift = 8 * (select(in_gap, 3u32, 6u32) - digit);
            for at in range_stepped(UNIT_POS_X as usize, list.length, UNITS) {
                let (gap, id) = (candidates[list.start + 2 * at], candidates[list.start + 2 * at + 1]);
                if (gap & gap_mask) == gap_found && (id & id_mask) == id_found && within.keeps(gap, id) {
                    let bin = (select(in_gap, gap, id) >> shift) & 255;
                    self.bins[bin as usize].fetch_add(select(by_mass, self.mass_of(gap), 1u32));
                }
            }
            sync_cube();

            let own = self.bins[unit].swap(0);
            let before = self.sum_before(own);
            if before < missing && (missing <= before + own || unit == UNITS - 1) {
                verdict[0] = unit as u32;
                verdict[1] = missing - before;
            }
            sync_cube();
            let value = verdict[0];
            missing = verdict[1];
            if in_gap {
                gap_found |= value << shift;
                gap_mask |= 255u32 << shift;
            } else {
                id_found |= value << shift;
                id_mask |= 255u32 << shift;
            }
        }
        let gap = gap_found | (gap_mask ^ 0xffff_ffffu32);
        let id = id_found | (id_mask ^ 0x00ff_ffffu32);
        let tighter = digits > 0 && within.keeps(gap, id);
        Cut { gap: select(tighter, gap, within.gap), id: select(tighter, id, within.id) }
    }

    fn mass_of(&self, gap: u32) -> u32 {
        u32::cast_from((self.request.score(f32::reinterpret(gap)).exp() * self.unit_mass).round())
    }

    /// The sum of the weights of all lower units.
    fn sum_before(&self, weight: u32) -> u32 {
        let (unit, mut board) = (UNIT_POS_X as usize, self.board);
        board[unit] = weight;
        sync_cube();
        let mut sum = 0u32;
        for other in unit / RUN * RUN..unit {
            sum += board[other];
        }
        if unit % RUN == RUN - 1 {
            board[UNITS + unit / RUN] = sum + weight;
        }
        sync_cube();
        for run in 0..unit / RUN {
            sum += board[UNITS + run];
        }
        sum
    }
}
