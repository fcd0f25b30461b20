//! Drafts by copying what followed the last time that the text ended as it does now.
//!
//! Whether a copy would have been right is known without asking the model, so its chances are measured for free.

use std::collections::HashMap;

use super::rates::Acceptance;
use super::{Drafter, Forecast, Job};
use crate::Result;
use crate::engine::Engine;
use crate::scheduler::RequestId;

/// The chance that a match of 2, 3, up to 5, 9, 17 or more tokens goes on, until a reply shows otherwise.
const USUAL_CHANCES: [f64; 6] = [0.2, 0.3, 0.45, 0.6, 0.8, 0.93];
/// Longer matches are not told apart.
const LONGEST_MATCH: usize = 32;
/// The most recent places that are compared.
const MAX_CANDIDATES: usize = 64;

#[derive(Default)]
pub(super) struct Copies(HashMap<RequestId, Index>);

/// Where one text has each pair of tokens. A *place* is the position after a pair.
struct Index {
    latest: HashMap<[u32; 2], u32>,
    /// For each place, the previous one with the same pair, or zero.
    earlier: Vec<u32>,
    /// The place to copy from when the text was last seen, and the length of its match.
    source: Option<(usize, usize)>,
    chances: [Acceptance; 6],
}

fn class(match_length: usize) -> usize {
    ((match_length - 1).next_power_of_two().ilog2() as usize).min(USUAL_CHANCES.len() - 1)
}

impl Index {
    fn new() -> Self {
        Self { latest: HashMap::new(), earlier: vec![0; 2], source: None, chances: USUAL_CHANCES.map(Acceptance::new) }
    }

    /// `text` has grown since the last call.
    fn update(&mut self, text: &[u32]) {
        for place in self.earlier.len()..=text.len() {
            if let Some((source, length)) = self.source {
                let is_hit = text[source] == text[place - 1];
                self.chances[class(length)].record(is_hit);
                self.source = is_hit.then_some((source + 1, length + 1));
            }
            self.earlier.push(self.latest.insert([text[place - 2], text[place - 1]], place as u32).unwrap_or(0));
        }
        let before = |&place: &usize| Some(*self.earlier.get(place)? as usize).filter(|&place| place > 0);
        let length = |place: usize| {
            text[..place].iter().rev().zip(text.iter().rev()).take(LONGEST_MATCH).take_while(|(a, b)| a == b).count()
        };
        let candidates = std::iter::successors(before(&text.len()), before).take(MAX_CANDIDATES);
        // Among equals, a copy that is under way goes on, and otherwise the latest wins.
        self.source = candidates.fold(self.source, |best, place| match length(place) {
            length if best.is_none_or(|(_, longest)| length > longest) => Some((place, length)),
            _ => best,
        });
    }
}

impl Drafter for Copies {
    fn forecast(&mut self, id: RequestId, text: &[u32]) -> Forecast {
        let index = self.0.entry(id).or_insert_with(Index::new);
        index.update(text);
        std::array::from_fn(|nth| index.source.map_or(0.0, |(_, length)| index.chances[class(length + nth)].chance()))
    }

    fn draft(&mut self, _: &mut Engine, jobs: &mut [Job<'_>]) -> Result<()> {
        for Job { id, drawer, end, .. } in jobs {
            let Some((source, _)) = self.0[id].source else { continue };
            // A copy may run on into itself, which continues a repetition.
            (source..).take(*end - drawer.text().len()).for_each(|at| drawer.push(drawer.text()[at]));
        }
        Ok(())
    }

    fn forget(&mut self, id: RequestId) {
        self.0.remove(&id);
    }
}
