//! Reads a reply as it is generated, and says which tokens may come next.

mod calls;
mod parser;
mod stops;
mod syntax;
mod values;

use std::collections::{HashSet, VecDeque};

use parser::Parser;
pub(crate) use parser::call_syntax_of;
use stops::Stops;
use syntax::Syntax;

use crate::grammar::{Channel, Probe};
use crate::{Chat, ChatPrompt, Detokenizer, Error, Grammar, JsonFormat, Result, Tokenizer, ToolCall};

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
}

/// What a reply is held to, besides what its conversation says about tools.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReplyRules<'a> {
    /// The answer ends in front of the first of these.
    pub stop_strings: &'a [String],
    /// The answer is JSON.
    pub json: Option<&'a JsonFormat>,
    /// The answer is in this language.
    pub grammar: Option<&'a Grammar>,
    /// Reasoning is closed after this many tokens.
    pub thinking_budget: Option<usize>,
}

/// Why a [`ReplyParser`] wants no more tokens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The answer reached this stop string.
    StopString(String),
    /// The model wrote a [stop token](ReplyParser::with_stop_tokens).
    StopToken,
    /// The only call that was allowed is complete.
    Call,
}

/// Follows one reply. All that it says depends only on the tokens that it was given, and on where it had to
/// [steer](Self::steer). Those are the same with and without drafts, so it keeps drafts exact.
#[derive(Clone)]
pub struct ReplyParser {
    tokenizer: Tokenizer,
    decoder: Detokenizer,
    parser: Parser,
    stops: Stops,
    stop_tokens: HashSet<u32>,
    has_stop_token: bool,
    /// Whether any token may be refused.
    is_constrained: bool,
    /// Whether the answer must be JSON, a call or in a grammar.
    is_dictated: bool,
    /// Whether a token has been refused since the last call ended.
    is_steered: bool,
    single_call: bool,
    thinking_budget: Option<usize>,
    reasoning_close: &'static str,
    /// What remains of the tokens that close the reasoning.
    forced: VecDeque<u32>,
    /// All that was decoded, tags included.
    pub text: String,
    /// The tokens that began, continued or ended reasoning.
    pub reasoning_tokens: usize,
}

impl ReplyParser {
    /// For the continuation of a plain text.
    pub fn plain(tokenizer: &Tokenizer, rules: ReplyRules) -> Result<Self> {
        Self::new(tokenizer, &Syntax::plain(rules), rules)
    }

    /// For the reply to a conversation, which rendered as `prompt`.
    pub fn chat(tokenizer: &Tokenizer, chat: &Chat, prompt: &ChatPrompt, rules: ReplyRules) -> Result<Self> {
        Ok(Self {
            decoder: if chat.continues { Detokenizer::continuing() } else { Detokenizer::starting(tokenizer) },
            single_call: chat.single_call,
            reasoning_close: prompt.thought.close,
            ..Self::new(tokenizer, &Syntax::chat(chat, prompt, rules)?, rules)?
        })
    }

    fn new(tokenizer: &Tokenizer, syntax: &Syntax, rules: ReplyRules) -> Result<Self> {
        if syntax.is_constrained() {
            // Sorting it here, once, spares the model's thread.
            tokenizer.vocabulary();
        }
        Ok(Self {
            tokenizer: tokenizer.clone(),
            decoder: Detokenizer::continuing(),
            stops: Stops::new(rules.stop_strings)?,
            stop_tokens: HashSet::new(),
            has_stop_token: false,
            parser: Parser::new(syntax.compile()?),
            is_constrained: syntax.is_constrained(),
            is_dictated: syntax.is_dictated(),
            is_steered: false,
            single_call: false,
            thinking_budget: rules.thinking_budget,
            reasoning_close: "",
            forced: VecDeque::new(),
            text: String::new(),
            reasoning_tokens: 0,
        })
    }

    /// Ends the reply at each of these tokens too. Its text is left out.
    pub fn with_stop_tokens(self, tokens: &[u32]) -> Self {
        Self { stop_tokens: tokens.iter().copied().collect(), ..self }
    }

    /// The token that must come next, whatever the model drew.
    pub fn forced(&mut self) -> Result<Option<u32>> {
        let is_over_budget = self.thinking_budget.is_some_and(|budget| self.reasoning_tokens >= budget);
        if is_over_budget && self.is_reasoning() && self.forced.is_empty() && self.decoder.pending().is_empty() {
            self.forced = self.tokenizer.encode(&format!("\n{}", self.reasoning_close))?.into();
        }
        Ok(self.forced.front().copied())
    }

