//! The caller's end of a call for embeddings or relevance scores.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Instant;

use futures_channel::mpsc::UnboundedReceiver;
use futures_core::Stream;
use rayon::prelude::*;
use tensorweld_text::{Error as TextError, Framed, Framer};

use crate::generate::{Caller, Worker};
use crate::scheduler::{PoolingRequest, Update};
use crate::{Canceller, Error, Finish, Group, Model, Result};

/// Makes a call's result from the pooled row of each input, and the number of their tokens.
type Assemble<T> = Box<dyn FnOnce(Vec<Vec<f32>>, usize) -> T + Send + Sync>;

/// Embeddings or relevance scores that are being computed. Dropping it cancels the work.
#[must_use = "dropping it cancels the work"]
pub struct Pending<T> {
    updates: UnboundedReceiver<(Update, Instant)>,
    rows: Vec<Vec<f32>>,
    tokens: usize,
    assemble: Assemble<T>,
    canceller: CancelOnDrop,
    /// Keeps the model loaded.
    _worker: Arc<Worker>,
}

struct CancelOnDrop(Canceller);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

impl<T> Pending<T> {
    /// The number of tokens in all inputs, special ones included.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// A handle that stops the work, which then ends with [`Error::Cancelled`].
    pub fn canceller(&self) -> Canceller {
        self.canceller.0.clone()
    }

    /// Blocks until every input has its result.
    pub fn wait(self) -> Result<T> {
        pollster::block_on(self.result())
    }

    /// The results, once every input has its own. This suits any async runtime.
    pub async fn result(mut self) -> Result<T> {
        loop {
            let next = poll_fn(|context| Pin::new(&mut self.updates).poll_next(context)).await;
            match next.ok_or_else(Error::thread_failed)?.0 {
                Update::Pooled(rows) => self.rows = rows,
                Update::Finished(Finish::Cancelled, _) => return Err(Error::Cancelled),
                Update::Finished(..) => return Ok((self.assemble)(self.rows, self.tokens)),
                Update::Failed(error) => return Err(error),
                _ => {}
            }
        }
    }
}

impl Model {
    /// Makes inputs that fit the model and `max_tokens`, which cuts longer ones if it is given, as does `truncate`.
    pub(super) fn framer(&self, truncate: bool, max_tokens: Option<usize>) -> Result<(Framer<'_>, usize)> {
        let limit = max_tokens.unwrap_or(self.context());
        if !(1..=self.context()).contains(&limit) {
            let why = format!("inputs can be cut to 1 to {} tokens, not to {limit}", self.context());
            return Err(Error::InvalidOption(why));
        }
        Ok((Framer::new(self.file.tokenizer()?, limit, truncate || max_tokens.is_some()), limit))
    }

    /// Frames and checks each input, of at most `limit` tokens. An error is that of the first that has one.
    pub(super) fn frame_all<I: Sync>(
        &self,
        inputs: &[I],
        limit: usize,
        frame: impl Fn(&I) -> Result<Framed> + Sync,
    ) -> Result<Vec<Framed>> {
        let checked = |input| {
            let framed = frame(input).map_err(|error| match error {
                Error::Text(TextError::TooLong { tokens, .. }) => {
                    Error::ContextOverflow { needed: tokens, context: limit }
                }
                other => other,
            })?;
            Error::check_known(&framed.tokens, self.vocabulary())?;
            if framed.tokens.is_empty() { Err(Error::EmptyPrompt) } else { Ok(framed) }
        };
        let outcomes: Vec<Result<Framed>> = match inputs {
            [only] => vec![checked(only)],
            _ => inputs.par_iter().map(checked).collect(),
        };
        let numbered = outcomes.into_iter().enumerate();
        numbered.map(|(index, outcome)| outcome.map_err(|cause| Error::Input { index, cause: cause.into() })).collect()
    }

    /// Queues a request, unless the queue is full.
    pub(super) fn start_pooling<T>(
        &self,
        request: PoolingRequest,
        assemble: impl FnOnce(Vec<Vec<f32>>, usize) -> T + Send + Sync + 'static,
    ) -> Result<Pending<T>> {
        let tokens = request.tokens();
        let canceller = Canceller::default();
        let (sender, updates) = futures_channel::mpsc::unbounded();
        self.worker
            .submit(request, Caller { updates: sender, canceller: canceller.clone(), group: Group::default() })?;
        Ok(Pending {
            updates,
            rows: Vec::new(),
            tokens,
            assemble: Box::new(assemble),
            canceller: CancelOnDrop(canceller),
            _worker: self.worker.clone(),
        })
    }
}
