//! The compiled schemas of one request.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use super::Refusal;
use super::automaton::Automaton;
use super::branch::{Branch, Kinds, MAX_DEPTH, NodeId};
use super::budget::Budget;

/// The compiled schemas of one request, which share one budget for the work of compiling.
pub(crate) struct Schemas {
    /// For each node, the indices of its branches in `branches`.
    pub(super) nodes: Vec<Range<usize>>,
    pub(super) branches: Vec<Branch>,
    /// Each node's height: the levels of arrays and objects in its shallowest value.
    pub(super) node_heights: Vec<usize>,
    /// The height of each branch.
    pub(super) branch_heights: Vec<usize>,
    /// The characters at which the rules of some string change. Those between two of them are treated alike.
    pub boundaries: BTreeSet<char>,
    /// The automata that have been built, by the sources of their patterns. The tools of a request often use the same
    /// formats.
    pub(super) automata: BTreeMap<Vec<String>, Result<Arc<Automaton>, Refusal>>,
    pub(super) budget: Budget,
}

impl Schemas {
    pub fn new() -> Self {
        Self {
            nodes: Vec::new(),
            branches: Vec::new(),
            node_heights: Vec::new(),
            branch_heights: Vec::new(),
            boundaries: BTreeSet::new(),
            automata: BTreeMap::new(),
            budget: Budget::FOR_A_REQUEST,
        }
    }

    /// The kinds of value that an object of this node may have under `key`.
    pub fn member_kinds(&self, object: NodeId, key: &str) -> Kinds {
        let members = self.branches_of(object).filter_map(|index| match &self.branches[index] {
            Branch::Object(object) => Some(object.node_of(key)),
            _ => None,
        });
        members.flat_map(|member| self.branches_of(member)).map(|index| self.branches[index].kind()).collect()
    }

    pub(super) fn branches_of(&self, node: NodeId) -> Range<usize> {
        self.nodes[node.0].clone()
    }

    /// Whether the node has a value that may stand inside `depth` arrays and objects.
    pub(super) fn fits(&self, node: NodeId, depth: usize) -> bool {
        self.node_heights[node.0] + depth <= MAX_DEPTH
    }
}
