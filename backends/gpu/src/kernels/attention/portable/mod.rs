//! Attention in plain FMAs, for any device and any KV cache. It goes a page at a time, and of selected latents, or
//! those of blocks, each 64 count as a page.
//!
//! Each page starts a fresh softmax. A chunk's pages are merged first to last, and then so are the chunks: in a large
//! batch by the one cube that has their queries, and in a small one by [`Combine`](super::Combine), after they ran in
//! parallel.

mod page;
mod tiling;

use cubecl::prelude::*;
use page::{QueryTile, SharedTiles};
use tensorweld_driver::Access;
use tensorweld_graph::{PAGE_TOKENS, Rows};
pub(crate) use tiling::PortableTiling;

use super::cache::Cache;
use super::chunks::{Chunks, chunk_start};
use super::softmax::OnlineSoftmax;
use super::split::{NO_PARTIAL, SplitKv, chunks_of, partial_at};
use super::visible::{Interval, SelectedKeys, visible_keys};
use crate::definition::{Definition, Kernel, Quad, Start};
use crate::kernels::banks::Banking;
use crate::kernels::batch_table::BatchTable;

/// The portable attention kernel. Its buffers are the batch table, the anchor's operands, and the result or, with
/// split-KV, scratch.
#[derive(Debug)]
pub(crate) struct PortableAttention {
    pub tiling: PortableTiling,
    pub pages: Banking,
    /// With split-KV, the cubes on the z axis share out the chunks.
    pub split: Option<SplitKv>,
}

impl Kernel for PortableAttention {
    fn name(&self) -> &'static str {
        if self.split.is_some() { "attention_split_kv" } else { "attention" }
    }

    fn describe(&self) -> String {
        let PortableTiling { cube_heads, cube_tokens, .. } = self.tiling;
        let order = if self.split.is_some() { "in parallel" } else { "in series" };
        format!("{cube_heads} heads by {cube_tokens} tokens per cube, chunks {order}, by floats")
    }

    fn start(&self) -> Start {
        if self.split.is_some() { Start::WaitsFirst } else { Start::Late }
    }

    fn define(&self, definition: &mut Definition) {
        let tiling = self.tiling;
        let plane = definition.target.plane;
        let table = BatchTable::declare(definition);
        let all_queries = definition.buffer(Access::Read);
        let cache = Cache::declare(definition, tiling.attention.page, self.pages, Access::Read);
        let selected_keys = SelectedKeys::declare(definition, &table, tiling.attention);
        if let Some(split) = self.split {
            let partials = definition.buffer(Access::Write);
            attend_split_kv::expand(
                definition.scope(),
                table,
                all_queries,
                cache,
                selected_keys,
                partials,
                tiling,
                split,
                plane,
            );
        } else {
            let output = definition.buffer(Access::Write);
            attend_serially::expand(
                definition.scope(),
                table,
                all_queries,
                cache,
                selected_keys,
                output,
                tiling,
                plane,
            );
        }
    }
}

/// This cube's queries. There is a cube for every row, and it ends here unless its row is the first of a tile.
#[cube]
fn query_tile(table: &BatchTable, #[comptime] tiling: PortableTiling) -> QueryTile {
    let row = table.cube_row(comptime![Rows::Tokens]);
    let offset_in_tile = table.position(row) % tiling.cube_tokens;
    if offset_in_tile > 0 && table.index_in_segment(row) > 0 {
        terminate!();
    }
    let tokens = (tiling.cube_tokens - offset_in_tile).min(table.remaining_in_segment(row));
    let keys = Interval {
        first: visible_keys(table, row, tiling.attention).first,
        end: visible_keys(table, row + tokens - 1, tiling.attention).end,
    };
    QueryTile { row, tokens, keys, first_head: CUBE_POS_Y as usize * tiling.cube_heads, tiling }
}

