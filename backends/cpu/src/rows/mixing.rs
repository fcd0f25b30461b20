//! The primitives that mix the elements of a row, over contiguous floats.

use std::array::from_fn;

use tensorweld_graph::Reduction;

use crate::math::{self, ROUNDER, combine, fold_lanes, load_partial, store_partial};
use crate::simd::{LANES, Lanes, Simd};

/// Folds the middle axis of `x`, which is `[before, along, after]`, into `y`.
///
/// Along the last axis, element `i` joins lane `i mod 16` in ascending order, and then the lanes fold as a tree. Along
/// any other, the order is ascending.
pub(super) fn reduce<S: Simd>(s: S, reduction: Reduction, [along, after]: [usize; 2], x: &[f32], y: &mut [f32]) {
    let identity = if reduction == Reduction::Sum { 0.0 } else { f32::NEG_INFINITY };
    s.enter(
        #[inline(always)]
        move || {
            for (x, y) in x.chunks(along * after).zip(y.chunks_mut(after)) {
                if after == 1 {
                    let (vectors, remainder) = x.as_chunks();
                    let mut folded = s.splat(identity);
                    for vector in vectors {
                        folded = combine(s, reduction, folded, s.load(vector));
                    }
                    if !remainder.is_empty() {
                        folded = combine(s, reduction, folded, load_partial(s, remainder, identity));
                    }
                    y[0] = fold_lanes(s, reduction, folded);
                    continue;
                }
                for (at, y) in y.chunks_mut(LANES).enumerate() {
                    let mut folded = s.splat(identity);
                    for line in x.chunks(after) {
                        folded = combine(s, reduction, folded, load_partial(s, &line[at * LANES..], identity));
                    }
                    store_partial(s, folded, y);
                }
            }
        },
    );
}

/// Swaps each even element with the one after it, as interleaved RoPE needs.
pub(super) fn pair_swap<S: Simd>(s: S, x: &[f32], y: &mut [f32]) {
    s.enter(
        #[inline(always)]
        move || {
            for (x, y) in x.chunks(LANES).zip(y.chunks_mut(LANES)) {
                store_partial(s, s.swap_lanes(load_partial(s, x, 0.0), 1), y);
            }
        },
    );
}

/// Normalises the rows and columns of a 4 × 4 matrix in turn. The matrix is one vector, and a sum adds neighbours
/// first.
pub(super) fn sinkhorn<S: Simd>(s: S, rounds: usize, margin: f32, x: &[f32], y: &mut [f32]) {
    s.enter(
        #[inline(always)]
        move || {
            let mut matrix = load_partial(s, x, 0.0);
            for round in 0..rounds {
                if round > 0 {
                    let pairs = s.add(matrix, s.swap_lanes(matrix, 1));
                    matrix = s.div(matrix, s.add(s.add(pairs, s.swap_lanes(pairs, 2)), s.splat(margin)));
                }
                let pairs = s.add(matrix, s.swap_lanes(matrix, 4));
                matrix = s.div(matrix, s.add(s.add(pairs, s.swap_lanes(pairs, 8)), s.splat(margin)));
            }
            store_partial(s, matrix, y);
        },
    );
}

/// Applies the normalised Walsh-Hadamard transform to each `block` elements. The butterflies at distances below 16
/// happen within a vector, and the others between vectors, two levels at a time.
pub(super) fn hadamard<S: Simd>(s: S, block: usize, x: &[f32], y: &mut [f32]) {
    let signs: [Lanes; 4] = from_fn(|level| from_fn(|lane| if lane >> level & 1 == 0 { 1.0 } else { -1.0 }));
    s.enter(
        #[inline(always)]
        move || {
            let scale = s.splat((block as f32).sqrt().recip());
            for (x, y) in x.chunks(block.max(LANES)).zip(y.chunks_mut(block.max(LANES))) {
                for (x, y) in x.chunks(LANES).zip(y.chunks_mut(LANES)) {
                    let mut v = s.mul(load_partial(s, x, 0.0), scale);
                    for (level, signs) in signs.iter().enumerate() {
                        if 1 << level < block {
                            v = s.mul_add(v, s.load(signs), s.swap_lanes(v, 1 << level));
                        }
                    }
                    store_partial(s, v, y);
                }
                between_vectors(s, y.as_chunks_mut().0);
            }
        },
    );
}

#[inline(always)]
fn between_vectors<S: Simd>(s: S, block: &mut [Lanes]) {
    let mut distance = 1;
    while 4 * distance <= block.len() {
        for run in block.chunks_exact_mut(4 * distance) {
            let (low, high) = run.split_at_mut(2 * distance);
            let (a, b) = low.split_at_mut(distance);
            let (c, d) = high.split_at_mut(distance);
            for (((a, b), c), d) in a.iter_mut().zip(b).zip(c).zip(d) {
                let low_sum = s.add(s.load(a), s.load(b));
                let low_difference = s.sub(s.load(a), s.load(b));
                let high_sum = s.add(s.load(c), s.load(d));
                let high_difference = s.sub(s.load(c), s.load(d));
                s.store(s.add(low_sum, high_sum), a);
                s.store(s.add(low_difference, high_difference), b);
                s.store(s.sub(low_sum, high_sum), c);
                s.store(s.sub(low_difference, high_difference), d);
            }
        }
        distance *= 4;
    }
    if distance < block.len() {
        let (a, b) = block.split_at_mut(distance);
        for (a, b) in a.iter_mut().zip(b) {
            let sum = s.add(s.load(a), s.load(b));
            let difference = s.sub(s.load(a), s.load(b));
            s.store(sum, a);
            s.store(difference, b);
        }
    }
}

/// Quantises each group of `x` to int8, into the words that `output(index)` gives: its codes, its scale, the
/// negated sum of its dequantised values, and as integers the sums of its first 16 codes and of all.
pub(super) fn quantise<'a, S: Simd>(s: S, group: usize, x: &[f32], output: impl Fn(usize) -> &'a mut [f32]) {
    s.enter(
        #[inline(always)]
        move || {
            for (index, vectors) in x.as_chunks().0.chunks(group / LANES).enumerate() {
                // The floor keeps 127 / abs_max finite.
                let mut abs_max = s.splat(f32::MIN_POSITIVE * 127.0);
                for vector in vectors {
                    abs_max = s.max(abs_max, math::abs(s, s.load(vector)));
                }
                let abs_max = fold_lanes(s, Reduction::Max, abs_max);
                let (bytes, trailer) = output(index).split_at_mut(group / 4);
                let inverse = s.splat(127.0 / abs_max);
                let mut sum = s.splat(0.0);
                let mut first_sum = sum;
                for (nth, (vector, bytes)) in vectors.iter().zip(bytemuck::cast_slice_mut(bytes)).enumerate() {
                    let rounded = s.add(s.mul(s.load(vector), inverse), s.splat(ROUNDER));
                    s.store_low_bytes(s.as_ints(rounded), bytes);
                    sum = s.add(sum, s.sub(rounded, s.splat(ROUNDER)));
                    if nth == 0 {
                        first_sum = sum;
                    }
                }
                let scale = abs_max / 127.0;
                let sum = fold_lanes(s, Reduction::Sum, sum);
                let first_sum = fold_lanes(s, Reduction::Sum, first_sum);
                let as_integer = |sum: f32| f32::from_bits((sum + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()));
                // A maximum can drop a NaN, but the sum cannot.
                let scale_or_nan = if sum.is_nan() { sum } else { scale };
                trailer.copy_from_slice(&[scale_or_nan, -scale * sum, as_integer(first_sum), as_integer(sum)]);
            }
        },
    );
}
