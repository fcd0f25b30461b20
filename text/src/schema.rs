//! JSON Schemas, compiled so that a value can be checked while it is being written.
//!
//! A *node* is a set of values, and the union of its *branches*. A branch has one JSON type and no choice left in it, so
//! a [`Cursor`] can tell after every character whether the value can still become valid. It sees keys and strings after
//! their escapes are decoded, and members in any order. Hence one compiled schema serves JSON and every call format.

mod automaton;
mod branch;
mod compile;
mod cursor;
mod document;
mod formats;
mod keywords;
mod numbers;
mod pattern;
mod refusal;
mod shape;
mod strings;
mod work;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use automaton::Automaton;
pub(crate) use automaton::character_sets;
use branch::Branch;
pub(crate) use branch::{Kind, Kinds};
pub(crate) use cursor::{Cursor, Step};
pub(crate) use pattern::parse_regex;
use refusal::Refusal;
use serde_json::Value;
pub(crate) use strings::with_prefix;
use work::Work;

/// The most arrays and objects around a value. JSON readers commonly stop at 128, and a reply adds levels of its own.
pub(crate) const MAX_DEPTH: usize = 100;
/// The size of one schema, as compact JSON.
const MAX_SCHEMA_BYTES: usize = 256 << 10;
/// The height of a node or a branch that has no value.
const IMPOSSIBLE: usize = MAX_DEPTH + 1;

/// What becomes of a keyword that cannot be enforced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rigour {
    /// The schema is refused.
    Strict,
    /// That keyword alone is left out.
    Lenient,
    /// So is a keyword that is malformed. A request brings tools from many sources, and one must not break the others.
    Forgiving,
    /// Besides, `additionalProperties: false` is only a preference. A key that the model made up then reaches the client
    /// as written, and is not bent into a declared one.
    Open,
}

/// The index of a node in [`Schemas`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NodeId(usize);

/// The compiled schemas of one request, which share a bound on the work of compiling.
pub(crate) struct Schemas {
    /// Each node's indices in `branches`.
    nodes: Vec<Range<usize>>,
    branches: Vec<Branch>,
    /// For each node, the levels of arrays and objects in its shallowest value.
    node_heights: Vec<usize>,
    branch_heights: Vec<usize>,
    /// Characters at which some string's rules change. Those between two of them are treated alike.
    pub boundaries: BTreeSet<char>,
    /// By the sources of their patterns. The tools of a request often use the same formats.
    automata: BTreeMap<Vec<String>, Result<Arc<Automaton>, Refusal>>,
    work: Work,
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
            work: Work::FOR_A_REQUEST,
        }
    }

    /// Compiles the values of `kinds` that `schema` admits. After a refusal, all earlier nodes are as they were.
    pub fn add(&mut self, schema: &Value, kinds: Kinds, rigour: Rigour) -> Result<NodeId, Refusal> {
        let bytes = schema.to_string().len();
        if bytes > MAX_SCHEMA_BYTES {
            return Err(format!("it has {bytes} bytes, and the limit is {MAX_SCHEMA_BYTES}").into());
        }
        let node_count = self.nodes.len();
        let branch_count = self.branches.len();
        let mut work = self.work;
        let root = work.share(|work| compile::compile(self, schema, kinds, rigour, work));
        self.work = work;
        if root.is_err() {
            self.nodes.truncate(node_count);
            self.node_heights.truncate(node_count);
            self.branches.truncate(branch_count);
            self.branch_heights.truncate(branch_count);
        }
        root
    }

    /// The kinds of value that an object of this node may have under `key`.
    pub fn member_kinds(&self, object: NodeId, key: &str) -> Kinds {
        let members = self.branches_of(object).filter_map(|index| match &self.branches[index] {
            Branch::Object(object) => Some(object.node_of(key)),
            _ => None,
        });
        members.flat_map(|member| self.branches_of(member)).map(|index| self.branches[index].kind()).collect()
    }

    fn branches_of(&self, node: NodeId) -> Range<usize> {
        self.nodes[node.0].clone()
    }

    /// Whether the node has a value that may stand inside `depth` arrays and objects.
    fn fits(&self, node: NodeId, depth: usize) -> bool {
        self.node_heights[node.0] + depth <= MAX_DEPTH
    }
}
