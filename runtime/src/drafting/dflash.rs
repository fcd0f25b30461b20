//! Drafts a block in one step with DFlash, whose cache is part of each sequence's state.

use tensorweld_graph::{MAX_DRAFT_TOKENS, PAGE_TOKENS};
use tensorweld_models::DFlash;

use super::rates::Acceptance;
use super::{Drafter, Forecast, Job};
use crate::Result;
use crate::engine::{Engine, Guess, Sequence};
use crate::scheduler::RequestId;

pub(crate) struct Dflash {
    model: DFlash,
    /// For each slot. The later ones know less.
    chances: [Acceptance; MAX_DRAFT_TOKENS],
}

impl Dflash {
    pub fn new(model: DFlash) -> Self {
        Self { model, chances: [Acceptance::new(0.75); MAX_DRAFT_TOKENS] }
    }

    /// The anchor and its masks: as many as there is room for after the sequence, and in a step.
    pub fn tokens(model: &DFlash, engine: &Engine, sequence: &Sequence, anchor: u32) -> Vec<u32> {
        let room = (sequence.pages().len() * PAGE_TOKENS).min(engine.context) - sequence.tokens().len();
        let masks = model.block.min(room).min(engine.outputs()) - 1;
        [anchor].into_iter().chain(std::iter::repeat_n(model.mask, masks)).collect()
    }
}

impl Drafter for Dflash {
    fn forecast(&mut self, _: RequestId, _: &[u32]) -> Forecast {
        std::array::from_fn(|slot| if slot + 1 < self.model.block { self.chances[slot].next() } else { 0.0 })
    }

    /// Each guess meets the noise that the model's own draw will, so it is often right at any temperature.
    fn draft(&mut self, engine: &mut Engine, jobs: &mut [Job<'_>]) -> Result<()> {
        let anchor = |job: &Job<'_>| job.sequence.pictures.token(job.drawer.text()[job.sequence.tokens().len()]);
        for jobs in jobs.chunks_mut((engine.outputs() / self.model.block).max(1)) {
            let blocks =
                Vec::from_iter(jobs.iter().map(|job| Self::tokens(&self.model, engine, job.sequence, anchor(job))));
            engine.guess(jobs.iter().zip(&blocks).map(|(Job { sequence, .. }, tokens)| Guess {
                sequence,
                position: sequence.tokens().len(),
                tokens,
            }))?;
            let mut rows = engine.candidates()?.chunks(self.model.row_width());
            for (Job { drawer, end, .. }, block) in jobs.iter_mut().zip(&blocks) {
                let mut before = Some(block[0]);
                for row in rows.by_ref().take(block.len() - 1) {
                    let wanted = before.filter(|_| drawer.text().len() < *end);
                    before = wanted.and_then(|before| drawer.draw().among(self.model.scores(row, before)));
                    before.inspect(|&token| drawer.push(token));
                }
            }
        }
        Ok(())
    }

    fn block(&self) -> Option<usize> {
        Some(self.model.block - 1)
    }

    fn observe(&mut self, drafted: usize, accepted: usize) {
        (0..drafted.min(accepted + 1)).for_each(|slot| self.chances[slot].record(slot < accepted));
    }
}
