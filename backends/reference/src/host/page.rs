//! How a page of the KV cache in system memory holds its keys and values, as floats or as small integers.

use half::f16;
use tensorweld_codegen::KvCacheType;
use tensorweld_graph::{PAGE_TOKENS, State, StateKind};

/// The width of the matrices that the CPU's matmul kernels work on.
pub const TILE: usize = 64;
const _: () = assert!(TILE == PAGE_TOKENS, "a page of keys is one tile");

/// One head's part of a page, as rows of [`TILE`] elements, so that attention is two ordinary matmuls.
///
/// First come the keys, transposed: a row per key element, a column per token. Then, for each `TILE` elements of the
/// value, a row per token. In a cache of blocks, the shorter rows of keys lie end to end.
#[derive(Debug, Clone, Copy)]
pub struct HeadLayout {
    /// The dimension of a key.
    pub key_width: usize,
    /// The dimension of a value, which is zero in a cache of keys alone.
    pub value_width: usize,
    /// The number of tokens in a page, or of blocks in a cache of blocks.
    pub tokens: usize,
}

impl HeadLayout {
    /// The layout of a KV cache, or `None` for other state.
    #[inline]
    pub fn of(state: State) -> Option<Self> {
        let StateKind::Paged { key_width, extent } = state.kind else { return None };
        let key_width = key_width.min(state.shape.last());
        Some(Self { key_width, value_width: state.shape.last() - key_width, tokens: extent.page_rows() })
    }

    /// The number of tiles that a value spans.
    #[inline]
    pub fn value_tiles(self) -> usize {
        self.value_width.div_ceil(TILE)
    }

    /// The number of rows that the keys take.
    #[inline]
    pub fn key_rows(self) -> usize {
        (self.key_width * self.tokens).div_ceil(TILE)
    }

    /// The number of rows that keys and values take together.
    #[inline]
    pub fn rows(self) -> usize {
        self.key_rows() + self.value_tiles() * self.tokens
    }

    /// The index of an element of the head's `[key | value]` for a token of the page.
    #[inline]
    pub fn index(self, token: usize, element: usize) -> usize {
        match element.checked_sub(self.key_width) {
            None => element * self.tokens + token,
            Some(at) => (self.key_rows() + at / TILE * self.tokens + token) * TILE + at % TILE,
        }
    }
}

/// A head's part of a page of a quantised KV cache: its rows of codes,
/// then a row of scales for each group of key rows, then two scales for each
/// value row. A code is stored plus [`zero`](Self::zero). Four-bit codes have a row's second half in the high nibbles.
#[derive(Debug, Clone, Copy)]
pub struct QuantisedLayout {
    /// Where each element lies among the codes.
    pub head: HeadLayout,
    /// The bits of a code, 4 or 8.
    pub bits: usize,
}

/// The place of one quantised element.
struct CodeLocation {
    /// The byte that holds the code.
    byte: usize,
    /// The code's lowest bit in that byte.
    shift: usize,
    /// The index of its group's scale.
    scale: usize,
}

impl QuantisedLayout {
    /// The layout of a quantised KV cache, or `None` for other state and other types.
    #[inline]
    pub fn of(state: State, cache: KvCacheType) -> Option<Self> {
        let cache = cache.of(state);
        HeadLayout::of(state).filter(|_| cache.is_quantised()).map(|head| Self { head, bits: cache.bits() })
    }

    /// The stored code that stands for zero.
    #[inline]
    pub fn zero(self) -> f32 {
        (1 << (self.bits - 1)) as f32
    }

    /// The bytes of one row of codes.
    #[inline]
    pub fn row_bytes(self) -> usize {
        TILE * self.bits / 8
    }

    /// The bytes of all the codes, after which the scales begin.
    #[inline]
    pub fn code_bytes(self) -> usize {
        self.head.rows() * self.row_bytes()
    }

    /// The bytes of the head's codes and scales together.
    #[inline]
    pub fn bytes(self) -> usize {
        self.code_bytes() + size_of::<f16>() * self.value_scales(self.head.rows())
    }

    /// The index of the first of a value row's scales.
    #[inline]
    pub fn value_scales(self, row: usize) -> usize {
        self.head.key_width.div_ceil(KvCacheType::GROUP) * TILE
            + (row - self.head.key_width) * (TILE / KvCacheType::GROUP)
    }

    /// Where an element of a token's `[key | value]` is stored.
    #[inline]
    fn locate(self, token: usize, element: usize) -> CodeLocation {
        let index = self.head.index(token, element);
        let row = index / TILE;
        let column = index % TILE;
        let scale = if row < self.head.key_width {
            row / KvCacheType::GROUP * TILE + column
        } else {
            self.value_scales(row) + column / KvCacheType::GROUP
        };
        let shift = if self.bits == 4 { column / (TILE / 2) * 4 } else { 0 };
        CodeLocation { byte: row * self.row_bytes() + (column & (self.row_bytes() - 1)), shift, scale }
    }

    /// Dequantises one element of a token's `[key | value]` from the head's part of a page.
    pub fn read(self, page: &[u8], token: usize, element: usize) -> f32 {
        let (codes, scales) = page.split_at(self.code_bytes());
        let CodeLocation { byte, shift, scale } = self.locate(token, element);
        let code = codes[byte] >> shift & u8::MAX >> (8 - self.bits);
        (f32::from(code) - self.zero()) * bytemuck::cast_slice::<u8, f16>(scales)[scale].to_f32()
    }

    /// Quantises a token's key and value into the head's part of a page.
    pub fn write(self, page: &mut [u8], token: usize, key: &[f32], value: &[f32]) {
        let (codes, scales) = page.split_at_mut(self.code_bytes());
        let zero = self.zero();
        let scales = bytemuck::cast_slice_mut::<u8, f16>(scales);
        let mask = u8::MAX >> (8 - self.bits);
        for (start, part) in [(0, key), (key.len(), value)] {
            for (first, group) in (start..).step_by(KvCacheType::GROUP).zip(part.chunks(KvCacheType::GROUP)) {
                let (low, high) = group.iter().fold((0.0f32, 0.0f32), |(low, high), &x| (low.min(x), high.max(x)));
                let scale = f16::from_f32(if high > -low { high } else { low } / -zero).clamp(f16::MIN, f16::MAX);
                scales[self.locate(token, first).scale] = scale;
                let scale = if scale == f16::ZERO { 1.0 } else { scale.to_f32() };
                for (element, x) in (first..).zip(group) {
                    let CodeLocation { byte, shift, .. } = self.locate(token, element);
                    let code = ((x / scale + (zero + 0.5)) as u8).min(mask);
                    codes[byte] = codes[byte] & !(mask << shift) | code << shift;
                }
            }
        }
    }
}
