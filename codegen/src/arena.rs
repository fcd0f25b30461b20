//! How values are laid out in an arena, and the first-fit allocator that places them there at compile time.

use std::ops::Range;

use tensorweld_graph::{DType, Type};

/// How a backend stores activations. All sizes are in 32-bit words.
#[derive(Debug, Clone, Copy)]
pub struct ArenaLayout {
    /// Gives the size of one row of a value of this type.
    pub row_words: fn(Type) -> usize,
    /// An int8 value has room for a multiple of this many rows.
    pub int8_rows: usize,
    /// Every value starts on a multiple of this.
    pub alignment: usize,
    /// No value crosses a multiple of this unless it is larger, so the arena can be several allocations.
    pub bank: usize,
}

impl ArenaLayout {
    /// The layout in system memory: one allocation, with values on cache lines.
    pub const HOST: Self = Self { row_words, int8_rows: 1, alignment: 16, bank: usize::MAX };
}

/// The 32-bit words that a group of int8 activations takes in system memory: its bytes, and the four words of
/// [`InputLayout::Int8`](crate::offload::InputLayout::Int8).
#[inline]
pub fn group_words(group: usize) -> usize {
    group / 4 + 4
}

/// The 32-bit words that one row of a value takes in system memory.
#[inline]
pub fn row_words(ty: Type) -> usize {
    match ty.dtype {
        DType::F32 | DType::U32 => ty.width(),
        DType::Int8 { group } => ty.width() / group * group_words(group),
        DType::State => 0,
    }
}

/// Places buffers, in the order of their first use, each at the lowest offset that is free.
pub struct FirstFit {
    layout: ArenaLayout,
    /// The buffers in use, by ascending offset.
    live: Vec<Allocation>,
    /// The end of the highest buffer so far, in words.
    pub size: usize,
}

struct Allocation {
    words: Range<usize>,
    /// The last time at which the buffer is needed.
    last_use: usize,
}

impl FirstFit {
    /// An empty arena.
    pub fn new(layout: ArenaLayout) -> Self {
        Self { layout, live: Vec::new(), size: 0 }
    }

    /// Returns the offset of a new buffer that is needed from time `first_use` to time `last_use`, both included.
    pub fn place(&mut self, words: usize, first_use: usize, last_use: usize) -> usize {
        self.live.retain(|allocation| allocation.last_use >= first_use);
        let ArenaLayout { alignment, bank, .. } = self.layout;
        let words = words.next_multiple_of(alignment);
        let within_a_bank =
            |offset: usize| if offset % bank + words > bank { offset.next_multiple_of(bank) } else { offset };

        let mut start = 0;
        let mut index = 0;
        while let Some(taken) = self.live.get(index).filter(|taken| taken.words.start < start + words) {
            start = within_a_bank(start.max(taken.words.end));
            index += 1;
        }
        self.live.insert(index, Allocation { words: start..start + words, last_use: last_use.max(first_use) });
        self.size = self.size.max(start + words);
        start
    }
}
