//! The dense feed-forward network (MLP) of a layer.

use tensorweld_graph::{Scope, Value};
use tensorweld_ops::{Activation, Layers};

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

/// An MLP with the weights `ffn_up` and `ffn_down`, and `ffn_gate` if the activation has a gate.
pub fn mlp<'g>(s: Scope<'g>, x: Value<'g>, intermediate_size: usize, activation: Activation) -> Value<'g> {
    let project = |name| s.linear(name, x, intermediate_size);
    let activated = activation.apply(|| project("ffn_gate"), || project("ffn_up"));
    s.linear("ffn_down", activated, x.shape().last())
}
