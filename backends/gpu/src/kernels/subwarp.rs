//! Reductions and shuffles among a cube's units: by plane shuffles where it can, and through shared memory beyond a
//! plane.

use cubecl::prelude::*;
use tensorweld_graph::Reduction;

use crate::definition::{Quad, UNITS};

/// Exchanges values within *sub-warps*. A sub-warp is an aligned run of units whose length is a power of two. It is
/// usually a part of a plane, but may be as long as the whole cube.
///
/// All units of the cube must make the same calls. Results do not depend on the width of a plane.
#[derive(CubeType, Clone)]
pub(crate) struct SubWarps {
    floats: SharedMemory<f32>,
    quads: SharedMemory<Quad<f32>>,
    /// The width of a plane.
    #[cube(comptime)]
    plane: usize,
}

impl SubWarps {
    /// The most shared memory that the exchanges take.
    pub const SHARED_BYTES: usize = 20 * UNITS;
}

#[cube]
impl SubWarps {
    pub fn new(#[comptime] plane: usize) -> SubWarps {
        SubWarps { floats: SharedMemory::new(UNITS), quads: SharedMemory::new(UNITS), plane }
    }

    /// The sum or the maximum over a sub-warp of `width` units, returned in each of them. Neighbours combine first,
    /// then pairs, and so on.
    pub fn reduce(&self, value: f32, #[comptime] width: usize, #[comptime] reduction: Reduction) -> f32 {
        let in_plane = comptime![width.min(self.plane)];
        let mut reduced = value;
        #[unroll]
        for level in 0..comptime![in_plane.ilog2()] {
            reduced = combine(reduced, plane_shuffle_xor(reduced, comptime![1u32 << level]), reduction);
        }
        if comptime![in_plane < width] {
            let mut floats = self.floats;
            floats[UNIT_POS_X as usize] = reduced;
            sync_cube();
            reduced = reduce_tree(&floats, UNIT_POS_X as usize / width * width, width, in_plane, reduction);
            sync_cube();
        }
        reduced
    }

    /// The value of the unit whose index differs from this one's in the bit `distance`.
    pub fn shuffle_xor(&self, value: Quad<f32>, #[comptime] distance: usize) -> Quad<f32> {
        if comptime![distance < self.plane] {
            plane_shuffle_xor(value, comptime![distance as u32])
        } else {
            let mut floats = self.quads;
            floats[UNIT_POS_X as usize] = value;
            sync_cube();
            let other = floats[UNIT_POS_X as usize ^ distance];
            sync_cube();
            other
        }
    }
}

/// Reduces every `stride`th of `length` values from `first`, as a balanced tree.
#[cube]
fn reduce_tree(
    floats: &SharedMemory<f32>,
    first: usize,
    #[comptime] length: usize,
    #[comptime] stride: usize,
    #[comptime] reduction: Reduction,
) -> f32 {
    if comptime![length == stride] {
        floats[first]
    } else {
        let half = comptime![length / 2];
        let low = reduce_tree(floats, first, half, stride, reduction);
        combine(low, reduce_tree(floats, first + half, half, stride, reduction), reduction)
    }
}

/// The identity element of a reduction. That of a maximum is finite, since some drivers assume that no value is
/// infinite.
pub(crate) fn identity(reduction: Reduction) -> f32 {
    if reduction == Reduction::Sum { 0.0 } else { f32::MIN }
}

/// One step of a reduction: the sum or the maximum of two values.
#[cube]
pub(crate) fn combine(a: f32, b: f32, #[comptime] reduction: Reduction) -> f32 {
    if comptime![reduction == Reduction::Sum] { a + b } else { a.max(b) }
}

/// A barrier after which the cube's units also see what each has written to device memory.
#[cube]
pub(crate) fn device_barrier() {
    sync_storage();
    sync_cube();
}
