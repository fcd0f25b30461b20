//! Reads a reply as it is generated, and says which tokens may come next.

mod calls;
mod parser;
mod stops;

use std::collections::VecDeque;

pub use parser::ReplyParser;
use stops::Stops;

use crate::grammar::{Constraint, Request};
use crate::{Chat, ChatPrompt, Decoder, Error, JsonFormat, Result, Tokenizer, ToolCall, ToolChoice};

/// A piece of a reply. Its text is never empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    /// Reasoning, without its tags.
    Reasoning(String),
    /// The answer proper.
    Answer(String),
    /// A call begins. Its arguments are still empty.
    Call(ToolCall),
    /// More of the JSON object that holds the last call's arguments.
    Arguments(String),
}

/// Parts, of which neighbours of one kind are joined.
#[derive(Debug, Default)]
pub(crate) struct Parts(Vec<Part>);

impl Parts {
    fn push(&mut self, part: Part) {
        match (self.0.last_mut(), part) {
            (_, Part::Reasoning(text) | Part::Answer(text) | Part::Arguments(text)) if text.is_empty() => {}
            (Some(Part::Reasoning(text)), Part::Reasoning(more))
            | (Some(Part::Answer(text)), Part::Answer(more))
            | (Some(Part::Arguments(text)), Part::Arguments(more)) => *text += &more,
            (_, part) => self.0.push(part),
        }
    }

    fn arguments(&mut self, json: impl Into<String>) {
        self.push(Part::Arguments(json.into()));
    }
}

/// What a reply is held to, besides what its conversation says about tools.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReplyRules<'a> {
    /// The answer ends in front of the first of these.
    pub stop_strings: &'a [String],
    /// The answer is JSON.
    pub json: Option<&'a JsonFormat>,
    /// The answer is in this language.
    pub grammar: Option<&'a crate::Grammar>,
    /// Reasoning is closed after this many tokens.
    pub thinking_budget: Option<usize>,
}

/// Why a [`Reader`] wants no more tokens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The answer reached this stop string.
    StopString(String),
    /// The only call that was allowed is complete.
    Call,
}

/// Follows one reply. All that it says depends only on the tokens that it was given, so it keeps drafts exact.
pub struct Reader {
    tokenizer: Tokenizer,
    decoder: Decoder,
    parser: ReplyParser,
    stops: Stops,
    /// What holds now: the grammar of the whole reply, or that of the call which the model has opened.
    constraint: Option<Constraint>,
    /// The latter, at its start.
    call_grammar: Option<Constraint>,
    single_call: bool,
    thinking_budget: Option<usize>,
    /// What remains of the tokens that close the reasoning.
    forced: VecDeque<u32>,
    /// All that was decoded, tags included.
    pub text: String,
    /// The tokens that began, continued or ended reasoning.
    pub reasoning_tokens: usize,
}

impl Reader {
    /// For the continuation of a plain text.
    pub fn plain(tokenizer: &Tokenizer, rules: ReplyRules) -> Result<Self> {
        let constraint = rules.json.map(|json| Request::json(json).compile(tokenizer)).transpose()?;
        let compile =
            |grammar: &crate::Grammar| tokenizer.vocabulary()?.compile(grammar.0.clone()).map_err(Error::Grammar);
        let constraint = constraint.or(rules.grammar.map(compile).transpose()?);
        Ok(Self {
            tokenizer: tokenizer.clone(),
            decoder: Decoder::continuing(),
            parser: ReplyParser::plain(),
            stops: Stops::new(rules.stop_strings)?,
            constraint,
            call_grammar: None,
            single_call: false,
            thinking_budget: rules.thinking_budget,
            forced: VecDeque::new(),
            text: String::new(),
            reasoning_tokens: 0,
        })
    }

