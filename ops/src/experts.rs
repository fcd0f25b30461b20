//! A mixture of experts: the choice of a few feed-forward networks for each token, and their weighted sum.

use tensorweld_graph::{Reduction, Scope, Value};

use crate::stored::Stored;
use crate::{Activation, top_k};

/// Each token's experts.
#[derive(Clone, Copy)]
pub struct Routing<'g> {
    /// Their indices, best first.
    pub chosen: Value<'g>,
    /// What each one's output is multiplied by.
    pub weights: Value<'g>,
    experts: usize,
}

impl<'g> Routing<'g> {
    /// The `k` experts with the highest `scores + bias`. Their weights are the scores alone.
    pub fn top(scores: Value<'g>, bias: Option<Value<'g>>, k: usize) -> Self {
        Self::given(scores, top_k(bias.map_or(scores, |bias| scores + bias), k))
    }

    /// These experts, weighted by their scores.
    pub fn given(scores: Value<'g>, chosen: Value<'g>) -> Self {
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

    /// The same experts, with each weight multiplied by its expert's own scale.
    pub fn scaled_each(self, scales: Value<'g>) -> Self {
        Self { weights: self.weights * scales.expect_shape(&[self.experts]).gather(self.chosen), ..self }
    }

    /// The mixture of networks with `hidden` units each. Some files stack each expert's gate and up matrices.
    pub fn apply(self, s: Scope<'g>, x: Value<'g>, hidden: usize, activation: Activation) -> Value<'g> {
        let stacked = s.has("ffn_gate_up_exps.weight");
        let stacked = stacked.then(|| self.linear(s, "ffn_gate_up_exps", x, 2 * hidden).split([hidden; 2]));
        let units = activation.apply(|part| match stacked {
            Some(both) => both[usize::from(part == "up")],
            None => self.linear(s, &format!("ffn_{part}_exps"), x, hidden),
        });
        self.mix(self.linear(s, "ffn_down_exps", units, x.shape().last()))
    }

    /// The chosen experts' `name.weight · x`, as `[slots, outputs]`.
    fn linear(self, s: Scope<'g>, name: &str, x: Value<'g>, outputs: usize) -> Value<'g> {
        Stored { weight: s.weight(name), experts: Some((self.experts, self.chosen)) }.apply(x, outputs)
    }

    /// The weighted sum of `[slots, width]`, in slot order.
    fn mix(self, outputs: Value<'g>) -> Value<'g> {
        (outputs * self.weights.reshape(&[self.weights.shape().width(), 1])).reduce(Reduction::Sum, 0).flatten()
    }
}
