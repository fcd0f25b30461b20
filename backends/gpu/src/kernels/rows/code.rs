//! What one unit computes, as straight-line code in which nothing is computed twice.
//!
//! An index that does not depend on data is known here in full: its value in every unit, for every strip. So two indices
//! are one node whenever they are equal, however they were reached, and questions such as "do these 32 units want the same
//! sum?" or "which elements does this strip read?" are answered by looking.

use std::collections::HashMap;
use std::sync::Arc;

use tensorweld_graph::{Primitive, Reduction};

use crate::definition::UNITS;

/// A node's position in its [`Code`]. Operands come before their users.
pub(super) type Id = usize;

/// Arithmetic on indices.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum IndexOp {
    Add,
    Sub,
    Mul,
    Div,
    Rem,
    Min,
    Max,
    Xor,
}

impl IndexOp {
    fn apply(self, a: u32, b: u32) -> u32 {
        match self {
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => a / b,
            Self::Rem => a % b,
            Self::Min => a.min(b),
            Self::Max => a.max(b),
            Self::Xor => a ^ b,
        }
    }
}

/// One operation of a unit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Node {
    /// An index.
    Constant(usize),
    /// The unit's index in its cube.
    MatmulGroup,
    /// The row of the step.
    Row,
    /// The index that the code is run for.
    Argument,
    Index(IndexOp, Id, Id),
    /// A float, by its bits.
    Number(u32),
    /// `below` if the index `of` is less than `bound`, and `otherwise` if not. Both are indices, or both floats.
    Select {
        of: Id,
        bound: usize,
        below: Id,
        otherwise: Id,
    },
    /// What a convolution's quad needs that earlier launches do not write.
    Prefetch {
        input: usize,
        quad: Id,
    },
    /// A quad of an input. It is counted from the row's start if rows are whole quads, and else from the buffer's.
    Load {
        input: usize,
        quad: Id,
        prefetched: Option<Id>,
    },
    /// An element of a quad, as a float.
    Lane {
        quad: Id,
        lane: Id,
    },
    /// An element of a quad, as an index.
    Word {
        quad: Id,
        lane: Id,
    },
    /// A float among the staged values.
    Staged(Id),
    /// An elementwise primitive. With one operand, that is given twice.
    Math(Primitive, Id, Id),
    /// One step of a reduction.
    Combine(Reduction, Id, Id),
    /// The reduction of a float over a team of units.
    Fold {
        value: Id,
        team: usize,
        reduction: Reduction,
    },
    /// The unit's quad of the Hadamard transform of its team's quads.
    Rotate {
        lanes: [Id; 4],
        block: usize,
    },
}

impl Node {
    pub fn operands(self) -> Vec<Id> {
        match self {
            Self::Constant(_) | Self::MatmulGroup | Self::Row | Self::Argument | Self::Number(_) => Vec::new(),
            Self::Index(_, a, b) | Self::Math(_, a, b) | Self::Combine(_, a, b) => vec![a, b],
            Self::Lane { quad, lane } | Self::Word { quad, lane } => vec![quad, lane],
            Self::Select { of, below, otherwise, .. } => vec![of, below, otherwise],
            Self::Prefetch { quad: only, .. } | Self::Staged(only) | Self::Fold { value: only, .. } => vec![only],
            Self::Load { quad, prefetched, .. } => [quad].into_iter().chain(prefetched).collect(),
            Self::Rotate { lanes, .. } => lanes.into(),
        }
    }
}

/// An index's values, as `[strip, unit]`. One that is the same in every strip has only the first strip's, and one that is
/// the same everywhere has a single value.
type Known = Arc<[u32]>;

/// Nodes in an order in which they can be computed.
#[derive(Debug, Default)]
pub(super) struct Code {
    pub nodes: Vec<Node>,
    known: Vec<Option<Known>>,
    by_node: HashMap<Node, Id>,
    by_values: HashMap<Known, Id>,
}

impl Code {
    /// The node's id, which is an earlier one's if that is equal.
    pub fn push(&mut self, node: Node) -> Id {
        *self.by_node.entry(node).or_insert_with(|| {
            self.nodes.push(node);
            self.known.push(None);
            self.nodes.len() - 1
        })
    }

