//! What becomes of a keyword that cannot be enforced.

use super::Refusal;

/// How strictly a schema is compiled, which decides what becomes of a keyword that cannot be enforced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Strictness {
    /// Such a keyword makes the whole schema an error.
    Strict,
    /// Such a keyword is left out, but a malformed keyword is an error.
    Lenient,
    /// A malformed keyword is left out too. A request brings tools from many sources, and one must not break the
    /// others.
    Forgiving,
    /// As well as that, `additionalProperties: false` is only a preference. A key that the model made up then reaches
    /// the client as written, rather than being forced into a declared one.
    Open,
}

impl Strictness {
    /// Decides on a keyword that cannot be enforced. `Ok` means that it is left out, and an error refuses the schema.
    pub(super) fn relax(self, keyword: &str, cause: Refusal) -> Result<(), Refusal> {
        let is_refused = self == Self::Strict || (self == Self::Lenient && cause.is_malformed);
        if is_refused { Err(cause.about(keyword)) } else { Ok(()) }
    }
}