    /// For the reply to a conversation, which rendered as `prompt`.
    pub fn chat(tokenizer: &Tokenizer, chat: &Chat, prompt: &ChatPrompt, rules: ReplyRules) -> Result<Self> {
        if prompt.has_unknown_syntax && !chat.tools.is_empty() && chat.tool_choice != ToolChoice::None {
            let why = "tools cannot be called, because the chat template asks for calls in a format that has no parser";
            return Err(Error::Invalid(why.into()));
        }
        let request = Request::chat(chat, prompt, rules.json)?;
        let is_free = chat.tool_choice == ToolChoice::Auto && rules.json.is_none();
        let is_dictated = rules.json.is_some() || !matches!(chat.tool_choice, ToolChoice::Auto | ToolChoice::None);
        if chat.continues && is_dictated {
            return Err(Error::Invalid("a message cannot be continued as JSON or as a forced call".into()));
        }
        let mut reader = Self::plain(tokenizer, ReplyRules { json: None, ..rules })?;
        if !chat.tools.is_empty() || rules.json.is_some() {
            let grammar = if is_free { &mut reader.call_grammar } else { &mut reader.constraint };
            *grammar = Some(request.compile(tokenizer)?);
        }
        Ok(Self {
            decoder: if chat.continues { Decoder::continuing() } else { Decoder::starting(tokenizer) },
            parser: ReplyParser::new(chat, prompt).with_calls_only_first(is_dictated),
            single_call: chat.single_call,
            ..reader
        })
    }

    /// The token that must come next, whatever the model drew.
    pub fn forced(&mut self) -> Result<Option<u32>> {
        let is_over_budget = self.thinking_budget.is_some_and(|budget| self.reasoning_tokens >= budget);
        let may_interrupt = self.forced.is_empty() && self.decoder.pending().is_empty();
        if let Some(close) = self.parser.open_reasoning().filter(|_| is_over_budget && may_interrupt) {
            self.forced = self.tokenizer.encode(&format!("\n{close}"))?.into();
        }
        Ok(self.forced.front().copied())
    }

    /// Whether this token may come next. That is much quicker to find than a [`mask`](Self::mask).
    pub fn allows(&mut self, token: u32) -> Result<bool> {
        self.constraint.as_mut().map_or(Ok(true), |constraint| constraint.allows(token, self.tokenizer.is_end(token)))
    }

    /// Sets the logit of each token that may not come next to minus infinity.
    pub fn mask(&mut self, logits: &mut [f32]) -> Result<()> {
        self.constraint.as_mut().map_or(Ok(()), |constraint| constraint.mask(&self.tokenizer, logits))
    }

    /// Takes the next token, and returns the parts that it makes certain.
    pub fn push(&mut self, token: u32) -> Result<Vec<Part>> {
        self.forced.pop_front();
        match &mut self.constraint {
            // If the reply goes on past its end, it does so freely.
            Some(_) if self.tokenizer.is_end(token) => self.constraint = None,
            Some(constraint) => constraint.advance(token)?,
            None => {}
        }
        let (was_reasoning, calls) = (self.parser.open_reasoning().is_some(), self.parser.calls_opened());
        let text = self.decoder.push(&self.tokenizer, token);
        let parts = self.read(&text);
        self.reasoning_tokens += usize::from(was_reasoning || self.parser.open_reasoning().is_some());

        if let Some(grammar) = &self.call_grammar {
            match self.parser.open_call() {
                None => self.constraint = None,
                // A token may run on past the opening tag. If it does so wrongly, the tag was a mere mention.
                Some(rest) if self.parser.calls_opened() > calls => {
                    self.constraint = grammar.after(&[rest.as_bytes(), self.decoder.pending()].concat());
                }
                Some(_) => {}
            }
        }
        Ok(parts)
    }

    /// The parts that were held back, once no token will follow.
    pub fn finish(&mut self) -> Vec<Part> {
        let rest = std::mem::replace(&mut self.decoder, Decoder::continuing()).finish();
        let mut parts = self.read(&rest);
        parts.extend(self.stops.filter(self.parser.finish()));
        parts.extend(self.stops.finish());
        parts
    }

    /// Whether this is one of the tokens with which the model ends a reply.
    pub fn is_end(&self, token: u32) -> bool {
        self.tokenizer.is_end(token)
    }

    /// Why the reply is over, if the text says so.
    pub fn ending(&self) -> Option<Ending> {
        let call = (self.single_call && self.parser.has_whole_call()).then_some(Ending::Call);
        self.stops.found().map(|text| Ending::StopString(text.to_owned())).or(call)
    }

    fn read(&mut self, text: &str) -> Vec<Part> {
        self.text += text;
        self.stops.filter(self.parser.push(text))
    }
}
