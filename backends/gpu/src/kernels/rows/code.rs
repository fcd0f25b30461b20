//! The straight-line code of one unit of a row program, as a DAG in which nothing is computed twice.
//!
//! An index that does not depend on data is known here in full: its value in every unit, for every row tile. So two
//! indices are one node whenever they are equal, however they were reached. Questions such as "do these 32 units want
//! the same sum?" or "which elements does this row tile read?" are answered by looking at those values.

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
    /// A constant index.
    Constant(usize),
    /// The unit's index in its cube.
    UnitIndex,
    /// The row of the batch.
    Row,
    /// The index that the code is run for, such as that of a row tile.
    Argument,
    Index(IndexOp, Id, Id),
    /// A constant float, by its bits.
    Number(u32),
    /// `below` if the index `of` is less than `bound`, and `otherwise` if not. Both are indices, or both floats.
    Select {
        of: Id,
        bound: usize,
        below: Id,
        otherwise: Id,
    },
    /// What one quad of a convolution needs that earlier launches do not write.
    Prefetch {
        input: usize,
        quad: Id,
    },
    /// A quad of an input. `quad` counts from the row's start if rows are whole quads, and otherwise from the buffer's.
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
    /// The float at this index among the values that are staged in shared memory.
    Staged(Id),
    /// An elementwise primitive. A unary one is given its operand twice.
    Math(Primitive, Id, Id),
    /// The sum or the maximum of two floats.
    Combine(Reduction, Id, Id),
    /// The reduction of a float over a sub-warp of this many units.
    ReduceSubWarp {
        value: Id,
        subwarp: usize,
        reduction: Reduction,
    },
    /// The unit's quad of the Hadamard transform of its sub-warp's quads.
    Rotate {
        lanes: [Id; 4],
        block: usize,
    },
}

impl Node {
    pub fn operands(self) -> Vec<Id> {
        match self {
            Self::Constant(_) | Self::UnitIndex | Self::Row | Self::Argument | Self::Number(_) => Vec::new(),
            Self::Index(_, a, b) | Self::Math(_, a, b) | Self::Combine(_, a, b) => vec![a, b],
            Self::Lane { quad, lane } | Self::Word { quad, lane } => vec![quad, lane],
            Self::Select { of, below, otherwise, .. } => vec![of, below, otherwise],
            Self::Prefetch { quad: only, .. } | Self::Staged(only) | Self::ReduceSubWarp { value: only, .. } => {
                vec![only]
            }
            Self::Load { quad, prefetched, .. } => [quad].into_iter().chain(prefetched).collect(),
            Self::Rotate { lanes, .. } => lanes.into(),
        }
    }
}

/// An index's values, as `[row tile, unit]`. An index that is the same in every row tile has only the first tile's
/// values, and one that is the same everywhere has a single value.
type KnownValues = Arc<[u32]>;

/// Nodes in an order in which they can be computed.
#[derive(Debug, Default)]
pub(super) struct Code {
    pub nodes: Vec<Node>,
    /// For each node, its values if it is an index that does not depend on data.
    known: Vec<Option<KnownValues>>,
    by_node: HashMap<Node, Id>,
    by_values: HashMap<KnownValues, Id>,
}

impl Code {
    /// Adds a node and returns its id, which is an earlier node's if that is equal.
    pub fn push(&mut self, node: Node) -> Id {
        *self.by_node.entry(node).or_insert_with(|| {
            self.nodes.push(node);
            self.known.push(None);
            self.nodes.len() - 1
        })
    }

    /// Adds an index whose `values` are known, unless an earlier node has the same ones.
    fn push_known(&mut self, node: Node, mut values: Vec<u32>) -> Id {
        let node = if values.iter().all(|&value| value == values[0]) {
            values.truncate(1);
            Node::Constant(values[0] as usize)
        } else {
            if values.chunks(UNITS).all(|row_tile| row_tile == &values[..UNITS]) {
                values.truncate(UNITS);
            }
            node
        };
        if let Some(&id) = self.by_values.get(&values[..]) {
            return id;
        }
        let id = self.push(node);
        let values = KnownValues::from(values);
        self.by_values.insert(values.clone(), id);
        self.known[id] = Some(values);
        id
    }

    pub fn constant(&mut self, value: usize) -> Id {
        self.push_known(Node::Constant(value), vec![value as u32])
    }

    /// The unit's index in its cube.
    pub fn unit(&mut self) -> Id {
        self.push_known(Node::UnitIndex, Vec::from_iter(0..UNITS as u32))
    }

    /// The argument, as the index of one of `count` row tiles.
    pub fn row_tile(&mut self, count: usize) -> Id {
        self.push_known(Node::Argument, (0..count * UNITS).map(|at| (at / UNITS) as u32).collect())
    }

    pub fn index(&mut self, op: IndexOp, a: Id, b: Id) -> Id {
        let node = Node::Index(op, a, b);
        let Some((left, right)) = self.known[a].as_ref().zip(self.known[b].as_ref()) else { return self.push(node) };
        let pairs = left.iter().cycle().zip(right.iter().cycle()).take(left.len().max(right.len()));
        self.push_known(node, pairs.map(|(&a, &b)| op.apply(a, b)).collect())
    }

    /// Arithmetic on an index and a constant.
    pub fn index_by(&mut self, op: IndexOp, a: Id, b: usize) -> Id {
        if matches!((op, b), (IndexOp::Add | IndexOp::Sub | IndexOp::Max, 0) | (IndexOp::Mul | IndexOp::Div, 1)) {
            return a;
        }
        let b = self.constant(b);
        self.index(op, a, b)
    }

    /// The index `a · stride + b`.
    pub fn offset(&mut self, a: Id, stride: usize, b: Id) -> Id {
        let start = self.index_by(IndexOp::Mul, a, stride);
        self.index(IndexOp::Add, start, b)
    }

    /// A [`Node::Select`], unless the known values of `of` decide it.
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

    /// Whether an index is known to be the same in all units of each sub-warp of this width.
    pub fn is_uniform(&self, id: Id, width: usize) -> bool {
        let agrees = |width: &[u32]| width.iter().all(|&value| value == width[0]);
        self.known[id].as_ref().is_some_and(|values| values.chunks(width).all(agrees))
    }

    /// An index's value in each unit, for one row tile, if those are known.
    pub fn values(&self, id: Id, row_tile: usize) -> Option<&[u32]> {
        self.known[id].as_ref()?.chunks(UNITS).cycle().nth(row_tile)
    }

    /// For each node, whether `is_source` picks it or any node that it depends on.
    pub fn downstream(&self, is_source: impl Fn(Node) -> bool) -> Vec<bool> {
        let mut found = Vec::<bool>::new();
        for &node in &self.nodes {
            found.push(is_source(node) || node.operands().into_iter().any(|operand| found[operand]));
        }
        found
    }
}
