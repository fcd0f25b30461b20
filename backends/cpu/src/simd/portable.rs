//! Plain arrays, for any CPU. This is also the definition that the other instruction sets are tested against.

use std::array::from_fn;

use bytemuck::cast;
use half::f16;

use super::{Lanes, Simd};

#[derive(Clone, Copy)]
pub(crate) struct Portable;

type Ints = Lanes<u32>;

/// Without the instruction, a fused multiply-add is a slow library call.
const HAS_FMA: bool = cfg!(any(target_feature = "fma", target_arch = "aarch64"));

macro_rules! methods {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline]
        fn $name(self, $($argument: $type),*) $(-> $result)? $body
    )*};
}

fn signed_dot(sum: Ints, a: Ints, b: Ints) -> Ints {
    let a: [[i8; 4]; 16] = cast(a);
    let b: [[i8; 4]; 16] = cast(b);
    from_fn(|i| sum[i].wrapping_add_signed((0..4).map(|j| i32::from(a[i][j]) * i32::from(b[i][j])).sum()))
}

fn each_byte(a: Ints, b: Ints, combine: impl Fn(i8, i8) -> i8) -> Ints {
    let a: [i8; 64] = cast(a);
    let b: [i8; 64] = cast(b);
    cast::<[i8; 64], Ints>(from_fn(|i| combine(a[i], b[i])))
}

impl Simd for Portable {
    type Floats = Lanes;
    type Ints = Ints;

    const REGISTERS: usize = 4;
    const WIDE_BIAS: f32 = 0.0;

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    methods! {
        fn splat(x: f32) -> Lanes { [x; 16] }
        fn load(from: &Lanes) -> Lanes { *from }
        fn load_f16(from: &Lanes<f16>) -> Lanes { from.map(f16::to_f32) }
        fn store(x: Lanes, to: &mut Lanes) { *to = x }
        fn store_f16(x: Lanes, to: &mut Lanes<f16>) { *to = x.map(f16::from_f32) }
        fn add(a: Lanes, b: Lanes) -> Lanes { from_fn(|i| a[i] + b[i]) }
        fn sub(a: Lanes, b: Lanes) -> Lanes { from_fn(|i| a[i] - b[i]) }
        fn mul(a: Lanes, b: Lanes) -> Lanes { from_fn(|i| a[i] * b[i]) }
        fn div(a: Lanes, b: Lanes) -> Lanes { from_fn(|i| a[i] / b[i]) }
        fn mul_add(a: Lanes, b: Lanes, c: Lanes) -> Lanes {
            from_fn(|i| if HAS_FMA { a[i].mul_add(b[i], c[i]) } else { a[i] * b[i] + c[i] })
        }
        fn max(a: Lanes, b: Lanes) -> Lanes { from_fn(|i| if a[i] > b[i] { a[i] } else { b[i] }) }
        fn min(a: Lanes, b: Lanes) -> Lanes { from_fn(|i| if a[i] < b[i] { a[i] } else { b[i] }) }
        fn sqrt(x: Lanes) -> Lanes { x.map(f32::sqrt) }
        fn swap_lanes(x: Lanes, distance: usize) -> Lanes { from_fn(|i| x[i ^ distance]) }

        fn as_ints(x: Lanes) -> Ints { cast(x) }
        fn as_floats(x: Ints) -> Lanes { cast(x) }
        fn convert(x: Ints) -> Lanes { x.map(|x| x as i32 as f32) }

        fn splat_word(x: u32) -> Ints { [x; 16] }
        fn load_words(from: &Ints) -> Ints { *from }
        fn load_halfwords(from: &Lanes<u16>) -> Ints { from.map(u32::from) }
        fn load_bytes(from: &Lanes<u8>) -> Ints { from.map(u32::from) }
        fn store_words(x: Ints, to: &mut Ints) { *to = x }
        fn store_low_bytes(x: Ints, to: &mut Lanes<u8>) { *to = x.map(|x| x as u8) }
        fn and(a: Ints, b: Ints) -> Ints { from_fn(|i| a[i] & b[i]) }
        fn or(a: Ints, b: Ints) -> Ints { from_fn(|i| a[i] | b[i]) }
        fn xor(a: Ints, b: Ints) -> Ints { from_fn(|i| a[i] ^ b[i]) }
        fn add_words(a: Ints, b: Ints) -> Ints { from_fn(|i| a[i].wrapping_add(b[i])) }
        fn mul_words(a: Ints, b: Ints) -> Ints { from_fn(|i| a[i].wrapping_mul(b[i])) }
        fn shift_left(x: Ints, bits: u32) -> Ints { x.map(|x| x << bits) }
        fn shift_right_signed(x: Ints, bits: u32) -> Ints { x.map(|x| (x as i32 >> bits) as u32) }
        fn shift_right(x: Ints, bits: u32) -> Ints { x.map(|x| x >> bits) }

        fn times_low_byte(x: Ints, factor: u8) -> Ints { x.map(|x| (x & 0x00FF_00FF) * u32::from(factor)) }
        fn times_high_byte(x: Ints, factor: u8) -> Ints { x.map(|x| (x >> 8 & 0x00FF_00FF) * u32::from(factor)) }
        fn join_high_bytes(low: Ints, high: Ints) -> Ints { from_fn(|i| low[i] >> 8 & 0x00FF_00FF | high[i] & 0xFF00_FF00) }
        fn add_bytes(a: Ints, b: Ints) -> Ints { each_byte(a, b, i8::wrapping_add) }
        fn with_signs(x: Ints, signs: Ints) -> Ints { each_byte(x, signs, |x, sign| if sign < 0 { x.wrapping_neg() } else { x }) }
        fn look_up(table: &[u8; 16], indices: Ints) -> Ints {
            cast(cast::<Ints, [u8; 64]>(indices).map(|index| table[usize::from(index % 16)]))
        }

        fn dot_narrow(sum: Ints, codes: Ints, bytes: Ints) -> Ints { signed_dot(sum, codes, bytes) }
        fn finish_narrow(sum: Ints) -> Ints { sum }
        fn wide_codes(signed: Ints) -> Ints { signed }
        fn dot_wide(sum: Ints, codes: Ints, bytes: Ints) -> Ints { signed_dot(sum, codes, bytes) }

        fn prefetch(_address: *const u8) {}
    }
}
