//! Runs a grammar over a model's tokens, with llguidance.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use crate::{Error, Result, Tokenizer};

/// The tokens of a model, arranged for grammars.
pub(crate) struct Vocabulary(ParserFactory);

impl Vocabulary {
    /// Grammars see a token as the bytes that it adds to a reply, so a tag may be one token or several. A token that adds
    /// none is never allowed, but for an end token where the text may end.
    pub fn new(tokenizer: &Tokenizer) -> Result<Self> {
        let marked = |name: &[u8]| [&[TokTrie::SPECIAL_TOKEN_MARKER], name].concat();
        // The trie takes 0xFF, which is no part of any character, for the mark of a special token.
        let is_text = |bytes: &Vec<u8>| !bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER);
        let word = |id| Some(tokenizer.bytes(id)).filter(is_text);
        let mut words: Vec<Vec<u8>> = (0..tokenizer.id_limit()).map(|id| word(id).unwrap_or_default()).collect();
        words.push(marked(b"<end>"));
        let count = words.len() as u32;
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(TokTrie::from(&TokRxInfo::new(count, count - 1), &words)));
        let mut factory =
            ParserFactory::new(&tokens, InferenceCapabilities::default(), &[]).map_err(Error::tokenizer)?;
        let limits = factory.quiet().limits_mut();
        // Errors reach logs, which must not hold a reply's text.
        limits.verbose_errors = false;
        // Few tokens need a mask, so there is no gain in preparing for them all.
        limits.precompute_large_lexemes = false;
        limits.step_lexer_fuel *= 10;
        limits.max_items_in_row *= 10;
        Ok(Self(factory))
    }

    pub fn compile(&self, source: String) -> std::result::Result<Constraint, String> {
        let matcher = Matcher::new(self.0.create_parser(TopLevelGrammar::from_lark(source)));
        match matcher.get_error() {
            // The rest quotes the grammar.
            Some(why) => Err(summary(&why)),
            None => Ok(Constraint(matcher)),
        }
    }
}

/// A grammar, and a place in it.
pub(crate) struct Constraint(Matcher);

impl Constraint {
    pub fn allows(&mut self, token: u32, is_end: bool) -> Result<bool> {
        if is_end {
            return self.may_end();
        }
        let tokens = self.0.tok_env().map_err(failure)?;
        let is_text = token < tokens.eos_token() && !tokens.tok_trie().token(token).is_empty();
        Ok(is_text && self.0.validate_tokens(&[token]).map_err(failure)? == 1)
    }

    pub fn mask(&mut self, tokenizer: &Tokenizer, logits: &mut [f32]) -> Result<()> {
        let (may_end, limit) = (self.may_end()?, self.0.tok_env().map_err(failure)?.eos_token());
        let allowed = self.0.compute_mask_or_eos().map_err(failure)?;
        for (id, logit) in (0..).zip(logits.iter_mut()) {
            if !(id < limit && allowed.is_allowed(id) || may_end && tokenizer.is_end(id)) {
                *logit = f32::NEG_INFINITY;
            }
        }
        let is_stuck = logits.iter().all(|&logit| logit == f32::NEG_INFINITY);
        if is_stuck { Err(failure("no token of the vocabulary can continue it")) } else { Ok(()) }
    }

    pub fn advance(&mut self, token: u32) -> Result<()> {
        self.0.consume_token(token).map_err(failure)
    }

    /// A copy that has read these bytes, if the grammar allows them.
    pub fn after(&self, bytes: &[u8]) -> Option<Self> {
        let mut matcher = self.0.clone();
        let tokens = matcher.tok_env().ok()?.tokenize_bytes(bytes);
        (matcher.try_consume_tokens(&tokens).ok()? == tokens.len()).then_some(Self(matcher))
    }

    fn may_end(&mut self) -> Result<bool> {
        Ok(self.0.is_accepting().map_err(failure)? || self.0.is_stopped())
    }
}

fn failure(cause: impl ToString) -> Error {
    Error::Grammar(format!("the reply cannot be held to its schema: {}", summary(&cause.to_string())))
}

/// llguidance's message, without the place in a grammar that the caller never saw.
fn summary(message: &str) -> String {
    let line = message.lines().next().unwrap_or_default();
    let cause = line.strip_prefix("at ").and_then(|rest| rest.split_once(": ")).map_or(line, |(_, cause)| cause);
    cause.chars().take(300).collect()
}
