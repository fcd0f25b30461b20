//! The layout of activations for the portable matmul, and their quantisation to int8.
//!
//! A row is read a *K tile* at a time: 128 int8 values, or 32 floats. A K tile of int8 is eight quads of codes, and
//! then a quad with the scale of each 32.

use cubecl::prelude::*;
use tensorweld_graph::{DType, Reduction, Type};

use crate::definition::Quad;
use crate::kernels::quads::quad_sum;
use crate::kernels::subwarp::SubWarps;
use crate::weights::layout::{K_BLOCK, QUARTER, QUARTER_QUADS};

/// The quads of a K tile of int8. The odd number also keeps rows in shared memory free of bank conflicts.
pub(crate) const K_TILE_QUADS: usize = 9;
/// The quad of a K tile that holds its scales.
pub(super) const SCALES_AT: usize = K_TILE_QUADS - 1;

/// The words that one row of a value of this type takes in the arena.
pub(crate) fn row_words(ty: Type) -> usize {
    match ty.dtype {
        DType::F32 | DType::U32 => ty.width(),
        DType::Int8 { .. } => ty.width() / ty.shape.last() * ActivationLayout::of(ty).k_tiles() * 4 * K_TILE_QUADS,
        DType::State => 0,
    }
}

/// How rows of activations are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ActivationLayout {
    /// Rows of `k_tiles` K tiles of int8, in device memory.
    Int8 { k_tiles: usize },
    /// Rows of `width` floats, in device memory.
    Floats { width: usize },
    /// One K tile of a block of `rows`, in shared memory.
    Shared { rows: usize },
}

impl ActivationLayout {
    pub fn of(ty: Type) -> Self {
        match ty.dtype {
            DType::Int8 { .. } => Self::Int8 { k_tiles: ty.shape.last().div_ceil(K_BLOCK) },
            _ => Self::Floats { width: ty.shape.last() },
        }
    }

    /// The K tiles of a row.
    pub fn k_tiles(self) -> usize {
        match self {
            Self::Int8 { k_tiles } => k_tiles,
            Self::Floats { width } => width.div_ceil(QUARTER),
            Self::Shared { .. } => 1,
        }
    }

    /// The quads of a K tile that hold data.
    pub fn quads(self) -> usize {
        if matches!(self, Self::Floats { .. }) { QUARTER / 4 } else { K_TILE_QUADS }
    }

    /// The rows of a K tile in shared memory, or 0 for any other layout.
    pub(super) fn shared_rows(self) -> usize {
        if let Self::Shared { rows } = self { rows } else { 0 }
    }

    /// The width of a row of floats in device memory, or 0 for any other layout.
    pub(super) fn float_width(self) -> usize {
        if let Self::Floats { width } = self { width } else { 0 }
    }
}

/// Four activations that are quantised to bytes, with the scale of their group.
#[derive(CubeType, Clone, Copy)]
pub(crate) struct Quantised {
    pub codes: u32,
    pub scale: f32,
    /// The sum of the group's dequantised values, which weights with offsets need.
    pub sum: f32,
}

/// Quantises to int8 with one absmax scale for each `group` values. Neighbouring units hold the quads of a group.
#[cube]
pub(crate) fn quantise(
    values: Quad<f32>,
    subwarps: &SubWarps,
    #[comptime] group: usize,
    #[comptime] has_sum: bool,
) -> Quantised {
    let abs_max = subwarps.reduce(max_magnitude(values), comptime![group / 4], comptime![Reduction::Max]);
    let rounded = (values * Quad::new(127.0 / abs_max)).round();
    let codes = low_bytes(rounded);
    let scale = abs_max / 127.0;
    let sum = if has_sum {
        subwarps.reduce(quad_sum(rounded), comptime![group / 4], comptime![Reduction::Sum]) * scale
    } else {
        scale
    };
    Quantised { codes, scale, sum }
}

/// Four whole numbers as the signed bytes of a word.
#[cube]
pub(super) fn low_bytes(rounded: Quad<f32>) -> u32 {
    let bytes = Quad::<u32>::reinterpret(Quad::<i32>::cast_from(rounded));
    bytes[0] & 0xff | (bytes[1] & 0xff) << 8 | (bytes[2] & 0xff) << 16 | bytes[3] << 24
}

/// Stores the `quad`th four values of a row of `k_tiles` K tiles.
#[cube]
pub(crate) fn store_in_k_tile(
    output: &mut Array<u32>,
    row: usize,
    quad: usize,
    quantised: Quantised,
    #[comptime] k_tiles: usize,
) {
    let quad_index = quad % comptime![K_BLOCK / 4];
    let tile_start = (row * k_tiles + quad / comptime![K_BLOCK / 4]) * comptime![4 * K_TILE_QUADS];
    output[tile_start + quad_index] = quantised.codes;
    if quad_index % QUARTER_QUADS == 0 {
        output[tile_start + comptime![4 * SCALES_AT] + quad_index / QUARTER_QUADS] = u32::reinterpret(quantised.scale);
    }
}

/// The largest magnitude in a quad, but at least enough to keep `127 / magnitude` finite. A NaN, which a maximum would
/// drop, becomes infinite.
#[cube]
pub(super) fn max_magnitude(values: Quad<f32>) -> f32 {
    let bits = Quad::<u32>::reinterpret(values) & Quad::new(0x7fff_ffffu32);
    let largest = bits[0].max(bits[1]).max(bits[2].max(bits[3]));
    f32::reinterpret(largest.clamp(comptime![(f32::MIN_POSITIVE * 127.0).to_bits()], 0x7f80_0000u32))
}
