//! A request as the scheduler holds it.

use std::sync::mpsc::Receiver;
use std::time::Instant;

use tensorweld_codegen::sampling::{MAX_ALTERNATIVES, Scores};

use super::resampling::{Override, Resampled};
use super::{Request, Update};
use crate::kv_cache::{Lineage, Sequence, SpillLoad};
use crate::request::RequestId;
use crate::{Finish, Result, Score};

/// A snapshot is worth taking, or waiting for, if it spares a prompt at least this many tokens.
pub(super) const MIN_SNAPSHOT_GAIN: usize = 16;

/// A position at which a sequence's recurrent state is to be cached.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SnapshotPoint {
    pub position: usize,
    /// Whether many conversations may share what comes before, as they do a system prompt.
    pub is_shared_opening: bool,
}

/// A running request that is about to compute a waiting request's prefix.
#[derive(Clone, Copy)]
pub(super) struct Leader {
    pub id: RequestId,
    /// The length of the prefix.
    pub position: usize,
}

/// What keeps a running request out of forward passes.
pub(super) enum Wait {
    /// Its prefix is being read from disk.
    Disk(SpillLoad),
    /// Its next token is not the device's, and that row of logits is on its way to the host.
    Logits(Override),
    /// Its next token is being sampled under a token mask.
    Mask(Receiver<Result<Resampled>>),
    /// Its next token comes from a microbatch that is in flight.
    Microbatch,
}

/// A request that waits or runs.
pub(super) struct Task {
    pub request: Request,
    /// The computed prefix of the request's tokens. It is empty while the request waits.
    pub sequence: Sequence,
    pub lineage: Lineage,
    /// The snapshots that are still to be taken, last first.
    pub snapshots: Vec<SnapshotPoint>,
    /// Whether it has ever left the queue. A preempted request has.
    pub has_started: bool,
    /// How many of the prompt's tokens have been given their log-probabilities.
    pub scored: usize,
    /// The most tokens that it had in common with a cached sequence when it left the queue.
    pub common: usize,
    /// The request whose prefill it last waited for in the queue.
    pub leader: Option<Leader>,
    pub wait: Option<Wait>,
    /// The row of the forward pass in flight from which its next token is being sampled.
    pub pending_row: Option<usize>,
    /// Whether a later forward pass has been submitted that takes that token.
    pub is_ahead: bool,
    /// When a forward pass last gave it a token, unless none has since it left the queue.
    pub last_sampled: Option<Instant>,
}

impl Task {
    pub fn new(id: RequestId, request: Request) -> Self {
        let lineage = Lineage { request: id, messages_end: request.boundaries[1], parent: None };
        Self {
            request,
            sequence: Sequence::default(),
            lineage,
            snapshots: Vec::new(),
            has_started: false,
            scored: 0,
            common: 0,
            leader: None,
            wait: None,
            pending_row: None,
            is_ahead: false,
            last_sampled: None,
        }
    }

    pub fn id(&self) -> RequestId {
        self.lineage.request
    }

    /// The prompt and the reply so far.
    pub fn tokens(&self) -> &[u32] {
        self.request.sampler.tokens()
    }

    /// How many of its tokens have their state in the KV cache.
    pub fn computed(&self) -> usize {
        self.sequence.tokens().len()
    }

    /// How many of its tokens have yet to go through the model. While it decodes, that is one.
    pub fn uncomputed(&self) -> usize {
        self.tokens().len() - self.computed()
    }

    /// How many of its uncomputed tokens need not wait, for an image or for anything else.
    pub fn schedulable(&self) -> usize {
        if self.wait.is_some() { 0 } else { self.uncomputed().min(self.sequence.tokens_before_pending_image()) }
    }

    /// The tokens that are left of the image at which it stands, if they must share a forward pass and need not wait.
    pub fn rest_of_bidirectional_image(&self) -> Option<usize> {
        let image = self.request.images.bidirectional_at(self.computed()).filter(|_| self.schedulable() > 0)?;
        Some(image.end - self.computed())
    }

