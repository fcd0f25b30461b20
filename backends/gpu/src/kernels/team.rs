//! Exchanges values among a cube's units: by shuffles within a plane, and through shared memory beyond it.

use cubecl::prelude::*;
use tensorweld_graph::Reduction;

use crate::definition::{Quad, UNITS};

/// A team is an aligned run of units whose length is a power of two. All units of the cube must make the same calls.
///
/// Results do not depend on the width of a plane.
#[derive(CubeType, Clone)]
pub(crate) struct Teams {
    board: SharedMemory<f32>,
    quad_board: SharedMemory<Quad<f32>>,
    #[cube(comptime)]
    plane: usize,
}

impl Teams {
    /// The most shared memory that it takes.
    pub const SHARED_BYTES: usize = 20 * UNITS;
}

#[cube]
impl Teams {
    pub fn new(#[comptime] plane: usize) -> Teams {
        Teams { board: SharedMemory::new(UNITS), quad_board: SharedMemory::new(UNITS), plane }
    }

    /// The sum or maximum of a team's values, in each of its units. Neighbours combine first, then pairs, and so on.
    pub fn fold(&self, value: f32, #[comptime] team: usize, #[comptime] reduction: Reduction) -> f32 {
        let near = comptime![team.min(self.plane)];
        let mut folded = value;
        #[unroll]
        for level in 0..comptime![near.ilog2()] {
            folded = combine(folded, plane_shuffle_xor(folded, comptime![1u32 << level]), reduction);
        }
        if comptime![near < team] {
            let mut board = self.board;
            board[UNIT_POS_X as usize] = folded;
            sync_cube();
            folded = tree(&board, UNIT_POS_X as usize / team * team, team, near, reduction);
            sync_cube();
        }
        folded
    }

    /// The value of the unit whose index differs from this one's in the bit `distance`.
    pub fn swap(&self, value: Quad<f32>, #[comptime] distance: usize) -> Quad<f32> {
        if comptime![distance < self.plane] {
            plane_shuffle_xor(value, comptime![distance as u32])
        } else {
            let mut board = self.quad_board;
            board[UNIT_POS_X as usize] = value;
            sync_cube();
            let other = board[UNIT_POS_X as usize ^ distance];
            sync_cube();
            other
        }
    }
}

/// Folds every `stride`th of `length` values from `first`, as a balanced tree.
#[cube]
fn tree(
    board: &SharedMemory<f32>,
    first: usize,
    #[comptime] length: usize,
    #[comptime] stride: usize,
    #[comptime] reduction: Reduction,
) -> f32 {
    if comptime![length == stride] {
        board[first]
    } else {
        let half = comptime![length / 2];
        let low = tree(board, first, half, stride, reduction);
        combine(low, tree(board, first + half, half, stride, reduction), reduction)
    }
}

/// What changes nothing when it is combined. Some drivers assume that no value is infinite.
pub(crate) fn identity(reduction: Reduction) -> f32 {
    if reduction == Reduction::Sum { 0.0 } else { f32::MIN }
}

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
