//! What identifies a request, cancels it and ends it, on both the caller's side and the scheduler's.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::Serialize;

/// Identifies a request. No two requests to one scheduler have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct RequestId(pub u64);

/// Why a reply ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Finish {
    /// The model ended the reply, or the reply reached a stop string.
    #[default]
    Stop,
    /// The reply reached [`max_tokens`](crate::GenerateOptions::max_tokens).
    Length,
    /// Prompt and reply filled the context.
    Context,
    /// The caller cancelled the request.
    Cancelled,
}

/// Stops a [`Generation`](crate::Generation) from any thread.
#[derive(Clone, Debug, Default)]
pub struct Canceller(Arc<AtomicBool>);

impl Canceller {
    /// Ends the reply after the forward pass that is running, with [`Finish::Cancelled`]. The part of its prompt that
    /// has been prefilled stays in the prefix cache.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// Replies that were asked for together, such as the choices of one HTTP request. Clones are the same group.
///
/// Groups share the places of [`parallel`](crate::LoadOptions::parallel) equally, so a large one keeps nobody waiting.
/// A reply without a group is one by itself.
#[derive(Clone, Debug, Default)]
pub struct Group(Canceller);

impl Group {
    /// Cancels all of the group's replies. A call to [`generate`](crate::Model::generate) for one of them that is under
    /// way, or comes later, gives up with [`Error::Cancelled`](crate::Error::Cancelled).
    pub fn cancel(&self) {
        self.0.cancel();
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.0.is_cancelled()
    }

    /// A number that this group's clones share, and that no other existing group has.
    pub(crate) fn id(&self) -> usize {
        Arc::as_ptr(&self.0.0).addr()
    }
}