    /// The tokens that may come from the prefix cache. The last is always computed again, for its logits, and so is
    /// each that a log-probability needs.
    pub fn reusable(&self) -> &[u32] {
        &self.tokens()[..self.tokens().len() - 1 - self.unscored()]
    }

    /// How many more tokens its reply may have.
    pub fn remaining(&self, context: usize) -> usize {
        (self.request.max_tokens - self.request.sampler.reply_len()).min(context - self.tokens().len())
    }

    /// How many of its prompt's tokens still need log-probabilities.
    pub fn unscored(&self) -> usize {
        let prompt_len = self.tokens().len() - self.request.sampler.reply_len();
        if self.request.scores_prompt { prompt_len - 1 - self.scored } else { 0 }
    }

    /// Whether the next forward pass computes just its last token, which may still be being sampled.
    pub fn is_decoding(&self, context: usize) -> bool {
        (self.uncomputed() == 1 && self.schedulable() == 1) || self.can_run_ahead(context)
    }

    /// Whether its next token comes from a microbatch that is in flight.
    pub fn is_in_microbatch(&self) -> bool {
        matches!(self.wait, Some(Wait::Microbatch))
    }

    /// Whether its next token is being sampled where the next forward pass can take it, and is not bound to be its last.
    pub fn can_run_ahead(&self, context: usize) -> bool {
        self.pending_row.is_some() && !self.is_in_microbatch() && self.remaining(context) > 1
    }

    /// Whether its next token may turn out to be another than the device's.
    pub fn may_override_sampling(&self) -> bool {
        self.request.parser.as_ref().is_some_and(|parser| parser.may_override())
    }

    /// Whether a forward pass gives it more than the device's sampler can return, or more rows than one.
    pub fn needs_whole_rows(&self) -> bool {
        self.unscored() > 0 || self.has_many_alternatives()
    }

    /// Whether the host may have to read its rows of logits.
    pub fn may_read_logits(&self) -> bool {
        self.may_override_sampling() || self.has_many_alternatives()
    }

    fn has_many_alternatives(&self) -> bool {
        self.request.top_logprobs.is_some_and(|alternatives| alternatives > MAX_ALTERNATIVES)
    }

    /// Tells its sequence which token the forward pass that ran ahead has taken, and whether that token stands.
    pub fn resolve_token_ahead(&mut self, sampled: u32, stands: bool) {
        // A token that might not stand went in as a draft, and so is not in the sequence yet.
        if self.computed() > self.tokens().len() {
            self.sequence.resolve_last(sampled);
        } else if stands {
            self.sequence.accept(&[sampled]);
        }
    }

    /// Appends a token to its reply, and returns why that ends the reply, if it does.
    pub fn append_token(
        &mut self,
        token: u32,
        scores: Option<Scores>,
        context: usize,
        updates: &mut Vec<(RequestId, Update)>,
    ) -> Result<Option<Finish>> {
        let parts = self.request.parser.as_mut().map(|parser| parser.push(token)).transpose()?.unwrap_or_default();
        self.request.sampler.push(token);
        let score = scores.map(|scores| Score::new(token, scores));
        updates.push((self.id(), Update::Token { token, score, parts }));
        Ok(self.request.finish_reason(token, context))
    }

    /// Has its recurrent state cached at a position that it has yet to reach.
    pub fn add_snapshot(&mut self, point: SnapshotPoint) {
        if let Err(index) = self.snapshots.binary_search_by(|other| point.position.cmp(&other.position)) {
            self.snapshots.insert(index, point);
        }
    }

    /// Whether some of its images have yet to be prefilled. For a waiting request, all have.
    pub fn has_images_ahead(&self) -> bool {
        self.request.images.all.last().is_some_and(|last| last.positions.end > self.computed())
    }
}
