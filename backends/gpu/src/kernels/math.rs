//! The elementwise primitives of row programs and epilogues. Where graphics drivers promise too little accuracy,
//! functions are computed here from series.

use std::f32::consts::TAU;

use cubecl::prelude::*;
use tensorweld_graph::{Binary, Primitive, Unary};

use crate::intrinsics::{divide, reciprocal};

/// Applies an elementwise primitive. One that has a single operand ignores `b`.
#[cube]
pub(crate) fn elementwise(#[comptime] primitive: Primitive, a: f32, b: f32) -> f32 {
    match primitive {
        Primitive::Unary(Unary::Neg) => -a,
        Primitive::Unary(Unary::Exp) => a.exp(),
        Primitive::Unary(Unary::Sqrt) => a.sqrt(),
        Primitive::Unary(Unary::Rsqrt) => a.inverse_sqrt(),
        Primitive::Unary(Unary::Sigmoid) => reciprocal(1.0 + (-a).min(87.0).exp()),
        Primitive::Unary(Unary::Softplus) => a.max(0.0) + ln_1p((-a.abs()).exp()),
        Primitive::Unary(Unary::Sin) => sine(a.abs(), select(a < 0.0, 2u32, 0u32)),
        Primitive::Unary(Unary::Cos) => sine(a.abs(), 1u32),
        Primitive::Binary(Binary::Add) => a + b,
        Primitive::Binary(Binary::Sub) => a - b,
        Primitive::Binary(Binary::Mul) => a * b,
        Primitive::Binary(Binary::Div) => divide(a, b),
        Primitive::Binary(Binary::Max) => select(a < b, b, a),
        Primitive::Binary(Binary::Min) => select(a > b, b, a),
        _ => comptime![unreachable!("{primitive:?} is not elementwise")],
    }
}

/// A score's *sort key*: a word that sorts as the score does, as `tensorweld_ops::score_order` defines it.
#[cube]
pub(crate) fn score_order(score: f32) -> u32 {
    let bits = u32::reinterpret(score);
    select(bits <= 0x8000_0000u32, bits | 0x8000_0000u32, bits ^ 0xffff_ffffu32)
}

/// `ln(1 + x)` for `x` from 0 to 1, as the series of `2 atanh(x / (2 + x))`.
#[cube]
fn ln_1p(x: f32) -> f32 {
    let ratio = x / (2.0 + x);
    let mut series = 0.0f32;
    #[unroll]
    for term in 0..8u32 {
        series = fma(series, ratio * ratio, comptime![2.0 / (15 - 2 * term) as f32]);
    }
    series * ratio
}

/// The first 32 bits of the fraction `1 / 2π`, and the next 32.
const INVERSE_TAU_HIGH: u32 = 0x28be_60db;
const INVERSE_TAU_LOW: u32 = 0x9391_054a;

/// The sine of `angle` plus `quarters` right angles, for angles from 0 to 2²³.
///
/// RoPE's angles are as large as positions. The range reduction drops whole revolutions in wrapping integers, which
/// lose nothing.
#[cube]
fn sine(angle: f32, quarters: u32) -> f32 {
    let bits = u32::reinterpret(angle.clamp(0.5, 8_388_607.0));
    let mantissa = (bits & 0x7f_ffff) | 0x80_0000;
    let shift = 150 - (bits >> 23);
    let high = INVERSE_TAU_HIGH >> shift;
    let low = (INVERSE_TAU_HIGH << (32 - shift)) | (INVERSE_TAU_LOW >> shift);
    let revolutions = mantissa * high + (mantissa as f32 * low as f32 * comptime![0.5f32.powi(32)]) as u32;

    let nearest = select(angle < 0.5, 0u32, (revolutions + 0x2000_0000) >> 30);
    let reduced = i32::reinterpret(revolutions - (nearest << 30)) as f32 * comptime![TAU * 0.5f32.powi(32)];
    let x = select(angle >= 0.5, reduced, angle);
    let quadrant = nearest + quarters;
    let magnitude = select(quadrant % 2 == 0, x * taylor(x * x, 1u32), taylor(x * x, 0u32));
    select(quadrant % 4 < 2, magnitude, -magnitude)
}

/// Six terms of `Σ (−square)ⁿ / (2n + odd)!`: the series of `cos x` if `odd` is 0, and of `sin x / x` if it is 1.
#[cube]
fn taylor(square: f32, #[comptime] odd: u32) -> f32 {
    let mut series = 0.0f32;
    #[unroll]
    for term in 0..6u32 {
        series = fma(series, -square, comptime![1.0 / (1..=10 - 2 * term + odd).product::<u32>() as f32]);
    }
    series
}
