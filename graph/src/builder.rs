//! Builds a graph from plain Rust. The first error is kept, so model code needs no `?`.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use crate::{
    Anchor, Constant, DRAFT_ENTRY, EntryId, Error, Graph, Input, NodeId, Op, Result, Shape, State, StateKind, Value,
    Weight,
};

/// Where a model's weights come from. Names are GGUF's, such as `blk.0.attn_q.weight`, whatever the file calls them.
pub trait Weights {
    /// The whole tensor of this name, or an error that gives the name it would have in the file.
    fn find(&self, name: &str) -> Result<Weight>;
}

/// A graph under construction.
pub struct Builder<'g> {
    weights: &'g dyn Weights,
    /// After the first error, nodes are no longer added.
    pub(crate) graph: RefCell<Result<Graph>>,
    paths: RefCell<Vec<String>>,
    /// The declarations so far, by their scopes' paths.
    states: RefCell<HashMap<String, NodeId>>,
    outputs: RefCell<Vec<(String, NodeId)>>,
    /// What leaves each layer, by its scope's path.
    taps: RefCell<HashMap<String, NodeId>>,
}

impl<'g> Builder<'g> {
    /// An empty graph over these weights.
    pub fn new(weights: &'g dyn Weights) -> Self {
        let (graph, paths) = (RefCell::new(Ok(Graph::default())), RefCell::new(vec![String::new()]));
        let (states, outputs, taps) = Default::default();
        Self { weights, graph, paths, states, outputs, taps }
    }

    /// The first error so far.
    pub fn check(&self) -> Result<()> {
        self.graph.borrow().as_ref().map(drop).map_err(Error::clone)
    }

    /// Whether some state that has been declared lies in its sequence's slot.
    pub fn uses_slots(&self) -> bool {
        self.graph.borrow().as_ref().is_ok_and(|graph| graph.states().any(|(_, state)| !state.grows()))
    }

    /// The outermost scope.
    pub fn root(&'g self) -> Scope<'g> {
        Scope { builder: self, path: 0, entry: EntryId::MAIN, layer: None }
    }

    /// The graph with these outputs and then those that scopes added, or the first error met in building it.
    pub fn finish(&self, outputs: &[(&str, Value<'_>)]) -> Result<Graph> {
        let mut graph = self.graph.replace(Ok(Graph::default()))?;
        for (name, value) in outputs {
            graph.add_output(name, value.id);
        }
        self.outputs.take().iter().for_each(|(name, id)| graph.add_output(name, *id));
        Ok(graph)
    }
}

/// A dotted name prefix, which supplies weights, state and the names in dumps.
#[derive(Clone, Copy)]
pub struct Scope<'g> {
    pub(crate) builder: &'g Builder<'g>,
    /// An index into the builder's paths. Later scopes have higher ones.
    pub(crate) path: usize,
    pub(crate) entry: EntryId,
    /// The layer that its nodes belong to.
    pub(crate) layer: Option<usize>,
}

impl<'g> Scope<'g> {
    /// The scope `self.name`. The first number in a path, as in `blk.3`, is the layer of all that is built in it.
    pub fn child(self, name: &str) -> Self {
        let path = self.qualify(name);
        let mut paths = self.builder.paths.borrow_mut();
        paths.push(path);
        Self { path: paths.len() - 1, layer: self.layer.or_else(|| layer_in_path(name)), ..self }
    }

    /// This scope in the entry point of this name: with inputs of its own, and the state that it has already declared.
    pub fn entry(self, name: &str) -> Self {
        let entry = self.builder.graph.borrow_mut().as_mut().map_or(self.entry, |graph| graph.add_entry(name));
        Self { entry, ..self }
    }

    /// This scope in the [entry point](Self::entry) of a built-in drafter.
    pub fn drafting(self) -> Self {
        self.entry(DRAFT_ENTRY)
    }

    /// Whether it is in the entry point of a built-in drafter.
    pub fn is_drafting(self) -> bool {
        self.builder.graph.borrow().as_ref().is_ok_and(|graph| graph.entry_name(self.entry) == DRAFT_ENTRY)
    }

    /// Marks `residual` as what leaves this layer, for a DFlash drafter to read, and returns it.
    pub fn tap(self, residual: Value<'g>) -> Value<'g> {
        self.builder.taps.borrow_mut().insert(self.qualify(""), residual.id);
        residual
    }

    /// What was [marked](Self::tap) in a scope of this name.
    #[doc(hidden)]
    pub fn tapped(self) -> Option<Value<'g>> {
        self.builder.taps.borrow().get(&self.qualify("")).map(|&id| Value { scope: self, id })
    }

    /// Adds an output to the graph.
    pub fn output(self, name: &str, value: Value<'g>) {
        self.builder.outputs.borrow_mut().push((name.to_owned(), value.id));
    }

    /// An input of this scope's entry point.
    pub fn input(self, input: Input) -> Value<'g> {
        let name = match &*self.builder.graph.borrow() {
            Ok(graph) if self.entry != EntryId::MAIN => format!("{}_{}", graph.entry_name(self.entry), input.name()),
            _ => input.name().to_owned(),
        };
        self.node(&name, Ok(Op::Input(input, self.entry)), &[])
    }

    /// Whether the file has the tensor `self.name`.
    pub fn has(self, name: &str) -> bool {
        self.builder.weights.find(&self.qualify(name)).is_ok()
    }

    /// The tensor `self.name`.
    pub fn tensor(self, name: &str) -> Value<'g> {
        self.node(name, self.builder.weights.find(&self.qualify(name)).map(Op::Weight), &[])
    }

