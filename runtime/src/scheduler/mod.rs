//! Continuous batching with chunked prefill and speculative decoding.
//!
//! The scheduler knows no prefill phase and no decode phase. Each request has some tokens, of which a prefix has been
//! computed, and each iteration lets requests catch up within the token budget of one forward pass:
//!
//! 1. `admission` gives running requests room for their next token, preempts the newest if memory is short, and starts
//!    waiting ones from their longest cached prefix.
//! 2. `batching` gives each decoding request its one token, and shares the rest of the budget among prefills. If there are
//!    none, it adds draft tokens.
//! 3. `iteration` runs the forward pass, which samples on the device.
//! 4. `verification` accepts draft tokens for as long as they equal the sampled ones, and applies any token mask.
//!
//! None of these choices changes a token. A row's logits depend only on its own sequence, and its sampling only on the seed
//! and that sequence.

mod admission;
mod batching;
mod iteration;
mod pacing;
mod policy;
mod state;
mod task;
mod verification;

pub(crate) use policy::Policy;
pub(crate) use state::Scheduler;
pub(crate) use task::{Request, Update};

#[cfg(test)]
pub(crate) mod tests;