/// An empty softmax for each of this unit's sums.
#[cube]
fn empty_softmaxes(#[comptime] tiling: PortableTiling) -> Sequence<OnlineSoftmax> {
    let mut softmaxes = Sequence::<OnlineSoftmax>::new();
    #[unroll]
    for _ in 0..comptime![tiling.sums_per_unit()] {
        softmaxes.push(OnlineSoftmax::empty());
    }
    softmaxes
}

/// The softmax over one chunk, for each of this unit's sums.
#[cube]
fn attend_to_chunk(
    shared: &SharedTiles,
    table: &BatchTable,
    cache: &Cache,
    selected_keys: &SelectedKeys,
    queries: &QueryTile,
    chunk: usize,
    #[comptime] chunks: Chunks,
) -> Sequence<OnlineSoftmax> {
    let first_key = chunk_start(chunk, chunks).max(queries.keys.first);
    let end_key = chunk_start(chunk + 1, chunks).min(queries.keys.end);
    let mut softmaxes = empty_softmaxes(queries.tiling);
    for page in first_key / PAGE_TOKENS..(end_key + comptime![PAGE_TOKENS - 1]) / PAGE_TOKENS {
        let sums = shared.attend(table, cache, selected_keys, queries, page);
        #[unroll]
        for sum in 0..softmaxes.len() {
            softmaxes.index_mut(sum).merge(shared.softmax(queries.query_of_sum(sum), sums[sum]));
        }
    }
    softmaxes
}

/// The kernel's body without split-KV: one cube merges all of its queries' chunks, and stores the results.
#[cube]
fn attend_serially(
    table: &BatchTable,
    all_queries: &Array<Quad<f32>>,
    cache: &Cache,
    selected_keys: &SelectedKeys,
    output: &mut Array<f32>,
    #[comptime] tiling: PortableTiling,
    #[comptime] plane: usize,
) {
    let chunks = comptime![Chunks::fine(tiling.attention)];
    let queries = query_tile(table, tiling);
    let shared = SharedTiles::new(all_queries, &queries, plane);
    let visible = chunks_of(queries.keys, chunks);
    let mut totals = empty_softmaxes(tiling);
    for chunk in visible.first..visible.end {
        let softmaxes = attend_to_chunk(&shared, table, cache, selected_keys, &queries, chunk, chunks);
        #[unroll]
        for sum in 0..totals.len() {
            totals.index_mut(sum).merge(softmaxes[sum]);
        }
    }
    #[unroll]
    for sum in 0..totals.len() {
        if queries.stores(sum) {
            totals[sum].store(output, queries.index(queries.query_of_sum(sum)), queries.value_quad(), tiling.attention);
        }
    }
}

/// The kernel's body with split-KV: a cube takes some of the chunks, and leaves a partial result for each.
#[cube]
fn attend_split_kv(
    table: &BatchTable,
    all_queries: &Array<Quad<f32>>,
    cache: &Cache,
    selected_keys: &SelectedKeys,
    partials: &mut Array<Quad<f32>>,
    #[comptime] tiling: PortableTiling,
    #[comptime] split: SplitKv,
    #[comptime] plane: usize,
) {
    let chunks = comptime![split.chunks()];
    let queries = query_tile(table, tiling);
    let visible = chunks_of(queries.keys, chunks);
    if visible.first + CUBE_POS_Z as usize >= visible.end {
        terminate!();
    }
    let shared = SharedTiles::new(all_queries, &queries, plane);
    for chunk in range_stepped(visible.first + CUBE_POS_Z as usize, visible.end, CUBE_COUNT_Z as usize) {
        let softmaxes = attend_to_chunk(&shared, table, cache, selected_keys, &queries, chunk, chunks);
        #[unroll]
        for sum in 0..softmaxes.len() {
            let query = queries.query_of_sum(sum);
            let first = partial_at(table, queries.row_of(query), queries.head_of(query), chunk, split);
            if queries.stores(sum) && first != NO_PARTIAL {
                let softmax = softmaxes[sum];
                partials[first + queries.value_quad()] = softmax.sums;
                if queries.value_quad() == 0 {
                    partials[first + comptime![tiling.attention.value_quads()]] = softmax.trailer();
                }
            }
        }
    }
}
