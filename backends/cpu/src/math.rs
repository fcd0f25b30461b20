//! Functions of vectors, built from the vector trait. All must be inlined into [`Simd::enter`].

use std::f32::consts::LOG2_E;

use tensorweld_graph::Reduction;

use crate::simd::{LANES, Lanes, Simd};

/// Adding this to a float below 2²² rounds it to an integer, which the low bits of the sum then hold.
pub(crate) const ROUNDER: f32 = 12_582_912.0;

/// Loads up to a vector of floats. The other lanes are `padding`.
#[inline(always)]
pub(crate) fn load_partial<S: Simd>(s: S, from: &[f32], padding: f32) -> S::Floats {
    if let Some(whole) = from.first_chunk() {
        return s.load(whole);
    }
    let mut lanes = [padding; LANES];
    lanes[..from.len()].copy_from_slice(from);
    s.load(&lanes)
}

/// Stores as many lanes as fit.
#[inline(always)]
pub(crate) fn store_partial<S: Simd>(s: S, x: S::Floats, to: &mut [f32]) {
    match to.first_chunk_mut() {
        Some(whole) => s.store(x, whole),
        None => to.copy_from_slice(&lanes(s, x)[..to.len()]),
    }
}

#[inline(always)]
pub(crate) fn lanes<S: Simd>(s: S, x: S::Floats) -> Lanes {
    let mut lanes = [0.0; LANES];
    s.store(x, &mut lanes);
    lanes
}

#[inline(always)]
pub(crate) fn combine<S: Simd>(s: S, reduction: Reduction, a: S::Floats, b: S::Floats) -> S::Floats {
    match reduction {
        Reduction::Sum => s.add(a, b),
        Reduction::Max => s.max(a, b),
    }
}

/// Reduces a vector to one float, as a balanced tree over its lanes.
#[inline(always)]
pub(crate) fn fold_lanes<S: Simd>(s: S, reduction: Reduction, x: S::Floats) -> f32 {
    let x = combine(s, reduction, x, s.swap_lanes(x, 8));
    let x = combine(s, reduction, x, s.swap_lanes(x, 4));
    let x = combine(s, reduction, x, s.swap_lanes(x, 2));
    lanes(s, combine(s, reduction, x, s.swap_lanes(x, 1)))[0]
}

#[inline(always)]
pub(crate) fn abs<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    s.as_floats(s.and(s.as_ints(x), s.splat_word(!0 >> 1)))
}

#[inline(always)]
pub(crate) fn neg<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    s.mul(x, s.splat(-1.0))
}

/// Evaluates a polynomial by Horner's rule. Coefficients are given from the highest power down.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(s: S, x: S::Floats, coefficients: [f32; N]) -> S::Floats {
    let mut y = s.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        y = s.mul_add(y, x, s.splat(coefficient));
    }
    y
}

/// Computes `eˣ`, within 3e-7 of it. It is exactly one at zero, and exactly zero below −87.7.
#[inline(always)]
pub(crate) fn exp<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    // ln 2 in two parts, the first so short that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    // With x = n ln 2 + r, the low bits of `biased` are the exponent field of 2ⁿ.
    let x = s.min(s.splat(88.8), s.max(s.splat(-88.0), x));
    let biased = s.mul_add(x, s.splat(LOG2_E), s.splat(ROUNDER + 127.0));
    let n = s.sub(biased, s.splat(ROUNDER + 127.0));
    let r = s.mul_add(n, s.splat(-LN_2[1]), s.mul_add(n, s.splat(-LN_2[0]), x));
    s.mul(polynomial(s, r, TAYLOR), s.as_floats(s.shift_left(s.as_ints(biased), 23)))
}

#[inline(always)]
pub(crate) fn sigmoid<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    s.div(s.splat(1.0), s.add(s.splat(1.0), exp(s, neg(s, x))))
}

/// `max(x, 0) + ln(1 + t)` with `t = e^−|x|`, where `ln(1 + t) = 2 artanh(t / (2 + t))`.
#[inline(always)]
pub(crate) fn softplus<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    const TWICE_ARTANH: [f32; 7] = [2.0 / 13.0, 2.0 / 11.0, 2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0];
    let t = exp(s, neg(s, abs(s, x)));
    let z = s.div(t, s.add(t, s.splat(2.0)));
    s.mul_add(z, polynomial(s, s.mul(z, z), TWICE_ARTANH), s.max(s.splat(0.0), x))
}
