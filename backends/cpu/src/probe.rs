//! Loops that do nothing but load, or nothing but multiply, to show what a CPU can do at best.

use std::hint::black_box;
use std::time::Instant;

use crate::isa::{Isa, WithSimd};
use crate::pool::Pool;
use crate::simd::{LANES, Lanes, Simd};
use tensorweld_codegen::Buffer;
use tensorweld_codegen::{Ceilings, Result};

/// More than any CPU's caches hold.
const STREAMED_BYTES: usize = 1 << 30;
const ROUNDS: usize = 1 << 22;
const TINY_JOBS: usize = 1000;
const TRIES: usize = 3;

/// It takes under a second, and a gigabyte of memory meanwhile.
pub(crate) fn ceilings(isa: Isa, pool: &mut Pool) -> Result<Ceilings> {
    isa.dispatch(Probe(pool)).expect("it was chosen for this CPU")
}

struct Probe<'p>(&'p mut Pool);

impl WithSimd for Probe<'_> {
    type Output = Result<Ceilings>;

    fn with<S: Simd>(self, s: S) -> Self::Output {
        let (pool, mut data) = (self.0, Buffer::new(STREAMED_BYTES, "measuring the memory's speed")?);
        pool.for_chunks(data.view_mut::<u8>(), 1 << 21, |_, chunk, _| chunk.fill(1));
        let (lines, threads) = (data.view::<Lanes<u32>>(), pool.threads());
        let mut best = |times: usize, work: &(dyn Fn(usize) + Sync)| {
            let mut time = || {
                let start = Instant::now();
                (0..times).for_each(|_| pool.run(threads, &|task, _| work(task)));
                start.elapsed().as_secs_f64() / times as f64
            };
            (0..TRIES).map(|_| time()).fold(f64::INFINITY, f64::min)
        };
        let share = |task: usize| &lines[task * (lines.len() / threads)..][..lines.len() / threads];
        let reading = best(1, &|task| read::<S, 1>(s, share(task))).min(best(1, &|task| read::<S, 4>(s, share(task))));
        // As many chains as the registers hold beside the operands.
        let (chains, integers, floats) = match S::REGISTERS {
            16.. => (12, best(1, &|_| dots::<S, 12>(s)), best(1, &|_| products::<S, 12>(s))),
            _ => (5, best(1, &|_| dots::<S, 5>(s)), best(1, &|_| products::<S, 5>(s))),
        };
        let lanes = (threads * ROUNDS * chains * LANES) as f64;
        let (bandwidth, launch) = (STREAMED_BYTES as f64 / reading, best(TINY_JOBS, &|_| {}));
        Ok(Ceilings { bandwidth, int8: 4.0 * lanes / integers, half: None, float: lanes / floats, launch })
    }
}

/// Some prefetchers need several streams to reach full speed.
fn read<S: Simd, const STREAMS: usize>(s: S, lines: &[Lanes<u32>]) {
    let (length, mut digest) = (lines.len() / STREAMS, [0; LANES]);
    s.enter(
        #[inline(always)]
        || {
            let mut sum = s.splat_word(0);
            for at in 0..length {
                for stream in 0..STREAMS {
                    let line = &lines[stream * length + at];
                    s.prefetch(line.as_ptr().cast::<u8>().wrapping_add(2048));
                    sum = s.xor(sum, s.load_words(line));
                }
            }
            s.store_words(sum, &mut digest);
        },
    );
    black_box(digest);
}

fn dots<S: Simd, const CHAINS: usize>(s: S) {
    s.enter(
        #[inline(always)]
        || {
            let (mut sums, bytes) = black_box(([s.splat_word(1); CHAINS], s.splat_word(3)));
            for _ in 0..ROUNDS {
                // Each product depends on its sum, so none can be hoisted out of the loop.
                for sum in &mut sums {
                    *sum = s.dot_narrow(*sum, *sum, bytes);
                }
            }
            black_box(sums);
        },
    );
}

fn products<S: Simd, const CHAINS: usize>(s: S) {
    s.enter(
        #[inline(always)]
        || {
            let (mut sums, half) = black_box(([s.splat(1.0); CHAINS], s.splat(0.5)));
            for _ in 0..ROUNDS {
                for sum in &mut sums {
                    *sum = s.mul_add(*sum, half, half);
                }
            }
            black_box(sums);
        },
    );
}
