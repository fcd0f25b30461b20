//! Which requests may reuse each other's state.

use super::spill_format::Digest;

/// The part of the prefix cache that a sequence reads and writes. A hit shows that somebody sent the same prompt, so no
/// state passes from one scope to another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum CacheScope {
    /// The scope of all requests with neither a cache salt nor an adapter.
    #[default]
    Unsalted,
    /// The scope of the requests whose salt and adapter have this hash.
    Salted(Digest),
    /// The sequence reuses nothing, and leaves nothing.
    Uncached,
}

impl CacheScope {
    pub fn of_salt(salt: &str) -> Self {
        if salt.is_empty() { Self::Unsalted } else { Self::Salted(blake3::hash(salt.as_bytes()).into()) }
    }

    /// The scope of those of this one's requests that choose the adapter with this digest.
    pub fn of_adapter(self, adapter: Digest) -> Self {
        match self {
            Self::Unsalted => Self::Salted(blake3::keyed_hash(&adapter, &[]).into()),
            Self::Salted(salt) => Self::Salted(blake3::keyed_hash(&adapter, &salt).into()),
            Self::Uncached => self,
        }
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
