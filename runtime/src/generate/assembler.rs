//! Turns the scheduler's updates on a request into events and a reply, on the caller's thread.

use std::collections::VecDeque;
use std::time::Instant;

use tensorweld_text::{Ending, Part, ReplyParser};

use super::{Event, Reply};
use crate::scheduler::Update;
use crate::{Finish, Result};

/// A reply that is being put together.
pub(super) struct Assembler {
    reply: Reply,
    /// Detokenises and parses the reply, unless the scheduler has the parser.
    parser: Option<Box<ReplyParser>>,
    /// The events that the caller has yet to take.
    pub events: VecDeque<Event>,
    /// When the request left the queue.
    started: Instant,
}

impl Assembler {
    pub fn new(reply: Reply, parser: Option<Box<ReplyParser>>) -> Self {
        Self { reply, parser, events: VecDeque::new(), started: Instant::now() }
    }

    /// Adds an update that was sent at this time to the reply, and queues its events. An error ends the reply.
    pub fn apply(&mut self, update: Update, time: Instant) -> Result<()> {
        let total = self.reply.prompt_tokens;
        let reply = &mut self.reply;
        match update {
            Update::Started { cached, .. } => {
                reply.cached_tokens = cached;
                self.started = time;
                self.events.push_back(Event::Prefill { done: cached, total });
            }
            Update::Prefilled { done } => self.events.push_back(Event::Prefill { done, total }),
            Update::PromptScore(score) => {
                reply.prompt_scores.push(score.clone());
                self.events.push_back(Event::PromptScore(score));
            }
            Update::Drafted { drafted, accepted } => {
                reply.drafted += drafted;
                reply.accepted += accepted;
            }
            Update::Token { token, score, parts } => {
                let parts = self.parser.as_mut().map_or(Ok(parts), |parser| parser.push(token))?;
                let elapsed = time - self.started;
                if reply.tokens.is_empty() {
                    reply.prefill_time = elapsed;
                }
                reply.decode_time = elapsed - reply.prefill_time;
                reply.tokens.push(token);
                reply.scores.extend(score.clone());
                self.events.push_back(Event::Token(token));
                if let Some(score) = score {
                    self.events.push_back(Event::Score(score));
                }
                self.add_parts(parts);
            }
            Update::Finished(finish, parser) => self.finish(finish, parser),
            Update::Pooled(_) => unreachable!("a reply pools nothing"),
            Update::Failed(error) => return Err(error),
        }
        Ok(())
    }

    fn finish(&mut self, finish: Finish, parser: Option<Box<ReplyParser>>) {
        self.reply.finish = finish;
        if let Some(mut parser) = parser.or(self.parser.take()) {
            // What was held back may complete a stop string.
            self.add_parts(parser.finish());
            if let Some(Ending::StopString(text)) = parser.ending() {
                self.reply.finish = Finish::Stop;
                self.reply.stop_string = Some(text);
            }
            self.reply.text = parser.text;
            self.reply.reasoning_tokens = parser.reasoning_tokens;
        }
        let reply = std::mem::take(&mut self.reply);
        self.events.push_back(Event::Finished(reply.into()));
    }

    fn add_parts(&mut self, parts: Vec<Part>) {
        for part in parts {
            let reply = &mut self.reply;
            let event = match part {
                Part::Reasoning(text) => {
                    reply.reasoning += &text;
                    Event::Reasoning(text)
                }
                Part::Answer(text) => {
                    reply.answer += &text;
                    Event::Answer(text)
                }
                Part::Call(call) => {
                    reply.calls.push(call.clone());
                    Event::Call(call)
                }
                Part::Arguments(json) => {
                    reply.calls.last_mut().expect("a call comes before its arguments").arguments += &json;
                    Event::Arguments(json)
                }
            };
            self.events.push_back(event);
        }
    }
}
