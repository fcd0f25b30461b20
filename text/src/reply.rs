//! Parses a reply while it is generated, and does guided decoding: it says which tokens may come next.

mod calls;
mod harmony;
mod parser;
mod part;
mod prose;
mod reply_grammar;
mod rules;
mod stops;
mod values;

use std::collections::{HashSet, VecDeque};

use parser::Parser;
pub(crate) use parser::detect_call_format;
pub use part::Part;
use part::Parts;
use reply_grammar::ReplyGrammar;
pub use rules::ReplyRules;
use stops::StopStrings;

use crate::grammar::{Channel, Probe, allowed_tokens};
use crate::{Chat, ChatPrompt, Detokenizer, Error, Result, Tokenizer};

/// The reason for which a [`ReplyParser`] wants no more tokens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The answer reached this stop string.
    StopString(String),
    /// The model wrote a [stop token](ReplyParser::with_stop_tokens).
    StopToken,
    /// The reply may have only one tool call, and that is complete.
    Call,
}

/// The reasoning parser, the tool-call parser and the constraints of one reply.
///
/// Guided decoding is lazy. A token is sampled as usual and checked with [`allows`](Self::allows), and a token mask is
/// computed only if it is rejected. The parser's results depend only on the tokens that it was given and on where it
/// [masked](Self::mask_logits), which are the same with and without speculative decoding.
#[derive(Clone)]
pub struct ReplyParser {
    tokenizer: Tokenizer,
    decoder: Detokenizer,
    parser: Parser,
    stops: StopStrings,
    stop_tokens: HashSet<u32>,
    /// Whether one of `stop_tokens` has been generated.
    has_stop_token: bool,
    /// Whether any token may ever be rejected.
    is_constrained: bool,
    /// Whether the answer must be JSON, a tool call or text in a grammar.
    is_structured: bool,
    /// Whether only canonical spellings are allowed. That holds from a rejected token to the end of its call or reply.
    canonical_only: bool,
    single_call: bool,
    thinking_budget: Option<usize>,
    /// The texts that close the reasoning by force: the next time, and every time after that.
    forced_closings: [String; 2],
    /// The forced tokens that remain, when the thinking budget has run out and the reasoning is being closed.
    forced: VecDeque<u32>,
    /// All the text that was generated, tags included.
    pub text: String,
    /// The number of tokens that began, continued or ended reasoning.
    pub reasoning_tokens: usize,
}

impl ReplyParser {
    /// A parser for the completion of a plain text, in which tags mean nothing.
    pub fn plain(tokenizer: &Tokenizer, rules: ReplyRules) -> Result<Self> {
        Self::new(tokenizer, &ReplyGrammar::plain(rules), rules)
    }

    /// A parser for the reply to a conversation, which was rendered as `prompt`.
    pub fn chat(tokenizer: &Tokenizer, chat: &Chat, prompt: &ChatPrompt, rules: ReplyRules) -> Result<Self> {
        Ok(Self {
            decoder: if chat.continues { Detokenizer::continuing() } else { Detokenizer::starting(tokenizer) },
            single_call: chat.single_call,
            ..Self::new(tokenizer, &ReplyGrammar::chat(chat, prompt, rules)?, rules)?
        })
    }

    fn new(tokenizer: &Tokenizer, reply_grammar: &ReplyGrammar, rules: ReplyRules) -> Result<Self> {
        if reply_grammar.is_constrained() {
            // The vocabulary is sorted on first use. Doing that here keeps it off the thread that runs the model.
            tokenizer.vocabulary();
        }
        Ok(Self {
            tokenizer: tokenizer.clone(),
            decoder: Detokenizer::continuing(),
            stops: StopStrings::new(rules.stop_strings)?,
            stop_tokens: HashSet::new(),
            has_stop_token: false,
            parser: Parser::new(reply_grammar.compile()?),
            is_constrained: reply_grammar.is_constrained(),
            is_structured: reply_grammar.is_structured(),
            canonical_only: false,
            single_call: false,
            thinking_budget: rules.thinking_budget,
            forced_closings: reply_grammar.forced_closings(),
            forced: VecDeque::new(),
            text: String::new(),
            reasoning_tokens: 0,
        })
    }

    /// Also ends the reply at any of these tokens, whose text is left out.
    pub fn with_stop_tokens(self, tokens: &[u32]) -> Self {
        Self { stop_tokens: tokens.iter().copied().collect(), ..self }
    }

    /// The token that must come next whatever the model samples, if there is one. Tokens are forced in order to close
    /// the reasoning once its budget is spent.
    pub fn forced_token(&mut self) -> Result<Option<u32>> {
        let is_over_budget = self.thinking_budget.is_some_and(|budget| self.reasoning_tokens >= budget);
        if is_over_budget && self.is_reasoning() && self.forced.is_empty() && self.decoder.pending().is_empty() {
            let [next, later] = &mut self.forced_closings;
            self.forced = self.tokenizer.encode(next)?.into();
            next.clone_from(later);
        }
        Ok(self.forced.front().copied())
    }

    /// Whether it may yet [force](Self::forced_token) a token, or [refuse](Self::allows) one.
    pub fn may_override(&self) -> bool {
        self.is_constrained || self.thinking_budget.is_some()
    }

