//! Running totals across a cube, which give each unit its place in a list that keeps their order.

use cubecl::prelude::*;

use crate::definition::UNITS;

const RUN: usize = UNITS.isqrt();

#[derive(CubeType, Clone)]
pub(crate) struct Prefix {
    counts: SharedMemory<u32>,
    runs: SharedMemory<u32>,
}

#[cube]
impl Prefix {
    pub fn new() -> Prefix {
        Prefix { counts: SharedMemory::new(UNITS), runs: SharedMemory::new(RUN) }
    }

    /// The sum of the earlier units' counts, and that of all. Every unit must call it.
    pub fn sums(&self, count: u32) -> (u32, u32) {
        let (unit, mut counts, mut runs) = (UNIT_POS_X as usize, self.counts, self.runs);
        let (mut before, mut total) = (0u32.runtime(), 0u32.runtime());
        counts[unit] = count;
        sync_cube();
        for other in unit / RUN * RUN..unit {
            before += counts[other];
        }
        if unit % RUN == RUN - 1 {
            runs[unit / RUN] = before + count;
        }
        sync_cube();
        for run in 0..RUN {
            before += select(run < unit / RUN, runs[run], 0u32);
            total += runs[run];
        }
        (before, total)
    }
}
