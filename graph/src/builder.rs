//! Builds a graph from plain Rust. A [`Scope`] finds weights and names nodes, and a [`Value`]'s methods and operators
//! add row primitives. The [`Builder`] keeps the first error, so model code needs no `?`.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::{self, Range};
use std::sync::Arc;

use crate::{Anchor, Binary, Constant, DRAFT_ENTRY, EntryId, Error, Extent, Graph, Input, Node, NodeId, Op, Primitive};
use crate::{Reduction, Result, Shape, State, StateKind, Unary, Weight, ensure};

/// The source of a model's weights. Names are GGUF's, such as `blk.0.attn_q.weight`, whatever the file calls them.
pub trait Weights {
    /// The whole tensor of this name, or an error that gives the name it would have in the file.
    fn find(&self, name: &str) -> Result<Weight>;

    /// What must be done to the tensor of this name to give the value that the model's mathematics expects.
    fn transform(&self, _name: &str) -> Option<Transform> {
        None
    }
}

/// A correction from the way that a file stores a tensor to the value that the model's mathematics expects.
///
/// It is computed once, when the model loads. It suits vectors and other small tensors, but not the matrices that are
/// read in their stored format.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transform {
    /// `x + 1`, for the weight of a norm that scales by `1 + weight`.
    AddOne,
    /// `−exp(x)`, for the `A_log` of a state-space layer.
    NegExp,
    /// Drops the axes of length one, as in the `[channels, 1, taps]` weight of a depthwise convolution.
    Squeeze,
}

impl Transform {
    fn apply(self, stored: Value<'_>) -> Value<'_> {
        match self {
            Self::AddOne => stored + 1.0,
            Self::NegExp => -stored.exp(),
            Self::Squeeze => {
                let axes: Vec<usize> = stored.shape().axes().iter().copied().filter(|&length| length > 1).collect();
                if axes.is_empty() { stored.flatten() } else { stored.reshape(&axes) }
            }
        }
    }
}

/// A graph under construction.
pub struct Builder<'g> {
    weights: &'g dyn Weights,
    /// The graph so far, or the first error. After an error, no more nodes are added.
    graph: RefCell<Result<Graph>>,
    /// The dotted path of every scope, in the order of their creation.
    paths: RefCell<Vec<String>>,
    /// The state declarations so far, by their names.
    states: RefCell<HashMap<String, NodeId>>,
    outputs: RefCell<Vec<(String, NodeId)>>,
    /// The output of each layer, by the path of the layer's scope.
    taps: RefCell<HashMap<String, NodeId>>,
    linear_layers: RefCell<LinearLayers>,
}

/// What LoRA adapters need to know of a model's linear layers, and its graph does not show. The keys are weights.
#[derive(Debug, Clone, Default)]
pub struct LinearLayers {
    /// The layers that have been [declared](Value::declare_linear).
    pub ends: HashMap<NodeId, LinearEnds>,
    /// For each part of a [fused matrix](Scope::stacked), the name of the whole without `.weight`.
    pub fused_names: HashMap<NodeId, String>,
}

/// The input and the result of a linear layer, outside any scales and rotations that its weight's format adds.
#[derive(Debug, Clone, Copy)]
pub struct LinearEnds {
    /// What the layer is applied to.
    pub input: NodeId,
    /// What it gives, before any bias.
    pub result: NodeId,
}

impl<'g> Builder<'g> {
    /// An empty graph over these weights.
    pub fn new(weights: &'g dyn Weights) -> Self {
        Self {
            weights,
            graph: RefCell::new(Ok(Graph::default())),
            paths: RefCell::new(vec![String::new()]),
            states: RefCell::default(),
            outputs: RefCell::default(),
            taps: RefCell::default(),
            linear_layers: RefCell::default(),
        }
    }

    /// Returns the first error so far, if there is one.
    pub fn check(&self) -> Result<()> {
        self.graph.borrow().as_ref().map(drop).map_err(Error::clone)
    }

    /// Whether any state that has been declared so far lies in its sequence's slot.
    pub fn uses_slots(&self) -> bool {
        self.graph.borrow().as_ref().is_ok_and(|graph| graph.states().any(|(_, state)| !state.grows()))
    }

