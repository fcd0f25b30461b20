//! The graph of a model: a typed DAG of ops, with named entry points and named outputs.

use std::collections::HashMap;
use std::ops::Index;

use petgraph::Direction::{Incoming, Outgoing};
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, EdgeRef, Reversed};

use crate::{Cost, DRAFT_ENTRY, DType, EntryId, Error, Input, MAIN_ENTRY, Node, Op, Result, Rows, State, StateKind};
use crate::{Type, Workload, ensure};

/// A node's index in its graph. Ascending ids are a valid order of execution.
pub type NodeId = NodeIndex;

/// A well-typed DAG with named outputs. A node can be added only after its inputs.
#[derive(Debug, Clone, Default)]
pub struct Graph {
    /// An edge runs from an operand to its user and holds the operand's index.
    dag: DiGraph<Node, usize>,
    outputs: Vec<(String, NodeId)>,
    /// The names of the entry points after the main one.
    other_entries: Vec<String>,
    /// How often each node name has been asked for.
    name_uses: HashMap<String, usize>,
}

impl Graph {
    /// Adds a node, after checking its type rule. A name that is already taken gets a number after it.
    pub fn add(&mut self, name: &str, op: Op, inputs: &[NodeId]) -> Result<NodeId> {
        let types: Vec<Type> = inputs.iter().map(|&input| self[input].ty).collect();
        let describe = |cause: Error| {
            let operand = |&input: &NodeId| format!("{}: {}", self[input].name, self[input].ty);
            let operands: Vec<String> = inputs.iter().map(operand).collect();
            Error(format!("{name} = {}({}): {cause}", op.name(), operands.join(", ")))
        };
        let ty = op.infer(&types).map_err(describe)?;
        let entry = match op {
            Op::Input(_, entry) => entry,
            _ => self.common_entry(inputs).map_err(describe)?,
        };
        let name = self.unique_name(name);
        let id = self.dag.add_node(Node { name, op, ty, entry, layer: None });
        for (operand, &input) in inputs.iter().enumerate() {
            self.dag.add_edge(input, id, operand);
        }
        Ok(id)
    }

    /// The entry point of a node with these operands. A forward pass runs one entry point, so it could not compute a
    /// node that mixes the rows of two.
    fn common_entry(&self, inputs: &[NodeId]) -> Result<EntryId> {
        let entry = inputs.iter().map(|&input| self[input].entry).max().unwrap_or_default();
        for operand in inputs.iter().map(|&input| &self[input]) {
            ensure!(
                operand.ty.rows == Rows::Shared || operand.entry == entry,
                "values of the entry points {} and {} do not mix",
                self.entry_name(operand.entry),
                self.entry_name(entry)
            );
        }
        Ok(entry)
    }

    fn unique_name(&mut self, name: &str) -> String {
        let uses = self.name_uses.entry(name.to_owned()).or_default();
        *uses += 1;
        match *uses {
            1 => name.to_owned(),
            nth => self.unique_name(&format!("{name}_{nth}")),
        }
    }

    pub(crate) fn rename(&mut self, id: NodeId, name: &str) {
        self.dag[id].name = self.unique_name(name);
    }

    /// Says which layer of the model a node belongs to.
    pub fn set_layer(&mut self, id: NodeId, layer: Option<usize>) {
        self.dag[id].layer = layer;
    }

    /// The entry point of this name, which is added if the graph lacks it.
    pub fn add_entry(&mut self, name: &str) -> EntryId {
        self.entry(name).unwrap_or_else(|| {
            self.other_entries.push(name.to_owned());
            EntryId(self.other_entries.len())
        })
    }

    /// Every entry point with its name, the main one first.
    pub fn entries(&self) -> impl Iterator<Item = (EntryId, &str)> {
        let names = [MAIN_ENTRY].into_iter().chain(self.other_entries.iter().map(String::as_str));
        (0..).map(EntryId).zip(names)
    }

    /// The entry point of this name.
    pub fn entry(&self, name: &str) -> Option<EntryId> {
        self.entries().find(|(_, entry_name)| *entry_name == name).map(|(entry, _)| entry)
    }

    /// The name of one of this graph's entry points.
    pub fn entry_name(&self, entry: EntryId) -> &str {
        entry.0.checked_sub(1).map_or(MAIN_ENTRY, |index| &self.other_entries[index])
    }

    /// The node of the output of this name.
    pub fn output(&self, name: &str) -> Result<NodeId> {
        let output = self.outputs.iter().find(|(output_name, _)| output_name == name);
        output.map(|&(_, id)| id).ok_or_else(|| Error(format!("the graph has no output named {name}")))
    }

    /// Names a node as an output.
    pub fn add_output(&mut self, name: &str, id: NodeId) {
        self.outputs.push((name.to_owned(), id));
    }

