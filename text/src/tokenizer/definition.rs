//! What the readers of both containers produce, and the checks that they share.

use serde_json::{Map, Value};

use super::byte_encoding::ByteEncoding;
use crate::{Error, Result};

/// The file with a folder's tokenizer settings.
pub(crate) const CONFIG: &str = "tokenizer_config.json";

/// What a model's files say about its tokenizer.
pub(super) struct Definition {
    pub pipeline: tokenizers::Tokenizer,
    pub byte_encoding: ByteEncoding,
    /// The token that is put in front of every plain text, if the model wants one.
    pub bos: Option<u32>,
    /// The token that is put after every plain text, if the model wants one.
    pub closing: Option<u32>,
    /// How a reranker's two texts are told apart.
    pub pair: PairFormat,
    /// The tokens that end a reply.
    pub ends: Vec<u32>,
    /// `bos_token`, `eos_token` and the like, as templates name them.
    pub named: Map<String, Value>,
}

/// How a pair of texts is written, between [`Definition::bos`] and [`Definition::closing`].
#[derive(Clone, Default)]
pub(crate) struct PairFormat {
    /// The tokens between the two texts.
    pub separator: Vec<u32>,
    /// Whether the tokens after those have token type 1.
    pub has_token_types: bool,
}

impl PairFormat {
    /// BERT's: one separator, and token types.
    pub(super) fn bert(separator: Option<u32>) -> Self {
        Self { separator: Vec::from_iter(separator), has_token_types: true }
    }

    /// RoBERTa's and XLM-R's: two separators, and no token types.
    pub(super) fn roberta(separator: Option<u32>) -> Self {
        Self { separator: separator.into_iter().chain(separator).collect(), has_token_types: false }
    }
}

/// Refuses a merge that is longer than every token. `tokenizers` reports other bad merges, but panics on these.
pub(super) fn check_merge(left: &str, right: &str, longest_token: usize) -> Result<()> {
    if left.len() + right.len() > longest_token {
        return Err(Error::tokenizer(format!("merging {left:?} and {right:?} gives no token of the vocabulary")));
    }
    Ok(())
}

/// The two tokens of a merge that is written `left right`.
pub(super) fn split_merge(merge: &str) -> Result<(&str, &str)> {
    merge.split_once(' ').ok_or_else(|| Error::tokenizer(format!("the merge {merge:?} is not a pair of tokens")))
}
