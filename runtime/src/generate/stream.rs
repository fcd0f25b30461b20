//! Turns a request's news into events and a reply.

use std::ops::ControlFlow;
use std::time::Instant;

use tensorweld_text::{Decoder, Part, ReasoningParser, Tokenizer};

use super::{Event, Finish, Reply};
use crate::Result;
use crate::scheduler::Update;

/// A reply that is under way.
pub(crate) struct Stream {
    decoder: Decoder,
    parser: ReasoningParser,
    ignore_eos: bool,
    started: Instant,
    output: Output,
}

struct Output {
    reply: Reply,
    /// Whether the caller has asked to stop.
    is_cancelled: bool,
    /// Whether tokens came after that, from the same step.
    is_cut_short: bool,
}

type Listener<'a> = &'a mut dyn FnMut(Event) -> ControlFlow<()>;

impl Stream {
    pub fn new(reply: Reply, decoder: Decoder, parser: ReasoningParser, ignore_eos: bool) -> Self {
        let output = Output { reply, is_cancelled: false, is_cut_short: false };
        Self { decoder, parser, ignore_eos, started: Instant::now(), output }
    }

    pub fn is_cancelled(&self) -> bool {
        self.output.is_cancelled
    }

    /// Returns how the request ended, if this is its last news.
    pub fn take(&mut self, update: Update, tokenizer: &Tokenizer, listener: Listener) -> Option<Result<Finish>> {
        let output = &mut self.output;
        let (total, reply) = (output.reply.prompt_tokens, &mut output.reply);
        match update {
            Update::Started { cached } => {
                (reply.cached_tokens, self.started) = (cached, Instant::now());
                output.emit(Event::Prefill { done: cached, total }, listener);
            }
            Update::Read { done } => output.emit(Event::Prefill { done, total }, listener),
            Update::Drafted { drafted, accepted } => {
                (reply.drafted, reply.accepted) = (reply.drafted + drafted, reply.accepted + accepted);
            }
            Update::Token { .. } if output.is_cancelled => output.is_cut_short = true,
            Update::Token { token, log_probability } => {
                let elapsed = self.started.elapsed();
                if reply.tokens.is_empty() {
                    reply.prefill_time = elapsed;
                }
                reply.decode_time = elapsed - reply.prefill_time;
                reply.tokens.push(token);
                reply.log_probabilities.extend(log_probability);
                output.emit(Event::Token(token), listener);
                if self.ignore_eos || !tokenizer.is_end(token) {
                    output.text(&self.decoder.push(tokenizer, token), &mut self.parser, listener);
                }
            }
            Update::Finished(finish) => return Some(Ok(if output.is_cut_short { Finish::Cancelled } else { finish })),
            Update::Failed(error) => return Some(Err(error)),
        }
        None
    }

    /// Passes on whatever text was held back.
    pub fn finish(self, finish: Finish, listener: Listener) -> Reply {
        let Self { decoder, mut parser, mut output, .. } = self;
        output.text(&decoder.finish(), &mut parser, listener);
        output.parts(parser.finish(), listener);
        Reply { finish, ..output.reply }
    }
}

impl Output {
    fn emit(&mut self, event: Event, listener: Listener) {
        self.is_cancelled |= listener(event).is_break();
    }

    fn text(&mut self, text: &str, parser: &mut ReasoningParser, listener: Listener) {
        self.reply.text += text;
        self.parts(parser.push(text), listener);
    }

    fn parts(&mut self, parts: impl IntoIterator<Item = Part>, listener: Listener) {
        for part in parts {
            match part {
                Part::Reasoning(text) => {
                    self.reply.reasoning += &text;
                    self.emit(Event::Reasoning(&text), listener);
                }
                Part::Answer(text) => {
                    self.reply.answer += &text;
                    self.emit(Event::Answer(&text), listener);
                }
            }
        }
    }
}