    fn push_known(&mut self, node: Node, mut values: Vec<u32>) -> Id {
        let node = if values.iter().all(|&value| value == values[0]) {
            values.truncate(1);
            Node::Constant(values[0] as usize)
        } else {
            if values.chunks(UNITS).all(|strip| strip == &values[..UNITS]) {
                values.truncate(UNITS);
            }
            node
        };
        if let Some(&id) = self.by_values.get(&values[..]) {
            return id;
        }
        let id = self.push(node);
        let values = Known::from(values);
        self.by_values.insert(values.clone(), id);
        self.known[id] = Some(values);
        id
    }

    pub fn constant(&mut self, value: usize) -> Id {
        self.push_known(Node::Constant(value), vec![value as u32])
    }

    pub fn unit(&mut self) -> Id {
        self.push_known(Node::MatmulGroup, Vec::from_iter(0..UNITS as u32))
    }

    /// The argument, as the index of one of `count` strips.
    pub fn strip(&mut self, count: usize) -> Id {
        self.push_known(Node::Argument, (0..count * UNITS).map(|at| (at / UNITS) as u32).collect())
    }

    pub fn index(&mut self, op: IndexOp, a: Id, b: Id) -> Id {
        let node = Node::Index(op, a, b);
        let (Some(left), Some(right)) = (&self.known[a], &self.known[b]) else { return self.push(node) };
        let pairs = left.iter().cycle().zip(right.iter().cycle()).take(left.len().max(right.len()));
        self.push_known(node, pairs.map(|(&a, &b)| op.apply(a, b)).collect())
    }

    /// Arithmetic with a constant.
    pub fn index_by(&mut self, op: IndexOp, a: Id, b: usize) -> Id {
        if matches!((op, b), (IndexOp::Add | IndexOp::Sub | IndexOp::Max, 0) | (IndexOp::Mul | IndexOp::Div, 1)) {
            return a;
        }
        let b = self.constant(b);
        self.index(op, a, b)
    }

    /// `a · stride + b`
    pub fn offset(&mut self, a: Id, stride: usize, b: Id) -> Id {
        let start = self.index_by(IndexOp::Mul, a, stride);
        self.index(IndexOp::Add, start, b)
    }

    /// See [`Node::Select`].
    pub fn select(&mut self, of: Id, bound: usize, below: Id, otherwise: Id) -> Id {
        let node = Node::Select { of, bound, below, otherwise };
        let is_below = |value: &u32| (*value as usize) < bound;
        match [of, below, otherwise].map(|id| self.known[id].clone()) {
            [Some(tested), ..] if tested.iter().all(is_below) => below,
            [Some(tested), ..] if !tested.iter().any(is_below) => otherwise,
            [Some(tested), Some(first), Some(second)] => {
                let value = |at: usize| {
                    let chosen = if is_below(&tested[at % tested.len()]) { &first } else { &second };
                    chosen[at % chosen.len()]
                };
                self.push_known(node, (0..tested.len().max(first.len()).max(second.len())).map(value).collect())
            }
            _ => self.push(node),
        }
    }

    pub fn is_constant(&self, id: Id) -> bool {
        matches!(self.nodes[id], Node::Constant(_))
    }

    /// Whether an index is known to be the same in all units of each team.
    pub fn is_uniform(&self, id: Id, team: usize) -> bool {
        let agrees = |team: &[u32]| team.iter().all(|&value| value == team[0]);
        self.known[id].as_ref().is_some_and(|values| values.chunks(team).all(agrees))
    }

    /// An index's values in the units that make a strip, if they are known.
    pub fn values(&self, id: Id, strip: usize) -> Option<&[u32]> {
        self.known[id].as_ref()?.chunks(UNITS).cycle().nth(strip)
    }

    /// For each node, whether it is one that `is_source` picks, or depends on one.
    pub fn downstream(&self, is_source: impl Fn(Node) -> bool) -> Vec<bool> {
        let mut found = Vec::<bool>::new();
        for &node in &self.nodes {
            found.push(is_source(node) || node.operands().into_iter().any(|operand| found[operand]));
        }
        found
    }
}
