//! A new anchor with recurrent state and only a reference implementation: `cargo run --example anchor_op`.
//!
//! It needs nothing more to work with continuous batching, speculative decoding and the prefix cache. When the model is
//! on a GPU, this op runs on the CPU.

use serde::{Deserialize, Serialize};
use tensorweld::extend::{Anchor, Call, GraphResult, Json, Scope, Type, Value, arity, ensure, json};
use tensorweld::testing::OpTest;

/// The exponential moving average of `x` over each sequence's tokens: `average ← decay · average + (1 − decay) · x`.
pub fn moving_average<'g>(s: Scope<'g>, x: Value<'g>, decay: f32) -> Value<'g> {
    s.anchor(MovingAverage { decay }, &[x, s.recurrent(x.shape().axes())])
}

/// The anchor of [`moving_average`]. Its operands are the input and the recurrent state.
#[derive(Debug, Serialize, Deserialize)]
pub struct MovingAverage {
    decay: f32,
}

impl Anchor for MovingAverage {
    fn name(&self) -> &'static str {
        "moving_average"
    }

    fn attributes(&self) -> Json {
        json!(self)
    }

    fn infer(&self, inputs: &[Type]) -> GraphResult<Type> {
        let [x, average] = arity(inputs)?;
        let [width] = x.float_axes("the input")?;
        ensure!(average.is_state() && average.width() == width, "{x} cannot be averaged in {average}");
        Ok(x)
    }

    fn reference(&self, call: Call<'_, '_>) {
        let rows = call.floats(0);
        let average = call.state.value();
        for (row, output) in rows.chunks(average.len()).zip(call.output.chunks_mut(average.len())) {
            for (mean, x) in average.iter_mut().zip(row) {
                *mean = self.decay * *mean + (1.0 - self.decay) * x;
            }
            output.copy_from_slice(average);
        }
    }
}

fn main() -> tensorweld::Result<()> {
    for outcome in OpTest::new(&[&[48]]).run(|s, inputs| moving_average(s, inputs[0].exp(), 0.9) * inputs[0])? {
        println!("{outcome}");
    }
    Ok(())
}
