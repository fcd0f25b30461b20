//! Drafts with a model's own multi-token prediction block, whose state is part of each sequence's.

use tensorweld_graph::MAX_DRAFT_TOKENS;

use super::rates::Acceptance;
use super::{Drafter, Forecast, Job};
use crate::Result;
use crate::engine::{Engine, Guess};
use crate::scheduler::RequestId;

pub(super) struct DraftBlock(Acceptance);

impl Default for DraftBlock {
    fn default() -> Self {
        Self(Acceptance::new(0.7))
    }
}

impl Drafter for DraftBlock {
    fn forecast(&mut self, _: RequestId, _: &[u32]) -> Forecast {
        [self.0.next(); MAX_DRAFT_TOKENS]
    }

    fn draft(&mut self, engine: &mut Engine, jobs: &mut [Job<'_>]) -> Result<()> {
        loop {
            let mut open: Vec<&mut Job> = jobs.iter_mut().filter(|job| job.drawer.text().len() < job.end).collect();
            if open.is_empty() {
                return Ok(());
            }
            engine.guess(open.iter().map(|job| {
                let position = job.drawer.text().len() - 1;
                Guess { sequence: job.sequence, position, tokens: &job.drawer.text()[position..] }
            }))?;
            let drawn = engine.draw(&Vec::from_iter(open.iter().map(|job| job.drawer.draw())))?;
            for (job, token) in open.iter_mut().zip(drawn) {
                match token {
                    Some(token) => job.drawer.push(*token),
                    None => job.end = 0,
                }
            }
        }
    }

    fn observe(&mut self, drafted: usize, accepted: usize) {
        self.0.record_draft(drafted, accepted);
    }
}
