//! Prompt lookup, also known as n-gram speculation: drafts what followed the last time that the tokens ended as they do
//! now.
//!
//! Whether such a draft would have been accepted is known without asking the model, so its rates are measured for free.

use std::collections::HashMap;

use super::estimates::Acceptance;
use super::{AcceptanceRates, DraftJob, Drafter};
use crate::Result;
use crate::request::RequestId;
use crate::runner::ModelRunner;

/// The chance that a match of 2, 3, up to 5, 9, 17 or more tokens goes on, until a reply shows otherwise.
const PRIOR_RATES: [f64; 6] = [0.2, 0.3, 0.45, 0.6, 0.8, 0.93];
/// Longer matches are not told apart.
const MAX_MATCH_LEN: usize = 32;
/// Only this many of the most recent occurrences of a bigram are compared.
const MAX_CANDIDATES: usize = 64;

#[derive(Default)]
pub(super) struct PromptLookup {
    indices: HashMap<RequestId, BigramIndex>,
}

/// Where one request's tokens have each bigram. An occurrence is given by the position after it.
struct BigramIndex {
    /// The latest occurrence of each bigram.
    latest: HashMap<[u32; 2], u32>,
    /// For each occurrence, the previous one of the same bigram, or zero.
    previous: Vec<u32>,
    /// The best earlier match of the tokens' end, as of the last update.
    best: Option<Match>,
    /// The acceptance rate for each [class](length_class) of match.
    acceptance: [Acceptance; PRIOR_RATES.len()],
}

/// An earlier run of tokens that equals the last ones.
#[derive(Clone, Copy)]
struct Match {
    /// The position after the run, from which a draft is copied.
    end: usize,
    len: usize,
}

/// The index into [`PRIOR_RATES`] for a match of this length.
fn length_class(match_len: usize) -> usize {
    ((match_len - 1).next_power_of_two().ilog2() as usize).min(PRIOR_RATES.len() - 1)
}

impl BigramIndex {
    fn new() -> Self {
        Self { latest: HashMap::new(), previous: vec![0; 2], best: None, acceptance: PRIOR_RATES.map(Acceptance::new) }
    }

    /// Indexes the tokens that were appended since the last call, and finds the best match of their end.
    fn update(&mut self, tokens: &[u32]) {
        for end in self.previous.len()..=tokens.len() {
            if let Some(best) = self.best {
                let goes_on = tokens[best.end] == tokens[end - 1];
                self.acceptance[length_class(best.len)].record(goes_on);
                self.best = goes_on.then_some(Match { end: best.end + 1, len: best.len + 1 });
            }
            let bigram = [tokens[end - 2], tokens[end - 1]];
            self.previous.push(self.latest.insert(bigram, end as u32).unwrap_or(0));
        }

        let previous = |&end: &usize| Some(*self.previous.get(end)? as usize).filter(|&end| end > 0);
        for end in std::iter::successors(previous(&tokens.len()), previous).take(MAX_CANDIDATES) {
            let backwards = tokens[..end].iter().rev().zip(tokens.iter().rev());
            let len = backwards.take(MAX_MATCH_LEN).take_while(|(a, b)| a == b).count();
            // Among equals, a match that is under way goes on, and otherwise the latest wins.
            if self.best.is_none_or(|best| len > best.len) {
                self.best = Some(Match { end, len });
            }
        }
    }
}

impl Drafter for PromptLookup {
    fn predict_acceptance(&mut self, id: RequestId, tokens: &[u32]) -> AcceptanceRates {
        let index = self.indices.entry(id).or_insert_with(BigramIndex::new);
        index.update(tokens);
        std::array::from_fn(|offset| {
            index.best.map_or(0.0, |best| index.acceptance[length_class(best.len + offset)].rate())
        })
    }

    fn draft(&mut self, _: &mut ModelRunner, jobs: &mut [DraftJob<'_>]) -> Result<()> {
        for DraftJob { id, sampler, max_len, .. } in jobs {
            let Some(best) = self.indices[id].best else { continue };
            // A copy may run on into itself, which continues a repetition.
            for source in (best.end..).take(*max_len - sampler.tokens().len()) {
                sampler.push(sampler.tokens()[source]);
            }
        }
        Ok(())
    }

    fn forget(&mut self, id: RequestId) {
        self.indices.remove(&id);
    }
}
