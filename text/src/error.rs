//! Errors in tokenizing, templating and guided decoding.

/// An error from a tokenizer, a chat template or a constraint on a reply.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file or a metadata key could not be read.
    #[error(transparent)]
    Format(#[from] tensorweld_formats::Error),
    /// The tokenizer is missing, malformed or of a kind that is not supported.
    #[error("cannot use the model's tokenizer: {0}")]
    Tokenizer(String),
    /// The model was published without a chat template, as base models often are.
    #[error("the model has no chat template")]
    NoTemplate,
    /// The chat template does not parse, or it failed on a conversation.
    #[error("chat template: {0}")]
    Template(String),
    /// A conversation, a tool or a rule for the reply cannot be used as it is.
    #[error("{0}")]
    Invalid(String),
    /// A schema cannot be turned into a grammar, or is too complex to follow.
    #[error("{0}")]
    Grammar(String),
    /// A text is so far beyond a limit that it was not tokenized to its end.
    #[error("the text has about {tokens} tokens")]
    #[non_exhaustive]
    TooLong {
        /// An estimate of the number of tokens in the text.
        tokens: usize,
    },
}

/// A result whose error is this crate's [`Error`].
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn tokenizer(cause: impl ToString) -> Self {
        Self::Tokenizer(cause.to_string())
    }
}
