//! The short causal depthwise convolution (`causal_conv1d`) of Mamba and of linear attention.

use serde::{Deserialize, Serialize};
use tensorweld_graph::{
    Anchor, Call, Cost, Node, Result, Rows, Scope, StateKind, Type, Value, Workload, arity, ensure,
};

use super::operands::{expect_state, token_axes};

/// Convolves each channel of `x` over time with its own row of `taps`, which is `[channels, kernel_size]`.
///
/// The last tap multiplies the current token, and tokens before a sequence's first count as zero.
pub fn causal_conv<'g>(x: Value<'g>, taps: Value<'g>) -> Value<'g> {
    spaced_conv(x, taps, 1)
}

/// A dilated [`causal_conv`], whose taps lie `spacing` tokens apart. The spacing may be 1 to 16.
pub fn spaced_conv<'g>(x: Value<'g>, taps: Value<'g>, spacing: usize) -> Value<'g> {
    let s = taps.scope();
    let conv_state = s.state(StateKind::Recent { rows: (taps.shape().last() - 1) * spacing }, &[x.shape().width()]);
    s.anchor(CausalConv { spacing }, &[x, taps.transpose(), conv_state])
}

/// For each token, the row that `x` had for the token before it, or zero for a sequence's first token.
pub fn previous<'g>(s: Scope<'g>, x: Value<'g>) -> Value<'g> {
    delayed(s.child("previous"), x, 1)
}

/// For each token, the row that `x` had `lag` tokens earlier, or zero if there is no such token. The lag may be 1 to
/// 16.
pub fn delayed<'g>(s: Scope<'g>, x: Value<'g>, lag: usize) -> Value<'g> {
    let width = x.shape().width();
    spaced_conv(x, s.constant(&[1.0, 0.0].repeat(width)).reshape(&[width, 2]), lag)
}

/// The anchor of [`causal_conv`]. Its operands are the input, the taps as `[kernel_size, channels]`, and a ring buffer
/// of the last inputs.
#[derive(Debug, Serialize, Deserialize)]
pub struct CausalConv {
    /// The dilation: the number of tokens from one tap to the next.
    pub spacing: usize,
}

impl CausalConv {
    /// The op's name in dumps and registries.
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
        let [x, taps, conv_state] = arity(inputs)?;
        let [channels] = token_axes(x, "the signal")?;
        let [kernel_size, filters] = taps.float_axes("the taps")?;
        ensure!(taps.rows == Rows::Shared && filters == channels, "{channels} channels do not match taps {taps}");
        ensure!(kernel_size >= 2, "a convolution needs at least two taps");
        ensure!((1..=16).contains(&self.spacing), "taps must be 1 to 16 tokens apart, not {}", self.spacing);
        expect_state(conv_state, &[channels])?;
        Ok(x)
    }

    fn cost(&self, inputs: &[&Node], work: Workload) -> Cost {
        let taps = inputs[1].ty.width() as u64;
        // Besides the taps, as many floats of state are read or written.
        Cost { macs: work.rows * taps, bytes: 2 * 4 * taps }
    }

    fn reference(&self, call: Call<'_, '_>) {
        let channels = call.types[0].width();
        let tokens = call.segment.positions().zip(call.floats(0).chunks(channels));
        let taps = call.floats(1);
        let conv_state = call.state.rows();
        let mut earlier = vec![0.0; channels];
        for ((position, x), y) in tokens.zip(call.output.chunks_mut(channels)) {
            y.fill(0.0);
            for (age, tap) in (0..=position).step_by(self.spacing).zip(taps.chunks(channels).rev()) {
                if age > 0 {
                    conv_state.read(position - age, &mut earlier);
                }
                let row = if age > 0 { &earlier } else { x };
                for channel in 0..channels {
                    y[channel] += tap[channel] * row[channel];
                }
            }
            conv_state.write(position, x);
        }
    }
}
