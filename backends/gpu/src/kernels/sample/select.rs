//! A list of candidate tokens, and a weighted radix select over it by one cube, which finds the cut-offs of top-k and
//! top-p.
//!
//! A candidate is two words: the bits of its gap, which sort as gaps do, and its id. The lower pair is the better one.
//! Nothing here depends on the order of the list.

use cubecl::prelude::*;

use super::params::RowParams;
use crate::definition::UNITS;

/// The digits of a full radix select: the four bytes of a gap, and three of an id.
pub(super) const ALL_DIGITS: u32 = 7;
/// Weights are added up in runs of this many, and there are as many runs.
const RUN: usize = UNITS.isqrt();

/// The worst candidate that a filter keeps.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Cutoff {
    pub gap: u32,
    pub id: u32,
}

#[cube]
impl Cutoff {
    /// The cut-off that keeps every gap up to this one.
    pub fn at_gap(gap: u32) -> Cutoff {
        Cutoff { gap, id: 0xffff_ffffu32.runtime() }
    }

    pub fn keeps(&self, gap: u32, id: u32) -> bool {
        gap < self.gap || (gap == self.gap && id <= self.id)
    }
}

/// The candidates of one row, within a buffer of them.
#[derive(CubeType, Clone, Copy)]
pub(super) struct CandidateList {
    /// The word at which the list starts.
    pub start: usize,
    pub length: usize,
}

/// The radix select. It weighs candidates in fixed point. All units of the cube must make the same calls, and get the
/// same results.
#[derive(CubeType, Clone)]
pub(super) struct Selector {
    /// The histogram, with a bin for each value of a byte. The bins are zero between uses.
    bins: SharedMemory<Atomic<u32>>,
    /// A weight from each unit, and then the sum of each run of those.
    weights: SharedMemory<u32>,
    /// What one unit tells the others.
    broadcast: SharedMemory<u32>,
    params: RowParams,
    /// The weight of the likeliest token, when weighing by probability. It is a power of two.
    pub fixed_point_one: f32,
}

#[cube]
impl Selector {
    /// A selector whose candidates have, between them, at most `mass` times the likeliest one's probability.
    pub fn new(params: RowParams, mass: f32) -> Selector {
        let exponent = u32::reinterpret(mass) >> 23;
        let fixed_point_one = f32::reinterpret((2 * 127 + 30 - exponent) << 23);
        let bins = SharedMemory::<Atomic<u32>>::new(UNITS);
        bins[UNIT_POS_X as usize].store(0);
        sync_cube();
        Selector {
            bins,
            weights: SharedMemory::new(UNITS + RUN),
            broadcast: SharedMemory::new(2usize),
            params,
            fixed_point_one,
        }
    }

    /// The probability mass, in fixed point, of the candidates that `within` keeps.
    pub fn mass(&self, candidates: &Array<u32>, list: CandidateList, within: Cutoff) -> u32 {
        let mut broadcast = self.broadcast;
        let mut own = 0u32;
        for index in range_stepped(UNIT_POS_X as usize, list.length, UNITS) {
            let gap = candidates[list.start + 2 * index];
            let id = candidates[list.start + 2 * index + 1];
            own += select(within.keeps(gap, id), self.mass_of(gap), 0u32);
        }
        let before = self.sum_before(own);
        if UNIT_POS_X as usize == UNITS - 1 {
            broadcast[0] = before + own;
        }
        sync_cube();
        broadcast[0]
    }

    /// Finds the cut-off that keeps the fewest of the best candidates `within` which together weigh `needed`: by their
    /// probabilities if `by_mass`, and otherwise 1 each. If they all weigh less, the result is `within`. With fewer
    /// than [`ALL_DIGITS`], it may keep more.
    pub fn cut(
        &self,
        candidates: &Array<u32>,
        list: CandidateList,
        within: Cutoff,
        by_mass: bool,
        needed: u32,
        digits: u32,
    ) -> Cutoff {
        let unit = UNIT_POS_X as usize;
        let mut broadcast = self.broadcast;
        // The digits of the result so far, and which bits those are.
        let mut gap_found = 0u32;
        let mut gap_mask = 0u32;
        let mut id_found = 0u32;
        let mut id_mask = 0u32;
        let mut missing = needed;
        for digit in 0..digits {
            let in_gap = digit < 4;
            let shift = 8 * (select(in_gap, 3u32, 6u32) - digit);
            for index in range_stepped(UNIT_POS_X as usize, list.length, UNITS) {
                let gap = candidates[list.start + 2 * index];
                let id = candidates[list.start + 2 * index + 1];
                if (gap & gap_mask) == gap_found && (id & id_mask) == id_found && within.keeps(gap, id) {
                    let bin = (select(in_gap, gap, id) >> shift) & 255;
                    self.bins[bin as usize].fetch_add(select(by_mass, self.mass_of(gap), 1u32));
                }
            }
            sync_cube();

            let own = self.bins[unit].swap(0);
            let before = self.sum_before(own);
            if before < missing && (missing <= before + own || unit == UNITS - 1) {
                broadcast[0] = unit as u32;
                broadcast[1] = missing - before;
            }
            sync_cube();
            let value = broadcast[0];
            missing = broadcast[1];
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
        Cutoff { gap: select(tighter, gap, within.gap), id: select(tighter, id, within.id) }
    }

    /// The probability of a token with this gap, in fixed point.
    fn mass_of(&self, gap: u32) -> u32 {
        u32::cast_from((self.params.score(f32::reinterpret(gap)).exp() * self.fixed_point_one).round())
    }

    /// The sum of the weights of all lower units (an exclusive prefix sum).
    fn sum_before(&self, weight: u32) -> u32 {
        let unit = UNIT_POS_X as usize;
        let mut weights = self.weights;
        weights[unit] = weight;
        sync_cube();
        let mut sum = 0u32;
        for other in unit / RUN * RUN..unit {
            sum += weights[other];
        }
        if unit % RUN == RUN - 1 {
            weights[UNITS + unit / RUN] = sum + weight;
        }
        sync_cube();
        for run in 0..unit / RUN {
            sum += weights[UNITS + run];
        }
        sum
    }
}
