//! A linear layer in any weight format: its matmul, its bias, and the scales and rotations that the format adds.

use tensorweld_formats::Trellis;
use tensorweld_graph::{Scope, Value};

use crate::{embed, expert_linear, linear, look_up};

/// The tensors that a layer may have beside its matrix.
const COMPANION_TENSORS: [&str; 6] = ["input_order", "pre_quant_scale", "suh", "multiplier", "divisor", "bias"];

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
    pub fn apply(&self, input: Value<'g>, outputs: usize) -> Value<'g> {
        let x = self.companion("pre_quant_scale", input.shape().last()).map_or(input, |scales| input * scales);
        let x = self.reordered(x);
        let y = self.exl3_matmul(x, outputs).unwrap_or_else(|| self.matmul(x, outputs));
        let y = self.multiplier(outputs).map_or(y, |multiplier| y * multiplier);
        let y = self.companion("divisor", 1).map_or(y, |divisor| y / divisor);
        let y = self.weight.declare_linear(input, y);
        self.companion("bias", outputs).map_or(y, |bias| y + bias)
    }

    /// `x` in the order of the matrix's columns, which are sorted by their groups if GPTQ scattered those.
    fn reordered(&self, x: Value<'g>) -> Value<'g> {
        let layer = self.weight.scope();
        if !layer.has("input_order") {
            return x;
        }
        // The table has one row, which every token id therefore looks up.
        x.gather(look_up(layer.token_ids(), self.check_shape(layer.tensor("input_order"), &[1, x.shape().last()])))
    }

    /// A quantiser's scale for the result: one number or one for each output, and either of those for each expert.
    fn multiplier(&self, outputs: usize) -> Option<Value<'g>> {
        let layer = self.weight.scope();
        let tensor = layer.has("multiplier").then(|| layer.tensor("multiplier"))?;
        match self.experts {
            Some(ExpertChoice { num_experts, chosen }) if tensor.shape().rank() == 1 => {
                Some(tensor.operand_of("linear", &[num_experts]).gather(chosen).reshape(&[chosen.shape().width(), 1]))
            }
            _ => Some(self.of_chosen(tensor, if tensor.shape().last() == outputs { outputs } else { 1 })),
        }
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
        layer.has(name).then(|| self.of_chosen(layer.tensor(name), len))
    }

    /// A vector of `len` values, or the chosen experts' rows of a table of such vectors.
    fn of_chosen(&self, tensor: Value<'g>, len: usize) -> Value<'g> {
        let tensor = self.check_shape(tensor, &[len]);
        self.experts.map_or(tensor, |experts| embed(experts.chosen, tensor))
    }

    /// Checks that a tensor has these axes, after the axis of experts if there is one.
    fn check_shape(&self, tensor: Value<'g>, axes: &[usize]) -> Value<'g> {
        let expert_axis = self.experts.map(|experts| experts.num_experts);
        tensor.operand_of("linear", &[expert_axis.as_slice(), axes].concat())
    }
}
