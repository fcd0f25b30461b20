//! The caller's end of a reply that is under way.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use futures_channel::mpsc::UnboundedReceiver;
use futures_core::Stream;

use super::assembler::Assembler;
use super::{Event, Reply, Worker};
use crate::scheduler::Update;
use crate::{Canceller, Error, Result};

/// A reply that is under way. It ends with [`Event::Finished`] or with an error, and dropping it cancels it.
///
/// It is an `Iterator`, which blocks. [`next_event`](Self::next_event) and [`into_stream`](Self::into_stream) suit any
/// async runtime. The model never waits for events to be taken.
#[must_use = "dropping a generation cancels it"]
pub struct Generation {
    /// The updates to come, each with the time at which it was sent, or `None` once the last has been taken.
    pub(super) updates: Option<UnboundedReceiver<(Update, Instant)>>,
    pub(super) assembler: Assembler,
    pub(super) canceller: Canceller,
    pub(super) prompt: Vec<u32>,
    pub(super) seed: u64,
    /// Keeps the model loaded.
    pub(super) _worker: Arc<Worker>,
}

impl Generation {
    /// The tokens that the model continues.
    pub fn prompt(&self) -> &[u32] {
        &self.prompt
    }

    /// The seed that reproduces the reply.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// A handle that stops the generation. The reply so far can still be read afterwards.
    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    /// Blocks until the reply is whole.
    pub fn wait(self) -> Result<Reply> {
        pollster::block_on(self.reply())
    }

    /// The reply, once it is whole.
    pub async fn reply(mut self) -> Result<Reply> {
        while let Some(event) = self.next_event().await {
            if let Event::Finished(reply) = event? {
                return Ok(*reply);
            }
        }
        Err(Error::InvalidOption("the reply has already been taken".into()))
    }

    /// The next event, or `None` after the last. Dropping the future loses none.
    pub async fn next_event(&mut self) -> Option<Result<Event>> {
        poll_fn(|context| self.poll_event(context)).await
    }

    /// The events as a `futures` stream.
    pub fn into_stream(self) -> impl Stream<Item = Result<Event>> + Send + Unpin {
        Events(self)
    }

    fn poll_event(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Event>>> {
        while self.assembler.events.is_empty()
            && let Some(updates) = &mut self.updates
        {
            let lost = || (Update::Failed(Error::thread_failed()), Instant::now());
            let (update, time) = ready!(Pin::new(updates).poll_next(context)).unwrap_or_else(lost);
            if update.is_last() {
                self.updates = None;
            }
            if let Err(error) = self.assembler.apply(update, time) {
                self.updates = None;
                self.canceller.cancel();
                return Poll::Ready(Some(Err(error)));
            }
        }
        Poll::Ready(self.assembler.events.pop_front().map(Ok))
    }
}

impl Iterator for Generation {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        pollster::block_on(self.next_event())
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        self.canceller.cancel();
    }
}

/// A generation as a stream. It is a type of its own, since `Iterator` and `StreamExt` share their methods' names.
struct Events(Generation);

impl Stream for Events {
    type Item = Result<Event>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_event(context)
    }
}
