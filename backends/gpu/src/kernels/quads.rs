//! Values in fours.

use cubecl::prelude::*;

use crate::definition::Quad;

#[cube]
pub(crate) fn quad<T: Numeric>(a: T, b: T, c: T, d: T) -> Quad<T> {
    let mut quad = Quad::<T>::empty();
    quad[0] = a;
    quad[1] = b;
    quad[2] = c;
    quad[3] = d;
    quad
}

/// An element chosen at run time. Indexing would move the quad out of registers.
#[cube]
pub(crate) fn pick<T: Numeric>(quad: Quad<T>, at: usize) -> T {
    select(at < 2, select(at == 0, quad[0], quad[1]), select(at == 2, quad[2], quad[3]))
}

/// The sum of each pair, then of the two.
#[cube]
pub(crate) fn total(quad: Quad<f32>) -> f32 {
    (quad[0] + quad[1]) + (quad[2] + quad[3])
}

/// The length of a slice of a whole buffer. Kernels are not told real lengths, and check nothing against them.
pub(crate) const UNMEASURED: usize = i32::MAX as usize;

#[cube]
pub(crate) fn view<T: Numeric>(buffer: &Array<Quad<T>>) -> Slice<Quad<T>> {
    buffer.slice(0usize, UNMEASURED)
}

/// The `nth` quad of one of a buffer's runs of `width` values. Past the run's end it is zero.
///
/// The caller asks for fewer than `quads`, which saves the check where the run is that long.
#[cube]
pub(crate) fn quad_of_run<T: Numeric>(
    buffer: &Slice<Quad<T>>,
    run: usize,
    nth: usize,
    #[comptime] width: usize,
    #[comptime] quads: usize,
) -> Quad<T> {
    let zero = T::from_int(0);
    let whole = comptime![width / 4];
    if comptime![width == 4 * quads] {
        buffer[run * whole + nth]
    } else if comptime![width.is_multiple_of(4)] {
        select(nth < whole, buffer[run * whole + nth.min(whole - 1)], Quad::new(zero))
    } else {
        let mut gathered = Quad::<T>::empty();
        #[unroll]
        for lane in 0..4usize {
            let at = run * width + (4 * nth + lane).min(width - 1);
            gathered[lane] = select(4 * nth + lane < width, pick::<T>(buffer[at / 4], at % 4), zero);
        }
        gathered
    }
}

/// Registers that start at `value`.
#[cube]
pub(crate) fn filled<T: CubePrimitive>(value: T, #[comptime] length: usize) -> Array<T> {
    let mut registers = Array::<T>::new(length);
    #[unroll]
    for at in 0..length {
        registers[at] = value;
    }
    registers
}
