//! One rank's graph while it is being written.

use std::collections::HashMap;
use std::sync::Arc;

use tensorweld_graph::{EntryId, Graph, Input, NodeId, Op, Result, Type};
use tensorweld_ops::{ReceiveFromRank, SendToRanks};

/// A graph whose nodes each stand for a node of the whole model's, and take its name and its layer.
pub(super) struct RankGraph<'g> {
    whole: &'g Graph,
    graph: Graph,
    inputs: HashMap<(Input, EntryId), NodeId>,
}

impl<'g> RankGraph<'g> {
    pub fn new(whole: &'g Graph) -> Self {
        Self { whole, graph: whole.without_nodes(), inputs: HashMap::new() }
    }

    /// Adds the node that computes `origin`, or a part of it.
    pub fn add(&mut self, origin: NodeId, op: Op, inputs: &[NodeId]) -> Result<NodeId> {
        match op {
            Op::Input(input, entry) => self.input(input, entry),
            _ => self.add_named(origin, &self.whole[origin].name, op, inputs),
        }
    }

    /// Adds a node that cuts, joins or moves the parts of `origin`.
    pub fn add_helper(&mut self, origin: NodeId, op: Op, inputs: &[NodeId]) -> Result<NodeId> {
        self.add_named(origin, &format!("{}.{}", self.whole[origin].name, op.name()), op, inputs)
    }

    fn add_named(&mut self, origin: NodeId, name: &str, op: Op, inputs: &[NodeId]) -> Result<NodeId> {
        let id = self.graph.add(name, op, inputs)?;
        self.graph.set_layer(id, self.whole[origin].layer);
        Ok(id)
    }

    fn input(&mut self, input: Input, entry: EntryId) -> Result<NodeId> {
        if let Some(&id) = self.inputs.get(&(input, entry)) {
            return Ok(id);
        }
        let id = self.graph.add(input.name(), Op::Input(input, entry), &[])?;
        self.inputs.insert((input, entry), id);
        Ok(id)
    }

    /// Sends `value`, which is this rank's part of `origin`, unless there is nobody to send it to.
    pub fn send(&mut self, origin: NodeId, value: NodeId, ranks: Vec<usize>) -> Result<()> {
        if !ranks.is_empty() {
            self.add_helper(origin, Op::Anchor(Arc::new(SendToRanks { ranks, tag: origin.index() })), &[value])?;
        }
        Ok(())
    }

    /// Receives another rank's part of `origin`, which has the type `ty`. `own` is this rank's part, if it has one. That
    /// may still be leaving while the other arrives, so the two must not share memory.
    pub fn receive(&mut self, origin: NodeId, rank: usize, ty: Type, own: Option<NodeId>) -> Result<NodeId> {
        let operand = own.map_or_else(|| self.input(Input::Tokens, self.whole[origin].entry), Ok)?;
        self.add_helper(origin, Op::Anchor(Arc::new(ReceiveFromRank { rank, tag: origin.index(), ty })), &[operand])
    }

    /// The graph, with the outputs that `node_of` finds in it.
    pub fn finish(mut self, node_of: impl Fn(NodeId) -> Option<NodeId>) -> Graph {
        for (name, output) in self.whole.outputs() {
            if let Some(id) = node_of(*output) {
                self.graph.add_output(name, id);
            }
        }
        self.graph
    }
}
