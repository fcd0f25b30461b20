//! Generates one reply and shows it.

use anyhow::Result;
use console::Style;
use indicatif::ProgressBar;
use serde_json::{Value, json};
use tensorweld::{Event, Finish, GenerateOptions, Model, Prompt, Reply};

use super::interrupt::Interrupt;
use crate::cli::{progress, streams};

pub struct Responder {
    pub model: Model,
    pub options: GenerateOptions,
    pub json: bool,
    pub interrupt: Interrupt,
}

impl Responder {
    pub fn respond(&mut self, prompt: Prompt) -> Result<Reply> {
        let mut view = View { streaming: !self.json, ..View::default() };
        let mut generation = self.model.generate(prompt, &self.options)?;
        let reply = self.interrupt.during(generation.canceller(), || -> Result<Reply> {
            loop {
                match generation.next().expect("the last event is the reply")? {
                    Event::Finished(reply) => return Ok(*reply),
                    event => view.show(event)?,
                }
            }
        });
        view.finish()?;
        let reply = reply?;

        if self.json {
            streams::print_line(as_json(&reply))?;
        }
        if reply.finish == Finish::Context {
            streams::note(format_args!(
                "the reply was cut off: the context of {} tokens is full",
                self.model.context()
            ));
        }
        streams::note(summary(&reply));
        Ok(reply)
    }
}

/// What is on the screen. Reasoning stands between `<think>` tags, whoever opened it, and is dim on a terminal.
#[derive(Default)]
struct View {
    streaming: bool,
    prefill: Option<ProgressBar>,
    in_reasoning: bool,
    in_line: bool,
}

impl View {
    fn show(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Prefill { done, total } => {
                self.prefill.get_or_insert_with(|| progress::tokens("prefill", total)).set_position(done as u64);
            }
            Event::Token(_) => self.prefill = None,
            Event::Reasoning(text) if self.streaming => self.write(&text, true)?,
            Event::Answer(text) if self.streaming => self.write(&text, false)?,
            _ => {}
        }
        Ok(())
    }

    fn write(&mut self, text: &str, is_reasoning: bool) -> Result<()> {
        let dim = Style::new().dim();
        if self.in_reasoning != is_reasoning {
            streams::print(if is_reasoning { "<think>\n" } else { "\n</think>\n\n" }, &dim)?;
        }
        self.in_reasoning = is_reasoning;
        self.in_line = !text.ends_with('\n');
        streams::print(text, &if is_reasoning { dim } else { Style::new() })
    }

    fn finish(self) -> Result<()> {
        if self.in_line { streams::print_line("") } else { Ok(()) }
    }
}

fn as_json(reply: &Reply) -> Value {
    json!({
        "text": reply.text,
        "reasoning": reply.reasoning,
        "answer": reply.answer,
        "tokens": reply.tokens,
        "finish": reply.finish,
        "prompt_tokens": reply.prompt_tokens,
        "cached_tokens": reply.cached_tokens,
        "seed": reply.seed,
        "drafted": reply.drafted,
        "accepted": reply.accepted,
        "prefill_tok_s": reply.prefill_rate(),
        "decode_tok_s": reply.decode_rate(),
    })
}

/// The line that follows a reply, such as `prompt 61 tokens (40 cached) at 310.5 tok/s, reply 18 tokens at 42.0 tok/s,
/// seed 7`.
fn summary(reply: &Reply) -> String {
    let speed = |rate: Option<f64>| rate.map(|rate| format!(" at {rate:.1} tok/s")).unwrap_or_default();
    let cached = if reply.cached_tokens > 0 { format!(" ({} cached)", reply.cached_tokens) } else { String::new() };
    let stopped = match reply.finish {
        Finish::Cancelled => "stopped; ",
        Finish::Length => "token limit reached; ",
        _ => "",
    };
    let prompt = format!("prompt {} tokens{cached}{}", reply.prompt_tokens, speed(reply.prefill_rate()));
    let drafts = if reply.drafted > 0 {
        format!(" ({} of {} drafts right)", reply.accepted, reply.drafted)
    } else {
        String::new()
    };
    format!(
        "{stopped}{prompt}, reply {} tokens{drafts}{}, seed {}",
        reply.tokens.len(),
        speed(reply.decode_rate()),
        reply.seed
    )
}
