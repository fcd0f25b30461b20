//! The DAG.

use std::collections::HashMap;
use std::ops::Index;

use petgraph::Direction::{Incoming, Outgoing};
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, EdgeRef, Reversed};

use crate::{Cost, DType, Error, Input, Op, Phase, Result, Rows, State, StateKind, Type, Workload};

/// A node's place in its graph. Ids ascend in an order of execution.
pub type NodeId = NodeIndex;

/// One op and its result.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Node {
    /// Unique in the graph, and made from the names that the model used.
    pub name: String,
    /// What it computes.
    pub op: Op,
    /// The type of its result.
    pub ty: Type,
    /// The steps that compute it, which follows from the inputs that it depends on.
    pub phase: Phase,
}

/// A well-typed DAG with named outputs. A node can be added only after its inputs.
#[derive(Debug, Clone, Default)]
pub struct Graph {
    /// An edge runs from an operand to its user and holds the operand's index.
    dag: DiGraph<Node, usize>,
    outputs: Vec<(String, NodeId)>,
    name_uses: HashMap<String, usize>,
}

impl Graph {
    /// Adds a node if its type rule holds. A name that is taken gets a number after it.
    pub fn add(&mut self, name: &str, op: Op, inputs: &[NodeId]) -> Result<NodeId> {
        let types: Vec<Type> = inputs.iter().map(|&input| self[input].ty).collect();
        let ty = op.infer(&types).map_err(|cause| {
            let operands =
                Vec::from_iter(inputs.iter().map(|&input| format!("{}: {}", self[input].name, self[input].ty)));
            Error(format!("{name} = {}({}): {cause}", op.name(), operands.join(", ")))
        })?;
        let name = self.unique(name);
        let inherited = inputs.iter().map(|&input| self[input].phase).max().unwrap_or_default();
        let phase = if let Op::Input(input) = op { input.phase() } else { inherited };
        let id = self.dag.add_node(Node { name, op, ty, phase });
        for (operand, &input) in inputs.iter().enumerate() {
            self.dag.add_edge(input, id, operand);
        }
        Ok(id)
    }

    fn unique(&mut self, name: &str) -> String {
        let uses = self.name_uses.entry(name.to_owned()).or_default();
        *uses += 1;
        match *uses {
            1 => name.to_owned(),
            nth => self.unique(&format!("{name}_{nth}")),
        }
    }

    /// Names a node as an output.
    pub fn add_output(&mut self, name: &str, id: NodeId) {
        self.outputs.push((name.to_owned(), id));
    }

    /// The named outputs.
    pub fn outputs(&self) -> &[(String, NodeId)] {
        &self.outputs
    }

    /// Whether a node is an output.
    pub fn is_output(&self, id: NodeId) -> bool {
        self.outputs.iter().any(|(_, output)| *output == id)
    }

    /// Every node, inputs before their users.
    pub fn ids(&self) -> impl DoubleEndedIterator<Item = NodeId> + ExactSizeIterator + use<> {
        self.dag.node_indices()
    }

    /// A node's operands, in order.
    pub fn inputs(&self, id: NodeId) -> Vec<NodeId> {
        let mut edges: Vec<_> = self.dag.edges_directed(id, Incoming).collect();
        edges.sort_by_key(|edge| *edge.weight());
        edges.iter().map(EdgeRef::source).collect()
    }

    /// The types of a node's operands, in order.
    pub fn input_types(&self, id: NodeId) -> Vec<Type> {
        self.inputs(id).into_iter().map(|input| self[input].ty).collect()
    }

    /// The nodes that read a node, once per operand.
    pub fn users(&self, id: NodeId) -> impl Iterator<Item = NodeId> + '_ {
        self.dag.neighbors_directed(id, Outgoing)
    }

    /// For each node, by index, whether an output or an update of state depends on it.
    pub fn live(&self) -> Vec<bool> {
        let (reversed, mut live) = (Reversed(&self.dag), vec![false; self.dag.node_count()]);
        let mut search = Dfs::empty(reversed);
        search.stack.extend(self.outputs.iter().map(|(_, id)| *id));
        search.stack.extend(self.ids().filter(|&id| self.updates_state(id)));
        while let Some(id) = search.next(reversed) {
            live[id.index()] = true;
        }
        live
    }

    /// Paged state is updated by an anchor that passes it on, and other state by every anchor that takes it.
    fn updates_state(&self, id: NodeId) -> bool {
        let is_unpaged = || self.state(id).is_some_and(|state| !matches!(state.kind, StateKind::Paged { .. }));
        matches!(self[id].op, Op::Anchor(_)) && (self[id].ty.dtype == DType::State || is_unpaged())
    }

    /// Whether a state declaration belongs to a draft block, so that the trunk's outputs do not depend on it.
    pub fn is_draft_state(&self, declaration: NodeId) -> bool {
        self.users(declaration).any(|user| self[user].phase == Phase::Draft)
    }

    /// Every state declaration.
    pub fn states(&self) -> impl Iterator<Item = (NodeId, State)> + '_ {
        self.ids().filter_map(|id| if let Op::State(state) = self[id].op { Some((id, state)) } else { None })
    }

    /// The width of its [`Input::Vectors`], or zero.
    pub fn vector_width(&self) -> usize {
        let width = |id| if let Op::Input(Input::Vectors(width)) = self[id].op { Some(width) } else { None };
        self.ids().find_map(width).unwrap_or(0)
    }

    /// The declaration of the state that a node is, reads or updates.
    pub fn state_of(&self, id: NodeId) -> Option<NodeId> {
        if matches!(self[id].op, Op::State(_)) {
            return Some(id);
        }
        let handle = self.inputs(id).into_iter().find(|&input| self[input].ty.dtype == DType::State)?;
        self.state_of(handle)
    }

    /// That state itself.
    pub fn state(&self, id: NodeId) -> Option<State> {
        if let Op::State(state) = self[self.state_of(id)?].op { Some(state) } else { None }
    }

    /// The work of one node in the trunk's step of `work.rows` tokens, of which `outputs` reach the head.
    pub fn cost(&self, id: NodeId, work: Workload, outputs: u64) -> Cost {
        let rows = if self[id].ty.rows == Rows::Outputs { outputs } else { work.rows };
        match &self[id].op {
            Op::Anchor(anchor) if rows > 0 && self[id].phase == Phase::Trunk => {
                let inputs: Vec<&Node> = self.inputs(id).into_iter().map(|input| &self[input]).collect();
                anchor.cost(&inputs, Workload { rows, ..work })
            }
            _ => Cost::default(),
        }
    }

    /// Copies the live nodes, in order, into a new graph. For each, `rewrite` receives the new graph, the old id and the
    /// new ids of its inputs, and returns the node that stands for it.
    pub fn rewrite(&self, mut rewrite: impl FnMut(&mut Self, NodeId, &[NodeId]) -> Result<NodeId>) -> Result<Self> {
        let (mut graph, live) = (Self::default(), self.live());
        let mut moved = vec![NodeId::end(); live.len()];
        for id in self.ids().filter(|id| live[id.index()]) {
            let inputs: Vec<NodeId> = self.inputs(id).iter().map(|input| moved[input.index()]).collect();
            moved[id.index()] = rewrite(&mut graph, id, &inputs)?;
        }
        graph.outputs = self.outputs.iter().map(|(name, id)| (name.clone(), moved[id.index()])).collect();
        Ok(graph)
    }
}

impl Index<NodeId> for Graph {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.dag[id]
    }
}
