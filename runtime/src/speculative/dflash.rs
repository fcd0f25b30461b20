//! Drafts a block of tokens in one pass with DFlash, whose KV cache is part of each sequence's.

use tensorweld_graph::{MAX_DRAFT_TOKENS, PAGE_TOKENS};
use tensorweld_models::DFlash;

use super::estimates::Acceptance;
use super::{AcceptanceRates, DraftJob, Drafter};
use crate::Result;
use crate::kv_cache::Sequence;
use crate::request::RequestId;
use crate::runner::{DraftInput, ModelRunner};

pub(crate) struct DFlashDrafter {
    model: DFlash,
    /// The acceptance rate at each offset in the block. Later tokens are drafted with less knowledge.
    acceptance: [Acceptance; MAX_DRAFT_TOKENS],
}

impl DFlashDrafter {
    pub fn new(model: DFlash) -> Self {
        Self { model, acceptance: [Acceptance::new(0.75); MAX_DRAFT_TOKENS] }
    }

    /// The input of a block: the last token, and as many masks as there is room for in the sequence and in a batch.
    pub fn block_tokens(model: &DFlash, runner: &ModelRunner, sequence: &Sequence, last_token: u32) -> Vec<u32> {
        let room = (sequence.pages().len() * PAGE_TOKENS).min(runner.context) - sequence.tokens().len();
        let masks = model.block.min(room).min(runner.max_logit_rows()) - 1;
        [last_token].into_iter().chain(std::iter::repeat_n(model.mask, masks)).collect()
    }

    /// Drafts for as many jobs as fit in one batch.
    fn draft_batch(&self, runner: &mut ModelRunner, jobs: &mut [DraftJob<'_>]) -> Result<()> {
        let block_of = |DraftJob { sequence, sampler, .. }: &DraftJob<'_>| {
            let last_token = sequence.images.model_token(sampler.tokens()[sequence.tokens().len()]);
            Self::block_tokens(&self.model, runner, sequence, last_token)
        };
        let blocks: Vec<Vec<u32>> = jobs.iter().map(block_of).collect();
        runner.forward_drafter(jobs.iter().zip(&blocks).map(|(job, tokens)| DraftInput {
            sequence: job.sequence,
            position: job.sequence.tokens().len(),
            tokens,
        }))?;

        let mut rows = runner.dflash_candidates()?.chunks(self.model.row_width());
        for (DraftJob { sampler, max_len, .. }, block) in jobs.iter_mut().zip(&blocks) {
            // It is `None` once the draft has ended, and the block's other rows are skipped.
            let mut previous = Some(block[0]);
            for row in rows.by_ref().take(block.len() - 1) {
                let Some(before) = previous.filter(|_| sampler.tokens().len() < *max_len) else { continue };
                previous = sampler.params().among(self.model.scores(row, before));
                if let Some(token) = previous {
                    sampler.push(token);
                }
            }
        }
        Ok(())
    }
}

impl Drafter for DFlashDrafter {
    fn predict_acceptance(&mut self, _: RequestId, _: &[u32]) -> AcceptanceRates {
        std::array::from_fn(
            |offset| if offset + 1 < self.model.block { self.acceptance[offset].next_rate() } else { 0.0 },
        )
    }

    /// Each draft token is sampled with the noise that the model's own will be, so it is often accepted at any
    /// temperature.
    fn draft(&mut self, runner: &mut ModelRunner, jobs: &mut [DraftJob<'_>]) -> Result<()> {
        let jobs_per_batch = (runner.max_logit_rows() / self.model.block).max(1);
        jobs.chunks_mut(jobs_per_batch).try_for_each(|jobs| self.draft_batch(runner, jobs))
    }

    fn block_len(&self) -> Option<usize> {
        Some(self.model.block - 1)
    }

    fn record_verification(&mut self, drafted: usize, accepted: usize) {
        for offset in 0..drafted.min(accepted + 1) {
            self.acceptance[offset].record(offset < accepted);
        }
    }
}
