//! Entry points: the named parts of a graph, of which a forward pass runs one.

use serde::{Deserialize, Serialize};

/// Identifies an entry point of a graph. It stays valid through every [rewrite](crate::Graph::rewrite).
///
/// An entry point has inputs and outputs of its own. It shares weights and state with the others, but no other value.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct EntryId(pub(crate) usize);

impl EntryId {
    /// The entry point named [`MAIN_ENTRY`], which every graph has.
    pub const MAIN: Self = Self(0);
}

/// The name of the entry point that runs the model itself. It also keeps a built-in drafter's state up to date.
pub const MAIN_ENTRY: &str = "main";

/// The name of the entry point that runs an MTP head or a DFlash drafter, for speculative decoding.
pub const DRAFT_ENTRY: &str = "draft";
