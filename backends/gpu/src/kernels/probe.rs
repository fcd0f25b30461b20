//! Kernels that do nothing but load, or nothing but multiply, to show what a device can do at best.

use cubecl::prelude::*;
use tensorweld_driver::Access;

use super::mma::{self, Sums};
use super::quads::filled;
use crate::definition::{Definition, Kernel, Quad, UNITS};
use crate::intrinsics::{dot_bytes, next_product_takes_halves};
use crate::weights::layout::{QUARTER, TILE};

/// The loads, or the chains of arithmetic, that each unit keeps in flight.
const CHAINS: usize = 8;
const ROUNDS: usize = 512;

/// Its buffers are any data, and a word that it may write.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Probe {
    Read,
    Dots,
    Int8Tiles,
    HalfTiles,
    Floats,
}

impl Probe {
    /// The bytes or multiply-accumulates of a cube.
    pub fn work(self) -> usize {
        CHAINS
            * UNITS
            * match self {
                Self::Read => 16,
                Self::Dots => 4 * ROUNDS,
                Self::Int8Tiles => ROUNDS * TILE * mma::COLUMNS * QUARTER / 32,
                Self::HalfTiles => ROUNDS * TILE * mma::COLUMNS * (QUARTER / 2) / 32,
                Self::Floats => ROUNDS,
            }
    }
}

impl Kernel for Probe {
    fn name(&self) -> &'static str {
        "probe"
    }

    fn describe(&self) -> String {
        format!("{self:?}")
    }

    fn define(&self, definition: &mut Definition) {
        let (data, sink) = (definition.buffer(Access::Constant), definition.buffer(Access::Write));
        probe::expand(definition.scope(), data, sink, *self);
    }
}

#[cube]
fn probe(data: &Array<Quad<u32>>, sink: &mut Array<u32>, #[comptime] kind: Probe) {
    let first = select(comptime![kind == Probe::Read], CUBE_POS_X as usize * CHAINS * UNITS, 0usize);
    let mut loaded = Sequence::<Quad<u32>>::new();
    #[unroll]
    for chain in 0..CHAINS {
        loaded.push(data[first + chain * UNITS + UNIT_POS_X as usize]);
    }
    let mut digest = 0u32;
    if comptime![matches!(kind, Probe::Int8Tiles | Probe::HalfTiles)] {
        digest = multiply_tiles(&loaded, comptime![kind == Probe::HalfTiles]);
    } else {
        let mut sums = filled::<u32>(0u32, CHAINS);
        for _ in 0..comptime![if kind == Probe::Read { 1 } else { ROUNDS / 4 }] {
            #[unroll]
            for nth in 0..4 * CHAINS {
                let (chain, lane) = (comptime![nth % CHAINS], comptime![nth / CHAINS]);
                let (quad, sum) = (loaded[chain], sums[chain]);
                sums[chain] = match kind {
                    Probe::Dots => dot_bytes(sum, quad[lane], quad[0]),
                    Probe::Floats => u32::reinterpret(fma(f32::reinterpret(sum), f32::reinterpret(quad[lane]), 1.5)),
                    _ => sum ^ quad[lane],
                };
            }
        }
        #[unroll]
        for chain in 0..CHAINS {
            digest += sums[chain];
        }
    }
    // No compiler can know that this is rare.
    if digest == 0x9e37_79b9u32 {
        sink[0] = digest;
    }
}

#[cube]
fn multiply_tiles(loaded: &Sequence<Quad<u32>>, #[comptime] takes_halves: bool) -> u32 {
    let (mut chains, mut words) = (Sequence::<Array<Sums>>::new(), Sequence::<u32>::new());
    #[unroll]
    for chain in 0..CHAINS {
        chains.push(filled::<Sums>(Sums::new(0), 2usize));
        #[unroll]
        for lane in 0..4usize {
            words.push(loaded[chain][lane]);
        }
    }
    for _ in 0..ROUNDS {
        #[unroll]
        for chain in 0..CHAINS {
            if takes_halves {
                next_product_takes_halves();
            }
            mma::accumulate(&words, &words, chain, chains.index_mut(chain));
        }
    }
    let mut digest = 0i32;
    #[unroll]
    for chain in 0..CHAINS {
        let both = chains[chain][0] + chains[chain][1];
        digest += both[0] + both[1];
    }
    u32::reinterpret(digest)
}
