//! The short causal convolution in front of a recurrent mixer.

use serde::{Deserialize, Serialize};
use tensorweld_graph::{
    Anchor, Call, Cost, Node, Result, Rows, Scope, StateKind, Type, Value, Workload, arity, ensure,
};

use super::{expect_state, token_axes};

/// Filters each channel of `x` over time with its own row of `taps`, which is `[channels, length]`.
///
/// The last tap meets the current token, and tokens before the first are zero.
pub fn causal_conv<'g>(x: Value<'g>, taps: Value<'g>) -> Value<'g> {
    spaced_conv(x, taps, 1)
}

/// The same, with taps that lie `spacing` tokens apart.
pub fn spaced_conv<'g>(x: Value<'g>, taps: Value<'g>, spacing: usize) -> Value<'g> {
    let s = taps.scope();
    let history = s.state(StateKind::Recent { rows: (taps.shape().last() - 1) * spacing }, &[x.shape().width()]);
    s.anchor(CausalConv { spacing }, &[x, taps.transpose(), history])
}

/// For each token, the row that `x` had for the token before it; zero for the first.
pub fn previous<'g>(s: Scope<'g>, x: Value<'g>) -> Value<'g> {
    delayed(s.child("previous"), x, 1)
}

/// The same for the token that is `lag` before it, up to 16.
pub fn delayed<'g>(s: Scope<'g>, x: Value<'g>, lag: usize) -> Value<'g> {
    let width = x.shape().width();
    spaced_conv(x, s.constant(&[1.0, 0.0].repeat(width)).reshape(&[width, 2]), lag)
}

/// See [`causal_conv`]. Here the taps are `[length, channels]`.
#[derive(Debug, Serialize, Deserialize)]
pub struct CausalConv {
    /// The tokens from one tap to the next.
    pub spacing: usize,
}

impl CausalConv {
    /// The name in dumps and registries.
    pub const NAME: &str = "causal_conv";
}

impl Anchor for CausalConv {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn attributes(&self) -> serde_json::Value {
        serde_json::json!(self)
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type> {
        let [x, taps, history] = arity(inputs)?;
        let ([channels], [length, filters]) = (token_axes(x, "the signal")?, taps.float_axes("the taps")?);
        ensure!(taps.rows == Rows::Shared && filters == channels, "{channels} channels do not match taps {taps}");
        ensure!(length >= 2, "a convolution needs at least two taps");
        ensure!((1..=16).contains(&self.spacing), "taps must be 1 to 16 tokens apart, not {}", self.spacing);
        expect_state(history, &[channels])?;
        Ok(x)
    }

    fn cost(&self, inputs: &[&Node], work: Workload) -> Cost {
        let taps = inputs[1].ty.width() as u64;
        // Besides the taps, as many rows of history are read or written.
        Cost { macs: work.rows * taps, bytes: 2 * 4 * taps }
    }

    fn reference(&self, call: Call<'_, '_>) {
        let (xs, taps, channels) = (call.floats(0), call.floats(1), call.types[0].width());
        let (history, mut earlier) = (call.state.rows(), vec![0.0; channels]);
        for ((position, x), y) in
            call.segment.positions().zip(xs.chunks(channels)).zip(call.output.chunks_mut(channels))
        {
            y.fill(0.0);
            for (age, tap) in (0..=position).step_by(self.spacing).zip(taps.chunks(channels).rev()) {
                if age > 0 {
                    history.read(position - age, &mut earlier);
                }
                let row = if age > 0 { &earlier } else { x };
                (0..channels).for_each(|channel| y[channel] += tap[channel] * row[channel]);
            }
            history.write(position, x);
        }
    }
}