    /// The outermost scope.
    pub fn root(&'g self) -> Scope<'g> {
        Scope { builder: self, path: 0, entry: EntryId::MAIN, layer: None }
    }

    /// The output of a layer, if it was [tapped](Scope::tap) in a scope with the path of `layer`.
    pub fn tapped(&self, layer: Scope<'g>) -> Option<Value<'g>> {
        self.taps.borrow().get(&layer.qualify("")).map(|&id| Value { scope: layer, id })
    }

    /// What is known of the linear layers so far.
    pub fn linear_layers(&self) -> LinearLayers {
        self.linear_layers.borrow().clone()
    }

    /// The graph with these outputs and then those that scopes added, or the first error met in building it.
    pub fn finish(&self, outputs: &[(&str, Value<'_>)]) -> Result<Graph> {
        let mut graph = self.graph.replace(Ok(Graph::default()))?;
        for (name, value) in outputs {
            graph.add_output(name, value.id);
        }
        for (name, id) in self.outputs.take() {
            graph.add_output(&name, id);
        }
        Ok(graph)
    }
}

/// A dotted path such as `blk.3`, in a graph under construction. It finds weights, declares state, and names the nodes
/// that are built in it.
#[derive(Clone, Copy)]
pub struct Scope<'g> {
    builder: &'g Builder<'g>,
    /// An index into the builder's paths. A scope that was made later has a higher one.
    path: usize,
    /// The entry point whose inputs this scope gives.
    entry: EntryId,
    /// The layer that this scope's nodes belong to.
    layer: Option<usize>,
}

impl<'g> Scope<'g> {
    /// The scope `self.name`. The first number in a path, as in `blk.3`, is the layer of all that is built in it.
    pub fn child(self, name: &str) -> Self {
        let path = self.qualify(name);
        let mut paths = self.builder.paths.borrow_mut();
        paths.push(path);
        Self { path: paths.len() - 1, layer: self.layer.or_else(|| layer_in_path(name)), ..self }
    }

    /// The outermost scope, in this scope's entry point.
    pub fn root(self) -> Self {
        Self { entry: self.entry, ..self.builder.root() }
    }

    /// This scope in the entry point of this name, which is added if the graph lacks it.
    ///
    /// An entry point has inputs of its own. State that has already been declared under the same path is shared with
    /// it.
    pub fn entry(self, name: &str) -> Self {
        let entry = self.builder.graph.borrow_mut().as_mut().map_or(self.entry, |graph| graph.add_entry(name));
        Self { entry, ..self }
    }

    /// This scope in the [entry point](Self::entry) that runs an MTP head or a DFlash drafter.
    pub fn drafting(self) -> Self {
        self.entry(DRAFT_ENTRY)
    }

    /// Whether this scope is in the entry point that runs an MTP head or a DFlash drafter.
    pub fn is_drafting(self) -> bool {
        self.builder.graph.borrow().as_ref().is_ok_and(|graph| graph.entry_name(self.entry) == DRAFT_ENTRY)
    }

    /// Marks `residual` as the output of this scope's layer, and returns it.
    ///
    /// Its node is named `out`, so that it can be captured as `blk.3.out`, and a DFlash drafter can read it.
    pub fn tap(self, residual: Value<'g>) -> Value<'g> {
        // A node that is known by another name, such as a matmul or an earlier layer's output, keeps that name.
        let is_tapped = self.builder.taps.borrow().values().any(|&id| id == residual.id);
        let is_primitive = residual.with_node(|node| node.op.primitive().is_some()) == Some(true);
        let id = if is_primitive && !is_tapped {
            if let Ok(graph) = self.builder.graph.borrow_mut().as_mut() {
                graph.rename(residual.id, &self.qualify("out"));
                graph.set_layer(residual.id, self.layer);
            }
            residual.id
        } else {
            self.node("out", Ok(Op::Row(Primitive::Reshape(residual.shape()))), &[residual]).id
        };
        self.builder.taps.borrow_mut().insert(self.qualify(""), id);
        Value { id, ..residual }
    }

    /// Adds a named output to the graph. It belongs to the entry point that computes `value`.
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

    /// The token ids of this scope's entry point, as `[tokens, 1]` indices.
    pub fn token_ids(self) -> Value<'g> {
        self.input(Input::Tokens)
    }

    /// Whether the file has the tensor `self.name`.
    pub fn has(self, name: &str) -> bool {
        self.builder.weights.find(&self.qualify(name)).is_ok()
    }

    /// The tensor `self.name`, after any [`Transform`] that its family declares for it.
    pub fn tensor(self, name: &str) -> Value<'g> {
        let full_name = self.qualify(name);
        let stored = self.node(name, self.builder.weights.find(&full_name).map(Op::Weight), &[]);
        match self.builder.weights.transform(&full_name) {
            Some(transform) => stored.scoped(name, |stored| transform.apply(stored)),
            None => stored,
        }
    }

    /// The tensor `self.name.weight`. Nodes that are computed from it are named under `self.name`.
    pub fn weight(self, name: &str) -> Value<'g> {
        self.child(name).tensor("weight")
    }

    /// The fused matrix `self.name.weight`, split into the matrices that it stacks. `parts` gives the name and the
    /// number of rows of each.
    pub fn stacked<const N: usize>(self, name: &str, parts: [(&str, usize); N]) -> [Value<'g>; N] {
        let total: usize = parts.iter().map(|(_, rows)| rows).sum();
        let whole = self.builder.weights.find(&self.qualify(&format!("{name}.weight"))).and_then(|whole| {
            let Weight { tensor, shape, .. } = &whole;
            ensure!(shape.axes() == [total, shape.last()], "tensor {tensor} is {shape}; expected {total} rows");
            Ok(whole)
        });
        let mut first_row = 0;
        parts.map(|(part, rows)| {
            let cut = |whole: Weight| Ok(Weight { first_row, shape: whole.shape.with_axis(0, rows)?, ..whole });
            let op = whole.clone().and_then(cut).map(Op::Weight);
            first_row += rows;
            let weight = self.child(part).node("weight", op, &[]);
            self.builder.linear_layers.borrow_mut().fused_names.insert(weight.id, self.qualify(name));
            weight
        })
    }

    /// The matrix `self.name.weight`, viewed as a stack of matrices with the axes `[matrices, outputs, inputs]`.
    pub fn stack(self, name: &str, axes: [usize; 3]) -> Value<'g> {
        let weight = self.builder.weights.find(&self.qualify(&format!("{name}.weight"))).and_then(|whole| {
            let Weight { tensor, shape, .. } = &whole;
            let stack = Shape::new(&axes)?;
            let fits = shape.width() == stack.width() && shape.last() == stack.last();
            ensure!(fits, "tensor {tensor} is {shape}; expected the rows of {stack}");
            Ok(Weight { shape: stack, ..whole })
        });
        self.child(name).node("weight", weight.map(Op::Weight), &[])
    }

