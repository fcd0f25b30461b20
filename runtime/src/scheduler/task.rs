//! A request as the scheduler holds it, and the updates that it sends back.

use tensorweld_text::{Part, ReplyParser};

use crate::kv_cache::{CacheScope, Lineage, Sequence};
use crate::request::RequestId;
use crate::sampling::SamplerState;
use crate::vision::PromptImages;
use crate::{Error, Finish, Group, Score};

/// A tokenised prompt to continue, with all of its settings.
pub(crate) struct Request {
    /// Holds the tokens: the prompt, which leaves room in the context, and then the reply so far.
    pub sampler: SamplerState,
    pub images: PromptImages,
    /// Detokenises, parses and constrains the reply. Without one, tokens mean nothing and none ends the reply.
    pub parser: Option<Box<ReplyParser>>,
    /// Where later prompts are likely to part from this one: after its system prompt, and after its last message.
    pub boundaries: [usize; 2],
    pub group: Group,
    pub scope: CacheScope,
    pub max_tokens: usize,
    pub ignore_eos: bool,
    pub wants_drafts: bool,
    /// If log-probabilities are wanted, the number of alternatives to give with each.
    pub top_logprobs: Option<usize>,
    /// Whether the prompt's tokens are to have log-probabilities too.
    pub scores_prompt: bool,
}

impl Request {
    /// Why the reply ends with the token that was just appended, if it does.
    pub(super) fn finish_reason(&self, token: u32, context: usize) -> Option<Finish> {
        let stops = |parser: &ReplyParser| parser.ending().is_some() || (!self.ignore_eos && parser.is_end(token));
        if self.parser.as_deref().is_some_and(stops) {
            Some(Finish::Stop)
        } else if self.sampler.reply_len() == self.max_tokens {
            Some(Finish::Length)
        } else {
            (self.sampler.tokens().len() == context).then_some(Finish::Context)
        }
    }
}

/// News of a request, for its caller. The last is `Finished` or `Failed`.
pub(crate) enum Update {
    /// The request has left the queue, and `cached` of its prompt's `length` tokens were in the prefix cache.
    Started { cached: usize, length: usize },
    /// A chunk has been prefilled, which makes `done` tokens, and there are more.
    Prefilled { done: usize },
    /// The log-probability of the prompt's next token.
    PromptScore(Score),
    /// A draft has been verified.
    Drafted { drafted: usize, accepted: usize },
    /// A token has been generated, and `parts` is the text that it completes.
    Token { token: u32, score: Option<Score>, parts: Vec<Part> },
    /// The reply has ended. Its parser may still hold back some text.
    Finished(Finish, Option<Box<ReplyParser>>),
    /// The request cannot go on.
    Failed(Error),
}

impl Update {
    pub fn is_last(&self) -> bool {
        matches!(self, Self::Finished(..) | Self::Failed(_))
    }
}

/// A position at which a sequence's recurrent state is to be cached.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SnapshotPoint {
    pub position: usize,
    /// Whether many conversations may share what comes before, as they do a system prompt.
    pub is_shared_opening: bool,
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
}

impl Task {
    pub fn new(id: RequestId, request: Request) -> Self {
        let lineage = Lineage { request: id, parent: None };
        Self { request, sequence: Sequence::default(), lineage, snapshots: Vec::new(), has_started: false, scored: 0 }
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

    /// How many of its uncomputed tokens need not wait for an image to be encoded.
    pub fn schedulable(&self) -> usize {
        self.uncomputed().min(self.sequence.tokens_before_pending_image())
    }

    /// How many of its prompt's tokens still need log-probabilities.
    pub fn unscored(&self) -> usize {
        let prompt_len = self.tokens().len() - self.request.sampler.reply_len();
        if self.request.scores_prompt { prompt_len - 1 - self.scored } else { 0 }
    }

    /// Whether the next forward pass computes just its last token.
    pub fn is_decoding(&self) -> bool {
        self.uncomputed() == 1 && self.schedulable() == 1
    }

    /// Whether some of its images have yet to be prefilled. For a waiting request, all have.
    pub fn has_images_ahead(&self) -> bool {
        self.request.images.all.last().is_some_and(|last| last.positions.end > self.computed())
    }
}
