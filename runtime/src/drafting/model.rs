//! Drafts with a smaller model that has the same tokens.

use std::collections::HashMap;

use tensorweld_graph::MAX_DRAFT_TOKENS;

use super::rates::Acceptance;
use super::{Drafter, Forecast, Job};
use crate::engine::{Engine, Sequence, common_length};
use crate::scheduler::RequestId;
use crate::{Error, Result};

pub(super) struct DraftModel {
    engine: Engine,
    sequences: HashMap<RequestId, Sequence>,
    /// That of the last request to end, whose text the next may well continue if it is of the same scope.
    spare: Sequence,
    acceptance: Acceptance,
}

impl DraftModel {
    pub fn new(engine: Engine) -> Self {
        Self { engine, sequences: HashMap::new(), spare: Sequence::default(), acceptance: Acceptance::new(0.7) }
    }

    /// Reads at most a batch of the text that it has not seen, so a long prompt holds no reply up for long.
    fn continue_text(&mut self, job: &mut Job<'_>, vocabulary: usize) -> Result<()> {
        let (engine, text) = (&mut self.engine, job.drawer.text());
        let sequence = self.sequences.entry(job.id).or_insert_with(|| {
            let mut spare = std::mem::take(&mut self.spare);
            if !job.sequence.scope.shares_with(spare.scope) {
                engine.rewind(&mut spare, 0);
            }
            spare.scope = job.sequence.scope;
            spare
        });
        let known = common_length(sequence.tokens(), &text[..text.len() - 1]);
        let unread = &text[engine.rewind(sequence, known)..];
        if unread.len() > engine.batch() {
            return engine.extend(sequence, &unread[..engine.batch()], None).map(drop);
        }
        let mut drawn = engine.extend(sequence, unread, Some(job.drawer.draw()))?;

        // Recurrent state cannot go back over several steps, so a fork takes the guesses.
        let needs_fork = !engine.can_truncate && text.len() + 1 < job.end;
        let mut fork = needs_fork.then(|| engine.fork(sequence, text.len(), job.end)).transpose()?;
        let mut guess = || {
            while let Some(token) = drawn.filter(|&token| (token as usize) < vocabulary) {
                job.drawer.push(token);
                if job.drawer.text().len() == job.end {
                    break;
                }
                drawn = engine.extend(fork.as_mut().unwrap_or(sequence), &[token], Some(job.drawer.draw()))?;
            }
            Ok(())
        };
        let outcome = guess();
        engine.close(fork.unwrap_or_default());
        outcome
    }
}

impl Drafter for DraftModel {
    fn forecast(&mut self, _: RequestId, text: &[u32]) -> Forecast {
        let chance = self.acceptance.next();
        std::array::from_fn::<_, MAX_DRAFT_TOKENS, _>(
            |nth| if text.len() + nth < self.engine.context { chance } else { 0.0 },
        )
    }

    fn draft(&mut self, engine: &mut Engine, jobs: &mut [Job<'_>]) -> Result<()> {
        for job in jobs {
            match self.continue_text(job, engine.vocabulary) {
                // The reply can do without drafts.
                Err(Error::Resources(_) | Error::UnknownToken { .. }) => self.acceptance.record(false),
                outcome => outcome?,
            }
        }
        Ok(())
    }

    fn observe(&mut self, drafted: usize, accepted: usize) {
        self.acceptance.record_draft(drafted, accepted);
    }

    fn forget(&mut self, id: RequestId) {
        if let Some(sequence) = self.sequences.remove(&id) {
            self.engine.close(std::mem::replace(&mut self.spare, sequence));
        }
    }
}
