//! How an embedding model or a reranker turns a text's final hidden states into one result.

use std::collections::BTreeMap;

/// The name of the graph output that a [`Pooler`] reads: `[outputs, hidden_size]`, or a reranker's `[outputs, 1]`.
pub const POOLER_INPUT: &str = "pooler_input";

/// The GGUF name of a reranker's last matrix.
pub(crate) const CLASSIFIER: &str = "cls.output";

/// What a model that generates nothing gives for a text.
#[derive(Debug, Clone)]
pub struct Pooler {
    /// Which tokens' rows make the result.
    pub pooling: Pooling,
    /// What the result is.
    pub purpose: Purpose,
}

/// Which tokens' rows make a text's result.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pooling {
    /// The mean of all, special tokens included.
    Mean,
    /// The first, which is BERT's `[CLS]`.
    First,
    /// The last.
    Last,
}

/// What a pooled row is.
#[derive(Debug, Clone)]
pub enum Purpose {
    /// A text's embedding.
    Embedding(EmbeddingConfig),
    /// The logit of a document's relevance to a query.
    Relevance {
        /// Whether the publisher's score is the sigmoid of that.
        has_sigmoid: bool,
    },
}

/// What sentence-transformers does around an embedding model.
#[derive(Debug, Clone, Default)]
pub struct EmbeddingConfig {
    /// Whether an embedding is scaled to unit length.
    pub normalises: bool,
    /// Whether a text is put in lower case before it is tokenised.
    pub lowercases: bool,
    /// The texts that may be put in front of an input, by names such as `query`.
    pub prompts: BTreeMap<String, String>,
    /// The name of the one that is used if none is asked for.
    pub default_prompt: Option<String>,
}

impl Pooler {
    /// Whether the result is a relevance score, from a classifier.
    pub fn is_reranker(&self) -> bool {
        matches!(self.purpose, Purpose::Relevance { .. })
    }
}
