//! The inputs of embedding models and rerankers: texts between their special tokens, cut to a limit if that is asked for.

use crate::template::escape::{Escaper, Marks};
use crate::{Error, Result, Tokenizer};

/// The bytes of a text that are tokenised at first, for each token of the limit.
const FIRST_BYTES_PER_TOKEN: usize = 16;
/// The most bytes that are tokenised for each token of the limit. Tokenising takes a hundred times as much memory.
const MAX_BYTES_PER_TOKEN: usize = 256;
/// The least limit that those two go by.
const MIN_LIMIT: usize = 512;

/// What Qwen3-Reranker was trained to see in front of its question.
const QUESTION_OPENING: &str = "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query \
    and the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n";
/// What it was trained to see between its question and its answer.
const QUESTION_CLOSING: &str = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";
/// Its publisher's instruction for general search.
const DEFAULT_INSTRUCTION: &str = "Given a web search query, retrieve relevant passages that answer the query";

/// One input of an embedding model or a reranker.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Framed {
    /// Its tokens, special ones included.
    pub tokens: Vec<u32>,
    /// The position from which tokens have token type 1, if any do.
    pub second_type_start: Option<usize>,
}

impl From<Vec<u32>> for Framed {
    fn from(tokens: Vec<u32>) -> Self {
        Self { tokens, second_type_start: None }
    }
}

/// Makes inputs of at most a number of tokens. A longer one is [`Error::TooLong`], unless it may be truncated. Truncation
/// takes tokens off the end of a text, and never a special token.
pub struct Framer<'t> {
    tokenizer: &'t Tokenizer,
    opening: Option<u32>,
    closing: Option<u32>,
    limit: usize,
    truncates: bool,
}

impl<'t> Framer<'t> {
    /// A framer with the tokenizer's own special tokens.
    pub fn new(tokenizer: &'t Tokenizer, limit: usize, truncates: bool) -> Self {
        let [opening, closing] = tokenizer.enclosing_tokens();
        Self { tokenizer, opening, closing, limit, truncates }
    }

    /// Ends each text with `token`, if the tokenizer has no closing token of its own and does have that one.
    pub fn closing_with(self, token: &str) -> Self {
        Self { closing: self.closing.or(self.single_token(token)), ..self }
    }

    /// One text. It may spell special tokens, and one that it already begins or ends with is not doubled.
    pub fn text(&self, text: &str) -> Result<Framed> {
        let tokens = self.encode(text, None)?;
        let tokens = tokens.strip_prefix(self.opening.as_slice()).unwrap_or(&tokens);
        let tokens = tokens.strip_suffix(self.closing.as_slice()).unwrap_or(tokens);
        self.enclose(self.opening.as_slice(), tokens, self.closing.as_slice())
    }

    /// Ids that already have their special tokens. That tells them from the ids of another tokenizer, which some clients
    /// send.
    pub fn tokens(&self, tokens: &[u32]) -> Result<Framed> {
        let opening = self.opening.as_slice();
        let closing = self.closing.as_slice();
        let Some(inner) = tokens.strip_prefix(opening).and_then(|rest| rest.strip_suffix(closing)) else {
            return Err(Error::Invalid(format!(
                "token ids must be this model's own, with {opening:?} in front and {closing:?} behind; send text instead, \
                 which LangChain does with check_embedding_ctx_length=False"
            )));
        };
        self.enclose(opening, inner, closing)
    }

    /// The ids of a text that is to be the first of many [pairs](Self::pair).
    pub fn query(&self, text: &str) -> Result<Vec<u32>> {
        self.encode(text, None)
    }

    /// A cross-encoder's input. Truncation takes tokens from whichever text is the longer, as in transformers.
    pub fn pair(&self, query: &[u32], document: &str) -> Result<Framed> {
        let document = self.encode(document, None)?;
        let format = self.tokenizer.pair_format();
        let special_tokens = self.opening.iter().chain(&format.separator).chain(&self.closing).count();
        let room = self.room(special_tokens, query.len() + document.len())?;
        let query_len = match query.len() <= document.len() {
            true => query.len().min(room / 2),
            false => room - document.len().min(room / 2),
        };
        let mut tokens = [self.opening.as_slice(), &query[..query_len], &format.separator].concat();
        let second_type_start = format.has_token_types.then_some(tokens.len());
        tokens.extend(document[..room - query_len].iter().chain(&self.closing));
        Ok(Framed { tokens, second_type_start })
    }

