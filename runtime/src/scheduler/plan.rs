//! The plan of one forward pass, as plain data.

use std::ops::Range;
use std::time::Instant;

use crate::request::RequestId;
use crate::runner::{LogitsFor, PendingSamples};

/// The work of one forward pass.
pub(super) struct BatchPlan {
    /// The requests that take part, in the order of their rows.
    pub requests: Vec<ScheduledRequest>,
    /// The number of requests that decode.
    pub decoding: usize,
    /// The number of running requests that decode, in this forward pass or in other microbatches.
    pub all_decoding: usize,
    /// The number of tokens in the other requests' chunks.
    pub prefill_tokens: usize,
    /// The number of draft tokens.
    pub draft_tokens: usize,
    /// Whether the next forward pass may be submitted before this one is committed.
    pub runs_ahead: bool,
    /// Whether it is a microbatch, which others follow through a pipeline before it is committed.
    pub is_microbatch: bool,
    /// The number of leading rows of logits that must outlast the next pass in either case, since the host may need
    /// them.
    pub kept_rows: usize,
}

/// One request's part in a forward pass.
pub(super) struct ScheduledRequest {
    pub id: RequestId,
    /// The position of its first token.
    pub position: usize,
    /// The request's next uncomputed tokens, and then any draft tokens. If its token is still being sampled, that is
    /// one [stand-in](tensorweld_graph::Batch::sampled_token).
    pub tokens: Vec<u32>,
    /// The number of draft tokens.
    pub drafts: usize,
    /// The index of the drafter that made them.
    pub drafter: Option<usize>,
    /// Which of its tokens get a row of logits.
    pub logits: LogitsFor,
    /// The rows of logits that only score the prompt token that follows.
    pub scored_rows: Range<usize>,
    /// The rows of logits that follow those: one after the request's last token, if that is here, and one after each
    /// draft.
    pub sampled_rows: Range<usize>,
}

impl ScheduledRequest {
    pub fn draft_tokens(&self) -> &[u32] {
        &self.tokens[self.tokens.len() - self.drafts..]
    }
}

/// A forward pass that has been submitted with its sampling, and is yet to be committed.
pub(super) struct InFlight {
    pub plan: BatchPlan,
    pub samples: PendingSamples,
    pub submitted: Instant,
}