    /// A vector of literal floats.
    pub fn constant(self, values: &[f32]) -> Value<'g> {
        self.node("constant", Constant::vector(values).map(Op::Constant), &[])
    }

    /// Declares per-sequence state. Outside the main entry point, it returns the state that was already declared under
    /// this path, if there is any.
    pub fn state(self, kind: StateKind, axes: &[usize]) -> Value<'g> {
        let path = self.qualify("state");
        let mut states = self.builder.states.borrow_mut();
        if let Some(&id) = states.get(&path).filter(|_| self.entry != EntryId::MAIN) {
            return Value { scope: self, id };
        }
        let state = self.node("state", Shape::new(axes).map(|shape| Op::State(State { kind, shape })), &[]);
        states.insert(path, state.id);
        state
    }

    /// The state that has already been declared under this path, which a drafter may read.
    pub fn declared_state(self) -> Value<'g> {
        let path = self.qualify("state");
        let declared = self.builder.states.borrow().get(&path).map(|&id| Value { scope: self, id });
        declared.unwrap_or_else(|| self.node("state", Err(Error(format!("{path} has not been declared"))), &[]))
    }

    /// Declares recurrent state: a value for each sequence, zero at first, which one anchor updates token by token.
    pub fn recurrent(self, axes: &[usize]) -> Value<'g> {
        self.state(StateKind::Recurrent, axes)
    }

    /// Declares a ring buffer with a row for each of a sequence's last `rows` tokens, which an anchor reads and writes
    /// by position.
    pub fn recent(self, rows: usize, axes: &[usize]) -> Value<'g> {
        self.state(StateKind::Recent { rows }, axes)
    }

    /// Adds a node that applies an anchor to these operands.
    pub fn anchor(self, anchor: impl Anchor, inputs: &[Value<'g>]) -> Value<'g> {
        self.node(anchor.name(), Ok(Op::Anchor(Arc::new(anchor))), inputs)
    }

    /// Makes the build fail with this message, unless there is an earlier error.
    pub fn fail(self, message: String) {
        self.node("", Err(Error(message)), &[]);
    }

    /// Adds the node `self.name`, or records why it cannot be added.
    fn node(self, name: &str, op: Result<Op>, inputs: &[Value<'g>]) -> Value<'g> {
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

    /// The full name `self.name`.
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

/// A handle on a node of a graph under construction. It stands for one row of each token, or for one row that all
/// tokens share.
///
/// Its methods and arithmetic operators add row primitives to the graph, with NumPy's broadcasting. A method that takes
/// no axis works on the last one.
#[derive(Clone, Copy)]
pub struct Value<'g> {
    scope: Scope<'g>,
    id: NodeId,
}

impl<'g> Value<'g> {
    /// The scope under which nodes that are computed from this value are named.
    pub fn scope(self) -> Scope<'g> {
        self.scope
    }

    /// This value, with the nodes that are computed from it named under `scope`.
    pub fn within(self, scope: Scope<'g>) -> Self {
        Self { scope, ..self }
    }

    /// Applies `op` to this value, and names the nodes that it adds under the child scope `name`. A composite op uses
    /// this to show up by name in dumps and profiles, as in `blk.0.attn_q.rope.mul`.
    pub fn scoped(self, name: &str, op: impl FnOnce(Self) -> Self) -> Self {
        op(self.within(self.scope.child(name))).within(self.scope)
    }

    /// Declares that `result` is the product of this weight with `input`, and returns `result`. LoRA adapters can then
    /// change that product. A plain matmul needs no declaration.
    pub fn declare_linear(self, input: Self, result: Self) -> Self {
        let ends = LinearEnds { input: input.id, result: result.id };
        self.scope.builder.linear_layers.borrow_mut().ends.insert(self.id, ends);
        result
    }

    /// The shape of a row. Once the builder has failed, every value is a scalar.
    pub fn shape(self) -> Shape {
        self.with_node(|node| node.ty.shape).unwrap_or(Shape::SCALAR)
    }

    /// Which tokens this KV cache has rows for. Any other value gives [`Extent::Whole`].
    pub fn extent(self) -> Extent {
        let graph = self.scope.builder.graph.borrow();
        let state = graph.as_ref().ok().and_then(|graph| graph.state(self.id));
        state.map_or(Extent::Whole, State::extent)
    }

    /// Reads this value's node, unless the builder has failed.
    fn with_node<T>(self, read: impl FnOnce(&Node) -> T) -> Option<T> {
        self.scope.builder.graph.borrow().as_ref().ok().map(|graph| read(&graph[self.id]))
    }

    /// This value, after checking that its rows have exactly these axes.
    pub fn expect_shape(self, axes: &[usize]) -> Self {
        self.check_shape("", axes)
    }

    /// This value, after checking that its rows have exactly these axes. The error names `op` as what needs them.
    pub fn operand_of(self, op: &str, axes: &[usize]) -> Self {
        self.check_shape(&format!(" for {op}"), axes)
    }

    fn check_shape(self, purpose: &str, axes: &[usize]) -> Self {
        let name = self.with_node(|node| node.name.clone());
        if let Some(name) = name.filter(|_| self.shape().axes() != axes) {
            self.scope.fail(format!("{name} has shape {}; expected {axes:?}{purpose}", self.shape()));
        }
        self
    }

    /// `eˣ`
    pub fn exp(self) -> Self {
        self.unary(Unary::Exp)
    }

    /// `√x`
    pub fn sqrt(self) -> Self {
        self.unary(Unary::Sqrt)
    }

    /// `1 / √x`
    pub fn rsqrt(self) -> Self {
        self.unary(Unary::Rsqrt)
    }

    /// `1 / (1 + e⁻ˣ)`
    pub fn sigmoid(self) -> Self {
        self.unary(Unary::Sigmoid)
    }

    /// `ln(1 + eˣ)`
    pub fn softplus(self) -> Self {
        self.unary(Unary::Softplus)
    }

    /// `sin x`, with `x` in radians.
    pub fn sin(self) -> Self {
        self.unary(Unary::Sin)
    }

    /// `cos x`, with `x` in radians.
    pub fn cos(self) -> Self {
        self.unary(Unary::Cos)
    }

    /// The elementwise maximum of this value and `other`.
    pub fn maximum(self, other: Self) -> Self {
        Self::row(Ok(Primitive::Binary(Binary::Max)), &[self, other])
    }

    /// The elementwise minimum of this value and `other`.
    pub fn minimum(self, other: Self) -> Self {
        Self::row(Ok(Primitive::Binary(Binary::Min)), &[self, other])
    }

    /// Clamps each element from below: `max(x, min)`.
    pub fn at_least(self, min: f32) -> Self {
        self.maximum(self.scope.constant(&[min]))
    }

    /// Clamps each element from above: `min(x, max)`.
    pub fn at_most(self, max: f32) -> Self {
        self.minimum(self.scope.constant(&[max]))
    }

    /// Reduces an axis, which is kept with a length of one.
    pub fn reduce(self, reduction: Reduction, axis: usize) -> Self {
        self.apply(Primitive::Reduce { reduction, axis })
    }

    /// The sum over the last axis, which is kept with a length of one.
    pub fn sum(self) -> Self {
        self.sum_axis(self.last_axis())
    }

    /// The sum over `axis`, which is kept with a length of one.
    pub fn sum_axis(self, axis: usize) -> Self {
        self.reduce(Reduction::Sum, axis)
    }

    /// The maximum over the last axis, which is kept with a length of one.
    pub fn max(self) -> Self {
        self.reduce(Reduction::Max, self.last_axis())
    }

    /// The mean over the last axis, which is kept with a length of one.
    pub fn mean(self) -> Self {
        self.sum() / self.shape().last() as f32
    }

    /// This value's elements, in the same order, with other axes.
    pub fn reshape(self, axes: &[usize]) -> Self {
        if self.shape().axes() == axes {
            return self;
        }
        Self::row(Shape::new(axes).map(Primitive::Reshape), &[self])
    }

    /// This value's elements on one axis.
    pub fn flatten(self) -> Self {
        self.reshape(&[self.shape().width()])
    }

    /// A range of the last axis.
    pub fn slice(self, range: Range<usize>) -> Self {
        if range == (0..self.shape().last()) {
            return self;
        }
        self.apply(Primitive::Slice { axis: self.last_axis(), start: range.start, length: range.len() })
    }

    /// Splits the last axis into consecutive parts with these lengths, which must add up to its length.
    pub fn split<const N: usize>(self, lengths: [usize; N]) -> [Self; N] {
        let mut axes = self.shape().axes().to_vec();
        axes[self.last_axis()] = lengths.iter().sum();
        let whole = self.operand_of("split", &axes);
        let mut end = 0;
        lengths.map(|length| {
            end += length;
            whole.slice(end - length..end)
        })
    }

    /// Concatenates this value and `other` along the last axis.
    pub fn concat(self, other: Self) -> Self {
        Self::row(Ok(Primitive::Concat { axis: self.last_axis() }), &[self, other])
    }

    /// Exchanges the first two axes.
    pub fn transpose(self) -> Self {
        self.apply(Primitive::Transpose)
    }

    /// Exchanges elements `2i` and `2i + 1`.
    pub fn pair_swap(self) -> Self {
        self.apply(Primitive::PairSwap)
    }

    /// The elements at `indices`, which count through the flattened row.
    pub fn gather(self, indices: Self) -> Self {
        Self::row(Ok(Primitive::Gather), &[self, indices])
    }

    /// The normalised Hadamard transform of each run of `block` elements.
    pub fn hadamard(self, block: usize) -> Self {
        self.apply(Primitive::Hadamard { block })
    }

    /// Sinkhorn-Knopp normalisation of a `[4, 4]` matrix, for `rounds` iterations. `eps` is added to every sum that
    /// divides.
    pub fn sinkhorn(self, rounds: usize, eps: f32) -> Self {
        Self::row(Ok(Primitive::Sinkhorn { rounds }), &[self, self.scope.constant(&[eps])])
    }

    fn last_axis(self) -> usize {
        self.shape().rank() - 1
    }

    fn unary(self, unary: Unary) -> Self {
        self.apply(Primitive::Unary(unary))
    }

    fn apply(self, primitive: Primitive) -> Self {
        Self::row(Ok(primitive), &[self])
    }

    /// Adds a primitive. It is named under the newest of its operands' scopes and joins that scope's layer, so that a
    /// residual sum belongs to the current layer.
    fn row(primitive: Result<Primitive>, inputs: &[Self]) -> Self {
        let first = inputs[0].scope;
        let newest = inputs.iter().map(|input| input.scope).max_by_key(|scope| scope.path).unwrap_or(first);
        let name = primitive.as_ref().map_or("", Primitive::name);
        Scope { entry: first.entry, ..newest }.node(name, primitive.map(Op::Row), inputs)
    }
}

impl ops::Neg for Value<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(Unary::Neg)
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        impl ops::$operator for Value<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                Self::row(Ok(Primitive::Binary(Binary::$operator)), &[self, other])
            }
        }

        impl ops::$operator<f32> for Value<'_> {
            type Output = Self;

            fn $method(self, other: f32) -> Self {
                ops::$operator::$method(self, self.scope.constant(&[other]))
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);
