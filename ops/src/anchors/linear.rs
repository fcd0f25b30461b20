//! The matmul with a weight: one matrix, a matrix for each head, or the matrices of the experts that a token chose.

use serde::Deserialize;
use tensorweld_graph::{Anchor, Call, Cost, DType, Error, Matrix, Node, Result, Rows, Shape, Type, Value};
use tensorweld_graph::{Weight, Workload, ensure};

use crate::dense::{store, tensor};

/// The matmul `weight · x`, where `x` is `[inputs]` and `weight` is `[outputs, inputs]`.
///
/// If `weight` is `[heads, outputs, inputs]` and `x` is `[heads, inputs]`, each head has its own matrix.
pub fn linear<'g>(x: Value<'g>, weight: Value<'g>) -> Value<'g> {
    weight.scope().anchor(Linear, &[x, weight])
}

/// `[k, outputs]`: the matmuls of `x` with the `k` matrices of `experts` whose indices are `chosen`.
///
/// `experts` is `[num_experts, outputs, inputs]`. `x` is `[inputs]` for all chosen experts, or `[k, inputs]`. An index
/// past the last expert means the last.
pub fn expert_linear<'g>(x: Value<'g>, experts: Value<'g>, chosen: Value<'g>) -> Value<'g> {
    experts.scope().anchor(Linear, &[x, experts, chosen])
}

/// The anchor of [`linear`] and [`expert_linear`]. A compiler pass moves a weight's rotation onto the input, so kernels
/// see only the stored matrix.
#[derive(Debug, Deserialize)]
pub struct Linear;

impl Linear {
    /// The op's name in dumps and registries.
    pub const NAME: &str = "linear";
    /// The number of rows that the reference decodes at once, so that it never holds a large matrix as floats.
    const ROWS_PER_DECODE: usize = 256;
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
        let is_activation = matches!(x.dtype, DType::F32 | DType::Int8 { .. }) && x.rows != Rows::Shared;
        if weight.shape.rank() < 3 && chosen.is_none() {
            let [outputs, width] = weight.float_axes("the weight")?;
            ensure!(is_activation && x.shape.axes() == [width], "the weight takes rows of {width} inputs, not {x}");
            return Ok(Type::f32(x.rows, Shape::new(&[outputs])?));
        }
        let [matrices, outputs, width] = weight.float_axes("a stack of matrices")?;
        let matmuls = chosen.map_or(matrices, |chosen| chosen.width());
        let fits = x.shape.axes() == [matmuls, width] || (chosen.is_some() && x.shape.axes() == [width]);
        ensure!(is_activation && fits, "the weight takes rows of {matmuls} by {width} inputs, not {x}");
        let is_choice = |chosen: Type| chosen.dtype == DType::U32 && chosen.rows == x.rows;
        ensure!(chosen.is_none_or(is_choice), "the experts must be chosen by indices with the rows of {x}");
        Ok(Type::f32(x.rows, Shape::new(&[matmuls, outputs])?))
    }

    fn reads_packed(&self, operand: usize) -> bool {
        operand == 1
    }

    fn cost(&self, inputs: &[&Node], work: Workload) -> Cost {
        let weight_bytes = inputs[1].op.weight().map_or(0, Weight::byte_len);
        let [matrices, outputs, input_len] = inputs[1].ty.shape.padded();
        let matmuls_per_row = inputs.get(2).map_or(matrices, |chosen| chosen.ty.width());
        // The expected fraction of the matrices that some row chooses, if all are equally likely.
        let fraction_read = 1.0 - (1.0 - (matmuls_per_row as f64 / matrices as f64).min(1.0)).powf(work.rows as f64);
        Cost {
            macs: work.rows * (matmuls_per_row * outputs * input_len) as u64,
            bytes: (weight_bytes as f64 * fraction_read).round() as u64,
        }
    }

    fn reference(&self, call: Call<'_, '_>) {
        let xs = call.floats(0);
        let stack = call.matrix(1);
        let [matrices, outputs, inputs] = stack.weight.shape.padded();
        let chosen = (call.types.len() > 2).then(|| call.indices(2));
        let gemvs_per_input = call.output.len() / outputs / (xs.len() / inputs).max(1);

        // Group the work by matrix, so that each is decoded once.
        let mut gemvs_by_matrix: Vec<Vec<Gemv<'_>>> = (0..matrices).map(|_| Vec::new()).collect();
        for (index, y) in call.output.chunks_mut(outputs).enumerate() {
            let matrix = chosen.map_or(index % matrices, |chosen| (chosen[index] as usize).min(matrices - 1));
            gemvs_by_matrix[matrix].push(Gemv { x: &xs[index / gemvs_per_input * inputs..][..inputs], y });
        }
        for (matrix, gemvs) in gemvs_by_matrix.iter_mut().enumerate().filter(|(_, gemvs)| !gemvs.is_empty()) {
            multiply(stack, matrix, gemvs);
        }
    }
}

/// The input and the output of one matrix-vector multiplication.
struct Gemv<'a> {
    x: &'a [f32],
    y: &'a mut [f32],
}

/// Computes each GEMV with the matrix at index `matrix` of the stack.
fn multiply(stack: Matrix<'_>, matrix: usize, gemvs: &mut [Gemv<'_>]) {
    let [_, outputs, inputs] = stack.weight.shape.padded();
    for first in (0..outputs).step_by(Linear::ROWS_PER_DECODE) {
        let count = Linear::ROWS_PER_DECODE.min(outputs - first);
        let mut rows = vec![0.0; count * inputs];
        stack.decode_rows(matrix * outputs + first, &mut rows);
        let rows = tensor(&rows, [count, inputs]);
        // One token at a time, because a GEMM might sum in an order that depends on the batch.
        for Gemv { x, y } in &mut *gemvs {
            store(rows.clone().matmul(tensor(x, [inputs, 1])), &mut y[first..first + count]);
        }
    }
}
