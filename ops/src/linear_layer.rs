//! A linear layer in any weight format: its matmul, its bias, and the scales and rotations that the format adds.

use tensorweld_formats::Trellis;
use tensorweld_graph::{Scope, Value};

use crate::{embed, expert_linear, linear};

/// The tensors that a layer may have beside its matrix.
const COMPANION_TENSORS: [&str; 5] = ["pre_quant_scale", "suh", "multiplier", "divisor", "bias"];

/// Layers whose weights a [`Scope`] finds by name.
pub trait Layers<'g> {
    /// The linear layer `name`: `name.weight · x`, which must give `outputs` values, plus `name.bias` if the file has
    /// that. Any scales and rotations that belong to the weight's format are applied too.
    fn linear(self, name: &str, x: Value<'g>, outputs: usize) -> Value<'g>;
}

impl<'g> Layers<'g> for Scope<'g> {
    fn linear(self, name: &str, x: Value<'g>, outputs: usize) -> Value<'g> {
        LinearLayer { weight: self.weight(name), experts: None }.apply(x, outputs)
    }
}

/// Applies the fused linear layer `name` to `x`, and returns its parts. `parts` gives the name and the number of
/// outputs of each, in the order of the matrix's rows.
pub fn stacked_linears<'g, const N: usize>(
    s: Scope<'g>,
    name: &str,
    parts: [(&str, usize); N],
    x: Value<'g>,
) -> [Value<'g>; N] {
    if COMPANION_TENSORS.iter().any(|companion| s.child(name).has(companion)) {
        let outputs = parts.map(|(_, outputs)| outputs);
        return s.linear(name, x, outputs.iter().sum()).split(outputs);
    }
    // A bare matrix is split by rows, so that each part can have an epilogue of its own.
    s.stacked(name, parts).map(|weight| linear(x, weight))
}

/// A weight matrix, together with the companion tensors in its scope.
pub(crate) struct LinearLayer<'g> {
    pub weight: Value<'g>,
    /// Present if each of the layer's tensors has a leading axis of experts.
    pub experts: Option<ExpertChoice<'g>>,
}

/// The experts that each token uses, out of a stack of `num_experts`.
#[derive(Clone, Copy)]
pub(crate) struct ExpertChoice<'g> {
    pub num_experts: usize,
    pub chosen: Value<'g>,
}

impl<'g> LinearLayer<'g> {
    pub fn apply(&self, x: Value<'g>, outputs: usize) -> Value<'g> {
        let x = self.companion("pre_quant_scale", x.shape().last()).map_or(x, |scales| x * scales);
        let y = self.exl3_matmul(x, outputs).unwrap_or_else(|| self.matmul(x, outputs));
        let y = self.companion("multiplier", 1).map_or(y, |multiplier| y * multiplier);
        let y = self.companion("divisor", 1).map_or(y, |divisor| y / divisor);
        self.companion("bias", outputs).map_or(y, |bias| y + bias)
    }

    /// The matmul of an EXL3 layer, or `None` for any other. EXL3 pads its matrix to whole Hadamard blocks, and puts a
    /// vector of scales and a Hadamard transform on each side of it.
    fn exl3_matmul(&self, mut x: Value<'g>, outputs: usize) -> Option<Value<'g>> {
        let block = Trellis::ROTATION;
        let inputs = x.shape().last();
        let padded_inputs = inputs.next_multiple_of(block);
        let padded_outputs = outputs.next_multiple_of(block);
        let input_scales = self.companion("suh", padded_inputs)?;
        let output_scales = self.companion("svh", padded_outputs)?;
        if inputs < padded_inputs {
            let mut axes = x.shape().axes().to_vec();
            axes[x.shape().rank() - 1] = padded_inputs - inputs;
            x = x.concat(x.scope().constant(&vec![0.0; axes.iter().product()]).reshape(&axes));
        }
        let y = self.matmul((x * input_scales).hadamard(block), padded_outputs);
        Some((y.hadamard(block) * output_scales).slice(0..outputs))
    }

    fn matmul(&self, x: Value<'g>, outputs: usize) -> Value<'g> {
        let weight = self.check_shape(self.weight, &[outputs, x.shape().last()]);
        match self.experts {
            Some(experts) => expert_linear(x, weight, experts.chosen),
            None => linear(x, weight),
        }
    }

    /// The vector `name` of `len` values beside the matrix, or the chosen experts' rows of it, if the file has it.
    fn companion(&self, name: &str, len: usize) -> Option<Value<'g>> {
        let layer = self.weight.scope();
        let tensor = layer.has(name).then(|| self.check_shape(layer.tensor(name), &[len]))?;
        Some(self.experts.map_or(tensor, |experts| embed(experts.chosen, tensor)))
    }

    /// Checks that a tensor has these axes, after the axis of experts if there is one.
    fn check_shape(&self, tensor: Value<'g>, axes: &[usize]) -> Value<'g> {
        let expert_axis = self.experts.map(|experts| experts.num_experts);
        tensor.operand_of("linear", &[expert_axis.as_slice(), axes].concat())
    }
}
