//! Where a row program's inputs come from and where its results go. Besides plain memory, that may be the work of a
//! neighbouring step that was merged into the program.

use cubecl::prelude::*;
use tensorweld_driver::Access;
use tensorweld_graph::{DType, Rows, Type};

use super::tile::{self, TileQuads, TileQuadsExpand};
use crate::definition::{Definition, Index, Quad};
use crate::intrinsics::pin;
use crate::kernels::attention::cache::{Cache, CacheExpand, PageShape};
use crate::kernels::attention::{Partials, PartialsExpand, SplitKv};
use crate::kernels::banks::Banking;
use crate::kernels::batch_table::{BatchTable, BatchTableExpand};
use crate::kernels::conv::{Conv, ConvBuffers, ConvBuffersExpand};
use crate::kernels::matmul::tensor_core::PackedLayout;
use crate::kernels::routing;

/// How an input of a row program is read.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Source {
    /// The input is loaded from its one buffer.
    Memory,
    /// The input is a convolution, which is computed as it is read. Its buffers are the signal, the taps and the
    /// history.
    Conv(Conv),
    /// The input is the result of split-KV attention, which is combined as it is read. Its heads are whole quads, and
    /// its buffer is the scratch that holds the partial results.
    Combine(SplitKv),
}

/// What becomes of a result of a row program. Each sink but an append has one buffer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sink {
    Memory,
    /// The result is stored only while values are being captured, since no launch reads it.
    Observed,
    /// The result is appended as the keys or the values of the program's KV cache with this index. Its heads are whole
    /// quads.
    Append {
        cache: usize,
        is_key: bool,
    },
    /// The indices of the result's `k` highest elements are stored. The result fits one row tile.
    TopK {
        k: usize,
    },
}

/// A KV cache that a row program appends to.
#[derive(Debug, Clone, Copy)]
pub(crate) struct AppendedCache {
    pub shape: PageShape,
    pub pages: Banking,
}

/// The sources and the sinks of a row program.
#[derive(Debug, Clone, Default)]
pub(crate) struct ProgramIo {
    /// The source of each input.
    pub sources: Vec<Source>,
    /// The KV caches that [`Sink::Append`] refers to.
    pub caches: Vec<AppendedCache>,
    /// The sink of each result.
    pub sinks: Vec<Sink>,
}

/// A [`Source`] with its buffers.
pub(super) enum Reader {
    Memory { buffer: NativeExpand<Array<Quad<u32>>>, row_quads: usize },
    Conv(ConvBuffersExpand),
    Combine { partials: PartialsExpand, head_quads: usize },
}

impl Reader {
    pub fn declare(definition: &mut Definition, source: Source, ty: Type) -> Self {
        match source {
            Source::Memory => Self::of_buffer(definition.value(ty), ty),
            Source::Conv(conv) => Self::Conv(ConvBuffers::declare(definition, conv)),
            Source::Combine(split) => {
                Self::Combine { partials: Partials::declare(definition, split), head_quads: ty.shape.last() / 4 }
            }
        }
    }

    /// A reader of a value of this type from plain memory.
    pub fn of_buffer(buffer: NativeExpand<Array<Quad<u32>>>, ty: Type) -> Self {
        let counts_from_row = ty.rows != Rows::Shared && ty.width().is_multiple_of(4);
        Self::Memory { buffer, row_quads: if counts_from_row { ty.width() / 4 } else { 0 } }
    }
}

#[cube]
pub(super) fn read_memory(
    buffer: &Array<Quad<u32>>,
    row: usize,
    quad: usize,
    #[comptime] row_quads: usize,
) -> Quad<u32> {
    buffer[row * row_quads + quad]
}

/// Reads one quad of a row of attention's result, by combining its partial results.
#[cube]
pub(super) fn read_combined(
    partials: &Partials,
    table: &BatchTable,
    row: usize,
    quad: usize,
    #[comptime] head_quads: usize,
) -> Quad<u32> {
    let combined = partials.result_quad(table, row, quad / head_quads, quad % head_quads);
    // A zero that the compiler does not know keeps fast math from joining the combine's arithmetic to the program's.
    let zero = u32::reinterpret(table.opaque_one()) ^ comptime![1f32.to_bits()];
    Quad::<u32>::reinterpret(combined) ^ Quad::new(zero)
}