    /// Whether this token may come next. Until the reader has had to steer, that holds for every token which leaves the
    /// reply able to become valid, so a valid reply is never changed.
    pub fn allows(&self, token: u32) -> Result<bool> {
        if !self.is_constrained {
            return Ok(true);
        }
        let mut probe = self.probe(self.is_steered);
        let bytes = self.tokenizer.bytes(token);
        if self.tokenizer.is_end(token) || (bytes.is_empty() && self.stop_tokens.contains(&token)) {
            Ok(probe.may_end())
        } else if bytes.is_empty() {
            Ok(self.is_reasoning() || (!self.is_dictated && self.parser.machine.channel() == Some(Channel::Answer)))
        } else {
            let is_read = probe.read(&bytes, &mut 0);
            if probe.machine.is_overwhelmed() { Err(failure(TOO_AMBIGUOUS)) } else { Ok(is_read) }
        }
    }

    /// For when the token that the model drew is not allowed. Sets the logit of each token that may not come next to minus
    /// infinity, so that another can be drawn.
    ///
    /// The reply that the model meant is now known to be invalid, so nothing is lost by being firm. From here to the end
    /// of the call or the reply, the model is held to the keys that the schema lists, and to plain spellings with little
    /// white space. Left with all that is valid, it could make up keys for ever and never reach a required one.
    pub fn steer(&mut self, logits: &mut [f32]) -> Result<()> {
        self.is_steered = true;
        let allowed_tokens = |is_steered: bool| {
            let probe = self.probe(is_steered);
            let mut tokens = self.tokenizer.vocabulary().allowed(&probe, logits);
            if probe.may_end() {
                tokens.extend(self.tokenizer.end_tokens());
            }
            let scored = tokens.into_iter().filter_map(|token| Some((token as usize, *logits.get(token as usize)?)));
            Some(Vec::from_iter(scored.filter(|&(_, logit)| logit > f32::NEG_INFINITY))).filter(|it| !it.is_empty())
        };
        // The model may be in the middle of something that it would not have been offered.
        let allowed = allowed_tokens(true).or_else(|| allowed_tokens(false));
        let allowed = allowed.ok_or_else(|| failure("no token of the vocabulary can continue it"))?;
        logits.fill(f32::NEG_INFINITY);
        allowed.into_iter().for_each(|(token, logit)| logits[token] = logit);
        Ok(())
    }

    /// Takes the next token, which must be allowed, and returns the parts that it makes certain.
    pub fn push(&mut self, token: u32) -> Result<Vec<Part>> {
        if self.forced.pop_front().is_none() && self.stop_tokens.contains(&token) {
            self.has_stop_token = true;
            return Ok(Vec::new());
        }
        let was_reasoning = self.is_reasoning();
        let earlier_calls = self.parser.call_count;
        let bytes = self.tokenizer.bytes(token);
        // Spellings that were not offered stay closed, unless the token was allowed for want of any other.
        let is_steered = self.is_steered && self.probe(true).read(&bytes, &mut 0);
        let text = self.decoder.push_bytes(&bytes);
        self.text += &text;
        let mut parts = Parts::default();
        if !self.parser.push(&text, is_steered, &mut parts) {
            return Err(failure(if self.parser.machine.is_overwhelmed() {
                TOO_AMBIGUOUS
            } else {
                "a token breaks it"
            }));
        }
        self.reasoning_tokens += usize::from(was_reasoning || self.is_reasoning());
        self.is_steered &= self.parser.call_count == earlier_calls;
        // If the reply goes on past its end, it does so freely.
        if self.is_dictated && self.tokenizer.is_end(token) {
            self.parser.finish(&mut parts);
            self.parser = Parser::plain();
            self.is_constrained = false;
            self.is_dictated = false;
        }
        Ok(self.stops.filter(parts.0))
    }

    /// The parts that were held back, once no token will follow.
    pub fn finish(&mut self) -> Vec<Part> {
        let rest = std::mem::replace(&mut self.decoder, Detokenizer::continuing()).finish();
        self.text += &rest;
        let mut parts = Parts::default();
        self.parser.push(&rest, false, &mut parts);
        self.parser.finish(&mut parts);
        let mut parts = self.stops.filter(parts.0);
        parts.extend(self.stops.finish());
        parts
    }

    /// Whether this is one of the tokens with which the model ends a reply.
    pub fn is_end(&self, token: u32) -> bool {
        self.tokenizer.is_end(token)
    }

    /// Why the reply is over, if the text says so.
    pub fn ending(&self) -> Option<Ending> {
        let call = (self.single_call && self.parser.call_count > 0).then_some(Ending::Call);
        self.stops
            .found()
            .map(|text| Ending::StopString(text.to_owned()))
            .or(call)
            .or(self.has_stop_token.then_some(Ending::StopToken))
    }

    fn is_reasoning(&self) -> bool {
        self.parser.machine.channel() == Some(Channel::Reasoning)
    }

    fn probe(&self, is_steered: bool) -> Probe<'_> {
        let Parser { context, machine, .. } = &self.parser;
        Probe { context, machine: machine.clone(), decoder: self.decoder.clone(), is_steered }
    }
}

const TOO_AMBIGUOUS: &str = "there are too many ways to read it";

fn failure(cause: &str) -> Error {
    Error::Grammar(format!("the reply cannot be held to its format: {cause}"))
}
