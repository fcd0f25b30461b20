//! A mixture of experts: the choice of a few feed-forward networks for each token, and their weighted sum.

use tensorweld_graph::{Reduction, Scope, Value};

use crate::{expert_linear, silu, top_k};

/// Each token's experts.
#[derive(Clone, Copy)]
pub struct Route<'g> {
    /// Their indices, best first.
    pub chosen: Value<'g>,
    /// What each one's output is multiplied by.
    pub weights: Value<'g>,
    experts: usize,
}

impl<'g> Route<'g> {
    /// The `k` experts with the highest `scores + bias`. Their weights are the scores alone.
    pub fn top(scores: Value<'g>, bias: Option<Value<'g>>, k: usize) -> Self {
        let chosen = top_k(bias.map_or(scores, |bias| scores + bias), k);
        Self { chosen, weights: scores.gather(chosen), experts: scores.shape().width() }
    }

    /// The same experts, with weights that add up to one.
    pub fn normalised(self) -> Self {
        Self { weights: self.weights / (self.weights.sum() + 1e-20), ..self }
    }

    /// The same experts, with their weights multiplied.
    pub fn scaled(self, scale: f32) -> Self {
        Self { weights: self.weights * scale, ..self }
    }

    /// The chosen experts' `name.weight · x`, as `[slots, outputs]`.
    pub fn linear(self, s: Scope<'g>, name: &str, x: Value<'g>, outputs: usize) -> Value<'g> {
        expert_linear(x, s.weight(name).expect_shape(&[self.experts, outputs, x.shape().last()]), self.chosen)
    }

    /// The weighted sum of `[slots, width]`, in slot order.
    pub fn mix(self, outputs: Value<'g>) -> Value<'g> {
        (outputs * self.weights.reshape(&[self.weights.shape().width(), 1])).reduce(Reduction::Sum, 0).flatten()
    }
}

/// The mixture of SwiGLU networks with `hidden` units each. Some files stack each expert's gate and up matrices.
pub fn gated_experts<'g>(s: Scope<'g>, x: Value<'g>, route: Route<'g>, hidden: usize) -> Value<'g> {
    let [gate, up] = if s.has("ffn_gate_up_exps.weight") {
        route.linear(s, "ffn_gate_up_exps", x, 2 * hidden).split([hidden; 2])
    } else {
        ["ffn_gate_exps", "ffn_up_exps"].map(|name| route.linear(s, name, x, hidden))
    };
    route.mix(route.linear(s, "ffn_down_exps", silu(gate) * up, x.shape().last()))
}

/// The SwiGLU network that every token passes through beside its own experts.
pub fn shared_expert<'g>(s: Scope<'g>, x: Value<'g>, hidden: usize) -> Value<'g> {
    crate::layers::swiglu(s, "_shexp", x, hidden)
}
