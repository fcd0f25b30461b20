//! The rows that a cube multiplies by one matrix.
//!
//! With a stack of matrices, every slot of every row counts as a row of the result.

use cubecl::prelude::*;

/// How a cube finds its rows and its matrix.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Selection {
    /// The third axis counts matrices, and each has that slot of every row. One matrix has one slot.
    InOrder,
    /// The third axis counts slots, and a cube's one row names the matrix.
    Named,
    /// The third axis counts matrices, whose rows [`ByExpert`](crate::kernels::routing::ByExpert) has listed.
    Listed,
}

#[derive(CubeType, Clone)]
pub(crate) struct Block {
    /// Counted from the first that is bound.
    pub matrix: usize,
    /// Its first row, or that row's place in the list.
    pub first: usize,
    /// How many rows follow the first, in this block and later ones.
    pub more: usize,
    pub list: Slice<u32>,
    #[cube(comptime)]
    pub selection: Selection,
    #[cube(comptime)]
    pub slots: usize,
}

#[cube]
impl Block {
    /// The row of the result that is its `nth`. Those past its last repeat that.
    pub fn row(&self, nth: usize) -> usize {
        if comptime![self.selection == Selection::Listed] {
            self.list[self.first + nth.min(self.more)] as usize
        } else {
            self.first + nth.min(self.more) * self.slots
        }
    }
}
