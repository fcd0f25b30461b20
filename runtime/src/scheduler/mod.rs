//! Continuous batching with chunked prefill, speculative decoding and asynchronous scheduling.
//!
//! The scheduler knows no prefill phase and no decode phase. Each request has some tokens, of which a prefix has been
//! computed, and each `iteration` lets requests catch up within the token budget of one forward pass:
//!
//! 1. `admission` gives running requests room for their next token, preempts the newest if memory is short, and starts
//!    waiting ones, which `resume` from their longest cached prefix.
//! 2. *Schedule*: `batching` and `drafting` make a `plan`, which is plain data. Each decoding request has its one
//!    token, prefills share the token budget, and draft tokens are added where they promise a gain.
//! 3. *Submit*: `submit` queues the forward pass, and then its sampling.
//! 4. *Commit*: `commit` waits for the tokens, accepts draft tokens for as long as they equal the sampled ones, and
//!    hands a token that a grammar forbids to `resampling`.
//!
//! On a GPU with many requests, the next forward pass is submitted before the last is committed, and takes its tokens
//! from the device's sampler. All the host's work is then hidden behind the device's.
//!
//! With the layers split over devices, the decoding requests are dealt into `microbatches`, as many as `tuning` finds
//! quickest. Each is a forward pass of its own, and one is submitted whenever the oldest has been committed.
//!
//! Requests for embeddings and relevance scores sample nothing, and `pooling` gives them forward passes of their own. On a
//! model that has both kinds of request, the two take turns.
//!
//! None of these choices changes a token. A row's logits depend only on its own sequence, and its sampling only on the
//! seed and that sequence.

mod admission;
mod batching;
mod commit;
mod drafting;
mod iteration;
mod microbatches;
mod pacing;
mod plan;
mod policy;
mod pooling;
mod request;
mod resampling;
mod resume;
mod shared_prefill;
mod state;
mod submit;
mod task;
mod tuning;

pub(crate) use policy::{MIN_DEFAULT_PARALLEL, Policy};
pub(crate) use request::{PoolingRequest, Readout, Request, Update, Work};
pub(crate) use resampling::GRAMMAR_STACK_BYTES;
pub(crate) use state::Scheduler;

#[cfg(test)]
pub(crate) mod tests;