    /// The tensor `self.name.weight`. What is computed from it is named after it.
    pub fn weight(self, name: &str) -> Value<'g> {
        self.child(name).tensor("weight")
    }

    /// The matrix `self.name.weight`, cut into the named matrices that it stacks, each with its number of rows.
    pub fn stacked<const N: usize>(self, name: &str, parts: [(&str, usize); N]) -> [Value<'g>; N] {
        let total: usize = parts.iter().map(|(_, rows)| rows).sum();
        let whole = self.builder.weights.find(&self.qualify(&format!("{name}.weight"))).and_then(|whole| {
            let Weight { tensor, shape, .. } = &whole;
            crate::ensure!(shape.axes() == [total, shape.last()], "tensor {tensor} is {shape}; expected {total} rows");
            Ok(whole)
        });
        let mut first_row = 0;
        parts.map(|(part, rows)| {
            let cut = |whole: Weight| Ok(Weight { first_row, shape: whole.shape.with_axis(0, rows)?, ..whole });
            let op = whole.clone().and_then(cut).map(Op::Weight);
            first_row += rows;
            self.child(part).node("weight", op, &[])
        })
    }

    /// The matrix `self.name.weight`, seen as a stack of equal ones: `[matrices, outputs, inputs]`.
    pub fn stack(self, name: &str, axes: [usize; 3]) -> Value<'g> {
        let weight = self.builder.weights.find(&self.qualify(&format!("{name}.weight"))).and_then(|whole| {
            let (Weight { tensor, shape, .. }, stack) = (&whole, Shape::new(&axes)?);
            let fits = (shape.width(), shape.last()) == (stack.width(), stack.last());
            crate::ensure!(fits, "tensor {tensor} is {shape}; expected the rows of {stack}");
            Ok(Weight { shape: stack, ..whole })
        });
        self.child(name).node("weight", weight.map(Op::Weight), &[])
    }

    /// A vector of literal floats.
    pub fn constant(self, values: &[f32]) -> Value<'g> {
        self.node("constant", Constant::vector(values).map(Op::Constant), &[])
    }

    /// Declares per-sequence state.
    pub fn state(self, kind: StateKind, axes: &[usize]) -> Value<'g> {
        let (path, mut states) = (self.qualify("state"), self.builder.states.borrow_mut());
        if let Some(&id) = states.get(&path).filter(|_| self.entry != EntryId::MAIN) {
            return Value { scope: self, id };
        }
        let state = self.node("state", Shape::new(axes).map(|shape| Op::State(State { kind, shape })), &[]);
        states.insert(path, state.id);
        state
    }

    /// Declares a value for each sequence, zero at first, for one anchor to update token by token.
    pub fn recurrent(self, axes: &[usize]) -> Value<'g> {
        self.state(StateKind::Recurrent, axes)
    }

    /// Declares a row for each of a sequence's last few tokens, for an anchor to read and write by position.
    pub fn recent(self, rows: usize, axes: &[usize]) -> Value<'g> {
        self.state(StateKind::Recent { rows }, axes)
    }

    /// Applies an anchor.
    pub fn anchor(self, anchor: impl Anchor, inputs: &[Value<'g>]) -> Value<'g> {
        self.node(anchor.name(), Ok(Op::Anchor(Arc::new(anchor))), inputs)
    }

    /// Records an error, unless there is an earlier one.
    pub fn fail(self, message: String) {
        self.node("", Err(Error(message)), &[]);
    }

    pub(crate) fn node(self, name: &str, op: Result<Op>, inputs: &[Value<'g>]) -> Value<'g> {
        let mut state = self.builder.graph.borrow_mut();
        let mut id = NodeId::end();
        if let Ok(graph) = state.as_mut() {
            let inputs: Vec<NodeId> = inputs.iter().map(|input| input.id).collect();
            match op.and_then(|op| graph.add(&self.qualify(name), op, &inputs)) {
                Ok(added) => {
                    graph.set_layer(added, self.layer);
                    id = added;
                }
                Err(error) => *state = Err(error),
            }
        }
        Value { scope: self, id }
    }

    fn qualify(self, name: &str) -> String {
        match self.builder.paths.borrow()[self.path].as_str() {
            "" => name.to_owned(),
            path => format!("{path}.{name}"),
        }
    }
}

/// The first part of a dotted path that is a number.
pub(crate) fn layer_in_path(path: &str) -> Option<usize> {
    path.split('.').find_map(|part| part.parse().ok())
}
