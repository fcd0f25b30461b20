//! What every weight format gives the matmul kernel: a repack into tiles, a multiplication of one tile, and that
//! multiplication as data.

use std::sync::Arc;

use bytemuck::cast_slice;
use tensorweld_codegen::offload::TileProgram;

use crate::simd::{Bf16Dot, Simd};
use crate::tile::{Activations, Fma, Product, TileRow};

/// A matmul's activations, starting at the first row that a task multiplies.
pub(super) struct Operand<'a> {
    pub words: &'a [f32],
    /// For floats, the words from one row to the next. For int8, the rows from one group to the next.
    pub stride: usize,
    /// Present if each word is a pair of BF16 floats.
    pub pairs: Option<Bf16Dot>,
}

/// A product for which an [`Operand`] can hold the activations.
pub(super) trait OperandProduct: Product {
    fn activations<'a>(operand: &Operand<'a>) -> Activations<'a, Self>;
}

impl OperandProduct for Fma {
    fn activations<'a>(&Operand { words, stride, .. }: &Operand<'a>) -> Activations<'a, Self> {
        Activations { words, stride, product: Self }
    }
}

impl OperandProduct for Bf16Dot {
    fn activations<'a>(&Operand { words, stride, pairs }: &Operand<'a>) -> Activations<'a, Self> {
        Activations { words, stride, product: pairs.expect("the routines were chosen for paired activations") }
    }
}

impl Operand<'_> {
    pub fn int8(&self) -> Int8Activations<'_> {
        Int8Activations { words: cast_slice(self.words), rows: self.stride, first: 0 }
    }
}

/// Int8 activations as `[group][row]` entries. An entry has a group's codes, its scale, and its sums.
#[derive(Clone, Copy)]
pub(super) struct Int8Activations<'a> {
    pub words: &'a [u32],
    /// The entries from one group to the next.
    pub rows: usize,
    /// The entry of the first group of the first row to multiply.
    pub first: usize,
}

impl Int8Activations<'_> {
    #[inline(always)]
    pub fn skip(self, entries: usize) -> Self {
        Self { first: self.first + entries, ..self }
    }
}

/// `multiply(s, tile, x, y, scratch)` adds the product of a repacked tile and the first `y.len()` rows of `x` to `y`.
pub(super) type Multiply<S> = fn(S, &[u8], &Operand<'_>, &mut [TileRow], &mut [f32]);

/// `repack(s, rows, tile)` fills a tile from up to 64 rows as the file has them. With fewer rows, the tile must start
/// zeroed.
pub(super) type Repack<S> = Arc<dyn Fn(S, &[u8], &mut [u8]) + Send + Sync>;

/// `trace(inputs)` gives the arithmetic of the multiplication for a matrix with this many inputs.
pub(super) type Trace = Box<dyn Fn(usize) -> TileProgram + Send + Sync>;

/// The routines for one weight format and one type of activations.
pub(super) struct Routines<S> {
    pub multiply: Multiply<S>,
    pub repack: Repack<S>,
    pub trace: Trace,
}

impl<S> Routines<S> {
    pub fn new(
        multiply: Multiply<S>,
        repack: impl Fn(S, &[u8], &mut [u8]) + Send + Sync + 'static,
        trace: Trace,
    ) -> Self {
        Self { multiply, repack: Arc::new(repack), trace }
    }

    /// The same without a program, for arithmetic that a GPU cannot follow and that offloaded experts never use.
    pub fn untraced(self) -> Self {
        Self { trace: Box::new(|_| unreachable!("offloaded experts do not use these routines")), ..self }
    }
}

/// Prefetches the `nth` run of `bytes` after a tile's rows, which belongs to the next tile. A repack reads its 64 rows
/// side by side, and those are more streams than the hardware's own prefetcher follows.
#[inline(always)]
pub(super) fn prefetch_next_tile<S: Simd>(s: S, rows: &[u8], nth: usize, bytes: usize) {
    for line in 0..bytes.div_ceil(64) {
        s.prefetch(rows.as_ptr_range().end.wrapping_add(nth * bytes + 64 * line));
    }
}

/// Permutes the bits of a word: each moves to the position whose binary digits `high` and `low` are swapped. A few such
/// swaps transpose a matrix of bit fields.
#[inline(always)]
pub(super) fn swap_position_bits(word: u32, high: usize, low: usize) -> u32 {
    const POSITIONS_WITH_BIT: [u32; 5] = [0xAAAA_AAAA, 0xCCCC_CCCC, 0xF0F0_F0F0, 0xFF00_FF00, 0xFFFF_0000];
    let distance = (1 << high) - (1 << low);
    let differing = (word ^ word >> distance) & POSITIONS_WITH_BIT[low] & !POSITIONS_WITH_BIT[high];
    word ^ (differing | differing << distance)
}