    /// The outputs of all entry points, with their names.
    pub fn outputs(&self) -> &[(String, NodeId)] {
        &self.outputs
    }

    /// Whether a node is an output.
    pub fn is_output(&self, id: NodeId) -> bool {
        self.outputs.iter().any(|(_, output)| *output == id)
    }

    /// The ids of all nodes, with every operand before its users.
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

    /// The nodes that read a node. One that reads it as several operands appears once for each.
    pub fn users(&self, id: NodeId) -> impl Iterator<Item = NodeId> + '_ {
        self.dag.neighbors_directed(id, Outgoing)
    }

    /// For each node, by index, whether an output or an update of state depends on it.
    pub fn live(&self) -> Vec<bool> {
        let reversed = Reversed(&self.dag);
        let mut live = vec![false; self.dag.node_count()];
        let mut search = Dfs::empty(reversed);
        search.stack.extend(self.outputs.iter().map(|(_, id)| *id));
        search.stack.extend(self.ids().filter(|&id| self.updates_state(id)));
        while let Some(id) = search.next(reversed) {
            live[id.index()] = true;
        }
        live
    }

    /// Whether a node writes state. Paged state is written by an anchor that returns it, and any other state by every
    /// anchor that takes it.
    pub fn updates_state(&self, id: NodeId) -> bool {
        let is_unpaged = || self.state(id).is_some_and(|state| !matches!(state.kind, StateKind::Paged { .. }));
        matches!(self[id].op, Op::Anchor(_)) && (self[id].ty.dtype == DType::State || is_unpaged())
    }

    /// Whether a state declaration belongs to a drafter, in which case the main entry point's outputs do not depend on
    /// it. A drafter writes to its own state, and at most reads the model's.
    pub fn is_draft_state(&self, declaration: NodeId) -> bool {
        self.users(declaration).any(|user| self.entry_name(self[user].entry) == DRAFT_ENTRY && self.updates_state(user))
    }

    /// Every state declaration.
    pub fn states(&self) -> impl Iterator<Item = (NodeId, State)> + '_ {
        self.ids().filter_map(|id| if let Op::State(state) = self[id].op { Some((id, state)) } else { None })
    }

    /// The width of the graph's [`Input::Vectors`], or zero if it has no such input.
    pub fn vector_width(&self) -> usize {
        let width = |id| if let Op::Input(Input::Vectors(width), _) = self[id].op { Some(width) } else { None };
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

    /// The kind and shape of the state that a node is, reads or updates.
    pub fn state(&self, id: NodeId) -> Option<State> {
        if let Op::State(state) = self[self.state_of(id)?].op { Some(state) } else { None }
    }

    /// The work of one node in a forward pass of the main entry point over `work.rows` tokens, of which `outputs` need
    /// logits.
    pub fn cost(&self, id: NodeId, work: Workload, outputs: u64) -> Cost {
        let rows = if self[id].ty.rows == Rows::Outputs { outputs } else { work.rows };
        match &self[id].op {
            Op::Anchor(anchor) if rows > 0 && self[id].entry == EntryId::MAIN => {
                let inputs: Vec<&Node> = self.inputs(id).into_iter().map(|input| &self[input]).collect();
                anchor.cost(&inputs, Workload { rows, ..work })
            }
            _ => Cost::default(),
        }
    }

    /// A graph with the same entry points, and nothing else.
    pub fn without_nodes(&self) -> Self {
        Self { other_entries: self.other_entries.clone(), ..Self::default() }
    }

    /// Builds a new graph from the live nodes, in order. This is how a compiler pass is written.
    ///
    /// For each node, `rewrite` receives the new graph, the old id and the new ids of the node's operands, and returns
    /// the new node that stands for it. The nodes that it adds join the old node's layer.
    pub fn rewrite(&self, mut rewrite: impl FnMut(&mut Self, NodeId, &[NodeId]) -> Result<NodeId>) -> Result<Self> {
        let mut graph = self.without_nodes();
        let live = self.live();
        let mut new_ids = vec![NodeId::end(); live.len()];
        for id in self.ids().filter(|id| live[id.index()]) {
            let inputs: Vec<NodeId> = self.inputs(id).iter().map(|input| new_ids[input.index()]).collect();
            let first_added = graph.ids().len();
            new_ids[id.index()] = rewrite(&mut graph, id, &inputs)?;
            for added in (first_added..graph.ids().len()).map(NodeId::new) {
                graph.set_layer(added, self[id].layer);
            }
        }
        graph.outputs = self.outputs.iter().map(|(name, id)| (name.clone(), new_ids[id.index()])).collect();
        Ok(graph)
    }
}

impl Index<NodeId> for Graph {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.dag[id]
    }
}
