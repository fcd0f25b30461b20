//! Measures a CPU's roofline, with loops that do nothing but load, or nothing but multiply.

use std::hint::black_box;
use std::time::Instant;

use tensorweld_codegen::{Buffer, Ceilings, Result};

use crate::isa::{Isa, WithSimd};
use crate::pool::Pool;
use crate::simd::{LANES, Lanes, Simd};
use crate::tile::{Fma, Product};

/// The size of the buffer that is read, which is more than any CPU's caches hold.
const STREAMED_BYTES: usize = 1 << 30;
const ROUNDS: usize = 1 << 22;
const TINY_JOBS: usize = 1000;
const TRIES: usize = 3;

/// Measures the memory bandwidth, the int8 and float throughput, and the cost of a parallel job. It takes under a
/// second, and a gigabyte of memory meanwhile.
pub(crate) fn ceilings(isa: Isa, pool: &mut Pool) -> Result<Ceilings> {
    isa.dispatch(Probe(pool)).expect("it was chosen for this CPU")
}

struct Probe<'p>(&'p mut Pool);

impl WithSimd for Probe<'_> {
    type Output = Result<Ceilings>;

    fn with<S: Simd>(self, s: S) -> Self::Output {
        let pool = self.0;
        let mut data = Buffer::new(STREAMED_BYTES, "measuring the memory's speed")?;
        pool.for_chunks(data.view_mut::<u8>(), 1 << 21, |_, chunk, _| chunk.fill(1));
        let lines = data.view::<Lanes<u32>>();
        let threads = pool.threads();
        let mut best_seconds = |times: usize, work: &(dyn Fn(usize) + Sync)| {
            let mut time = || {
                let start = Instant::now();
                for _ in 0..times {
                    pool.run(threads, &|task, _| work(task));
                }
                start.elapsed().as_secs_f64() / times as f64
            };
            (0..TRIES).map(|_| time()).fold(f64::INFINITY, f64::min)
        };
        let share = |task: usize| &lines[task * (lines.len() / threads)..][..lines.len() / threads];
        let read_seconds = best_seconds(1, &|task| read::<S, 1>(s, share(task)))
            .min(best_seconds(1, &|task| read::<S, 4>(s, share(task))));
        // As many chains as the registers hold beside the operands.
        let (chains, integers, floats) = match S::REGISTERS {
            16.. => {
                (12, best_seconds(1, &|_| int8_dots::<S, 12>(s)), best_seconds(1, &|_| float_products::<S, 12>(s, Fma)))
            }
            _ => (5, best_seconds(1, &|_| int8_dots::<S, 5>(s)), best_seconds(1, &|_| float_products::<S, 5>(s, Fma))),
        };
        let lanes = (threads * ROUNDS * chains * LANES) as f64;
        let pairs = s.bf16_dot().map(|proof| best_seconds(1, &|_| float_products::<S, 12>(s, proof)));
        let half = pairs.map(|seconds| 2.0 * lanes / seconds);
        let bandwidth = STREAMED_BYTES as f64 / read_seconds;
        let launch = best_seconds(TINY_JOBS, &|_| {});
        Ok(Ceilings { bandwidth, int8: 4.0 * lanes / integers, half, float: lanes / floats, launch })
    }
}

/// Reads every line, as `STREAMS` interleaved streams. Some prefetchers need several streams to reach full speed.
fn read<S: Simd, const STREAMS: usize>(s: S, lines: &[Lanes<u32>]) {
    let length = lines.len() / STREAMS;
    let mut digest = [0; LANES];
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

fn int8_dots<S: Simd, const CHAINS: usize>(s: S) {
    s.enter(
        #[inline(always)]
        || {
            let (mut sums, bytes) = black_box(([s.splat_word(1); CHAINS], s.splat_word(3)));
            for _ in 0..ROUNDS {
                // Each dot product depends on its sum, so none can be hoisted out of the loop.
                for sum in &mut sums {
                    *sum = s.dot_narrow(*sum, *sum, bytes);
                }
            }
            black_box(sums);
        },
    );
}

fn float_products<S: Simd, const CHAINS: usize>(s: S, product: impl Product) {
    s.enter(
        #[inline(always)]
        || {
            let (mut sums, half) = black_box(([s.splat(1.0); CHAINS], s.splat(0.5)));
            for _ in 0..ROUNDS {
                for sum in &mut sums {
                    *sum = product.add(s, *sum, half, half);
                }
            }
            black_box(sums);
        },
    );
}
