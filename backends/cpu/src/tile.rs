//! The float matmul of one tile, which serves float weights and attention alike, and the register blocking that all
//! matmuls share.
//!
//! A tile is [`TILE`] outputs wide, in four *panels* of one vector each. Each lane is one output, so there is no
//! horizontal sum.

use std::ops::Range;

use bytemuck::Pod;
use half::{bf16, f16};
use tensorweld_reference::host::TILE;

use crate::simd::{Bf16Dot, LANES, Lanes, Simd};

pub(crate) const PANELS: usize = TILE / LANES;

/// One value for each output of a tile.
pub(crate) type TileRow<T = f32> = [Lanes<T>; PANELS];

pub(crate) const ZERO_ROW: TileRow = [[0.0; LANES]; PANELS];

/// How far ahead weights are prefetched: the bytes that a stream covers in about half a microsecond.
pub(crate) const PREFETCH_DISTANCE: usize = 4096;

/// Prefetches the cache line that lies [`PREFETCH_DISTANCE`] bytes after `item`.
#[inline(always)]
pub(crate) fn prefetch_ahead<S: Simd, T>(s: S, item: &T) {
    s.prefetch(std::ptr::from_ref(item).cast::<u8>().wrapping_add(PREFETCH_DISTANCE));
}

/// Prefetches part of the next chunk of weights, a little in each iteration of a pass over this chunk. A burst would
/// stall.
#[derive(Clone, Copy)]
pub(crate) struct Prefetcher {
    next: *const u8,
    end: *const u8,
    lines_per_iteration: usize,
}

impl Prefetcher {
    /// Makes a prefetcher for each of `passes` passes of `iterations` iterations. Together they cover as many bytes as
    /// `chunk` has, just after it.
    #[inline(always)]
    pub fn shares<T>(chunk: &[T], passes: usize, iterations: usize) -> impl Iterator<Item = Self> {
        let start = chunk.as_ptr_range().end.cast::<u8>();
        let lines = size_of_val(chunk).div_ceil(64 * passes);
        let lines_per_iteration = lines.div_ceil(iterations);
        let at = move |pass| start.wrapping_add(64 * lines * pass);
        (0..passes).map(move |pass| Self { next: at(pass), end: at(pass + 1), lines_per_iteration })
    }

    /// Prefetches the share of this many iterations.
    #[inline(always)]
    pub fn advance<S: Simd>(&mut self, s: S, iterations: usize) {
        let end = self.end.min(self.next.wrapping_add(64 * iterations * self.lines_per_iteration));
        while self.next < end {
            s.prefetch(self.next);
            self.next = self.next.wrapping_add(64);
        }
    }
}

/// The most tokens whose sums a kernel keeps in registers.
pub(crate) const fn max_tokens_in_registers<S: Simd>() -> usize {
    if S::REGISTERS < 8 { S::REGISTERS - 2 } else { 6 }
}

/// Cuts `0..length` into ranges whose lengths differ by at most one, the longer first.
#[inline(always)]
pub(crate) fn even_parts(length: usize, parts: usize) -> impl Iterator<Item = Range<usize>> {
    let each = length / parts.max(1);
    let longer = length % parts.max(1);
    (0..parts).map(move |part| part * each + part.min(longer)..(part + 1) * each + (part + 1).min(longer))
}

/// How many panels fit in registers at once beside a token's inputs, if each needs this many vectors.
pub(crate) const fn panels_at_once<S: Simd>(vectors: usize) -> usize {
    match (S::REGISTERS - 1) / vectors {
        0 | 1 => 1,
        2 | 3 => 2,
        _ => PANELS,
    }
}

/// Evaluates `$body` with the constants `$T`, equal to `$tokens`, and `$P`, the panels that fit in registers when each
/// needs `$T + $extra` vectors. `$tokens` is from 1 to `$max`, and only those shapes are compiled.
macro_rules! with_shape {
    ($S:ty, $tokens:expr, up to $max:expr, extra $extra:expr, |$P:ident, $T:ident| $body:expr) => {
        with_shape!(@tokens [1 2 3 4 5 6] $S, $tokens, $max, $extra, $P, $T, $body)
    };
    (@tokens [$($count:literal)*] $S:ty, $tokens:expr, $max:expr, $extra:expr, $P:ident, $T:ident, $body:expr) => {
        match $tokens {
            $($count if const { $count <= $max } => {
                const $T: usize = $count;
                if const { $crate::tile::panels_at_once::<$S>($T + $extra) == 4 } {
                    const $P: usize = 4;
                    $body
                } else if const { $crate::tile::panels_at_once::<$S>($T + $extra) == 2 } {
                    const $P: usize = 2;
                    $body
                } else {
                    const $P: usize = 1;
                    $body
                }
            })*
            other => unreachable!("no kernel takes {other} tokens"),
        }
    };
}
pub(crate) use with_shape;

