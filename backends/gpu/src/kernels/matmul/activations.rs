//! The rows that the portable product reads, a *stage* at a time: 128 int8 values, or 32 floats.
//!
//! A stage of int8 is eight quads of codes, and a quad with the scale of each 32.

use cubecl::prelude::*;
use tensorweld_graph::{DType, Reduction, Type};

use super::block::Block;
use crate::definition::Quad;
use crate::kernels::quads::{quad_of_run, total};
use crate::kernels::team::Teams;
use crate::weights::layout::{QUARTER, SLOTS, SPAN};

/// The quads of a stage. The odd number also keeps rows in shared memory off each other's banks.
pub(crate) const STAGE_QUADS: usize = 9;
const SCALES_AT: usize = STAGE_QUADS - 1;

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
        if comptime![staged_rows > 0] {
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

    /// The scale of each 32 int8 values.
    pub fn scales(&self, row: usize) -> Quad<f32> {
        Quad::<f32>::reinterpret(self.quad(row, SCALES_AT))
    }
}

/// Four values that are rounded to bytes, with the terms of their group.
#[derive(CubeType, Clone, Copy)]
pub(crate) struct Quantised {
    pub codes: u32,
    pub scale: f32,
    /// What the group's codes stand for, added up.
    pub sum: f32,
}

/// Rounds to int8. Neighbouring units have the quads of a group.
#[cube]
pub(crate) fn quantise(x: Quad<f32>, teams: &Teams, #[comptime] group: usize, #[comptime] has_sum: bool) -> Quantised {
    let peak = teams.fold(magnitude(x), comptime![group / 4], comptime![Reduction::Max]);
    let levels = (x * Quad::new(127.0 / peak)).round();
    let bytes = Quad::<u32>::reinterpret(Quad::<i32>::cast_from(levels));
    let codes = bytes[0] & 0xff | (bytes[1] & 0xff) << 8 | (bytes[2] & 0xff) << 16 | bytes[3] << 24;
    let scale = peak / 127.0;
    let sum = if has_sum {
        teams.fold(total(levels), comptime![group / 4], comptime![Reduction::Sum]) * scale
    } else {
        scale
    };
    Quantised { codes, scale, sum }
}

/// Stores the `quad`th four values of a row of `spans` stages.
#[cube]
pub(crate) fn store_in_stage(to: &mut Array<u32>, row: usize, quad: usize, bytes: Quantised, #[comptime] spans: usize) {
    let nth = quad % comptime![SPAN / 4];
    let stage = (row * spans + quad / comptime![SPAN / 4]) * comptime![4 * STAGE_QUADS];
    to[stage + nth] = bytes.codes;
    if nth % SLOTS == 0 {
        to[stage + comptime![4 * SCALES_AT] + nth / SLOTS] = u32::reinterpret(bytes.scale);
    }
}

/// The largest magnitude, but enough to keep `127 / magnitude` finite. A NaN, which a maximum would drop, is infinite.
#[cube]
pub(super) fn magnitude(x: Quad<f32>) -> f32 {
    let bits = Quad::<u32>::reinterpret(x) & Quad::new(0x7fff_ffffu32);
    let largest = bits[0].max(bits[1]).max(bits[2].max(bits[3]));
    f32::reinterpret(largest.clamp(comptime![(f32::MIN_POSITIVE * 127.0).to_bits()], 0x7f80_0000u32))
}
