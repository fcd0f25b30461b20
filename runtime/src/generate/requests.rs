//! Takes requests, and runs the model for them.

use std::ops::ControlFlow;

use tensorweld_text::{Decoder, ReasoningParser};

use super::{Event, GenerateOptions, Prompt, Reply, RequestId, Stream};
use crate::sampling::Drawer;
use crate::scheduler::Request;
use crate::{Error, Model, Result};

/// Plain text has no messages, so its state is kept this many tokens before its end. What follows a text may change how
/// its last words are tokenised.
const RAW_MARGIN: usize = 8;

impl Model {
    /// Generates a reply, and passes each [`Event`] to `on_event`, which may break to cancel. A cancelled reply is
    /// returned as far as it got, and the part of the prompt that was read is not read again.
    ///
    /// A prompt that leaves no room for a reply is [`Error::ContextOverflow`]; it is never cut.
    pub fn generate<'p>(
        &mut self,
        prompt: impl Into<Prompt<'p>>,
        options: &GenerateOptions,
        mut on_event: impl FnMut(Event) -> ControlFlow<()>,
    ) -> Result<Reply> {
        let id = self.submit(prompt, options)?;
        loop {
            if let Some((_, reply)) = self.advance(Some(id), &mut |_, event| on_event(event)).pop() {
                return reply;
            }
        }
    }

    /// Adds a request to those that [`step`](Self::step) works on. Its reply is the one that it would get alone.
    ///
    /// It is refused as by [`generate`](Self::generate), or with [`Error::QueueFull`].
    pub fn submit<'p>(&mut self, prompt: impl Into<Prompt<'p>>, options: &GenerateOptions) -> Result<RequestId> {
        let tokenizer = self.file.tokenizer()?;
        let (prompt, boundaries, decoder, parser) = match prompt.into() {
            Prompt::Raw(text) => {
                let tokens = tokenizer.encode_with_bos(text)?;
                let boundaries = [0, tokens.len().saturating_sub(RAW_MARGIN)];
                (tokens, boundaries, Decoder::continuing(), ReasoningParser::disabled())
            }
            Prompt::Chat(chat) => {
                let prompt = self.file.chat_template()?.prompt(chat, tokenizer)?;
                let parser = ReasoningParser::new(prompt.opens_reasoning);
                (prompt.tokens, prompt.boundaries, Decoder::starting(tokenizer), parser)
            }
        };
        let context = self.context();
        if prompt.is_empty() {
            return Err(Error::EmptyPrompt);
        } else if prompt.len() >= context {
            // A prompt that fills the context exactly still needs one place for the reply.
            return Err(Error::ContextOverflow { needed: prompt.len().max(context + 1), context });
        }
        self.scheduler.engine.check_known(&prompt)?;
        // A random seed is kept small enough to type, and for every JSON reader to hold.
        let seed = options.seed.unwrap_or_else(|| fastrand::u32(..).into());
        let sampling = options.sampling.clone().map_or_else(|| self.file.sampling(), Ok)?;

        let (id, reply) = (RequestId(self.submitted), Reply::new(seed, prompt.len()));
        self.scheduler.submit(Request {
            id,
            drawer: Drawer::new(sampling, seed, prompt)?,
            boundaries,
            max_tokens: options.max_tokens.unwrap_or(usize::MAX),
            ignore_eos: options.ignore_eos,
            wants_drafts: !options.no_drafts,
            wants_log_probabilities: options.log_probabilities,
        })?;
        self.submitted += 1;
        self.streams.insert(id, Stream::new(reply, decoder, parser, options.ignore_eos));
        Ok(id)
    }

    /// Runs at most one step of the model for all requests together, and returns those that have ended. `on_event` may
    /// break to cancel the request whose event it is. One request's failure need not be the others'.
    pub fn step(
        &mut self,
        mut on_event: impl FnMut(RequestId, Event) -> ControlFlow<()>,
    ) -> Vec<(RequestId, Result<Reply>)> {
        self.advance(None, &mut on_event)
    }

    /// Stops a request, whether it waits or runs. The next [`step`](Self::step) returns its reply so far.
    pub fn cancel(&mut self, id: RequestId) {
        self.scheduler.cancel(id);
    }

    /// The requests that [`step`](Self::step) has yet to return.
    pub fn pending(&self) -> usize {
        self.streams.len()
    }

    /// With `only`, the news of other requests is kept for later.
    fn advance(
        &mut self,
        only: Option<RequestId>,
        on_event: &mut dyn FnMut(RequestId, Event) -> ControlFlow<()>,
    ) -> Vec<(RequestId, Result<Reply>)> {
        let mut ended = Vec::new();
        // There is no request without a tokenizer.
        let Some(tokenizer) = (!self.streams.is_empty()).then(|| self.file.tokenizer().ok()).flatten() else {
            return ended;
        };
        let is_wanted = |id: RequestId| only.is_none_or(|only| only == id);
        if !self.scheduler.updates.iter().any(|&(id, _)| is_wanted(id)) {
            self.scheduler.step(&|token| tokenizer.is_end(token));
        }
        let news: Vec<_> = self.scheduler.updates.extract_if(.., |(id, _)| is_wanted(*id)).collect();
        for (id, update) in news {
            let listener = &mut |event: Event| on_event(id, event);
            let stream = self.streams.get_mut(&id).expect("a request has no news after its end");
            if let Some(outcome) = stream.take(update, tokenizer, listener) {
                let stream = self.streams.remove(&id).expect("it was just found");
                ended.push((id, outcome.map(|finish| stream.finish(finish, listener))));
            } else if stream.is_cancelled() {
                self.scheduler.cancel(id);
            }
        }
        ended
    }
}
