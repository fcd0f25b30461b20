//! The rows that a product reads, a *stage* at a time: 128 int8 values, or 32 floats.
//!
//! A stage of int8 is eight quads of codes, in the order of the weights' slots, and a quad with the scale of each 32.

use cubecl::prelude::*;
use tensorweld_graph::{DType, Type};

use super::block::Block;
use crate::definition::Quad;
use crate::intrinsics::displace_next_index;
use crate::kernels::quads::quad_of_run;
use crate::weights::layout::{QUARTER, SPAN};

/// The quads of a stage. The odd number also keeps rows in shared memory off each other's banks.
pub(crate) const STAGE_QUADS: usize = 9;
pub(crate) const SCALES_AT: usize = STAGE_QUADS - 1;

/// The 32-bit words of a value's row.
pub(crate) fn row_words(ty: Type) -> usize {
    match ty.dtype {
        DType::F32 | DType::U32 => ty.width(),
        DType::Int8 { .. } => ty.width() / ty.shape.last() * Stages::of(ty).count() * 4 * STAGE_QUADS,
        DType::State => 0,
    }
}

/// How rows are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stages {
    Int8 {
        count: usize,
    },
    Floats {
        width: usize,
    },
    /// One stage of whole blocks of rows, in shared memory.
    Staged {
        rows: usize,
    },
}

impl Stages {
    pub fn of(ty: Type) -> Self {
        match ty.dtype {
            DType::Int8 { .. } => Self::Int8 { count: ty.shape.last().div_ceil(SPAN) },
            _ => Self::Floats { width: ty.shape.last() },
        }
    }

    pub fn count(self) -> usize {
        match self {
            Self::Int8 { count } => count,
            Self::Floats { width } => width.div_ceil(QUARTER),
            Self::Staged { .. } => 1,
        }
    }

    /// The quads of a stage that hold something.
    pub fn quads(self) -> usize {
        if matches!(self, Self::Floats { .. }) { QUARTER / 4 } else { STAGE_QUADS }
    }

    fn staged_rows(self) -> usize {
        if let Self::Staged { rows } = self { rows } else { 0 }
    }

    fn float_width(self) -> usize {
        if let Self::Floats { width } = self { width } else { 0 }
    }
}

/// One stage of a block's rows, in device or shared memory.
#[derive(CubeType, Clone)]
pub(crate) struct Stage {
    pub quads: Slice<Quad<u32>>,
    pub block: Block,
    /// In shared memory, which of the turns.
    pub index: usize,
    /// The rows of the result that each of these serves.
    #[cube(comptime)]
    pub uses: usize,
    #[cube(comptime)]
    pub stages: Stages,
}

#[cube]
impl Stage {
    pub fn quad(&self, row: usize, nth: usize) -> Quad<u32> {
        let (count, quads) = (comptime![self.stages.count()], comptime![self.stages.quads()]);
        let (width, staged_rows) = (comptime![self.stages.float_width()], comptime![self.stages.staged_rows()]);
        if comptime![staged_rows == 1] {
            self.quads[self.index * quads + nth]
        } else if comptime![staged_rows > 0] {
            self.quads[(self.index * staged_rows + row) * quads + nth]
        } else if comptime![width == 0] {
            self.quads[(self.block.row(row) / self.uses * count + self.index) * quads + nth]
        } else {
            quad_of_run::<u32>(
                &self.quads,
                self.block.row(row) / self.uses,
                self.index * quads + nth,
                width,
                comptime![count * quads],
            )
        }
    }

    /// A quad of int8 that is some stages, rows and quads further on. It is for CUDA alone.
    pub fn displaced_quad(
        &self,
        row: usize,
        nth: usize,
        #[comptime] stages: usize,
        #[comptime] rows: usize,
        #[comptime] quads: usize,
    ) -> Quad<u32> {
        let staged_rows = comptime![self.stages.staged_rows()];
        if comptime![staged_rows > 1] {
            displace_next_index(comptime![(stages * staged_rows + rows) * STAGE_QUADS + quads]);
            self.quad(row, nth)
        } else if comptime![staged_rows == 1] {
            displace_next_index(comptime![stages * STAGE_QUADS + quads]);
            self.quad(row, nth)
        } else {
            let first =
                (self.block.row(row + rows) / self.uses * comptime![self.stages.count()] + self.index) * STAGE_QUADS;
            displace_next_index(comptime![stages * STAGE_QUADS + quads]);
            self.quads[first + nth]
        }
    }

    /// The scale of each 32 int8 values.
    pub fn scales(&self, row: usize) -> Quad<f32> {
        Quad::<f32>::reinterpret(self.quad(row, SCALES_AT))
    }
}