/// A float type in which weights or the KV cache are stored.
pub(crate) trait Element: Pod + Send + Sync {
    fn load<S: Simd>(s: S, from: &Lanes<Self>) -> S::Floats;
}

impl Element for f32 {
    #[inline(always)]
    fn load<S: Simd>(s: S, from: &Lanes) -> S::Floats {
        s.load(from)
    }
}

impl Element for f16 {
    #[inline(always)]
    fn load<S: Simd>(s: S, from: &Lanes<f16>) -> S::Floats {
        s.load_f16(from)
    }
}

impl Element for bf16 {
    #[inline(always)]
    fn load<S: Simd>(s: S, from: &Lanes<bf16>) -> S::Floats {
        s.as_floats(s.shift_left(s.load_halfwords(bytemuck::cast_ref(from)), 16))
    }
}

/// How a word of weights and a word of activations add to a sum.
pub(crate) trait Product: Copy {
    fn add<S: Simd>(self, s: S, sum: S::Floats, weights: S::Floats, x: S::Floats) -> S::Floats;
}

/// Each word is one float.
#[derive(Clone, Copy)]
pub(crate) struct Fma;

impl Product for Fma {
    #[inline(always)]
    fn add<S: Simd>(self, s: S, sum: S::Floats, weights: S::Floats, x: S::Floats) -> S::Floats {
        s.mul_add(weights, x, sum)
    }
}

/// Each word is a pair of BF16 floats.
impl Product for Bf16Dot {
    #[inline(always)]
    fn add<S: Simd>(self, s: S, sum: S::Floats, weights: S::Floats, x: S::Floats) -> S::Floats {
        s.dot_bf16(self, sum, weights, x)
    }
}

/// The activations of a float matmul: rows that are `stride` words apart.
#[derive(Clone, Copy)]
pub(crate) struct Activations<'a, D> {
    pub words: &'a [f32],
    pub stride: usize,
    pub product: D,
}

impl<D: Product> Activations<'_, D> {
    /// The same from a later row, and a later word of each.
    #[inline(always)]
    pub fn skip(self, rows: usize, words: usize) -> Self {
        Self { words: &self.words[rows * self.stride + words..], ..self }
    }
}

/// `y[t] += Σₖ w[k] · x[t · stride + k]`, summed in ascending `k` with one FMA each, however many rows `y` has.
pub(crate) fn multiply<S: Simd, E: Element>(s: S, w: &[TileRow<E>], x: &[f32], stride: usize, y: &mut [TileRow]) {
    multiply_scaled(s, w, Activations { words: x, stride, product: Fma }, None, y);
}

/// Does what [`multiply`] does, with any product. With `scales`, each sum starts at zero, and is added to `y` times its
/// output's scale.
pub(crate) fn multiply_scaled<S: Simd, E: Element, D: Product>(
    s: S,
    w: &[TileRow<E>],
    x: Activations<'_, D>,
    scales: Option<&TileRow>,
    y: &mut [TileRow],
) {
    for (at, y) in y.chunks_mut(max_tokens_in_registers::<S>()).enumerate() {
        let x = x.skip(at * max_tokens_in_registers::<S>(), 0);
        // Weights need registers only if several tokens use them.
        with_shape!(S, y.len(), up to max_tokens_in_registers::<S>(), extra (T > 1) as usize, |P, T| {
            multiply_in_registers::<S, E, D, PANELS, P, T>(s, w, x, scales, y, PANELS)
        });
    }
}

/// A float matrix whose outputs fit in this many panels stores no others, since zeros take as long to read as weights.
pub(crate) const NARROW: usize = PANELS / 2;

