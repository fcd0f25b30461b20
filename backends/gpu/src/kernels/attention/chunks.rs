//! The *KV chunks*, at each of which the online softmax starts afresh. Their boundaries depend on a key's position
//! alone, so a token has the same bits whether its chunks run in parallel or one after another.

use cubecl::prelude::*;
use tensorweld_graph::PAGE_TOKENS;

use super::AttentionShape;

/// A chunk length that exceeds any context, so that the number of chunks has a bound.
const UNBOUNDED: usize = 1 << 30;

/// From `first_key` on, chunks have `chunk_keys` keys.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ChunkSize {
    first_key: usize,
    chunk_keys: usize,
}

const fn from_key(first_key: usize, chunk_keys: usize) -> ChunkSize {
    ChunkSize { first_key, chunk_keys }
}

/// The chunks of flash attention. Ending a chunk costs it as much as some 200 keys, so they are few: 18 in a context of
/// 16,384, 60 in one of 137,000, and never more than 107.
const COARSE: &[ChunkSize] = &[
    from_key(0, 256),
    from_key(1 << 10, 512),
    from_key(4 << 10, 1024),
    from_key(8 << 10, 2048),
    from_key(64 << 10, 4096),
    from_key(160 << 10, 8192),
    from_key(288 << 10, 32_768),
    from_key(1056 << 10, UNBOUNDED),
];

/// The chunks of the portable kernels, whose slower cubes need more of them to fill a device: never more than 545.
const FINE: &[ChunkSize] = &[
    from_key(0, 64),
    from_key(8 << 10, 128),
    from_key(16 << 10, 256),
    from_key(32 << 10, 512),
    from_key(64 << 10, 1024),
    from_key(128 << 10, 2048),
    from_key(256 << 10, 8192),
    from_key(1024 << 10, UNBOUNDED),
];

/// How the keys of a sequence, or of a selection, are cut into chunks of whole pages.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Chunks {
    /// All chunks have this many keys. It is for sliding windows and selections, of which a token sees few keys however
    /// long its sequence is.
    Even(usize),
    /// Chunks grow with the position, as this table says.
    Growing(&'static [ChunkSize]),
}

/// Consecutive chunks of one length.
#[derive(Debug, Clone, Copy)]
struct Tier {
    first_key: usize,
    end_key: usize,
    first_chunk: usize,
    end_chunk: usize,
    chunk_keys: usize,
}

impl Chunks {
    /// The chunks for flash attention.
    pub fn coarse(attention: AttentionShape) -> Self {
        Self::new(attention, COARSE, 32)
    }

    /// The chunks for the portable kernels.
    pub fn fine(attention: AttentionShape) -> Self {
        Self::new(attention, FINE, 128)
    }

    /// Chunks that grow as in `table` or, for a sliding window or a selection, at most about `even_chunks` of one size.
    fn new(attention: AttentionShape, table: &'static [ChunkSize], even_chunks: usize) -> Self {
        let even = |visible: usize| Self::Even((visible / even_chunks).next_power_of_two().max(table[0].chunk_keys));
        attention.max_visible_keys().map_or(Self::Growing(table), even)
    }

    fn tiers(self) -> Vec<Tier> {
        let table = match self {
            Self::Even(chunk_keys) => &[from_key(0, chunk_keys)],
            Self::Growing(table) => table,
        };
        let mut tiers: Vec<Tier> = Vec::new();
        for (nth, &ChunkSize { first_key, chunk_keys }) in table.iter().enumerate() {
            let end_key = table.get(nth + 1).map_or(first_key + UNBOUNDED, |next| next.first_key);
            debug_assert!(chunk_keys.is_multiple_of(PAGE_TOKENS) && (end_key - first_key).is_multiple_of(chunk_keys));
            let first_chunk = tiers.last().map_or(0, |tier| tier.end_chunk);
            let end_chunk = first_chunk + (end_key - first_key) / chunk_keys;
            tiers.push(Tier { first_key, end_key, first_chunk, end_chunk, chunk_keys });
        }
        tiers
    }

    /// The number of chunks that hold the first `keys` keys, which is at least one.
    pub fn count(self, keys: usize) -> usize {
        let in_tier =
            |tier: Tier| (keys.clamp(tier.first_key, tier.end_key) - tier.first_key).div_ceil(tier.chunk_keys);
        self.tiers().into_iter().map(in_tier).sum::<usize>().max(1)
    }
}

/// The chunk that holds a key.
#[cube]
pub(super) fn chunk_of(key: usize, #[comptime] chunks: Chunks) -> usize {
    let mut chunk = 0usize;
    #[unroll]
    for nth in 0..comptime![chunks.tiers().len()] {
        let tier = comptime![chunks.tiers()[nth]];
        chunk += (key.max(tier.first_key).min(tier.end_key) - tier.first_key) / tier.chunk_keys;
    }
    chunk
}

/// A chunk's first key.
#[cube]
pub(super) fn chunk_start(chunk: usize, #[comptime] chunks: Chunks) -> usize {
    let mut key = 0usize;
    #[unroll]
    for nth in 0..comptime![chunks.tiers().len()] {
        let tier = comptime![chunks.tiers()[nth]];
        key += (chunk.max(tier.first_chunk).min(tier.end_chunk) - tier.first_chunk) * tier.chunk_keys;
    }
    key
}
