//! A new op that fuses with its neighbours and runs on every backend: `cargo run --example fused_op`.

use tensorweld::extend::Value;
use tensorweld::testing::OpTest;

/// GELU, in its tanh form. Since (1 + tanh z) / 2 is the sigmoid of 2z, that takes one exponential.
pub fn gelu(x: Value<'_>) -> Value<'_> {
    let z = (x + x * x * x * 0.044_715) * (2.0 / std::f32::consts::PI).sqrt();
    x * (z * 2.0).sigmoid()
}

fn main() -> tensorweld::Result<()> {
    for outcome in OpTest::new(&[&[200]]).run(|_, inputs| gelu(inputs[0]))? {
        println!("{outcome}");
    }
    Ok(())
}
