//! The alternatives that a compiled schema is made of, each of one JSON type.

use std::sync::Arc;

use super::automaton::{Automaton, State};
use super::count::Count;
use super::numbers::Numbers;
use super::strings::Strings;

/// The maximum number of arrays and objects around a value. JSON readers commonly stop at 128, and a reply adds levels
/// of its own.
pub(crate) const MAX_DEPTH: usize = 100;
/// The height of a node or a branch that has no value.
pub(super) const IMPOSSIBLE: usize = MAX_DEPTH + 1;

/// The index of a node in [`Schemas`](super::Schemas).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NodeId(pub(super) usize);

/// A JSON type, with `true` and `false` counted as two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Null,
    True,
    False,
    Number,
    String,
    Array,
    Object,
}

/// A set of [`Kind`]s.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Kinds(u8);

impl Kinds {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self(0x7f);

    pub fn has(self, kind: Kind) -> bool {
        self.0 & Self::from(kind).0 != 0
    }

    pub fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn with(self, kind: Kind) -> Self {
        Self(self.0 | Self::from(kind).0)
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl From<Kind> for Kinds {
    fn from(kind: Kind) -> Self {
        Self(1 << kind as u8)
    }
}

impl FromIterator<Kind> for Kinds {
    fn from_iter<I: IntoIterator<Item = Kind>>(kinds: I) -> Self {
        Self(kinds.into_iter().fold(0, |bits, kind| bits | Self::from(kind).0))
    }
}

/// A set of values of one JSON type, with no choice left in it.
pub(super) enum Branch {
    /// `null`, `true` or `false`.
    Constant(Kind),
    Number(Numbers),
    String(Strings),
    Array(Arrays),
    Object(Objects),
}

impl Branch {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Constant(kind) => *kind,
            Self::Number(_) => Kind::Number,
            Self::String(_) => Kind::String,
            Self::Array(_) => Kind::Array,
            Self::Object(_) => Kind::Object,
        }
    }

    /// The levels of arrays and objects in this branch's shallowest value, given those of every node.
    pub fn height(&self, node_heights: &[usize]) -> usize {
        let height = |node: NodeId| node_heights[node.0];
        let inside = match self {
            Self::Array(array) => {
                let needed = array.count.min.min(array.prefix.len() + 1);
                (0..needed).map(|index| height(array.item(index))).max()
            }
            Self::Object(object) => object.height_inside(height),
            _ => return 0,
        };
        (inside.unwrap_or(0) + 1).min(IMPOSSIBLE)
    }
}

/// A set of arrays.
pub(super) struct Arrays {
    /// The schemas of the first items, as in `prefixItems`.
    pub prefix: Vec<NodeId>,
    /// The schema of all further items.
    pub rest: NodeId,
    pub count: Count,
}

impl Arrays {
    pub fn item(&self, index: usize) -> NodeId {
        self.prefix.get(index).copied().unwrap_or(self.rest)
    }
}

/// A member of an object that its schema names.
pub(super) struct Member {
    pub key: String,
    pub node: NodeId,
    pub is_required: bool,
}

/// A set of objects.
pub(super) struct Objects {
    /// The members that the schema names, sorted by key.
    pub named: Vec<Member>,
    pub others: OtherMembers,
    pub count: Count,
    /// Whether only the named members are canonical, which holds if the schema lists properties and asks for no others.
    pub prefers_named: bool,
}

impl Objects {
    pub fn member(&self, key: &str) -> Option<&Member> {
        self.named.binary_search_by(|member| member.key.as_str().cmp(key)).ok().map(|index| &self.named[index])
    }

    /// The schema of the value under `key`.
    pub fn node_of(&self, key: &str) -> NodeId {
        let by_pattern = || self.others.nodes[self.others.automaton.run(key)];
        self.member(key).map_or_else(by_pattern, |member| member.node)
    }

    pub fn required(&self) -> impl Iterator<Item = &Member> {
        self.named.iter().filter(|member| member.is_required)
    }

    /// The height of the tallest member that such an object cannot do without.
    fn height_inside(&self, height: impl Fn(NodeId) -> usize) -> Option<usize> {
        let tallest_required = self.required().map(|member| height(member.node)).max();
        let wanted = self.count.min.saturating_sub(self.required().count());
        if wanted == 0 {
            return tallest_required;
        }
        let optional = self.named.iter().filter(|member| !member.is_required);
        let mut optional = Vec::from_iter(optional.map(|member| height(member.node)));
        optional.sort_unstable();
        let from_named = optional.get(wanted - 1).copied().unwrap_or(IMPOSSIBLE);
        let from_others = self.others.nodes.iter().map(|&node| height(node)).min().unwrap_or(IMPOSSIBLE);
        tallest_required.max(Some(from_named.min(from_others)))
    }
}

/// The members of an object that its schema does not name. An automaton reads their keys.
pub(super) struct OtherMembers {
    pub automaton: Arc<Automaton>,
    /// For each state of the automaton, the schema of the value under a key that ends there.
    pub nodes: Vec<NodeId>,
    /// For each state, whether a key can continue from there to one that may have a value.
    pub is_live: Vec<bool>,
}

impl OtherMembers {
    pub fn find_live_states(&mut self, has_value: impl Fn(NodeId) -> bool) {
        let distances = self.automaton.distances(|state: State| has_value(self.nodes[state]));
        self.is_live = distances.iter().map(Option::is_some).collect();
    }
}
