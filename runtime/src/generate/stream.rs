//! Turns a request's news into events and a reply.

use std::time::Instant;

use futures_channel::mpsc::UnboundedSender;
use tensorweld_text::{Ending, Part, ReplyParser};

use super::{Canceller, Event, Finish, Group, Reply};
use crate::Result;
use crate::scheduler::Update;

/// The model's end of a reply that is under way.
pub(crate) struct Stream {
    reply: Reply,
    events: UnboundedSender<Result<Event>>,
    canceller: Canceller,
    group: Group,
    started: Instant,
}

impl Stream {
    pub fn new(reply: Reply, events: UnboundedSender<Result<Event>>, canceller: Canceller, group: Group) -> Self {
        Self { reply, events, canceller, group, started: Instant::now() }
    }

    pub fn is_cancelled(&self) -> bool {
        self.canceller.is_cancelled() || self.group.is_cancelled()
    }

    pub fn take(&mut self, update: Update) {
        let (total, reply) = (self.reply.prompt_tokens, &mut self.reply);
        match update {
            Update::Started { cached, .. } => {
                (reply.cached_tokens, self.started) = (cached, Instant::now());
                self.send(Ok(Event::Prefill { done: cached, total }));
            }
            Update::Read { done } => self.send(Ok(Event::Prefill { done, total })),
            Update::PromptScore(score) => {
                reply.prompt_scores.push(score.clone());
                self.send(Ok(Event::PromptScore(score)));
            }
            Update::Drafted { drafted, accepted } => {
                (reply.drafted, reply.accepted) = (reply.drafted + drafted, reply.accepted + accepted);
            }
            Update::Token { token, score, parts } => {
                let elapsed = self.started.elapsed();
                if reply.tokens.is_empty() {
                    reply.prefill_time = elapsed;
                }
                reply.decode_time = elapsed - reply.prefill_time;
                reply.tokens.push(token);
                reply.scores.extend(score.clone());
                [Event::Token(token)].into_iter().chain(score.map(Event::Score)).for_each(|event| self.send(Ok(event)));
                self.parts(parts);
            }
            Update::Finished(finish, reader) => self.finish(finish, reader),
            Update::Failed(error) => self.send(Err(error)),
        }
    }

    fn finish(&mut self, finish: Finish, reader: Option<Box<ReplyParser>>) {
        self.reply.finish = finish;
        if let Some(mut reader) = reader {
            // What was held back may complete a stop string.
            self.parts(reader.finish());
            if let Some(Ending::StopString(text)) = reader.ending() {
                (self.reply.finish, self.reply.stop_string) = (Finish::Stop, Some(text));
            }
            (self.reply.text, self.reply.reasoning_tokens) = (reader.text, reader.reasoning_tokens);
        }
        let reply = std::mem::take(&mut self.reply);
        self.send(Ok(Event::Finished(reply.into())));
    }

    fn parts(&mut self, parts: Vec<Part>) {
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
