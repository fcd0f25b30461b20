//! A linear layer as a file stores it: a matrix, and whatever a quantiser has left beside it.

use tensorweld_formats::Trellis;
use tensorweld_graph::{Scope, Value};

use crate::{embed, expert_linear, linear};

/// Layers whose weights a [`Scope`] finds by name.
pub trait Layers<'g> {
    /// `name.weight · x`, which must give `outputs` values, plus `name.bias` if the file has that. Scales and rotations
    /// that belong to the weight's format are applied too.
    fn linear(self, name: &str, x: Value<'g>, outputs: usize) -> Value<'g>;
}

impl<'g> Layers<'g> for Scope<'g> {
    fn linear(self, name: &str, x: Value<'g>, outputs: usize) -> Value<'g> {
        Stored { weight: self.weight(name), experts: None }.apply(x, outputs)
    }
}

/// The products of `x` with the named parts of the one layer `name`, each with its number of outputs.
pub fn stacked_linears<'g, const N: usize>(
    s: Scope<'g>,
    name: &str,
    parts: [(&str, usize); N],
    x: Value<'g>,
) -> [Value<'g>; N] {
    if ["pre_quant_scale", "suh", "multiplier", "divisor", "bias"].iter().any(|beside| s.child(name).has(beside)) {
        let outputs = parts.map(|(_, outputs)| outputs);
        return s.linear(name, x, outputs.iter().sum()).split(outputs);
    }
    s.stacked(name, parts).map(|weight| linear(x, weight))
}

pub(crate) struct Stored<'g> {
    pub weight: Value<'g>,
    /// If its tensors are stacks: how many experts they have, and each row's choice.
    pub experts: Option<(usize, Value<'g>)>,
}

impl<'g> Stored<'g> {
    pub fn apply(&self, x: Value<'g>, outputs: usize) -> Value<'g> {
        let x = self.vector("pre_quant_scale", x.shape().last()).map_or(x, |scales| x * scales);
        let y = self.rotated_product(x, outputs).unwrap_or_else(|| self.product(x, outputs));
        let y = self.vector("multiplier", 1).map_or(y, |multiplier| y * multiplier);
        let y = self.vector("divisor", 1).map_or(y, |divisor| y / divisor);
        self.vector("bias", outputs).map_or(y, |bias| y + bias)
    }

    /// EXL3's matrix lies between two Hadamard transforms, and two vectors of scales.
    fn rotated_product(&self, mut x: Value<'g>, outputs: usize) -> Option<Value<'g>> {
        let (mut axes, block) = (x.shape().axes().to_vec(), Trellis::ROTATION);
        let [height, width] = [outputs, x.shape().last()].map(|side| side.next_multiple_of(block));
        let (before, after) = (self.vector("suh", width)?, self.vector("svh", height)?);
        if let Some(padding) = axes.last_mut().filter(|inputs| **inputs < width) {
            *padding = width - *padding;
            x = x.concat(x.scope().constant(&vec![0.0; axes.iter().product()]).reshape(&axes));
        }
        Some((self.product((x * before).hadamard(block), height).hadamard(block) * after).slice(0..outputs))
    }

    fn product(&self, x: Value<'g>, outputs: usize) -> Value<'g> {
        let weight = self.shaped(self.weight, &[outputs, x.shape().last()]);
        self.experts.map_or_else(|| linear(x, weight), |(_, chosen)| expert_linear(x, weight, chosen))
    }

    /// The tensor `name` beside the matrix, or the chosen experts' rows of it.
    fn vector(&self, name: &str, width: usize) -> Option<Value<'g>> {
        let layer = self.weight.scope();
        let tensor = layer.has(name).then(|| self.shaped(layer.tensor(name), &[width]))?;
        Some(self.experts.map_or(tensor, |(_, chosen)| embed(chosen, tensor)))
    }

    fn shaped(&self, tensor: Value<'g>, axes: &[usize]) -> Value<'g> {
        tensor.operand_of("linear", &[self.experts.map(|(count, _)| count).as_slice(), axes].concat())
    }
}
