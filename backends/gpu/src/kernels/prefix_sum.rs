//! An exclusive prefix sum across a cube, which gives each unit its place in a list that keeps their order.

use cubecl::prelude::*;

use crate::definition::UNITS;

/// The sum has two levels: there are this many runs of this many units.
const RUN: usize = UNITS.isqrt();

/// The shared memory of a prefix sum.
#[derive(CubeType, Clone)]
pub(crate) struct PrefixSum {
    counts: SharedMemory<u32>,
    run_totals: SharedMemory<u32>,
}

#[cube]
impl PrefixSum {
    pub fn new() -> PrefixSum {
        PrefixSum { counts: SharedMemory::new(UNITS), run_totals: SharedMemory::new(RUN) }
    }

    /// Returns the sum of the earlier units' counts, and the sum of all. Every unit must call it.
    pub fn sums(&self, count: u32) -> (u32, u32) {
        let unit = UNIT_POS_X as usize;
        let mut counts = self.counts;
        let mut run_totals = self.run_totals;
        let mut before = 0u32.runtime();
        let mut total = 0u32.runtime();
        counts[unit] = count;
        sync_cube();
        for other in unit / RUN * RUN..unit {
            before += counts[other];
        }
        if unit % RUN == RUN - 1 {
            run_totals[unit / RUN] = before + count;
        }
        sync_cube();
        for run in 0..RUN {
            before += select(run < unit / RUN, run_totals[run], 0u32);
            total += run_totals[run];
        }
        (before, total)
    }
}