    /// Qwen3-Reranker's input, which asks whether a document answers a query. Only the document is ever cut, and none of
    /// the texts can spell a special token.
    pub fn question(&self, instruction: Option<&str>, query: &str, document: &str) -> Result<Framed> {
        let instruction = instruction.unwrap_or(DEFAULT_INSTRUCTION);
        let asked = format!("<Instruct>: {instruction}\n<Query>: {query}\n<Document>:");
        let breaker = Marks::absent_from([asked.as_str(), document].into_iter())?.breaker;
        let opening = self.tokenizer.encode(QUESTION_OPENING)?;
        let closing = self.tokenizer.encode(QUESTION_CLOSING)?;
        let question = self.encode(&format!("{asked} {document}"), Some(breaker))?;
        let framed = self.enclose(&opening, &question, &closing)?;

        let is_cut = framed.tokens.len() < opening.len() + question.len() + closing.len();
        if is_cut && opening.len() + self.encode(&asked, Some(breaker))?.len() + closing.len() >= self.limit {
            return Err(Error::Invalid(format!("the query leaves no room for a document in {} tokens", self.limit)));
        }
        Ok(framed)
    }

    /// The tokens "yes" and "no", with which a [question](Self::question) is answered.
    pub fn answers(&self) -> Result<[u32; 2]> {
        let answers = self.single_token("yes").zip(self.single_token("no"));
        answers.map(Into::into).ok_or_else(|| Error::tokenizer("a reranker needs \"yes\" and \"no\" as single tokens"))
    }

    fn single_token(&self, text: &str) -> Option<u32> {
        if let [id] = self.tokenizer.encode(text).ok()?[..] { Some(id) } else { None }
    }

    fn enclose(&self, opening: &[u32], text: &[u32], closing: &[u32]) -> Result<Framed> {
        let kept = self.room(opening.len() + closing.len(), text.len())?;
        Ok([opening, &text[..kept], closing].concat().into())
    }

    /// How many of the texts' tokens are kept beside the special ones.
    fn room(&self, special_tokens: usize, text_tokens: usize) -> Result<usize> {
        let tokens = special_tokens + text_tokens;
        if tokens > self.limit && !(self.truncates && special_tokens < self.limit) {
            return Err(Error::TooLong { tokens });
        }
        Ok(tokens.min(self.limit) - special_tokens)
    }

    /// The ids of a text or, if that is far too long, of its start. With a `breaker`, no special token is among them.
    fn encode(&self, text: &str, breaker: Option<char>) -> Result<Vec<u32>> {
        let limit = self.limit.max(MIN_LIMIT);
        let mut bytes = limit.saturating_mul(FIRST_BYTES_PER_TOKEN);
        loop {
            let start = &text[..text.floor_char_boundary(bytes)];
            let escaped = breaker.map(|mark| Escaper::new(&self.tokenizer.reserved(""), mark).text(start));
            let tokens = self.tokenizer.encode_escaped(escaped.as_deref().unwrap_or(start), breaker)?;
            // The cut may change the last tokens, so there must be many more than are kept.
            let has_enough = tokens.len() / 2 > limit;
            if start.len() == text.len() || (has_enough && self.truncates) {
                return Ok(tokens);
            } else if has_enough {
                return Err(Error::TooLong {
                    tokens: (tokens.len() as f64 * text.len() as f64 / bytes as f64) as usize,
                });
            } else if bytes / MAX_BYTES_PER_TOKEN >= limit {
                return Err(Error::Invalid(format!(
                    "a text has more than {bytes} bytes, and few of them are in tokens"
                )));
            }
            bytes = bytes.saturating_mul(4);
        }
    }
}
