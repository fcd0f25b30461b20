//! Turns the scheduler's updates on a request into events and a reply.

use std::time::Instant;

use futures_channel::mpsc::UnboundedSender;
use tensorweld_text::{Ending, Part, ReplyParser};

use super::{Event, Reply};
use crate::scheduler::Update;
use crate::{Canceller, Finish, Group, Result};

/// The model's end of a reply that is under way.
pub(crate) struct Stream {
    reply: Reply,
    events: UnboundedSender<Result<Event>>,
    canceller: Canceller,
    group: Group,
    /// When the request left the queue.
    started: Instant,
}

impl Stream {
    pub fn new(reply: Reply, events: UnboundedSender<Result<Event>>, canceller: Canceller, group: Group) -> Self {
        Self { reply, events, canceller, group, started: Instant::now() }
    }

    pub fn is_cancelled(&self) -> bool {
        self.canceller.is_cancelled() || self.group.is_cancelled()
    }

    /// Adds an update to the reply, and sends its events to the caller.
    pub fn apply(&mut self, update: Update) {
        let total = self.reply.prompt_tokens;
        let reply = &mut self.reply;
        match update {
            Update::Started { cached, .. } => {
                reply.cached_tokens = cached;
                self.started = Instant::now();
                self.send(Ok(Event::Prefill { done: cached, total }));
            }
            Update::Prefilled { done } => self.send(Ok(Event::Prefill { done, total })),
            Update::PromptScore(score) => {
                reply.prompt_scores.push(score.clone());
                self.send(Ok(Event::PromptScore(score)));
            }
            Update::Drafted { drafted, accepted } => {
                reply.drafted += drafted;
                reply.accepted += accepted;
            }
            Update::Token { token, score, parts } => {
                let elapsed = self.started.elapsed();
                if reply.tokens.is_empty() {
                    reply.prefill_time = elapsed;
                }
                reply.decode_time = elapsed - reply.prefill_time;
                reply.tokens.push(token);
                reply.scores.extend(score.clone());
                self.send(Ok(Event::Token(token)));
                if let Some(score) = score {
                    self.send(Ok(Event::Score(score)));
                }
                self.send_parts(parts);
            }
            Update::Finished(finish, parser) => self.finish(finish, parser),
            Update::Failed(error) => self.send(Err(error)),
        }
    }

    fn finish(&mut self, finish: Finish, parser: Option<Box<ReplyParser>>) {
        self.reply.finish = finish;
        if let Some(mut parser) = parser {
            // What was held back may complete a stop string.
            self.send_parts(parser.finish());
            if let Some(Ending::StopString(text)) = parser.ending() {
                self.reply.finish = Finish::Stop;
                self.reply.stop_string = Some(text);
            }
            self.reply.text = parser.text;
            self.reply.reasoning_tokens = parser.reasoning_tokens;
        }
        let reply = std::mem::take(&mut self.reply);
        self.send(Ok(Event::Finished(reply.into())));
    }

    fn send_parts(&mut self, parts: Vec<Part>) {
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
            self.send(Ok(event));
        }
    }

    fn send(&self, event: Result<Event>) {
        // A caller that has left has also cancelled.
        let _ = self.events.unbounded_send(event);
    }
}
