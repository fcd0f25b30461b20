//! The versioned JSON form of a graph, which dumps store.

use std::collections::HashMap;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Value, from_value, json};

use crate::builder::layer_in_path;
use crate::{Anchor, DRAFT_ENTRY, EntryId, Error, Graph, MAIN_ENTRY, NodeId, Op, Result, Type, ensure};

/// The format version that dumps carry. Every earlier version must stay readable.
pub const GRAPH_VERSION: u32 = 1;

type Decoder = fn(Value) -> serde_json::Result<Arc<dyn Anchor>>;

/// Maps anchor names to their deserialisers.
#[derive(Debug, Clone, Default)]
pub struct AnchorDecoders(HashMap<&'static str, Decoder>);

impl AnchorDecoders {
    /// Whether anchors of this name can be read.
    pub fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// Reads anchors of this name as the type `A`, from the JSON that [`Anchor::attributes`] wrote.
    pub fn register<A: Anchor + DeserializeOwned>(&mut self, name: &'static str) {
        self.0.insert(name, |attributes| Ok(Arc::new(from_value::<A>(attributes)?)));
    }
}

#[derive(Serialize, Deserialize)]
struct StoredGraph {
    version: u32,
    nodes: Vec<StoredNode>,
    outputs: Vec<StoredOutput>,
}

#[derive(Serialize, Deserialize)]
struct StoredNode {
    name: String,
    op: String,
    kind: Kind,
    #[serde(default, skip_serializing_if = "Value::is_null")]
    attributes: Value,
    /// The name of an input's entry point, unless that is the main one. Other nodes take theirs from their operands.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    entry: Option<String>,
    /// The node's layer. In a dump where no node has this field, the number in each node's name gives it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    layer: Option<usize>,
    inputs: Vec<usize>,
    #[serde(rename = "type")]
    ty: Type,
}

#[derive(Serialize, Deserialize)]
struct StoredOutput {
    name: String,
    node: usize,
}

/// The variant of [`Op`] that a stored node has, which says how to read its attributes.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Input,
    Weight,
    Constant,
    State,
    Primitive,
    Anchor,
}

impl Serialize for Graph {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        let stored = |id: NodeId| {
            let node = &self[id];
            let (kind, attributes) = match &node.op {
                Op::Input(input, _) => (Kind::Input, json!(input)),
                Op::Weight(weight) => (Kind::Weight, json!(weight)),
                Op::Constant(constant) => (Kind::Constant, json!(constant)),
                Op::State(state) => (Kind::State, json!(state)),
                Op::Row(primitive) => (Kind::Primitive, json!(primitive)),
                Op::Anchor(anchor) => (Kind::Anchor, anchor.attributes()),
            };
            let inputs = self.inputs(id).into_iter().map(NodeId::index).collect();
            let names_entry = matches!(node.op, Op::Input(..)) && node.entry != EntryId::MAIN;
            StoredNode {
                name: node.name.clone(),
                op: node.op.name().to_owned(),
                kind,
                attributes,
                entry: names_entry.then(|| self.entry_name(node.entry).to_owned()),
                layer: node.layer,
                inputs,
                ty: node.ty,
            }
        };
        let outputs = self.outputs().iter().map(|(name, id)| StoredOutput { name: name.clone(), node: id.index() });
        StoredGraph { version: GRAPH_VERSION, nodes: self.ids().map(stored).collect(), outputs: outputs.collect() }
            .serialize(serializer)
    }
}

impl Graph {
    /// Reads a serialised graph, checking every type rule again.
    pub fn from_json(text: &str, anchors: &AnchorDecoders) -> Result<Self> {
        let stored: StoredGraph = serde_json::from_str(text).map_err(|cause| Error(format!("not a graph: {cause}")))?;
        let version = stored.version;
        ensure!(version == GRAPH_VERSION, "graph version {version} is unknown; this build reads {GRAPH_VERSION}");
        let mut graph = Self::default();
        let stores_layers = stored.nodes.iter().any(|node| node.layer.is_some());
        for node in stored.nodes {
            let inputs = node.inputs.iter().map(|&input| graph.existing(input)).collect::<Result<Vec<_>>>()?;
            let op = node.decode(&mut graph, anchors)?;
            let id = graph.add(&node.name, op, &inputs)?;
            graph.set_layer(id, if stores_layers { node.layer } else { layer_in_path(&node.name) });
            ensure!(graph[id].ty == node.ty, "{} is stored as {} but computes {}", node.name, node.ty, graph[id].ty);
        }
        for output in stored.outputs {
            graph.add_output(&output.name, graph.existing(output.node)?);
        }
        Ok(graph)
    }

    /// The id of a node that has already been added.
    fn existing(&self, index: usize) -> Result<NodeId> {
        ensure!(index < self.ids().len(), "node {index} is used before it is defined");
        Ok(NodeId::new(index))
    }
}

impl StoredNode {
    /// The node's op. An input also adds its entry point to `graph`.
    fn decode(&self, graph: &mut Graph, anchors: &AnchorDecoders) -> Result<Op> {
        let attributes = self.attributes.clone();
        let op = match self.kind {
            // An input of the draft entry point may also be stored as `draft_tokens` or `draft_coordinates`.
            Kind::Input => match attributes.as_str().and_then(|name| name.strip_prefix("draft_")) {
                Some(name) => from_value(name.into()).map(|input| Op::Input(input, graph.add_entry(DRAFT_ENTRY))),
                None => {
                    let entry = graph.add_entry(self.entry.as_deref().unwrap_or(MAIN_ENTRY));
                    from_value(attributes).map(|input| Op::Input(input, entry))
                }
            },
            Kind::Weight => from_value(attributes).map(Op::Weight),
            Kind::Constant => from_value(attributes).map(Op::Constant),
            Kind::State => from_value(attributes).map(Op::State),
            Kind::Primitive => from_value(attributes).map(Op::Row),
            Kind::Anchor => {
                let unknown = || Error(format!("{}: op {} is not registered", self.name, self.op));
                anchors.0.get(self.op.as_str()).ok_or_else(unknown)?(attributes).map(Op::Anchor)
            }
        };
        op.map_err(|cause| Error(format!("{}: {cause}", self.name)))
    }
}
