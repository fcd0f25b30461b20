//! The routing of a mixture of experts (MoE): which experts each token uses, and the weighted sum of their outputs.

use tensorweld_graph::{Scope, Value};

use crate::linear_layer::{ExpertChoice, LinearLayer};
use crate::top_k;

/// The `k` experts that each token is routed to, and their weights.
#[derive(Clone, Copy)]
pub struct Routing<'g> {
    /// `[k]`: the experts' indices, best first.
    pub chosen: Value<'g>,
    /// `[k]`: what each chosen expert's output is multiplied by.
    pub weights: Value<'g>,
    /// The number of experts that there are to choose from.
    num_experts: usize,
}

impl<'g> Routing<'g> {
    /// Top-k routing: chooses the `k` experts with the highest `scores + bias`. Their weights are the scores alone.
    pub fn top(scores: Value<'g>, bias: Option<Value<'g>>, k: usize) -> Self {
        Self::given(scores, top_k(bias.map_or(scores, |bias| scores + bias), k))
    }

    /// Routes to the experts whose indices are `chosen`, weighted by their `scores`.
    pub fn given(scores: Value<'g>, chosen: Value<'g>) -> Self {
        Self { chosen, weights: scores.gather(chosen), num_experts: scores.shape().width() }
    }

    /// Rescales each token's weights so that they add up to one, as transformers' `norm_topk_prob` does.
    pub fn normalised(self) -> Self {
        self.normalised_with_eps(1e-20)
    }

    /// Divides each token's weights by their sum plus `eps`.
    pub fn normalised_with_eps(self, eps: f32) -> Self {
        Self { weights: self.weights / (self.weights.sum() + eps), ..self }
    }

    /// Multiplies every weight by `scale`, as transformers' `routed_scaling_factor` does.
    pub fn scaled(self, scale: f32) -> Self {
        Self { weights: self.weights * scale, ..self }
    }

    /// Multiplies each weight by its expert's entry in `scales`, which is `[num_experts]`.
    pub fn scaled_each(self, scales: Value<'g>) -> Self {
        Self { weights: self.weights * scales.expect_shape(&[self.num_experts]).gather(self.chosen), ..self }
    }

    /// `[k, outputs]`: the linear layer `name` of each chosen expert, as [`Layers::linear`](crate::Layers::linear)
    /// computes it.
    ///
    /// `name.weight` is `[num_experts, outputs, inputs]`. `x` is `[inputs]` for all chosen experts, or `[k, inputs]`.
    pub fn linear(self, s: Scope<'g>, name: &str, x: Value<'g>, outputs: usize) -> Value<'g> {
        let experts = ExpertChoice { num_experts: self.num_experts, chosen: self.chosen };
        LinearLayer { weight: s.weight(name), experts: Some(experts) }.apply(x, outputs)
    }

    /// The weighted sum of the chosen experts' `[k, hidden_size]` outputs, added in the order in which they were
    /// chosen.
    pub fn combine(self, outputs: Value<'g>) -> Value<'g> {
        let weights = self.weights.reshape(&[self.weights.shape().width(), 1]);
        outputs.scoped("combine", |outputs| (outputs * weights).sum_axis(0).flatten())
    }
}
