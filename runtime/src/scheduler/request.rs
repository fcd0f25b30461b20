//! What the scheduler is given for a request, and the updates that it sends back.

use tensorweld_models::Pooling;
use tensorweld_text::{Framed, Part, ReplyParser};

use crate::kv_cache::CacheScope;
use crate::sampling::SamplerState;
use crate::vision::PromptImages;
use crate::{Error, Finish, Group, Score};

/// A tokenised prompt to continue, with all of its settings.
pub(crate) struct Request {
    /// Holds the tokens: the prompt, which leaves room in the context, and then the reply so far.
    pub sampler: SamplerState,
    pub images: PromptImages,
    /// The reply's parser, if that [steers](ReplyParser::steers) it. Any other stays with the caller.
    pub parser: Option<Box<ReplyParser>>,
    /// Where later prompts are likely to part from this one: after its system prompt, and after its last message.
    pub boundaries: [usize; 2],
    pub group: Group,
    /// It differs for requests whose adapters do.
    pub scope: CacheScope,
    /// See [`Segment::adapter`](tensorweld_graph::Segment::adapter).
    pub adapter: usize,
    pub max_tokens: usize,
    /// The tokens that end the reply.
    pub end_tokens: Vec<u32>,
    pub wants_drafts: bool,
    /// If log-probabilities are wanted, the number of alternatives to give with each.
    pub top_logprobs: Option<usize>,
    /// Whether the prompt's tokens are to have log-probabilities too.
    pub scores_prompt: bool,
}

impl Request {
    /// Why the reply ends with the token that was just appended, if it does.
    pub(super) fn finish_reason(&self, token: u32, context: usize) -> Option<Finish> {
        if self.end_tokens.contains(&token) || self.parser.as_ref().is_some_and(|parser| parser.ending().is_some()) {
            Some(Finish::Stop)
        } else if self.sampler.reply_len() == self.max_tokens {
            Some(Finish::Length)
        } else {
            (self.sampler.tokens().len() == context).then_some(Finish::Context)
        }
    }
}

/// Tokenised inputs of which each is to give one row: an embedding, or the logit of a document's relevance.
pub(crate) struct PoolingRequest {
    /// The inputs, of which none is empty or too long for the model.
    pub inputs: Vec<Framed>,
    pub pooling: Pooling,
    pub readout: Readout,
    /// See [`Segment::adapter`](tensorweld_graph::Segment::adapter).
    pub adapter: usize,
}

impl PoolingRequest {
    /// The number of tokens in all inputs.
    pub fn tokens(&self) -> usize {
        self.inputs.iter().map(|input| input.tokens.len()).sum()
    }
}

/// What is kept of a row of the model's output.
pub(crate) enum Readout {
    /// This many values from its start.
    Leading(usize),
    /// The logit of the first of these tokens less that of the second.
    Difference([u32; 2]),
}

/// A request of either kind.
pub(crate) enum Work {
    Generation(Box<Request>),
    Pooling(PoolingRequest),
}

impl From<Request> for Work {
    fn from(request: Request) -> Self {
        Self::Generation(request.into())
    }
}

impl From<PoolingRequest> for Work {
    fn from(request: PoolingRequest) -> Self {
        Self::Pooling(request)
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
    /// A token has been generated, and `parts` is the text that it completes, if the request has the parser.
    Token { token: u32, score: Option<Score>, parts: Vec<Part> },
    /// Every input of a [`PoolingRequest`] has been computed, and these are their rows.
    Pooled(Vec<Vec<f32>>),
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
