//! Small composite ops, and layers that take their weights from a scope.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use tensorweld_graph::{Scope, Value};

use crate::{Attend, Layers};

/// Scales the last axis to unit root mean square, then by `gain`.
pub fn rms_norm<'g>(x: Value<'g>, gain: Value<'g>, eps: f32) -> Value<'g> {
    unit_rms(x.within(gain.scope()), eps) * gain.operand_of("rms_norm", &[x.shape().last()])
}

/// The same with no gain.
pub fn unit_rms(x: Value<'_>, eps: f32) -> Value<'_> {
    x * ((x * x).mean() + eps).rsqrt()
}

/// The same for `[groups, width]`, with a gain for every element of every group.
pub fn group_rms_norm<'g>(x: Value<'g>, gain: Value<'g>, eps: f32) -> Value<'g> {
    unit_rms(x.within(gain.scope()), eps) * gain.reshape(x.shape().axes())
}

/// Centres the last axis and scales it to unit variance, then by `gain`, and adds `bias`.
pub fn layer_norm<'g>(x: Value<'g>, gain: Value<'g>, bias: Value<'g>, eps: f32) -> Value<'g> {
    rms_norm(x - x.mean(), gain, eps) + bias.operand_of("layer_norm", &[x.shape().last()])
}

/// The softmax of the last axis.
pub fn softmax(x: Value<'_>) -> Value<'_> {
    let weights = (x - x.max()).exp();
    weights / weights.sum()
}

/// Scales the last axis to unit length.
pub fn l2_norm(x: Value<'_>, eps: f32) -> Value<'_> {
    x * ((x * x).sum() + eps).rsqrt()
}

/// `x · sigmoid(x)`
pub fn silu(x: Value<'_>) -> Value<'_> {
    x * x.sigmoid()
}

/// The hyperbolic tangent.
pub fn tanh(x: Value<'_>) -> Value<'_> {
    (x * 2.0).sigmoid() * 2.0 - 1.0
}

/// GELU, as it is approximated with a hyperbolic tangent.
pub fn gelu(x: Value<'_>) -> Value<'_> {
    let slope = 2.0 * FRAC_2_PI.sqrt();
    x * (x * (x * x * (0.044715 * slope) + slope)).sigmoid()
}

/// GELU itself, within 2e-7 · |x|. The error function is formula 7.1.26 of Abramowitz and Stegun.
pub fn exact_gelu(x: Value<'_>) -> Value<'_> {
    let size = x.maximum(-x);
    let t = x.scope().constant(&[1.0]) / (size * (0.327_591_1 * FRAC_1_SQRT_2) + 1.0);
    let terms = [-1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6];
    let series = terms.into_iter().fold(t * 1.061_405_4, |sum, term| (sum + term) * t);
    x.at_least(0.0) - size * series * (x * x * -0.5).exp() * 0.5
}

/// One softmax over all that some [partial](Attend::is_partial) attentions saw, and over a logit for each head that has
/// no value: its sink.
pub fn merge<'g>(partials: &[Value<'g>], sinks: Value<'g>) -> Value<'g> {
    let sinks = sinks.reshape(&[sinks.shape().width(), 1]);
    let cut = |x: &Value<'g>| x.split([x.shape().last().saturating_sub(Attend::TRAILER), 1, 1, Attend::TRAILER - 2]);
    let parts: Vec<_> = partials.iter().map(cut).collect();
    let peak = parts.iter().fold(sinks, |peak, &[_, own, ..]| own.maximum(peak));
    let masses: Vec<_> = parts.iter().map(|&[_, own, mass, _]| mass * (own - peak).exp()).collect();
    let total = masses.iter().fold((sinks - peak).exp(), |total, &mass| total + mass);
    let shares = parts.iter().zip(masses).map(|(&[values, ..], mass)| values * (mass / total));
    shares.reduce(|sum, share| sum + share).unwrap_or(sinks * 0.0)
}

/// What a feed-forward network does between its matrices.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Activation {
    /// `silu(gate) · up`
    Silu,
    /// The same, with the gate at most this, and `up` within this of zero.
    ClampedSilu(f32),
    /// `gelu(gate) · up`
    Gelu,
    /// `max(0, up)²`, with no gate.
    SquaredRelu,
}

impl Activation {
    /// `project` gives the product with the matrix `gate` or `up`.
    pub fn apply<'g>(self, project: impl Fn(&str) -> Value<'g>) -> Value<'g> {
        match self {
            Self::Silu => silu(project("gate")) * project("up"),
            Self::ClampedSilu(limit) => {
                silu(project("gate").at_most(limit)) * project("up").at_most(limit).at_least(-limit)
            }
            Self::Gelu => gelu(project("gate")) * project("up"),
            Self::SquaredRelu => {
                let up = project("up").at_least(0.0);
                up * up
            }
        }
    }

    /// A feed-forward network with `hidden` units.
    pub fn mlp<'g>(self, s: Scope<'g>, x: Value<'g>, hidden: usize) -> Value<'g> {
        self.network(s, "", x, hidden)
    }

    /// The network that every token passes through beside its own experts.
    pub fn shared_expert<'g>(self, s: Scope<'g>, x: Value<'g>, hidden: usize) -> Value<'g> {
        self.network(s, "_shexp", x, hidden)
    }

    /// `suffix` ends the names of its weights.
    fn network<'g>(self, s: Scope<'g>, suffix: &str, x: Value<'g>, hidden: usize) -> Value<'g> {
        let units = self.apply(|part| s.linear(&format!("ffn_{part}{suffix}"), x, hidden));
        s.linear(&format!("ffn_down{suffix}"), units, x.shape().last())
    }
}

/// The SwiGLU feed-forward network, with `hidden` units.
pub fn gated_mlp<'g>(s: Scope<'g>, x: Value<'g>, hidden: usize) -> Value<'g> {
    Activation::Silu.mlp(s, x, hidden)
}
