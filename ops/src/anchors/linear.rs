//! The product with a weight matrix.

use serde::Deserialize;
use tensorweld_graph::{Anchor, Call, Cost, DType, Node, Result, Rows, Shape, Type, Value, Weight, Workload};
use tensorweld_graph::{arity, ensure};

use crate::dense::{store, tensor};

/// `weight · x` for each row `x` of `[inputs]`, with `weight` of `[outputs, inputs]`.
pub fn linear<'g>(x: Value<'g>, weight: Value<'g>) -> Value<'g> {
    weight.scope().anchor(Linear, &[x, weight])
}

/// See [`linear`]. Lowering moves a weight's rotation onto the input, so kernels see the stored matrix alone.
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
        let [x, weight] = arity(inputs)?;
        let [outputs, width] = weight.float_axes("the weight")?;
        let numbers = matches!(x.dtype, DType::F32 | DType::Int8 { .. }) && x.rows != Rows::Shared;
        ensure!(numbers && x.shape.axes() == [width], "the weight takes rows of {width} inputs, not {x}");
        Ok(Type::f32(x.rows, Shape::new(&[outputs])?))
    }

    fn reads_packed(&self, operand: usize) -> bool {
        operand == 1
    }

    fn cost(&self, inputs: &[&Node], work: Workload) -> Cost {
        let bytes = inputs[1].op.weight().map_or(0, Weight::byte_len);
        Cost { macs: work.rows * inputs[1].ty.width() as u64, bytes: bytes as u64 }
    }

    fn reference(&self, call: Call<'_, '_>) {
        let (xs, matrix) = (call.floats(0), call.matrix(1));
        let [_, outputs, inputs] = matrix.weight.shape.padded();
        for first in (0..outputs).step_by(Self::BAND) {
            let count = Self::BAND.min(outputs - first);
            let mut band = vec![0.0; count * inputs];
            matrix.decode_rows(first, &mut band);
            let band = tensor(&band, [count, inputs]);
            // One token at a time: a batched product might sum in an order that depends on the batch.
            for (x, y) in xs.chunks(inputs).zip(call.output.chunks_mut(outputs)) {
                store(band.clone().matmul(tensor(x, [inputs, 1])), &mut y[first..first + count]);
            }
        }
    }
}
