//! Which requests may reuse each other's state.

use super::spill_format::Digest;

/// The part of the prefix cache that a sequence reads and writes. A hit shows that somebody sent the same prompt, so no
/// state passes from one scope to another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum CacheScope {
    /// The scope of all requests without a cache salt.
    #[default]
    Unsalted,
    /// The scope of the requests whose salt has this hash.
    Salted(Digest),
    /// The sequence reuses nothing, and leaves nothing.
    Uncached,
}

impl CacheScope {
    pub fn of_salt(salt: &str) -> Self {
        if salt.is_empty() { Self::Unsalted } else { Self::Salted(blake3::hash(salt.as_bytes()).into()) }
    }

    /// Whether a sequence of this scope may go on from state that one of `other` left.
    pub fn shares_with(self, other: Self) -> bool {
        self == other && self != Self::Uncached
    }

    /// What the first spilled page of each of its sequences names as its parent, in a folder with this key.
    pub(super) fn root(self, key: Digest) -> Option<Digest> {
        match self {
            Self::Unsalted => Some(key),
            Self::Salted(salt) => Some(blake3::keyed_hash(&key, &salt).into()),
            Self::Uncached => None,
        }
    }
}