/// Does what [`multiply`] does, for a matrix that stores only [`NARROW`] panels.
pub(crate) fn multiply_narrow<S: Simd, E: Element, D: Product>(
    s: S,
    w: &[[Lanes<E>; NARROW]],
    x: Activations<'_, D>,
    y: &mut [TileRow],
) {
    const T: usize = 6;
    let (whole, rest) = y.as_chunks_mut::<T>();
    for (at, y) in whole.iter_mut().enumerate() {
        multiply_in_registers::<S, E, D, NARROW, 1, T>(s, w, x.skip(at * T, 0), None, y, NARROW);
    }
    for (row, y) in (whole.len() * T..).zip(rest.chunks_mut(1)) {
        multiply_in_registers::<S, E, D, NARROW, NARROW, 1>(s, w, x.skip(row, 0), None, y, NARROW);
    }
}

/// Does what [`multiply`] does, where only the first `outputs` of the tile are wanted. The rest of `y` may change too.
pub(crate) fn multiply_first<S: Simd, E: Element>(
    s: S,
    outputs: usize,
    w: &[TileRow<E>],
    x: &[f32],
    stride: usize,
    y: &mut [TileRow],
) {
    const T: usize = 6;
    let panels = outputs.div_ceil(LANES);
    let (whole, rest) = y.as_chunks_mut::<T>();
    if panels > PANELS / 2 {
        return multiply(s, w, x, stride, y);
    }
    for (at, y) in whole.iter_mut().enumerate() {
        let x = Activations { words: &x[at * T * stride..], stride, product: Fma };
        // Six sums alone would leave the FMA units waiting for their results.
        if const { panels_at_once::<S>(T + 1) > 1 } && panels == 2 {
            multiply_in_registers::<S, E, Fma, PANELS, 2, T>(s, w, x, None, y, panels);
        } else {
            multiply_in_registers::<S, E, Fma, PANELS, 1, T>(s, w, x, None, y, panels);
        }
    }
    if !rest.is_empty() {
        multiply(s, w, &x[whole.len() * T * stride..], stride, rest);
    }
}

/// The microkernel. It multiplies `T` tokens by the first `panels` panels, with the sums of `P` panels in registers at
/// a time.
#[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
fn multiply_in_registers<S: Simd, E: Element, D: Product, const STORED: usize, const P: usize, const T: usize>(
    s: S,
    w: &[[Lanes<E>; STORED]],
    Activations { words: x, stride, product }: Activations<'_, D>,
    scales: Option<&TileRow>,
    y: &mut [TileRow],
    panels: usize,
) {
    s.enter(
        #[inline(always)]
        move || {
            let mut rows = [x; T];
            let y = &mut y[..T];
            for t in 0..T {
                rows[t] = &x[t * stride..][..w.len()];
            }
            for first in (0..panels.min(STORED) / P).map(|pass| pass * P) {
                let mut sums = [[s.splat(0.0); P]; T];
                if scales.is_none() {
                    for t in 0..T {
                        for p in 0..P {
                            sums[t][p] = s.load(&y[t][first + p]);
                        }
                    }
                }
                for k in 0..w.len() {
                    // The next call takes the next rows, which are too many streams for the hardware to follow.
                    if T > 1 && k % LANES == 0 {
                        for row in rows {
                            s.prefetch(row.as_ptr().wrapping_add(T * stride + k).cast());
                        }
                    }
                    let mut weights = [s.splat(0.0); P];
                    for p in 0..P {
                        weights[p] = E::load(s, &w[k][first + p]);
                        if (p * size_of::<Lanes<E>>()).is_multiple_of(64) {
                            prefetch_ahead(s, &w[k][first + p]);
                        }
                    }
                    for t in 0..T {
                        let x = s.splat(rows[t][k]);
                        for p in 0..P {
                            sums[t][p] = product.add(s, sums[t][p], weights[p], x);
                        }
                    }
                }
                if let Some(scales) = scales {
                    for t in 0..T {
                        for p in 0..P {
                            sums[t][p] = s.mul_add(sums[t][p], s.load(&scales[first + p]), s.load(&y[t][first + p]));
                        }
                    }
                }
                for t in 0..T {
                    for p in 0..P {
                        s.store(sums[t][p], &mut y[t][first + p]);
                    }
                }
            }
        },
    );
}
