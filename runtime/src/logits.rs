//! Raw logits, for evaluation and for comparison with other implementations.

use parking_lot::MutexGuard;
use tensorweld_codegen::sampling::SamplingParams;

use crate::drafting::Dflash;
use crate::engine::{Feed, Guess, Logits, Sequence};
use crate::scheduler::Scheduler;
use crate::{Error, Image, Model, Result};

/// The logits of a text, computed a batch at a time so that they need not all be in memory.
///
/// It has the model to itself: replies wait until it is dropped.
pub struct LogitRows<'a> {
    scheduler: MutexGuard<'a, Scheduler>,
    sequence: Sequence,
    tokens: Vec<u32>,
    of_draft_block: bool,
}

impl Model {
    /// The logits after each of `tokens`. The ids and their number are checked here, before any work is done.
    pub fn logits(&self, tokens: &[u32]) -> Result<LogitRows<'_>> {
        self.rows(tokens, &[], false)
    }

    /// The same with images, which take their places as [`GenerateOptions::images`](crate::GenerateOptions::images) do.
    pub fn logits_with_images(&self, tokens: &[u32], images: &[Image]) -> Result<LogitRows<'_>> {
        self.rows(tokens, images, false)
    }

    /// The logits of the model's own draft block (MTP) after each of `tokens` but the first. With a DFlash drafter, each of
    /// those is an anchor, and has a row for every mask of its block.
    pub fn draft_logits(&self, tokens: &[u32]) -> Result<LogitRows<'_>> {
        if !self.worker.lock().engine.has_draft_block {
            let why = "the file has none that can be used, or it was loaded with no drafts or with a draft model";
            return Err(Error::Model(format!("the model has no draft block (MTP): {why}")));
        }
        self.rows(tokens, &[], true)
    }

    fn rows(&self, tokens: &[u32], images: &[Image], of_draft_block: bool) -> Result<LogitRows<'_>> {
        Error::check_known(tokens, self.vocabulary())?;
        let (mut tokens, mut sequence) = (tokens.to_vec(), Sequence::default());
        sequence.pictures = self.place(images, &mut tokens, &mut [])?;
        let tokens = sequence.pictures.text(&tokens)?;
        let mut scheduler = self.worker.lock();
        let Scheduler { engine, cache, .. } = &mut *scheduler;
        let block = engine.dflash.as_ref().filter(|_| of_draft_block).map_or(1, |drafter| drafter.block);
        if block > engine.outputs() {
            return Err(Error::InvalidOption(format!("the drafter's blocks need a batch of {block}")));
        }
        engine.check_fits(tokens.len() + block - 1)?;
        cache.reserve(engine, &mut sequence, tokens.len() + block - 1)?;
        Ok(LogitRows { scheduler, sequence, tokens, of_draft_block })
    }
}

impl LogitRows<'_> {
    /// The axes of all rows together, the vocabulary last.
    pub fn shape(&self) -> Vec<usize> {
        let engine = &self.scheduler.engine;
        let masks = engine.dflash.as_ref().filter(|_| self.of_draft_block).map(|drafter| drafter.block - 1);
        let tokens = self.tokens.len().saturating_sub(self.of_draft_block.into());
        [tokens].into_iter().chain(masks).chain([engine.vocabulary]).collect()
    }

    /// The next rows, as `[rows, vocabulary]`, or `None` after the last.
    pub fn next_batch(&mut self) -> Result<Option<&[f32]>> {
        let (engine, sequence) = (&mut self.scheduler.engine, &mut self.sequence);
        match (&self.tokens[sequence.tokens().len()..], self.of_draft_block) {
            ([], _) | ([_], true) => Ok(None),
            // As in drafting, the block takes each token just before the trunk does.
            (&[last, token, ..], true) => {
                engine.extend(sequence, &[last], None)?;
                let block = engine.dflash.as_ref().map(|model| Dflash::tokens(model, engine, sequence, token));
                let (position, tokens) = (sequence.tokens().len(), &block.unwrap_or(vec![token]));
                engine.guess([Guess { sequence, position, tokens }].into_iter())?;
                engine.logits().map(Some)
            }
            (unread, false) => {
                let tokens = &unread[..unread.len().min(engine.outputs())];
                engine.step(&mut [Feed { sequence, tokens, logits: Logits::All }]).map(Some)
            }
        }
    }

    /// What a DFlash drafter would draft from its last batch, at a temperature of zero. Otherwise it is empty.
    pub fn greedy_draft(&mut self) -> Result<Vec<u32>> {
        let (engine, read) = (&mut self.scheduler.engine, self.sequence.tokens().len());
        let Some(model) = engine.dflash.clone().filter(|_| self.of_draft_block && read > 0) else {
            return Ok(Vec::new());
        };
        let choose = |before: &mut u32, row| {
            SamplingParams::GREEDY.among(model.scores(row, *before)).inspect(|&it| *before = it)
        };
        Ok(engine.candidates()?.chunks(model.row_width()).scan(self.tokens[read], choose).collect())
    }
}

impl Drop for LogitRows<'_> {
    fn drop(&mut self) {
        self.scheduler.engine.close(std::mem::take(&mut self.sequence));
    }
}
