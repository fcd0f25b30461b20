//! Sets of strings, and whether the beginning of a string can still lead into one.

use std::sync::Arc;

use super::Refusal;
use super::automaton::{Automaton, State};
use super::budget::Budget;
use super::count::Count;

/// A set of strings.
pub(super) enum Strings {
    /// The strings of an `enum`, sorted.
    Listed(Vec<String>),
    Matching(Arc<Matching>),
}

/// The items of a sorted list whose text begins with `prefix`.
pub(crate) fn with_prefix<'a, T>(
    sorted: &'a [T],
    prefix: &'a str,
    text: impl Fn(&T) -> &str,
) -> impl Iterator<Item = &'a T> {
    let first = sorted.partition_point(|item| text(item) < prefix);
    sorted[first..].iter().take_while(move |item| text(item).starts_with(prefix))
}

/// The strings within some bounds on length that match all the patterns of an automaton. A length is only ever counted,
/// so a large bound costs nothing.
pub(super) struct Matching {
    pub automaton: Arc<Automaton>,
    length: Count,
    /// For each state, the fewest characters that lead to a match.
    distances: Vec<Option<usize>>,
    /// Row `n` has the states that can still lead to a match of a valid length when the text is `n` short of its
    /// minimum. The last row also holds for all that would follow it.
    short_of_min: Vec<Vec<bool>>,
}

impl Matching {
    pub fn new(
        automaton: Arc<Automaton>,
        patterns: usize,
        length: Count,
        budget: &mut Budget,
    ) -> Result<Self, Refusal> {
        budget.spend(4 * automaton.state_count() + automaton.size() / 8)?;
        let distances = automaton.distances(|state| automaton.matches[state].count_ones() as usize == patterns);
        let is_near = |distance: &Option<usize>| distance.is_some_and(|distance| distance <= length.max - length.min);
        let mut short_of_min = vec![Vec::from_iter(distances.iter().map(is_near))];
        while let Some(last) = short_of_min.last().filter(|_| short_of_min.len() <= length.min) {
            budget.spend(1 + automaton.size() / 32)?;
            let row = Vec::from_iter((0..last.len()).map(|state| automaton.successors(state).any(|next| last[next])));
            if row == *last {
                break;
            }
            short_of_min.push(row);
        }
        Ok(Self { automaton, length, distances, short_of_min })
    }

    /// Whether a text of `length` characters that has led to `state` can be continued to one in the set.
    pub fn is_live(&self, state: State, length: usize) -> bool {
        match self.length.min.checked_sub(length) {
            Some(short) => self.short_of_min[short.min(self.short_of_min.len() - 1)][state],
            None => self.distances[state].is_some_and(|distance| length + distance <= self.length.max),
        }
    }

    /// Whether a text of `length` characters that has led to `state` is in the set.
    pub fn is_whole(&self, state: State, length: usize) -> bool {
        self.distances[state] == Some(0) && self.length.contains(length)
    }

    pub fn contains(&self, text: &str) -> bool {
        self.is_whole(self.automaton.run(text), text.chars().count())
    }
}
