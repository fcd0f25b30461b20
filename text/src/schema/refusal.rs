//! Why a schema, or one of its keywords, cannot be compiled.

use std::fmt;

/// The reason for which a schema, or one of its keywords, cannot be compiled.
#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    cause: String,
    /// The innermost keyword that the refusal is about.
    keyword: Option<String>,
    /// Whether the schema is at fault by the standard, and not merely beyond what can be enforced.
    pub(super) is_malformed: bool,
}

impl Refusal {
    pub(super) fn malformed(cause: impl Into<String>) -> Self {
        Self { is_malformed: true, ..Self::from(cause.into()) }
    }

    /// The refusal of a keyword whose value has the wrong type or range.
    pub(super) fn bad_value() -> Self {
        Self::malformed("its value is malformed")
    }

    pub(super) fn unsupported() -> Self {
        "it is not supported".into()
    }

    pub(super) fn too_complex() -> Self {
        "it is too complex".into()
    }

    /// Names the keyword, unless an inner one has been named already.
    pub(super) fn about(mut self, keyword: &str) -> Self {
        self.keyword.get_or_insert_with(|| keyword.to_owned());
        self
    }
}

impl From<String> for Refusal {
    fn from(cause: String) -> Self {
        Self { cause, keyword: None, is_malformed: false }
    }
}

impl From<&str> for Refusal {
    fn from(cause: &str) -> Self {
        cause.to_owned().into()
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &self.keyword {
            Some(keyword) => write!(formatter, "`{keyword}`: {}", self.cause),
            None => formatter.write_str(&self.cause),
        }
    }
}
