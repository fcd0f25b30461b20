//! The alternatives that a compiled schema is made of, each of one JSON type.

use std::sync::Arc;

use super::automaton::{Automaton, State};
use super::numbers::Numbers;
use super::strings::Strings;
use super::{IMPOSSIBLE, NodeId};

/// A JSON type, with the two booleans apart.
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

/// Inclusive bounds on a number of characters, items or members.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Count {
    pub min: usize,
    pub max: usize,
}

impl Count {
    pub const ANY: Self = Self { min: 0, max: usize::MAX };

    pub fn exactly(count: usize) -> Self {
        Self { min: count, max: count }
    }

    pub fn and(self, other: Self) -> Self {
        Self { min: self.min.max(other.min), max: self.max.min(other.max) }
    }

    pub fn contains(self, count: usize) -> bool {
        (self.min..=self.max).contains(&count)
    }

    pub fn is_empty(self) -> bool {
        self.min > self.max
    }
}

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

    /// The levels of arrays and objects in its shallowest value, given those of every node.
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

pub(super) struct Arrays {
    pub prefix: Vec<NodeId>,
    pub rest: NodeId,
    pub count: Count,
}

impl Arrays {
    pub fn item(&self, index: usize) -> NodeId {
        self.prefix.get(index).copied().unwrap_or(self.rest)
    }
}

pub(super) struct Member {
    pub key: String,
    pub node: NodeId,
    pub is_required: bool,
}

pub(super) struct Objects {
    /// The members that the schema names, sorted by key.
    pub named: Vec<Member>,
    pub others: OtherMembers,
    pub count: Count,
    /// The schema lists properties and asks for no others, so a model that needs steering is held to that list.
    pub prefers_named: bool,
}

impl Objects {
    pub fn member(&self, key: &str) -> Option<&Member> {
        self.named.binary_search_by(|member| member.key.as_str().cmp(key)).ok().map(|index| &self.named[index])
    }

    pub fn node_of(&self, key: &str) -> NodeId {
        let by_pattern = || self.others.nodes[self.others.automaton.run(key)];
        self.member(key).map_or_else(by_pattern, |member| member.node)
    }

    pub fn required(&self) -> impl Iterator<Item = &Member> {
        self.named.iter().filter(|member| member.is_required)
    }

    /// The height of the tallest member that it cannot do without.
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
    /// For each state, the value of a key that ends there.
    pub nodes: Vec<NodeId>,
    /// For each state, whether a key can go on from there to one that has a value.
    pub is_live: Vec<bool>,
}

impl OtherMembers {
    pub fn find_live_states(&mut self, has_value: impl Fn(NodeId) -> bool) {
        let distances = self.automaton.distances(|state: State| has_value(self.nodes[state]));
        self.is_live = distances.iter().map(Option::is_some).collect();
    }
}
