//! Helpers for quads, the vectors of four values in which kernels load and store.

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

/// The element of a quad at an index that is known only at run time. Indexing would move the quad out of registers.
#[cube]
pub(crate) fn pick<T: Numeric>(quad: Quad<T>, index: usize) -> T {
    select(index < 2, select(index == 0, quad[0], quad[1]), select(index == 2, quad[2], quad[3]))
}

/// The sum of a quad, as a tree: each pair, and then the two.
#[cube]
pub(crate) fn quad_sum(quad: Quad<f32>) -> f32 {
    (quad[0] + quad[1]) + (quad[2] + quad[3])
}

/// The length given to a slice of a whole buffer. Kernels are not told real lengths, and check nothing against them.
pub(crate) const UNCHECKED_LEN: usize = i32::MAX as usize;

/// A whole buffer as a slice.
#[cube]
pub(crate) fn view<T: Numeric>(buffer: &Array<Quad<T>>) -> Slice<Quad<T>> {
    buffer.slice(0usize, UNCHECKED_LEN)
}

/// Reads a buffer of consecutive *runs* (rows or heads) of `width` values each, and returns the quad at `quad_index` in
/// one run. Values past the run's end are zero.
///
/// The caller promises that `quad_index < quads`, which saves the check where the run is that long.
#[cube]
pub(crate) fn quad_of_run<T: Numeric>(
    buffer: &Slice<Quad<T>>,
    run: usize,
    quad_index: usize,
    #[comptime] width: usize,
    #[comptime] quads: usize,
) -> Quad<T> {
    let zero = T::from_int(0);
    let whole = comptime![width / 4];
    if comptime![width == 4 * quads] {
        buffer[run * whole + quad_index]
    } else if comptime![width.is_multiple_of(4)] {
        select(quad_index < whole, buffer[run * whole + quad_index.min(whole - 1)], Quad::new(zero))
    } else {
        let mut gathered = Quad::<T>::empty();
        #[unroll]
        for lane in 0..4usize {
            let index = run * width + (4 * quad_index + lane).min(width - 1);
            gathered[lane] = select(4 * quad_index + lane < width, pick::<T>(buffer[index / 4], index % 4), zero);
        }
        gathered
    }
}

/// An array of `length` registers that all hold `value`.
#[cube]
pub(crate) fn filled<T: CubePrimitive>(value: T, #[comptime] length: usize) -> Array<T> {
    let mut registers = Array::<T>::new(length);
    #[unroll]
    for index in 0..length {
        registers[index] = value;
    }
    registers
}
