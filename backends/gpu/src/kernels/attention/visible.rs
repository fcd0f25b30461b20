//! Which keys a token sees, and where they are kept.

use cubecl::prelude::*;
use tensorweld_driver::Access;

use super::Attention;
use super::cache::{Cache, rows_added};
use crate::definition::Definition;
use crate::kernels::table::{Table, TableExpand};

/// Some consecutive keys or chunks.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Interval {
    pub first: usize,
    pub end: usize,
}

/// The keys that a token sees, among the rows of its sequence or of its list. Neither bound falls along a segment,
/// unless tokens have lists.
#[cube]
pub(super) fn visible_keys(table: &Table, row: usize, #[comptime] attention: Attention) -> Interval {
    let run = comptime![attention.run()];
    let mut end = rows_added(table, row, attention.page);
    if comptime![attention.listed.is_some()] {
        end = (end / run).min(comptime![attention.listed.unwrap()]) * run + end % run;
    }
    let mut first = 0usize.runtime();
    if comptime![attention.settings.skips_first] {
        first = select(end > 1, 1usize, 0usize);
    }
    if comptime![attention.window().is_some()] {
        first = first.max(end - end.min(comptime![attention.window().unwrap()]));
    }
    if comptime![attention.settings.sees_ahead] {
        end += table.remaining(row) - 1;
    }
    Interval { first, end }
}

/// Every row's chosen positions, if the attention has any.
#[derive(CubeType)]
pub(super) struct Lists {
    chosen: Array<u32>,
    #[cube(comptime)]
    attention: Attention,
}

impl Lists {
    /// Without lists it declares no buffer.
    pub fn declare(definition: &mut Definition, table: &TableExpand, attention: Attention) -> ListsExpand {
        let chosen = if attention.listed.is_some() { definition.buffer(Access::Read) } else { table.words.clone() };
        ListsExpand { chosen, attention }
    }
}

#[cube]
impl Lists {
    /// The page that has one of the keys that a token sees, and its index there.
    pub fn locate(&self, table: &Table, cache: &Cache, row: usize, key: usize) -> (usize, usize) {
        let attention = comptime![self.attention];
        let mut in_sequence = key;
        if comptime![attention.listed.is_some()] {
            let listed = comptime![attention.listed.unwrap()];
            let run = comptime![attention.run()];
            let runs = rows_added(table, row, attention.page) / run;
            // The unfinished run follows the chosen ones.
            let mut chosen = runs;
            if key / run < runs.min(listed) {
                chosen = (self.chosen[row * listed + key / run] as usize).min(runs - 1);
            }
            in_sequence = chosen * run + key % run;
        }
        cache.locate(table, row, in_sequence)
    }
}