/// A [`Sink`] with its buffers.
pub(super) enum Writer {
    Floats(NativeExpand<Array<f32>>),
    Quads(NativeExpand<Array<Quad<f32>>>),
    Int8 { output: NativeExpand<Array<u32>>, group: usize, packed: Option<PackedLayout>, axis: Rows },
    Append { cache: CacheExpand, head_quads: usize, is_key: bool },
    TopK { output: NativeExpand<Array<u32>>, k: usize },
}

impl Writer {
    pub fn declare(definition: &mut Definition, sink: Sink, ty: Type, caches: &[CacheExpand]) -> Self {
        match (sink, ty.dtype) {
            (Sink::Append { cache, is_key }, _) => {
                Self::Append { cache: caches[cache].clone(), head_quads: ty.shape.last() / 4, is_key }
            }
            (Sink::TopK { k }, _) => Self::TopK { output: definition.buffer(Access::Write), k },
            (_, DType::Int8 { group }) => {
                let packed = PackedLayout::of(ty).filter(|_| definition.target.gemm.is_some());
                Self::Int8 { output: definition.buffer(Access::Write), group, packed, axis: ty.rows }
            }
            _ if ty.width().is_multiple_of(4) => Self::Quads(definition.buffer(Access::Write)),
            _ => Self::Floats(definition.buffer(Access::Write)),
        }
    }

    /// Reads the metadata that the sink needs from the batch table, which may be done before the wait for earlier
    /// launches.
    pub fn prepare(&self, scope: &mut Scope, table: BatchTableExpand, row: Index, pins_loads: bool) -> Vec<Index> {
        let metadata = match self {
            Self::Int8 { axis, .. } => vec![table.__expand_rows_method(scope, *axis)],
            Self::Append { cache, .. } => {
                let (page, token) = cache.clone().__expand_destination_method(scope, table, row);
                vec![page, token]
            }
            _ => Vec::new(),
        };
        for word_of_table in metadata.iter().filter(|_| pins_loads) {
            let word = u32::__expand_cast_from(scope, word_of_table.clone());
            pin::expand(scope, word);
        }
        metadata
    }

    /// Stores a unit's quads of a row tile, given the `metadata` that [`prepare`](Self::prepare) read.
    pub fn write(&self, scope: &mut Scope, tile: TileQuadsExpand, metadata: &[Index]) {
        match self {
            Self::Floats(output) => tile::write_floats::expand(scope, tile, output.clone()),
            Self::Quads(output) => tile::write_quads::expand(scope, tile, output.clone()),
            Self::Int8 { output, group, packed, .. } => {
                let rows = metadata[0].clone();
                tile::write_int8::expand(scope, tile, output.clone(), rows, *group, *packed);
            }
            Self::Append { cache, head_quads, is_key } => {
                let page = metadata[0].clone();
                let token = metadata[1].clone();
                append::expand(scope, tile, cache.clone(), page, token, *head_quads, *is_key);
            }
            Self::TopK { output, k } => rank::expand(scope, tile, output.clone(), *k),
        }
    }
}

#[cube]
fn append(
    tile: &TileQuads,
    cache: &mut Cache,
    page: usize,
    token: usize,
    #[comptime] head_quads: usize,
    #[comptime] is_key: bool,
) {
    #[unroll]
    for nth_quad in 0..comptime![tile.tiling.quads_per_unit()] {
        let quad = tile.own_quad(nth_quad);
        if quad < comptime![tile.tiling.width / 4] {
            cache.append_quad(page, token, quad / head_quads, quad % head_quads, tile.quads[nth_quad], is_key);
        }
    }
}

#[cube]
fn rank(tile: &TileQuads, best: &mut Array<u32>, #[comptime] k: usize) {
    routing::rank_top_k(tile.quads[0], best, tile.row, comptime![tile.tiling.width], k);
}
