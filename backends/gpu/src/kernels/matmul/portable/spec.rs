//! The sizes of the portable kernels' tiles, and how each matmul is computed.

use std::ops::Range;

use tensorweld_codegen::{Bucket, Program};
use tensorweld_driver::{MatrixUnit, Target};
use tensorweld_graph::{DType, Type};

use crate::definition::UNITS;
use crate::kernels::matmul::activations::ActivationLayout;
use crate::weights::layout::{Layout, PAIRS};

/// The most weight tiles of a [narrow](SliceSpec::is_narrow) slice.
const NARROW_TILES: usize = 16;

/// The most splits of K, which is as many as a cube of the GEMV runs in parallel.
pub(super) const MAX_SPLITS: usize = UNITS / PAIRS;

/// The planes of a GEMM's cube that take different outputs. Each run of that many planes takes different rows.
pub(super) const PLANES_ALONG_OUTPUTS: usize = 4;
/// The weight tiles and the rows of one plane of the GEMM.
pub(super) const PLANE_TILES: usize = 2;
pub(super) const PLANE_ROWS: usize = 32;
/// The weight tiles and the rows of one cube of the GEMM.
pub(super) const GEMM_TILES: usize = PLANES_ALONG_OUTPUTS * PLANE_TILES;
pub(super) const GEMM_ROWS: usize = UNITS / 32 / PLANES_ALONG_OUTPUTS * PLANE_ROWS;

/// The instructions with which a matmul computes its dot products.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum DotMethod {
    /// Int8 values as halves, on Apple's simdgroup matrices.
    Simdgroup,
    /// Int8 values, by `dp4a` or its kin.
    IntDot,
    /// Floats, by FMAs.
    Floats,
}

/// How the portable kernels compute one matmul.
#[derive(Debug, Clone, Copy)]
pub(crate) struct MatmulSpec {
    pub(super) layout: Layout,
    pub(super) activations: ActivationLayout,
    /// The int8 activations that share a scale.
    pub(super) group: usize,
    pub(super) method: DotMethod,
    /// The rows of the result that each row of the input serves.
    pub(super) uses: usize,
}

impl MatmulSpec {
    /// For a weight in `layout` and an input of the type `input`, in batches of up to `max_rows`.
    pub fn new(layout: Layout, input: Type, matrices_per_row: usize, target: Target, max_rows: usize) -> Self {
        let has_simdgroup = target.matrix == Some(MatrixUnit::Simdgroup);
        let suits_simdgroup = max_rows > Bucket::SMALL_BATCH && layout.scheme().scaling.parts() == 1;
        let (group, method) = match input.dtype {
            DType::Int8 { group } if has_simdgroup && suits_simdgroup => (group, DotMethod::Simdgroup),
            DType::Int8 { group } => (group, DotMethod::IntDot),
            _ => (0, DotMethod::Floats),
        };
        let uses = matrices_per_row * input.shape.last() / input.width();
        Self { layout, activations: ActivationLayout::of(input), group, method, uses }
    }

    /// The K tiles of every split but the last.
    pub(super) fn split_k_tiles(self) -> usize {
        self.activations.k_tiles().div_ceil(MAX_SPLITS)
    }

    /// The number of splits of K.
    pub(super) fn splits(self) -> usize {
        self.activations.k_tiles().div_ceil(self.split_k_tiles())
    }
}

/// An *output slice*: a range of the weight tiles of one result, with the matmuls and the fused epilogue that compute
/// it.
#[derive(Debug, Clone)]
pub(crate) struct SliceSpec {
    pub matmuls: Vec<MatmulSpec>,
    pub epilogue: Program,
    pub tiles: Range<usize>,
}

impl SliceSpec {
    /// Whether the slice is in floats and has so few outputs that the GEMM would leave most of the device idle.
    pub fn is_narrow(&self) -> bool {
        self.matmuls.iter().all(|matmul| matmul.method == DotMethod::Floats) && self.tiles.len() <= NARROW_TILES
    }
}
