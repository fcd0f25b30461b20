//! A new anchor with state and only a reference: `cargo run --example anchor_op`.
//!
//! It runs as it is under batching, drafts and the prefix cache. Beside a GPU, the CPU takes its steps.

use serde::{Deserialize, Serialize};
use tensorweld::extend::{Anchor, Call, GraphResult, Json, Scope, Type, Value, arity, ensure, json};
use tensorweld::testing::OpTest;

/// Each token's average of `x` over the text so far, in which a token counts `decay` times as much as the next.
pub fn moving_average<'g>(s: Scope<'g>, x: Value<'g>, decay: f32) -> Value<'g> {
    s.anchor(MovingAverage { decay }, &[x, s.recurrent(x.shape().axes())])
}

/// See [`moving_average`].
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
        let (rows, average) = (call.floats(0), call.state.value());
        for (row, output) in rows.chunks(average.len()).zip(call.output.chunks_mut(average.len())) {
            average.iter_mut().zip(row).for_each(|(kept, x)| *kept = self.decay * *kept + (1.0 - self.decay) * x);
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
