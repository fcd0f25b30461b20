//! Raw logits, for evaluation and for comparison with other implementations.

use parking_lot::MutexGuard;

use crate::engine::{Feed, Guess, Logits, Sequence};
use crate::scheduler::Scheduler;
use crate::{Error, Model, Result};

/// The logits of a text, computed a batch at a time so that they need not all be in memory.
///
/// It has the model to itself: replies wait until it is dropped.
pub struct LogitRows<'a> {
    scheduler: MutexGuard<'a, Scheduler>,
    sequence: Sequence,
    tokens: &'a [u32],
    of_draft_block: bool,
}

impl Model {
    /// The logits after each of `tokens`. The ids and their number are checked here, before any work is done.
    pub fn logits<'a>(&'a self, tokens: &'a [u32]) -> Result<LogitRows<'a>> {
        self.rows(tokens, false)
    }

    /// The logits of the model's own draft block (MTP) after each of `tokens` but the first.
    pub fn draft_logits<'a>(&'a self, tokens: &'a [u32]) -> Result<LogitRows<'a>> {
        if !self.worker.lock().engine.has_draft_block {
            let why = "the file has none that can be used, or it was loaded with no drafts or with a draft model";
            return Err(Error::Model(format!("the model has no draft block (MTP): {why}")));
        }
        self.rows(tokens, true)
    }

    fn rows<'a>(&'a self, tokens: &'a [u32], of_draft_block: bool) -> Result<LogitRows<'a>> {
        let (mut scheduler, mut sequence) = (self.worker.lock(), Sequence::default());
        let Scheduler { engine, cache, .. } = &mut *scheduler;
        engine.check_fits(tokens.len())?;
        Error::check_known(tokens, engine.vocabulary)?;
        cache.reserve(engine, &mut sequence, tokens.len())?;
        Ok(LogitRows { scheduler, sequence, tokens, of_draft_block })
    }
}

impl LogitRows<'_> {
    /// The next rows, as `[tokens, vocabulary]`, or `None` after the last.
    pub fn next_batch(&mut self) -> Result<Option<&[f32]>> {
        let (engine, sequence) = (&mut self.scheduler.engine, &mut self.sequence);
        match (&self.tokens[sequence.tokens().len()..], self.of_draft_block) {
            ([], _) | ([_], true) => Ok(None),
            // As in drafting, the block takes each token just before the trunk does.
            (&[last, token, ..], true) => {
                engine.extend(sequence, &[last], None)?;
                engine.guess([Guess { sequence, position: sequence.tokens().len(), token }].into_iter())?;
                engine.logits().map(Some)
            }
            (unread, false) => {
                let tokens = &unread[..unread.len().min(engine.outputs())];
                engine.step(&mut [Feed { sequence, tokens, logits: Logits::All }]).map(Some)
            }
        }
    }
}

impl Drop for LogitRows<'_> {
    fn drop(&mut self) {
        self.scheduler.engine.close(std::mem::take(&mut self.sequence));
    }
}
