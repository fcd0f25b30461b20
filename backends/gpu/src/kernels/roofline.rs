//! Microbenchmarks that only load, or only multiply, to measure a device's roofline.

use cubecl::prelude::*;
use tensorweld_driver::Access;

use super::mma::{self, Sums};
use super::quads::filled;
use crate::definition::{Definition, Kernel, Quad, UNITS};
use crate::intrinsics::{dot_bytes, next_mma_takes_halves};
use crate::weights::layout::{QUARTER, TILE};

/// The loads, or the chains of arithmetic, that each unit keeps in flight.
const CHAINS: usize = 8;
/// The instructions in each chain of arithmetic.
const ROUNDS: usize = 512;

/// A microbenchmark kernel. Its buffers are any data, and a word that it may write.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Microbenchmark {
    Read,
    Dp4a,
    Int8Mma,
    HalfMma,
    Fma,
}

impl Microbenchmark {
    /// The bytes that a cube reads or, for arithmetic, its multiply-accumulates.
    pub fn work(self) -> usize {
        CHAINS
            * UNITS
            * match self {
                Self::Read => 16,
                Self::Dp4a => 4 * ROUNDS,
                Self::Int8Mma => ROUNDS * TILE * mma::COLUMNS * QUARTER / 32,
                Self::HalfMma => ROUNDS * TILE * mma::COLUMNS * (QUARTER / 2) / 32,
                Self::Fma => ROUNDS,
            }
    }
}

impl Kernel for Microbenchmark {
    fn name(&self) -> &'static str {
        "roofline"
    }

    fn describe(&self) -> String {
        format!("{self:?}")
    }

    fn define(&self, definition: &mut Definition) {
        let data = definition.buffer(Access::Constant);
        let sink = definition.buffer(Access::Write);
        microbenchmark::expand(definition.scope(), data, sink, *self);
    }
}

#[cube]
fn microbenchmark(data: &Array<Quad<u32>>, sink: &mut Array<u32>, #[comptime] kind: Microbenchmark) {
    let first = select(comptime![kind == Microbenchmark::Read], CUBE_POS_X as usize * CHAINS * UNITS, 0usize);
    let mut loaded = Sequence::<Quad<u32>>::new();
    #[unroll]
    for chain in 0..CHAINS {
        loaded.push(data[first + chain * UNITS + UNIT_POS_X as usize]);
    }
    let mut digest = 0u32;
    if comptime![matches!(kind, Microbenchmark::Int8Mma | Microbenchmark::HalfMma)] {
        digest = run_mma(&loaded, comptime![kind == Microbenchmark::HalfMma]);
    } else {
        let mut sums = filled::<u32>(0u32, CHAINS);
        for _ in 0..comptime![if kind == Microbenchmark::Read { 1 } else { ROUNDS / 4 }] {
            #[unroll]
            for index in 0..4 * CHAINS {
                let chain = comptime![index % CHAINS];
                let lane = comptime![index / CHAINS];
                let quad = loaded[chain];
                let sum = sums[chain];
                sums[chain] = match kind {
                    Microbenchmark::Dp4a => dot_bytes(sum, quad[lane], quad[0]),
                    Microbenchmark::Fma => {
                        u32::reinterpret(fma(f32::reinterpret(sum), f32::reinterpret(quad[lane]), 1.5))
                    }
                    _ => sum ^ quad[lane],
                };
            }
        }
        #[unroll]
        for chain in 0..CHAINS {
            digest += sums[chain];
        }
    }
    // The store keeps the work alive, since no compiler can know that it is rare.
    if digest == 0x9e37_79b9u32 {
        sink[0] = digest;
    }
}

#[cube]
fn run_mma(loaded: &Sequence<Quad<u32>>, #[comptime] takes_halves: bool) -> u32 {
    let mut chains = Sequence::<Array<Sums>>::new();
    let mut words = Sequence::<u32>::new();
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
                next_mma_takes_halves();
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
