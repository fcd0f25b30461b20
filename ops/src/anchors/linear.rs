//! The product with a weight matrix, or with matrices of a stack: one for each head, or the experts that a row chose.

use serde::Deserialize;
use tensorweld_graph::{Anchor, Call, Cost, DType, Error, Matrix, Node, Result, Rows, Shape, Type, Value};
use tensorweld_graph::{Weight, Workload, ensure};

use crate::dense::{store, tensor};

/// `weight · x` for each row `x` of `[inputs]`, with `weight` of `[outputs, inputs]`.
///
/// With `weight` of `[heads, outputs, inputs]`, each head of `x`, which is `[heads, inputs]`, has its own matrix.
pub fn linear<'g>(x: Value<'g>, weight: Value<'g>) -> Value<'g> {
    weight.scope().anchor(Linear, &[x, weight])
}

/// `[slots, outputs]`: the products with those `experts`, of `[experts, outputs, inputs]`, that `chosen` names.
///
/// `x` is `[inputs]` for all slots, or `[slots, inputs]`. An index past the last expert means the last.
pub fn expert_linear<'g>(x: Value<'g>, experts: Value<'g>, chosen: Value<'g>) -> Value<'g> {
    experts.scope().anchor(Linear, &[x, experts, chosen])
}

/// See [`linear`] and [`expert_linear`]. Lowering moves a weight's rotation onto the input, so kernels see the stored
/// matrix alone.
#[derive(Debug, Deserialize)]
pub struct Linear;

impl Linear {
    /// The name in dumps and registries.
    pub const NAME: &str = "linear";
    /// Rows that the reference decodes at once, so that a large matrix is never held as floats.
    const BAND: usize = 256;
}

impl Anchor for Linear {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type> {
        let (x, weight, chosen) = match *inputs {
            [x, weight] => (x, weight, None),
            [x, weight, chosen] => (x, weight, Some(chosen)),
            _ => return Err(Error(format!("expected 2 or 3 operands, found {}", inputs.len()))),
        };
        let numbers = matches!(x.dtype, DType::F32 | DType::Int8 { .. }) && x.rows != Rows::Shared;
        if weight.shape.rank() < 3 && chosen.is_none() {
            let [outputs, width] = weight.float_axes("the weight")?;
            ensure!(numbers && x.shape.axes() == [width], "the weight takes rows of {width} inputs, not {x}");
            return Ok(Type::f32(x.rows, Shape::new(&[outputs])?));
        }
        let [matrices, outputs, width] = weight.float_axes("a stack of matrices")?;
        let slots = chosen.map_or(matrices, |chosen| chosen.width());
        let fits = x.shape.axes() == [slots, width] || (chosen.is_some() && x.shape.axes() == [width]);
        ensure!(numbers && fits, "the weight takes rows of {slots} by {width} inputs, not {x}");
        let lists = |chosen: Type| chosen.dtype == DType::U32 && chosen.rows == x.rows;
        ensure!(chosen.is_none_or(lists), "the experts must be chosen by indices with the rows of {x}");
        Ok(Type::f32(x.rows, Shape::new(&[slots, outputs])?))
    }

    fn reads_packed(&self, operand: usize) -> bool {
        operand == 1
    }

    fn cost(&self, inputs: &[&Node], work: Workload) -> Cost {
        let (bytes, [matrices, outputs, width]) =
            (inputs[1].op.weight().map_or(0, Weight::byte_len), inputs[1].ty.shape.padded());
        let slots = inputs.get(2).map_or(matrices, |chosen| chosen.ty.width());
        // The share of the matrices that some row chooses, if all are equally likely.
        let read = 1.0 - (1.0 - (slots as f64 / matrices as f64).min(1.0)).powf(work.rows as f64);
        Cost { macs: work.rows * (slots * outputs * width) as u64, bytes: (bytes as f64 * read).round() as u64 }
    }

    fn reference(&self, call: Call<'_, '_>) {
        let (xs, stack) = (call.floats(0), call.matrix(1));
        let [matrices, outputs, inputs] = stack.weight.shape.padded();
        let chosen = (call.types.len() > 2).then(|| call.indices(2));
        let slots_per_input = call.output.len() / outputs / (xs.len() / inputs).max(1);

        let mut pairs: Vec<_> = (0..matrices).map(|_| Vec::new()).collect();
        for (at, y) in call.output.chunks_mut(outputs).enumerate() {
            let matrix = chosen.map_or(at % matrices, |chosen| (chosen[at] as usize).min(matrices - 1));
            pairs[matrix].push((&xs[at / slots_per_input * inputs..][..inputs], y));
        }
        for (matrix, pairs) in pairs.iter_mut().enumerate().filter(|(_, pairs)| !pairs.is_empty()) {
            multiply(stack, matrix, pairs);
        }
    }
}

/// Sets the second of each pair to one matrix of the stack times the first.
fn multiply(stack: Matrix<'_>, matrix: usize, pairs: &mut [(&[f32], &mut [f32])]) {
    let [_, outputs, inputs] = stack.weight.shape.padded();
    for first in (0..outputs).step_by(Linear::BAND) {
        let count = Linear::BAND.min(outputs - first);
        let mut band = vec![0.0; count * inputs];
        stack.decode_rows(matrix * outputs + first, &mut band);
        let band = tensor(&band, [count, inputs]);
        // One token at a time: a batched product might sum in an order that depends on the batch.
        for (x, y) in &mut *pairs {
            store(band.clone().matmul(tensor(x, [inputs, 1])), &mut y[first..first + count]);
        }
    }
}
