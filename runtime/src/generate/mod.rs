//! From a prompt to a streamed reply.
//!
//! `prepare` tokenises a request on the caller's thread and queues it for the `worker`, whose thread runs the
//! scheduler. The request's updates go back to the caller's `generation`, where the `assembler` turns them into
//! events.

mod assembler;
mod generation;
mod options;
mod prepare;
mod reply;
mod worker;

pub use generation::Generation;
pub use options::{GenerateOptions, Prompt};
pub use reply::{Event, Reply};
pub use worker::Status;
pub(crate) use worker::{Caller, Worker};
