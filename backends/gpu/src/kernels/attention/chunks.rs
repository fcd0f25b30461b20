//! Where a softmax starts afresh. The boundaries depend on a key's position alone, so a token has the same bits whether
//! its chunks run side by side or in turn.

use cubecl::prelude::*;
use tensorweld_graph::PAGE_TOKENS;

use super::Attention;

const K: usize = 1024;
/// Longer than any context, so that the number of chunks has a bound.
const REST: usize = 1 << 30;

/// From which key on chunks have which length. Ending a chunk costs flash attention as much as some 200 keys, so these
/// are few: 18 at a depth of 16,384, 60 at 137,000 and never more than 107.
const COARSE: &[(usize, usize)] = &[
    (0, 256),
    (K, 512),
    (4 * K, K),
    (8 * K, 2 * K),
    (64 * K, 4 * K),
    (160 * K, 8 * K),
    (288 * K, 32 * K),
    (1056 * K, REST),
];

/// The same for the portable kernels, whose slower cubes need more chunks to fill a device: never more than 545.
const FINE: &[(usize, usize)] = &[
    (0, 64),
    (8 * K, 128),
    (16 * K, 256),
    (32 * K, 512),
    (64 * K, K),
    (128 * K, 2 * K),
    (256 * K, 8 * K),
    (1024 * K, REST),
];

/// How the keys of a sequence, or of a list, are cut into chunks of whole pages.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Chunks {
    /// All have this many keys. It is for windows and lists, of which a token sees few however long its sequence is.
    Even(usize),
    /// They grow with the position, as this table says.
    Growing(&'static [(usize, usize)]),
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
    /// For flash attention.
    pub fn coarse(attention: Attention) -> Self {
        Self::new(attention, COARSE, 32)
    }

    /// For the portable kernels.
    pub fn fine(attention: Attention) -> Self {
        Self::new(attention, FINE, 128)
    }

    /// A window or a list makes at most about `even_chunks`.
    fn new(attention: Attention, table: &'static [(usize, usize)], even_chunks: usize) -> Self {
        let even = |seen: usize| Self::Even((seen / even_chunks).next_power_of_two().max(table[0].1));
        attention.most_seen().map_or(Self::Growing(table), even)
    }

    fn tiers(self) -> Vec<Tier> {
        let table = match self {
            Self::Even(chunk_keys) => &[(0, chunk_keys)],
            Self::Growing(table) => table,
        };
        let mut tiers: Vec<Tier> = Vec::new();
        for (nth, &(first_key, chunk_keys)) in table.iter().enumerate() {
            let end_key = table.get(nth + 1).map_or(first_key + REST, |next| next.0);
            debug_assert!(chunk_keys.is_multiple_of(PAGE_TOKENS) && (end_key - first_key).is_multiple_of(chunk_keys));
            let first_chunk = tiers.last().map_or(0, |tier| tier.end_chunk);
            let end_chunk = first_chunk + (end_key - first_key) / chunk_keys;
            tiers.push(Tier { first_key, end_key, first_chunk, end_chunk, chunk_keys });
        }
        tiers
    }

    /// How many chunks hold the first `keys` keys. At least one.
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