    /// Whether it can affect which tokens a reply has, by overriding one or by [ending](Self::ending) the reply.
    pub fn steers(&self) -> bool {
        self.may_override() || self.single_call || !self.stops.is_empty() || !self.stop_tokens.is_empty()
    }

    /// Whether this token may come next. Until a token has been rejected, that holds for every token after which the
    /// reply can still become valid, so a valid reply is never changed.
    pub fn allows(&self, token: u32) -> Result<bool> {
        if !self.is_constrained {
            return Ok(true);
        }
        let mut probe = self.probe(self.canonical_only);
        let bytes = self.tokenizer.bytes(token);
        if self.tokenizer.is_end(token) || (bytes.is_empty() && self.stop_tokens.contains(&token)) {
            Ok(probe.may_end())
        } else if bytes.is_empty() {
            Ok(self.is_reasoning() || (!self.is_structured && self.parser.matcher.channel() == Some(Channel::Answer)))
        } else {
            let is_read = probe.read(&bytes, &mut 0);
            if probe.matcher.exceeded_work_limit() { Err(failure(TOO_AMBIGUOUS)) } else { Ok(is_read) }
        }
    }

    /// Applies the token mask, after the sampled token was rejected: sets the logit of every token that may not come
    /// next to minus infinity, so that another can be sampled.
    ///
    /// The reply that the model meant is now known to be invalid, so nothing is lost by being stricter. From here to
    /// the end of the call or the reply, only canonical spellings are allowed: the keys that the schema lists, plain
    /// numbers and little white space. If everything valid were allowed, the model could make up keys for ever and
    /// never reach a required one.
    pub fn mask_logits(&mut self, logits: &mut [f32]) -> Result<()> {
        self.canonical_only = true;
        let mut allowed = self.allowed_logits(logits, true);
        // The model may be in the middle of a spelling that is valid but not canonical.
        if allowed.is_empty() {
            allowed = self.allowed_logits(logits, false);
        }
        if allowed.is_empty() {
            return Err(failure("no token of the vocabulary can continue it"));
        }
        logits.fill(f32::NEG_INFINITY);
        for (token, logit) in allowed {
            logits[token] = logit;
        }
        Ok(())
    }

    /// Each token that may come next and is not masked already, with its logit.
    fn allowed_logits(&self, logits: &[f32], canonical_only: bool) -> Vec<(usize, f32)> {
        let probe = self.probe(canonical_only);
        let mut tokens = allowed_tokens(self.tokenizer.vocabulary(), &probe, logits);
        if probe.may_end() {
            tokens.extend(self.tokenizer.end_tokens());
        }
        let with_logits = tokens.into_iter().filter_map(|token| Some((token as usize, *logits.get(token as usize)?)));
        with_logits.filter(|&(_, logit)| logit > f32::NEG_INFINITY).collect()
    }

    /// Takes the next token, which must be allowed, and returns the parts of the reply that have become certain.
    pub fn push(&mut self, token: u32) -> Result<Vec<Part>> {
        if self.forced.pop_front().is_none() && self.stop_tokens.contains(&token) {
            self.has_stop_token = true;
            return Ok(Vec::new());
        }
        let was_reasoning = self.is_reasoning();
        let earlier_calls = self.parser.call_count;
        let bytes = self.tokenizer.bytes(token);
        // Other spellings stay ruled out, unless this token was allowed only because no canonical one was.
        let canonical_only = self.canonical_only && self.probe(true).read(&bytes, &mut 0);
        let text = self.decoder.push_bytes(&bytes);
        self.text += &text;
        let mut parts = Parts::default();
        if !self.parser.push(&text, canonical_only, &mut parts) {
            return Err(failure(if self.parser.matcher.exceeded_work_limit() {
                TOO_AMBIGUOUS
            } else {
                "a token breaks it"
            }));
        }
        self.reasoning_tokens += usize::from(was_reasoning || self.is_reasoning());
        self.canonical_only &= self.parser.call_count == earlier_calls;
        // If generation goes on past the end token, it is unconstrained.
        if self.is_structured && self.tokenizer.is_end(token) {
            self.parser.finish(&mut parts);
            self.parser = Parser::plain();
            self.is_constrained = false;
            self.is_structured = false;
        }
        Ok(self.stops.filter(parts.0))
    }

    /// Ends the reply, and returns the parts that were still held back.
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

    /// The reason for which the reply is over, if its text has ended it.
    pub fn ending(&self) -> Option<Ending> {
        let call = (self.single_call && self.parser.call_count > 0).then_some(Ending::Call);
        self.stops
            .found()
            .map(|text| Ending::StopString(text.to_owned()))
            .or(call)
            .or(self.has_stop_token.then_some(Ending::StopToken))
    }

    fn is_reasoning(&self) -> bool {
        self.parser.matcher.channel() == Some(Channel::Reasoning)
    }

    /// A copy of the parser's state, on which tokens can be tried.
    fn probe(&self, canonical_only: bool) -> Probe<'_> {
        let Parser { grammar, matcher, .. } = &self.parser;
        Probe { grammar, matcher: matcher.clone(), decoder: self.decoder.clone(), canonical_only }
    }
}

const TOO_AMBIGUOUS: &str = "there are too many ways to read it";

fn failure(cause: &str) -> Error {
    Error::Grammar(format!("the reply cannot be held to its format: {cause}"))
}
