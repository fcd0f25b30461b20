//! Raw logits, for evaluation and for comparison with other implementations.

use parking_lot::MutexGuard;
use tensorweld_codegen::sampling::SamplingParams;
use tensorweld_graph::MAX_DRAFT_TOKENS;

use crate::kv_cache::Sequence;
use crate::runner::{DraftInput, LogitsFor, SequenceInput};
use crate::scheduler::Scheduler;
use crate::speculative::DFlashDrafter;
use crate::{Error, Image, Model, Result};

/// The logits of a token sequence, computed a batch at a time so that they need not all be in memory.
///
/// It has the model to itself: replies wait until it is dropped.
pub struct LogitRows<'a> {
    scheduler: MutexGuard<'a, Scheduler>,
    sequence: Sequence,
    tokens: Vec<u32>,
    /// Whether the logits are those of the built-in drafter, and not the model's own.
    from_drafter: bool,
}

impl Model {
    /// The logits after each of `tokens`. The ids and their number are checked here, before any work is done.
    pub fn logits(&self, tokens: &[u32]) -> Result<LogitRows<'_>> {
        self.rows(tokens, &[], false)
    }

    /// The logits after each of `tokens`, among which images take their places as
    /// [`GenerateOptions::images`](crate::GenerateOptions::images) do.
    pub fn logits_with_images(&self, tokens: &[u32], images: &[Image]) -> Result<LogitRows<'_>> {
        self.rows(tokens, images, false)
    }

    /// The logits of the model's MTP head, assistant or EAGLE-3 drafter after each of `tokens` but the first. With a
    /// DFlash drafter, each of those begins a block, and has a row for every mask of it.
    pub fn draft_logits(&self, tokens: &[u32]) -> Result<LogitRows<'_>> {
        if !self.worker.lock().runner.has_builtin_drafter() {
            let why = "the file has none that can be used, or it was loaded with no drafts or with a draft model";
            return Err(Error::Model(format!("the model has no MTP head: {why}")));
        }
        self.rows(tokens, &[], true)
    }

    fn rows(&self, tokens: &[u32], images: &[Image], from_drafter: bool) -> Result<LogitRows<'_>> {
        self.check_generates("give logits")?;
        Error::check_known(tokens, self.vocabulary())?;
        let mut tokens = tokens.to_vec();
        let mut sequence = Sequence::default();
        sequence.images = self.expand_images(images, &mut tokens, &mut [])?;
        sequence.images.check_logits_fit(self.max_logit_rows)?;
        let tokens = sequence.images.with_placeholders(&tokens)?;
        let mut scheduler = self.worker.lock();
        let Scheduler { runner, prefix_cache, .. } = &mut *scheduler;
        let block = runner.dflash.as_ref().filter(|_| from_drafter).map_or(1, |drafter| drafter.block);
        if block > runner.max_logit_rows() {
            return Err(Error::InvalidOption(format!("the drafter's blocks need a batch of {block}")));
        }
        runner.check_fits(tokens.len() + block - 1)?;
        prefix_cache.reserve(runner, &mut sequence, tokens.len() + block - 1)?;
        Ok(LogitRows { scheduler, sequence, tokens, from_drafter })
    }
}

impl LogitRows<'_> {
    /// The axes of all rows together, the vocabulary last.
    pub fn shape(&self) -> Vec<usize> {
        let runner = &self.scheduler.runner;
        let masks = runner.dflash.as_ref().filter(|_| self.from_drafter).map(|drafter| drafter.block - 1);
        let tokens = self.tokens.len().saturating_sub(self.from_drafter.into());
        [tokens].into_iter().chain(masks).chain([runner.vocabulary]).collect()
    }

    /// The next rows, as `[rows, vocabulary]`, or `None` after the last.
    pub fn next_batch(&mut self) -> Result<Option<&[f32]>> {
        let runner = &mut self.scheduler.runner;
        let sequence = &mut self.sequence;
        match (&self.tokens[sequence.tokens().len()..], self.from_drafter) {
            ([], _) | ([_], true) => Ok(None),
            // As in speculative decoding, the drafter takes each token just before the model does.
            (&[last, token, ..], true) => {
                runner.extend(sequence, &[last], None)?;
                let block =
                    runner.dflash.as_ref().map(|model| DFlashDrafter::block_tokens(model, runner, sequence, token));
                let position = sequence.tokens().len();
                let tokens = &block.unwrap_or(vec![token]);
                runner.forward_drafter([DraftInput { sequence, position, tokens }].into_iter())?;
                runner.logits().map(Some)
            }
            (uncomputed, false) => {
                let start = sequence.tokens().len();
                let end = sequence.images.last_break(start + uncomputed.len().min(runner.max_logit_rows()));
                let tokens = &self.tokens[start..end];
                runner.forward(&mut [SequenceInput { sequence, tokens, logits: LogitsFor::All }]).map(Some)
            }
        }
    }

    /// What the drafter would draft from its last batch, at a temperature of zero: DFlash's block, or else up to 15
    /// tokens, one for each that is left of the sequence. It is empty for the model's own logits.
    pub fn greedy_draft(&mut self) -> Result<Vec<u32>> {
        let runner = &mut self.scheduler.runner;
        let computed = self.sequence.tokens().len();
        if !self.from_drafter || computed == 0 {
            return Ok(Vec::new());
        }
        let Some(model) = runner.dflash.clone() else {
            let mut token = self.tokens[computed];
            let mut draft = Vec::new();
            for position in (computed..self.tokens.len()).take(MAX_DRAFT_TOKENS) {
                let input = DraftInput { sequence: &self.sequence, position, tokens: &[token] };
                runner.forward_drafter([input].into_iter())?;
                token = SamplingParams::GREEDY.among((0..).zip(runner.logits()?.iter().copied())).unwrap_or(0);
                draft.push(token);
            }
            return Ok(draft);
        };
        let choose = |previous: &mut u32, row| {
            *previous = SamplingParams::GREEDY.among(model.scores(row, *previous))?;
            Some(*previous)
        };
        Ok(runner.dflash_candidates()?.chunks(model.row_width()).scan(self.tokens[computed], choose).collect())
    }
}

impl Drop for LogitRows<'_> {
    fn drop(&mut self) {
        self.scheduler.runner.free(std::mem::take(&mut self.sequence));
    }
}
