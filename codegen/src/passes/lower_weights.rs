//! Makes a weight's rotation and format explicit, as row primitives around the anchor that reads it.

use std::collections::HashSet;

use tensorweld_formats::{Hadamard, Regroup, Rotation};
use tensorweld_graph::{Binary, Constant, Error, Graph, NodeId, Op, Primitive, Result, Shape, Weight};
use tensorweld_ops::{Embed, Linear};

/// The fewest activations that share an int8 scale. Every quantised format's block is a multiple of it.
const FINE_GROUP: usize = 32;

/// Whether activations may be rounded.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rounding {
    /// Activations are quantised to int8 in front of a quantised weight.
    Int8,
    /// Activations stay in single precision.
    None,
}

/// Turns a linear into `W · quantise(H(signs ⊙ P(x)))`, and an embedding lookup into `signs ⊙ H(row)`. `H` is the
/// Hadamard transform and `P` reorders heads; each factor appears only if the weight needs it.
pub(super) fn lower_weights(graph: &Graph, hadamard: Option<&Hadamard>, rounding: Rounding) -> Result<Graph> {
    let feeds_state = inputs_beside_state(graph);
    graph.rewrite(|lowered, id, inputs| {
        let name = &graph[id].name;
        let op = &graph[id].op;
        if let Op::Weight(weight) = op {
            return lowered.add(name, Op::Weight(Weight { rotation: None, ..weight.clone() }), &[]);
        }
        let is_linear = op.anchor::<Linear>().is_some();
        let is_embed = op.anchor::<Embed>().is_some();
        let weight = graph.inputs(id).get(1).and_then(|&weight| graph[weight].op.weight());
        let Some(weight) = weight.filter(|_| is_linear || is_embed) else {
            return lowered.add(name, op.clone(), inputs);
        };

        let scope = name.rsplit_once('.').map_or(name.as_str(), |(scope, _)| scope);
        let mut chain = Chain { graph: lowered, scope, hadamard, value: inputs[0] };
        if let Some(rotation) = weight.rotation.filter(|_| is_linear) {
            chain.rotate(rotation)?;
        }
        if is_linear && rounding == Rounding::Int8 && weight.format.takes_int8() {
            // The weight's own, larger group is quicker, and enough once a rotation has spread the outliers. But an
            // error beside a KV cache or a scan also reaches every later token.
            let is_coarse = weight.rotation.is_some() && !feeds_state.contains(&graph.inputs(id)[0]);
            let group = if is_coarse { weight.format.coarse_group() } else { FINE_GROUP };
            chain.apply(Primitive::Quantise { group }, &[])?;
        }
        chain.value = chain.graph.add(name, op.clone(), &[&[chain.value], &inputs[1..]].concat())?;
        if let Some(rotation) = weight.rotation.filter(|_| is_embed) {
            chain.apply(Primitive::Hadamard { block: rotation.block }, &[])?;
            chain.flip_signs(rotation)?;
        }
        Ok(chain.value)
    })
}

/// The inputs of the linears that only primitives separate from an anchor with state, before it or after it.
fn inputs_beside_state(graph: &Graph) -> HashSet<NodeId> {
    let stateful: HashSet<NodeId> = graph.ids().filter(|&id| graph.state_of(id).is_some()).collect();
    let mut after = stateful.clone();
    let mut before = stateful;
    let is_primitive = |id: &NodeId| graph[*id].op.primitive().is_some();
    for id in graph.ids().filter(is_primitive) {
        if graph.inputs(id).iter().any(|input| after.contains(input)) {
            after.insert(id);
        }
    }
    for id in graph.ids().rev().filter(is_primitive) {
        if graph.users(id).any(|user| before.contains(&user)) {
            before.insert(id);
        }
    }
    let beside = |id: NodeId| {
        let input = graph[id].op.anchor::<Linear>().map(|_| graph.inputs(id)[0])?;
        (after.contains(&input) || graph.users(id).any(|user| before.contains(&user))).then_some(input)
    };
    graph.ids().filter_map(beside).collect()
}

/// Applies primitives to a value one after another, and names them in one scope.
struct Chain<'a> {
    graph: &'a mut Graph,
    scope: &'a str,
    hadamard: Option<&'a Hadamard>,
    value: NodeId,
}

impl Chain<'_> {
    fn apply(&mut self, primitive: Primitive, others: &[NodeId]) -> Result<()> {
        let name = format!("{}.{}", self.scope, primitive.name());
        self.value = self.graph.add(&name, Op::Row(primitive), &[&[self.value], others].concat())?;
        Ok(())
    }

    fn rotate(&mut self, rotation: Rotation) -> Result<()> {
        if let Some(Regroup { key_heads, value_heads }) = rotation.regroup {
            let flat = self.graph[self.value].ty.shape;
            let heads = Shape::new(&[value_heads / key_heads, key_heads, flat.width() / value_heads])?;
            for primitive in [Primitive::Reshape(heads), Primitive::Transpose, Primitive::Reshape(flat)] {
                self.apply(primitive, &[])?;
            }
        }
        self.flip_signs(rotation)?;
        self.apply(Primitive::Hadamard { block: rotation.block }, &[])
    }

    fn flip_signs(&mut self, rotation: Rotation) -> Result<()> {
        if !rotation.signed {
            return Ok(());
        }
        let width = self.graph[self.value].ty.shape.last();
        let signs = self.hadamard.and_then(|hadamard| hadamard.signs(width));
        let signs = signs.ok_or_else(|| Error(format!("{} has no sign vector of width {width}", self.scope)))?;
        let signs = self.graph.add(&format!("signs.{width}"), Op::Constant(Constant::vector(signs)?), &[])?;
        self.apply(Primitive::Binary(Binary::Mul), &[signs])
    }
}
