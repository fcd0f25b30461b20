//! From a prompt to a streamed reply.
//!
//! `prepare` tokenises a request on the caller's thread and queues it for the `worker`, whose thread runs the
//! scheduler. There `stream` turns the request's updates into events, which the caller takes from its `generation`.

mod generation;
mod options;
mod prepare;
mod reply;
mod stream;
mod worker;

pub use generation::Generation;
pub use options::{GenerateOptions, Prompt};
pub use reply::{Event, Reply};
pub use worker::Status;
pub(crate) use worker::Worker;
