//! Normalisation of the last axis. A norm with a weight names its nodes after that weight.

use tensorweld_graph::Value;

/// RMSNorm: scales the last axis to a root mean square of one, and then multiplies it by `gain`.
pub fn rms_norm<'g>(x: Value<'g>, gain: Value<'g>, eps: f32) -> Value<'g> {
    divide_by_rms(x.within(gain.scope()), eps) * gain.operand_of("rms_norm", &[x.shape().last()])
}

/// RMSNorm without a weight: scales the last axis to a root mean square of one.
pub fn unit_rms(x: Value<'_>, eps: f32) -> Value<'_> {
    x.scoped("rms_norm", |x| divide_by_rms(x, eps))
}

/// RMSNorm of each group of `x`, which is `[groups, size]`. `gain` has a value for every element of every group.
pub fn group_rms_norm<'g>(x: Value<'g>, gain: Value<'g>, eps: f32) -> Value<'g> {
    divide_by_rms(x.within(gain.scope()), eps) * gain.reshape(x.shape().axes())
}

/// LayerNorm: centres the last axis and scales it to a variance of one, then multiplies it by `gain` and adds `bias`.
pub fn layer_norm<'g>(x: Value<'g>, gain: Value<'g>, bias: Value<'g>, eps: f32) -> Value<'g> {
    let x = x.within(gain.scope());
    rms_norm(x - x.mean(), gain, eps) + bias.within(gain.scope()).operand_of("layer_norm", &[x.shape().last()])
}

/// Scales the last axis to a Euclidean length of one: `x / √(Σx² + eps)`.
pub fn l2_norm(x: Value<'_>, eps: f32) -> Value<'_> {
    x.scoped("l2_norm", |x| x * ((x * x).sum() + eps).rsqrt())
}

fn divide_by_rms(x: Value<'_>, eps: f32) -> Value<'_> {
    x * ((x * x).mean() + eps).rsqrt()
}
