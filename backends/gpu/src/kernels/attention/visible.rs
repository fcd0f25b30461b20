//! Which keys a token sees under the causal mask, a sliding window or a selection, and where those keys are in the
//! cache.

use cubecl::prelude::*;
use tensorweld_driver::Access;

use super::AttentionShape;
use super::cache::{Cache, cached_rows};
use crate::definition::Definition;
use crate::kernels::batch_table::{BatchTable, BatchTableExpand};

/// A half-open range of keys or of chunks.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Interval {
    pub first: usize,
    pub end: usize,
}

/// The keys that a token sees, counted among the cached rows of its sequence or, in sparse attention, among its
/// selected keys. Without a selection, neither bound ever decreases along a segment.
#[cube]
pub(super) fn visible_keys(table: &BatchTable, row: usize, #[comptime] attention: AttentionShape) -> Interval {
    let run = comptime![attention.selection_run()];
    let mut end = cached_rows(table, row, attention.page);
    if comptime![attention.settings.lags] {
        end -= (table.replayed(row) + 1).min(end - 1);
    }
    if comptime![attention.selected.is_some()] {
        end = (end / run).min(comptime![attention.selected.unwrap()]) * run + end % run;
    }
    let mut first = 0usize.runtime();
    if comptime![attention.settings.skips_first] {
        first = select(end > 1, 1usize, 0usize);
    }
    if comptime![attention.window().is_some()] {
        first = first.max(end - end.min(comptime![attention.window().unwrap()]));
    }
    if comptime![attention.settings.sees_ahead] {
        end += table.remaining_in_segment(row) - 1;
    } else if comptime![attention.settings.sees_whole_images] {
        end += table.later_in_image(row);
    }
    Interval { first, end }
}

/// The keys that the indexer selected for each row, if the attention is sparse.
#[derive(CubeType)]
pub(super) struct SelectedKeys {
    chosen: Array<u32>,
    #[cube(comptime)]
    attention: AttentionShape,
}

impl SelectedKeys {
    /// Declares the buffer of selections. Dense attention has none, and the batch table stands in for it.
    pub fn declare(
        definition: &mut Definition,
        table: &BatchTableExpand,
        attention: AttentionShape,
    ) -> SelectedKeysExpand {
        let chosen = if attention.selected.is_some() { definition.buffer(Access::Read) } else { table.words.clone() };
        SelectedKeysExpand { chosen, attention }
    }
}

#[cube]
impl SelectedKeys {
    /// The physical page that holds one of the keys that a token sees, and the key's index in that page.
    pub fn locate(&self, table: &BatchTable, cache: &Cache, row: usize, key: usize) -> (usize, usize) {
        let attention = comptime![self.attention];
        let mut in_sequence = key;
        if comptime![attention.selected.is_some()] {
            let selected = comptime![attention.selected.unwrap()];
            let run = comptime![attention.selection_run()];
            let runs = cached_rows(table, row, attention.page) / run;
            // The unfinished run follows the chosen ones.
            let mut chosen = runs;
            if key / run < runs.min(selected) {
                chosen = (self.chosen[row * selected + key / run] as usize).min(runs - 1);
            }
            in_sequence = chosen * run + key % run;
        }
        cache.locate(table, row, in_sequence)
    }
}
