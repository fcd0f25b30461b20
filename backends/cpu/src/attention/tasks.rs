//! Deals a batch's queries out to attention's tasks.
//!
//! A long segment is cut into blocks of queries. Short segments that begin with the same pages, as the replies to one
//! system prompt do, go into one task, which then reads those pages once for all of them (cascade attention).

use std::ops::Range;

use smallvec::SmallVec;
use tensorweld_graph::{Batch, PAGE_TOKENS, Segment};

/// The most queries that pass over a page together.
pub(super) const MAX_QUERIES: usize = 96;
/// Groups of segments stay small enough for each thread to get this many tasks.
const TASKS_PER_THREAD: usize = 4;

/// Some queries of one KV head in one segment. Query `q` belongs to token `q / gqa_ratio`, and to the KV head's query
/// head `q % gqa_ratio`.
pub(super) struct Part<'a> {
    pub segment: &'a Segment,
    pub queries: Range<usize>,
}

/// The parts of one task.
struct Group {
    parts: Range<usize>,
    queries: usize,
    shared_pages: usize,
}

/// The tasks of one KV head. Every head has the same.
pub(super) struct Tasks<'a> {
    parts: SmallVec<[Part<'a>; 64]>,
    groups: SmallVec<[Group; 64]>,
}

/// What decides how queries are dealt out.
#[derive(Clone, Copy)]
pub(super) struct TaskShape {
    pub kv_heads: usize,
    pub gqa_ratio: usize,
    pub threads: usize,
    /// Whether the cache lies in pages, which sequences may share, and every query sees it from its start.
    pub may_share_pages: bool,
}

impl<'a> Tasks<'a> {
    pub fn new(batch: &'a Batch, TaskShape { kv_heads, gqa_ratio, threads, may_share_pages }: TaskShape) -> Self {
        let all_queries =
            kv_heads * gqa_ratio * batch.segments().iter().map(|segment| segment.tokens.len()).sum::<usize>();
        let block_queries = all_queries.div_ceil(threads).clamp(1, MAX_QUERIES);
        let group_queries = (all_queries / (TASKS_PER_THREAD * threads)).min(MAX_QUERIES);
        // The pages that were full before this batch.
        let past_pages = |segment: &Segment| &batch.pages(segment)[..segment.position / PAGE_TOKENS];

        let mut segments = SmallVec::<[&Segment; 64]>::from_iter(batch.segments());
        // Long segments have the long tasks, which should start first.
        segments
            .sort_unstable_by_key(|segment| (segment.tokens.len() * gqa_ratio < group_queries, past_pages(segment)));
        let mut tasks = Self { parts: SmallVec::new(), groups: SmallVec::new() };
        for segment in segments {
            let queries = segment.tokens.len() * gqa_ratio;
            // Later tokens have more keys, so they go first.
            for start in (0..queries).step_by(block_queries).rev() {
                let part = Part { segment, queries: start..queries.min(start + block_queries) };
                let own_pages = if may_share_pages { past_pages(segment) } else { &[] };
                let common = tasks.parts.last().map_or(0, |last| {
                    past_pages(last.segment).iter().zip(own_pages).take_while(|(a, b)| a == b).count()
                });
                tasks.push(part, common, group_queries);
            }
        }
        tasks
    }

    /// Adds a part that has `common_pages` in common with the one before. It joins that one's group if there is room,
    /// and if that is within a factor of two of what the group shares.
    fn push(&mut self, part: Part<'a>, common_pages: usize, group_queries: usize) {
        let index = self.parts.len();
        let queries = part.queries.len();
        self.parts.push(part);
        let is_alike = |group: &Group| {
            2 * common_pages > group.shared_pages && (group.parts.len() == 1 || common_pages <= 2 * group.shared_pages)
        };
        match self.groups.last_mut() {
            Some(group) if is_alike(group) && group.queries + queries <= group_queries => {
                let shared_pages =
                    if group.parts.len() == 1 { common_pages } else { common_pages.min(group.shared_pages) };
                *group = Group { parts: group.parts.start..index + 1, queries: group.queries + queries, shared_pages };
            }
            _ => self.groups.push(Group { parts: index..index + 1, queries, shared_pages: 0 }),
        }
    }

    pub fn len(&self) -> usize {
        self.groups.len()
    }

    /// A task's parts, and the number of leading pages that they have in common and see whole.
    pub fn get(&self, index: usize) -> (&[Part<'a>], usize) {
        let Group { parts, shared_pages, .. } = &self.groups[index];
        (&self.parts[parts.clone()], *shared_pages)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn segments_with_the_same_first_pages_share_a_task() {
        let mut batch = Batch::default();
        let tables: [&[u32]; 5] = [&[1, 2, 3, 4], &[7, 8], &[1, 2, 3, 5, 10], &[1, 9], &[1, 2, 6]];
        for (slot, pages) in tables.into_iter().enumerate() {
            batch.push(slot, pages.len() * PAGE_TOKENS - 1, &[0], pages, 1);
        }
        let slots_and_shared_pages = |may_share_pages| {
            let tasks = Tasks::new(&batch, TaskShape { kv_heads: 8, gqa_ratio: 2, threads: 1, may_share_pages });
            let describe =
                |(parts, shared): (&[Part], _)| (Vec::from_iter(parts.iter().map(|part| part.segment.slot)), shared);
            Vec::from_iter((0..tasks.len()).map(|index| describe(tasks.get(index))))
        };
        assert_eq!(slots_and_shared_pages(true), [(vec![3, 4, 0], 1), (vec![2], 0), (vec![1], 0)]);
        assert!(slots_and_shared_pages(false).iter().all(|(slots, shared)| slots.len() == 1 && *shared == 0));
    }
}
