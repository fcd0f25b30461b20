//! Float arithmetic that rounds exactly as it is written, whatever the device's compiler would rather do.

use cubecl::prelude::*;

use crate::kernels::batch_table::BatchTable;

/// A rounded result, with what the rounding took off it.
#[derive(CubeType, Clone, Copy)]
struct Exact {
    rounded: f32,
    error: f32,
}

/// IEEE 754 operations. Graphics compilers contract and regroup floats, so each result passes through an integer
/// operation that they cannot see through.
#[derive(CubeType, Clone, Copy)]
pub(super) struct StrictFloats {
    /// Zero, which the compiler does not know.
    opaque_zero: u32,
    /// Whether the device's `fma` rounds once.
    #[cube(comptime)]
    has_fma: bool,
}

#[cube]
impl StrictFloats {
    pub fn new(table: &BatchTable, #[comptime] has_fma: bool) -> StrictFloats {
        StrictFloats { opaque_zero: u32::reinterpret(table.opaque_one()) & 1, has_fma }
    }

    fn settle(&self, x: f32) -> f32 {
        f32::reinterpret(u32::reinterpret(x) ^ self.opaque_zero)
    }

    pub fn plus(&self, a: f32, b: f32) -> f32 {
        self.settle(a + b)
    }

    pub fn minus(&self, a: f32, b: f32) -> f32 {
        self.settle(a - b)
    }

    pub fn times(&self, a: f32, b: f32) -> f32 {
        self.settle(a * b)
    }

    /// `a · b + c` with one rounding.
    ///
    /// Without the instruction, that holds unless something overflows or underflows. The product and the sum are then
    /// computed with their errors. The sum of those errors is rounded to odd, which keeps the last addition from
    /// rounding a second time the wrong way (Boldo and Melquiond's method).
    pub fn mul_add(&self, a: f32, b: f32, c: f32) -> f32 {
        if comptime![self.has_fma] {
            fma(a, b, c)
        } else {
            let product = self.exact_product(a, b);
            let sum = self.exact_sum(c, product.rounded);
            let errors = self.exact_sum(sum.error, product.error);
            let bits = u32::reinterpret(errors.rounded);
            let towards_zero = bits - ((bits ^ u32::reinterpret(errors.error)) >> 31);
            self.plus(sum.rounded, f32::reinterpret(select(errors.error == 0.0, bits, towards_zero | 1)))
        }
    }

    /// Dekker's product: the halves of two significands multiply exactly.
    fn exact_product(&self, a: f32, b: f32) -> Exact {
        let a_high = f32::reinterpret(u32::reinterpret(a) & 0xffff_f000u32);
        let b_high = f32::reinterpret(u32::reinterpret(b) & 0xffff_f000u32);
        let a_low = self.minus(a, a_high);
        let b_low = self.minus(b, b_high);
        let rounded = self.times(a, b);
        let without_low = self.plus(self.minus(a_high * b_high, rounded), a_high * b_low);
        Exact { rounded, error: self.plus(self.plus(without_low, a_low * b_high), a_low * b_low) }
    }

    /// Knuth's two-sum.
    fn exact_sum(&self, a: f32, b: f32) -> Exact {
        let rounded = self.plus(a, b);
        let b_part = self.minus(rounded, a);
        let a_part = self.minus(rounded, b_part);
        Exact { rounded, error: self.plus(self.minus(a, a_part), self.minus(b, b_part)) }
    }
}
