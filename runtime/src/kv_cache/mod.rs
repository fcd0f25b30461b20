//! The paged KV cache, and the prefix cache on top of it.
//!
//! A sequence's keys and values lie in *pages* of 64 tokens, which it lists in a page table, as in vLLM's
//! PagedAttention. Its recurrent state and sliding windows lie in one *slot*. The backend stores both; this module
//! hands out their numbers.
//!
//! Sequences with a common prefix share its pages by reference count. The prefix cache keeps finished sequences for
//! that, and can spill them to disk.

mod allocator;
mod build_id;
mod entries;
mod fingerprint;
mod paging;
mod prefix_cache;
mod prefix_index;
mod scope;
mod sequence;
mod spill;
mod spill_format;
mod spill_io;

pub(crate) use allocator::{Allocator, Capacity, Refusal};
pub(crate) use build_id::digest as build_digest;
pub(crate) use entries::Lineage;
pub(crate) use fingerprint::{content_digest, fingerprint};
pub(crate) use prefix_cache::{CacheLimits, PrefixCache, PrefixMatch};
pub(crate) use scope::CacheScope;
pub(crate) use sequence::{Sequence, StatePart, common_prefix_len};
pub(crate) use spill::{LoadState, Spill, SpillLoad};
