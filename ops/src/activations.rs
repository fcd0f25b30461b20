//! Activation functions, built from row primitives.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use tensorweld_graph::Value;

/// The softmax of the last axis.
pub fn softmax(x: Value<'_>) -> Value<'_> {
    let weights = (x - x.max()).exp();
    weights / weights.sum()
}

/// SiLU, also called swish: `x · sigmoid(x)`.
pub fn silu(x: Value<'_>) -> Value<'_> {
    x * x.sigmoid()
}

/// The hyperbolic tangent.
pub fn tanh(x: Value<'_>) -> Value<'_> {
    (x * 2.0).sigmoid() * 2.0 - 1.0
}

/// Soft-capping, `cap · tanh(x / cap)`, which keeps every element within `cap` of zero.
pub fn softcap(x: Value<'_>, cap: f32) -> Value<'_> {
    x.scoped("softcap", |x| tanh(x / cap) * cap)
}

/// GELU in its tanh approximation, which transformers calls `gelu_pytorch_tanh`.
pub fn gelu(x: Value<'_>) -> Value<'_> {
    let slope = 2.0 * FRAC_2_PI.sqrt();
    x * (x * (x * x * (0.044715 * slope) + slope)).sigmoid()
}

/// GELU as it is defined with the error function, to within `2e-7 · |x|`.
pub fn exact_gelu(x: Value<'_>) -> Value<'_> {
    // The error function is formula 7.1.26 of Abramowitz and Stegun, evaluated by Horner's rule.
    let magnitude = x.maximum(-x);
    let t = x.scope().constant(&[1.0]) / (magnitude * (0.327_591_1 * FRAC_1_SQRT_2) + 1.0);
    let coefficients = [-1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6];
    let polynomial = coefficients.into_iter().fold(t * 1.061_405_4, |sum, coefficient| (sum + coefficient) * t);
    x.at_least(0.0) - magnitude * polynomial * (x * x * -0.5).exp() * 0.5
}

/// What an MLP computes from its gate and up projections, before its down projection.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// SwiGLU: `silu(gate) · up`.
    Silu,
    /// SwiGLU with a limit: `silu(min(gate, limit)) · clamp(up, −limit, limit)`.
    ClampedSilu(f32),
    /// gpt-oss's SwiGLU: `g · sigmoid(alpha · g) · (u + 1)`, with `g = min(gate, limit)` and `u = clamp(up, −limit,
    /// limit)`.
    SwigluOai {
        /// The slope inside the sigmoid: transformers' `swiglu_alpha`.
        alpha: f32,
        /// The bound of both projections: transformers' `swiglu_limit`.
        limit: f32,
    },
    /// GeGLU, with the tanh approximation: `gelu(gate) · up`.
    Gelu,
    /// `max(0, up)²`, for an MLP that has no gate projection.
    SquaredRelu,
}

impl Activation {
    /// Applies the activation. `gate` and `up` build the two projections, and `gate` is not called if there is no gate.
    pub fn apply<'g>(self, gate: impl FnOnce() -> Value<'g>, up: impl FnOnce() -> Value<'g>) -> Value<'g> {
        match self {
            Self::Silu => silu(gate()) * up(),
            Self::ClampedSilu(limit) => silu(gate().at_most(limit)) * up().at_most(limit).at_least(-limit),
            Self::SwigluOai { alpha, limit } => {
                let gate = gate().at_most(limit);
                gate * (gate * alpha).sigmoid() * (up().at_most(limit).at_least(-limit) + 1.0)
            }
            Self::Gelu => gelu(gate()) * up(),
            Self::SquaredRelu => {
                let rectified = up().at_least(0.0);
                rectified * rectified
            }
        }
    }
}
