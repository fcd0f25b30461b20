//! The dense feed-forward network (MLP) of a layer.

use tensorweld_graph::{Scope, Value};
use tensorweld_ops::{Activation, Layers, stacked_linears};

use crate::{Result, Source};

/// Reads the `intermediate_size` of a family that has no experts, and refuses a GGUF file that has some.
pub fn read_intermediate_size(source: &Source<'_>) -> Result<usize> {
    source.require_if_present(("expert_count", &[]), 0usize)?;
    source.size(("feed_forward_length", &["intermediate_size"]))
}

/// The SwiGLU MLP: [`mlp`] with [`Activation::Silu`].
pub fn gated_mlp<'g>(s: Scope<'g>, x: Value<'g>, intermediate_size: usize) -> Value<'g> {
    mlp(s, x, intermediate_size, Activation::Silu)
}

/// An MLP with the weights `ffn_up` and `ffn_down`, and `ffn_gate` if the activation has a gate. A file without
/// `ffn_gate` may have the gate's rows at the front of `ffn_up`.
pub fn mlp<'g>(s: Scope<'g>, x: Value<'g>, intermediate_size: usize, activation: Activation) -> Value<'g> {
    named_mlp(s, ["ffn_gate", "ffn_up", "ffn_down"], x, intermediate_size, activation)
}

/// An [`mlp`] whose gate, up and down projections have these names.
pub(super) fn named_mlp<'g>(
    s: Scope<'g>,
    [gate, up, down]: [&str; 3],
    x: Value<'g>,
    intermediate_size: usize,
    activation: Activation,
) -> Value<'g> {
    let is_fused = !s.has(&format!("{gate}.weight")) && s.weight(up).shape().axes()[0] >= 2 * intermediate_size;
    let activated = if is_fused && activation != Activation::SquaredRelu {
        let [gate, up] = stacked_linears(s, up, [(gate, intermediate_size), (up, intermediate_size)], x);
        activation.apply(|| gate, || up)
    } else {
        let project = |name| s.linear(name, x, intermediate_size);
        activation.apply(|| project(gate), || project(up))
    };
    s.linear(down, activated, x.shape().last())
}
