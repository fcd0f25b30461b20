//! The errors of the embedding API.

/// Why a call failed. Each displays as one message that names the cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A model's file cannot be read, is damaged, or uses something that is not supported.
    #[error(transparent)]
    File(#[from] tensorweld_formats::Error),
    /// The file's settings and tensors do not make a model of a known family.
    #[error("{0}")]
    Model(String),
    /// The tokenizer or the chat template failed.
    #[error(transparent)]
    Text(#[from] tensorweld_text::Error),
    /// An image cannot be read.
    #[error(transparent)]
    Image(#[from] tensorweld_images::Error),
    /// A hub id could not be turned into files.
    #[error("{0}")]
    Hub(String),
    /// The model or its sequences do not fit the memory budget, or the system refused memory or a thread.
    #[error("{0}")]
    Resources(String),
    /// A GPU is missing, runs out of memory, or refuses a kernel. The message gives the remedy.
    #[error("{0}")]
    Device(String),
    /// The model cannot go on, because its GPU was lost or its thread failed. It must be loaded again.
    #[error("{0}")]
    Lost(String),
    /// The caller broke off the load, or cancelled the request's [group](crate::Group).
    #[error("the work was cancelled")]
    Cancelled,
    /// An option has a value that cannot be used.
    #[error("{0}")]
    InvalidOption(String),
    /// A sequence has more tokens than the context holds.
    #[error("the prompt does not fit: it needs a context of {needed} tokens, and the limit is {context}")]
    #[non_exhaustive]
    ContextOverflow {
        /// The context that would do.
        needed: usize,
        /// The context in use.
        context: usize,
    },
    /// A token id lies outside the vocabulary.
    #[error("token id {token} is outside the model's vocabulary of {vocabulary}")]
    #[non_exhaustive]
    UnknownToken {
        /// The unknown id.
        token: u32,
        /// The number of valid ids.
        vocabulary: usize,
    },
    /// Too many requests are waiting. One may be submitted again when another has ended.
    #[error("the queue is full, with {limit} requests waiting")]
    #[non_exhaustive]
    QueueFull {
        /// The most requests that may wait.
        limit: usize,
    },
    /// One of the inputs to [`embed`](crate::Model::embed) or [`rerank`](crate::Model::rerank) cannot be used.
    #[error("input {index}: {cause}")]
    #[non_exhaustive]
    Input {
        /// The input's index, from zero.
        index: usize,
        /// What is wrong with it.
        cause: Box<Error>,
    },
    /// There is nothing to continue.
    #[error("the prompt has no tokens")]
    EmptyPrompt,
    /// The model gave logits that are not numbers.
    #[error("the model gave NaN or infinite logits at position {position}; its weights may be damaged")]
    #[non_exhaustive]
    BadLogits {
        /// The position of the token that was to be sampled.
        position: usize,
    },
}

/// The result of a call to the embedding API.
pub type Result<T> = std::result::Result<T, Error>;

// These are functions, not `From`, to keep the inner crates' types out of the public API.
impl Error {
    /// A copy of the failure of a forward pass, for one more of its requests.
    pub(crate) fn duplicate(&self) -> Self {
        match self {
            Self::Device(message) => Self::Device(message.clone()),
            Self::Lost(message) => Self::Lost(message.clone()),
            Self::Resources(message) => Self::Resources(message.clone()),
            other => Self::Model(other.to_string()),
        }
    }

    pub(crate) fn thread_failed() -> Self {
        Self::Lost("the model's thread has panicked; this is a bug, so please report it".into())
    }

    pub(crate) fn bad_pooled_row() -> Self {
        Self::Model("the model gave NaN or infinite values; its weights may be damaged".into())
    }

    pub(crate) fn no_vision_tower() -> Self {
        Self::InvalidOption("this model cannot see images: it has no vision projector; name one with --mmproj".into())
    }

    /// Refuses the first id that lies outside the vocabulary.
    pub(crate) fn check_known<'t>(tokens: impl IntoIterator<Item = &'t u32>, vocabulary: usize) -> Result<()> {
        let unknown = tokens.into_iter().find(|&&token| token as usize >= vocabulary);
        unknown.map_or(Ok(()), |&token| Err(Self::UnknownToken { token, vocabulary }))
    }

    /// The error for a failure to build a model's graph.
    pub(crate) fn from_family(error: tensorweld_models::Error) -> Self {
        match error {
            tensorweld_models::Error::File(error) => Self::File(error),
            other => Self::Model(other.to_string()),
        }
    }

    /// The error for a failure of the compiler or of a backend.
    pub(crate) fn from_backend(error: impl Into<tensorweld_codegen::Error>) -> Self {
        match error.into() {
            tensorweld_codegen::Error::Graph(error) => Self::Model(error.0),
            tensorweld_codegen::Error::Device(error) => Self::Device(error.to_string()),
            tensorweld_codegen::Error::Lost(message) => Self::Lost(message),
            tensorweld_codegen::Error::Cancelled => Self::Cancelled,
            refused => Self::Resources(refused.to_string()),
        }
    }
}
