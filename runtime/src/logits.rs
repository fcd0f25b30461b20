//! Raw logits, for evaluation and for comparison with other implementations.

use std::slice::Chunks;

use crate::engine::Logits;
use crate::model::feed;
use crate::{Error, Model, Result};

/// The logits of a text, computed a batch at a time so that they need not all be in memory.
pub struct LogitRows<'a> {
    model: &'a mut Model,
    batches: Chunks<'a, u32>,
}

impl Model {
    /// The logits after each of `tokens`. The ids and their number are checked here, before any work is done.
    pub fn logits<'a>(&'a mut self, tokens: &'a [u32]) -> Result<LogitRows<'a>> {
        self.check_fits(tokens.len())?;
        let vocabulary = self.vocabulary();
        if let Some(&token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            return Err(Error::UnknownToken { token, vocabulary });
        }
        self.engine.rewind(&mut self.sequence, 0);
        self.engine.reserve(&mut self.sequence, tokens.len())?;
        Ok(LogitRows { batches: tokens.chunks(self.engine.outputs()), model: self })
    }
}

impl LogitRows<'_> {
    /// The next rows, as `[tokens, vocabulary]`, or `None` after the last.
    pub fn next_batch(&mut self) -> Result<Option<&[f32]>> {
        let Model { engine, sequence, .. } = self.model;
        self.batches.next().map(|tokens| feed(engine, sequence, tokens, Logits::All)).transpose()
    }
}
