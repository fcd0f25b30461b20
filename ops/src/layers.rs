//! Small composite ops, and layers that take their weights from a scope.

use tensorweld_graph::{Scope, Value};

use crate::linear;

/// Scales the last axis to unit root mean square, then by `gain`.
pub fn rms_norm<'g>(x: Value<'g>, gain: Value<'g>, eps: f32) -> Value<'g> {
    let x = x.within(gain.scope());
    x * ((x * x).mean() + eps).rsqrt() * gain.operand_of("rms_norm", &[x.shape().last()])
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

/// The SwiGLU feed-forward network, with `hidden` units.
pub fn gated_mlp<'g>(s: Scope<'g>, x: Value<'g>, hidden: usize) -> Value<'g> {
    swiglu(s, "", x, hidden)
}

/// `suffix` ends the names of its weights.
pub(crate) fn swiglu<'g>(s: Scope<'g>, suffix: &str, x: Value<'g>, hidden: usize) -> Value<'g> {
    let [gate, up, down] = ["gate", "up", "down"].map(|part| format!("ffn_{part}{suffix}"));
    s.linear(&down, silu(s.linear(&gate, x, hidden)) * s.linear(&up, x, hidden), x.shape().last())
}

/// Layers whose weights a [`Scope`] finds by name.
pub trait Layers<'g> {
    /// `name.weight · x`, which must give `outputs` values, plus `name.bias` if the file has one.
    fn linear(self, name: &str, x: Value<'g>, outputs: usize) -> Value<'g>;
}

impl<'g> Layers<'g> for Scope<'g> {
    fn linear(self, name: &str, x: Value<'g>, outputs: usize) -> Value<'g> {
        let weight = self.weight(name).operand_of("linear", &[outputs, x.shape().last()]);
        let (layer, product) = (weight.scope(), linear(x, weight));
        if layer.has("bias") { product + layer.tensor("bias").operand_of("linear", &[outputs]) } else { product }
    }
}
