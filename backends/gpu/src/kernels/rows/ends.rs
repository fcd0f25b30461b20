//! Where a row program's inputs come from and where its results go, which need not be plain memory.

use cubecl::prelude::*;
use tensorweld_driver::Access;
use tensorweld_graph::{DType, Rows, Type};

use super::expand::Index;
use super::{ValuesExpand, strips};
use crate::definition::{Definition, Quad};
use crate::intrinsics::pin;
use crate::kernels::attention::cache::{Cache, CacheExpand, PageShape};
use crate::kernels::attention::{Partials, PartialsExpand, SplitKv};
use crate::kernels::banks::Banking;
use crate::kernels::conv::{Conv, Convolver, ConvolverExpand};
use crate::kernels::matmul::pipeline::packed::Packed;
use crate::kernels::routing;
use crate::kernels::table::Table;

/// How an input is read.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Source {
    /// From its one buffer.
    Memory,
    /// It is computed as it is read. Its buffers are the signal, the taps and the history.
    Conv(Conv),
    /// It is attention's result, whose heads are whole quads. Its buffer is the scratch that has the partial results.
    Combine(SplitKv),
}

/// What becomes of a result. Each has one buffer, but for an append.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sink {
    Memory,
    /// Memory, in a step whose values are being watched. No launch reads it.
    Watched,
    /// The keys or the values of the program's KV cache with this index. Its heads are whole quads.
    Append {
        cache: usize,
        is_key: bool,
    },
    /// The indices of its `k` highest elements. It is one strip.
    TopK {
        k: usize,
    },
}

/// A KV cache that is appended to.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Appended {
    pub shape: PageShape,
    pub pages: Banking,
}

/// A declared [`Source`].
pub(super) enum Reader {
    Memory { buffer: NativeExpand<Array<Quad<u32>>>, row_quads: usize },
    Conv(ConvolverExpand),
    Combine { partials: PartialsExpand, head_quads: usize },
}

impl Reader {
    pub fn declare(definition: &mut Definition, source: Source, ty: Type) -> Self {
        match source {
            Source::Memory => Self::of_buffer(definition.value(ty), ty),
            Source::Conv(conv) => Self::Conv(Convolver::declare(definition, conv)),
            Source::Combine(split) => {
                Self::Combine { partials: Partials::declare(definition, split), head_quads: ty.shape.last() / 4 }
            }
        }
    }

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

#[cube]
pub(super) fn read_combined(
    partials: &Partials,
    table: &Table,
    row: usize,
    quad: usize,
    #[comptime] head_quads: usize,
) -> Quad<u32> {
    let combined = partials.result_quad(table, row, quad / head_quads, quad % head_quads);
    // A zero that the compiler does not know keeps fast math from joining the combine's arithmetic to the program's.
    let zero = u32::reinterpret(table.one()) ^ comptime![1f32.to_bits()];
    Quad::<u32>::reinterpret(combined) ^ Quad::new(zero)
}

/// A declared [`Sink`].
pub(super) enum Writer {
    Floats(NativeExpand<Array<f32>>),
    Quads(NativeExpand<Array<Quad<f32>>>),
    Int8 { to: NativeExpand<Array<u32>>, group: usize, packed: Option<Packed>, axis: Rows },
    Append { cache: CacheExpand, head_quads: usize, is_key: bool },
    TopK { to: NativeExpand<Array<u32>>, k: usize },
}

impl Writer {
    pub fn declare(definition: &mut Definition, sink: Sink, ty: Type, caches: &[CacheExpand]) -> Self {
        match (sink, ty.dtype) {
            (Sink::Append { cache, is_key }, _) => {
                Self::Append { cache: caches[cache].clone(), head_quads: ty.shape.last() / 4, is_key }
            }
            (Sink::TopK { k }, _) => Self::TopK { to: definition.buffer(Access::Write), k },
            (_, DType::Int8 { group }) => {
                let packed = Packed::of(ty).filter(|_| definition.target.gemm.is_some());
                Self::Int8 { to: definition.buffer(Access::Write), group, packed, axis: ty.rows }
            }
            _ if ty.width().is_multiple_of(4) => Self::Quads(definition.buffer(Access::Write)),
            _ => Self::Floats(definition.buffer(Access::Write)),
        }
    }

    /// Reads what it needs of the table, which may come before the wait for earlier launches.
    pub fn prepare(&self, scope: &mut Scope, values: &ValuesExpand) -> Vec<Index> {
        let table = values.table.clone();
        let facts = match self {
            Self::Int8 { axis, .. } => vec![table.__expand_rows_method(scope, *axis)],
            Self::Append { cache, .. } => {
                let (page, token) = cache.clone().__expand_destination_method(scope, table, values.row.clone());
                vec![page, token]
            }
            _ => Vec::new(),
        };
        for fact in facts.iter().filter(|_| values.program.pins_loads) {
            let word = u32::__expand_cast_from(scope, fact.clone());
            pin::expand(scope, word);
        }
        facts
    }

    /// Stores a unit's quads of a strip, given what [`prepare`](Self::prepare) found.
    pub fn write(&self, scope: &mut Scope, strip: strips::MadeExpand, facts: &[Index]) {
        match self {
            Self::Floats(to) => strips::write_floats::expand(scope, strip, to.clone()),
            Self::Quads(to) => strips::write_quads::expand(scope, strip, to.clone()),
            Self::Int8 { to, group, packed, .. } => {
                let rows = facts[0].clone();
                strips::write_int8::expand(scope, strip, to.clone(), rows, *group, *packed);
            }
            Self::Append { cache, head_quads, is_key } => {
                let (page, token) = (facts[0].clone(), facts[1].clone());
                append::expand(scope, strip, cache.clone(), page, token, *head_quads, *is_key);
            }
            Self::TopK { to, k } => rank::expand(scope, strip, to.clone(), *k),
        }
    }
}

#[cube]
fn append(
    made: &strips::Made,
    cache: &mut Cache,
    page: usize,
    token: usize,
    #[comptime] head_quads: usize,
    #[comptime] is_key: bool,
) {
    #[unroll]
    for layer in 0..comptime![made.strips.layers()] {
        let at = made.own_quad(layer);
        if at < comptime![made.strips.width / 4] {
            cache.append_quad(page, token, at / head_quads, at % head_quads, made.quads[layer], is_key);
        }
    }
}

#[cube]
fn rank(made: &strips::Made, best: &mut Array<u32>, #[comptime] k: usize) {
    routing::rank(made.quads[0], best, made.row, comptime![made.strips.width], k);
}
