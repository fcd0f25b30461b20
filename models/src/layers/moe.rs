//! A whole mixture-of-experts (MoE) layer, with the settings by which families differ.

use tensorweld_graph::{Scope, Value, bail};
use tensorweld_ops::{Activation, Routing, look_up, softmax, top_k};

use super::expert_groups::{ExpertGroups, GroupRank};
use super::experts::{routed_experts, router_logits, shared_expert};
use crate::{Key, Result, Source};

/// What is added to the sum of a token's routing weights before they are divided by it, in most families.
const NORM_TOPK_EPS: f32 = 1e-20;

/// How a router turns its logits into scores: transformers' `scoring_func`, and GGUF's `expert_gating_func`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scoring {
    /// The softmax over all experts.
    Softmax,
    /// The sigmoid of each logit.
    Sigmoid,
    /// The square root of the softplus of each logit.
    SqrtSoftplus,
}

impl Scoring {
    /// `default` is for a `config.json` that names no function. A GGUF file that names none means the sigmoid.
    fn read(source: &Source<'_>, default: Self) -> Result<Self> {
        if source.is_gguf() {
            return match source.get::<u32>(("expert_gating_func", &[]))? {
                Some(1) => Ok(Self::Softmax),
                None | Some(0 | 2) => Ok(Self::Sigmoid),
                Some(4) => Ok(Self::SqrtSoftplus),
                Some(other) => bail!("expert_gating_func is {other}; expected 1, 2 or 4"),
            };
        }
        match source.get::<&str>(("", &["scoring_func"]))? {
            None => Ok(default),
            Some("softmax") => Ok(Self::Softmax),
            Some("sigmoid") => Ok(Self::Sigmoid),
            Some("sqrtsoftplus") => Ok(Self::SqrtSoftplus),
            Some(other) => bail!("scoring_func is {other:?}; expected softmax, sigmoid or sqrtsoftplus"),
        }
    }

    fn apply(self, logits: Value<'_>) -> Value<'_> {
        match self {
            Self::Softmax => softmax(logits),
            Self::Sigmoid => logits.sigmoid(),
            Self::SqrtSoftplus => logits.softplus().sqrt(),
        }
    }
}

/// A mixture of experts: top-k routing, optionally within groups and with a bias that affects only the choice, scaled
/// routing weights, and shared experts.
pub struct Moe {
    n_routed_experts: usize,
    num_experts_per_tok: usize,
    moe_intermediate_size: usize,
    /// The size of all shared experts together, which is zero if there are none.
    shared_intermediate_size: usize,
    scoring_func: Scoring,
    groups: Option<ExpertGroups>,
    /// What is added to the sum by which the routing weights are divided, if they are.
    norm_topk_eps: Option<f32>,
    routed_scaling_factor: f32,
    /// The number of leading layers that choose experts by the token's id alone.
    num_hash_layers: usize,
    /// The routed experts' activation in each layer, and then in the MTP head.
    routed_activations: Vec<Activation>,
    /// The activation of the shared experts or the dense MLP in each layer, and then in the MTP head.
    dense_activations: Vec<Activation>,
}

impl Moe {
    /// The plainest layer: `scoring` and top-k, with routing weights that add up to one, and no shared expert. It reads
    /// only the numbers of experts.
    pub fn plain(
        source: &Source<'_>,
        intermediate_size: usize,
        activation: Activation,
        scoring: Scoring,
    ) -> Result<Self> {
        let activations = vec![activation; source.layers()? + 1];
        Ok(Self {
            n_routed_experts: source
                .size(("expert_count", &["num_local_experts", "num_experts", "n_routed_experts"]))?,
            num_experts_per_tok: source.size(("expert_used_count", &["num_experts_per_tok"]))?,
            moe_intermediate_size: intermediate_size,
            shared_intermediate_size: 0,
            scoring_func: scoring,
            groups: None,
            norm_topk_eps: Some(NORM_TOPK_EPS),
            routed_scaling_factor: 1.0,
            num_hash_layers: 0,
            routed_activations: activations.clone(),
            dense_activations: activations,
        })
    }

    /// Reads the settings of DeepSeek's design. A `swiglu_limit` in the file replaces `activation` with [`Activation::ClampedSilu`], and
    /// `default_scoring` is for a `config.json` that has no `scoring_func`.
    pub fn read(source: &Source<'_>, activation: Activation, default_scoring: Scoring) -> Result<Self> {
        let moe_intermediate_size = source.size(("expert_feed_forward_length", &["moe_intermediate_size"]))?;
        let routed_limits = source.per_layer::<f32>(("swiglu_clamp_exp", &["swiglu_limit"]))?.unwrap_or_default();
        let dense_limits = source.per_layer(("swiglu_clamp_shexp", &[]))?.unwrap_or_else(|| routed_limits.clone());
        let layers = source.layers()?;
        let activations = |limits: &[f32]| {
            let of_layer = |layer| match limits.get(layer) {
                Some(&limit) if limit > 0.0 => Activation::ClampedSilu(limit),
                _ => activation,
            };
            (0..=layers).map(of_layer).collect()
        };
        let plain = Self::plain(source, moe_intermediate_size, activation, Scoring::read(source, default_scoring)?)?;
        // The two formats have opposite defaults.
        let norm_topk_prob = source.get(("expert_weights_norm", &["norm_topk_prob"]))?.unwrap_or(!source.is_gguf());
        Ok(Self {
            groups: ExpertGroups::read(source, plain.n_routed_experts, plain.num_experts_per_tok)?,
            shared_intermediate_size: read_shared_intermediate_size(source, moe_intermediate_size)?,
            norm_topk_eps: norm_topk_prob.then_some(NORM_TOPK_EPS),
            routed_scaling_factor: read_routed_scaling_factor(source)?,
            num_hash_layers: if source.is_gguf() {
                source.get(("hash_layer_count", &[]))?.unwrap_or(0)
            } else {
                source.leading_layers_with("ffn_gate_tid2eid.weight")?
            },
            routed_activations: activations(&routed_limits),
            dense_activations: activations(&dense_limits),
            ..plain
        })
    }

    /// Replaces the function that turns the router's logits into scores.
    pub fn with_scoring(self, scoring_func: Scoring) -> Self {
        Self { scoring_func, ..self }
    }

    /// Lets a token choose among all experts, whatever groups the file names.
    pub fn without_groups(self) -> Self {
        Self { groups: None, ..self }
    }

    /// Leaves the chosen experts' scores as they are, and does not divide them by their sum.
    pub fn without_normalising(self) -> Self {
        Self { norm_topk_eps: None, ..self }
    }

    /// Divides the chosen experts' scores by their sum plus `eps`.
    pub fn normalising_with_eps(self, eps: f32) -> Self {
        Self { norm_topk_eps: Some(eps), ..self }
    }

    /// Multiplies the routing weights by `routed_scaling_factor`.
    pub fn with_scaling_factor(self, routed_scaling_factor: f32) -> Self {
        Self { routed_scaling_factor, ..self }
    }

    /// Adds a shared expert of this size, or none if that is zero.
    pub fn with_shared_expert(self, shared_intermediate_size: usize) -> Self {
        Self { shared_intermediate_size, ..self }
    }

    /// The activation of a layer's shared experts or, in a layer without experts, of its dense MLP.
    pub fn dense_activation(&self, layer: usize) -> Activation {
        self.dense_activations[layer]
    }

    /// The output of the routed and the shared experts of a layer, added to `residual` if there is one.
    ///
    /// The residual is added before the shared experts are, which fixes the order of the sum.
    pub fn apply<'g>(&self, s: Scope<'g>, layer: usize, x: Value<'g>, residual: Option<Value<'g>>) -> Value<'g> {
        let routing = self.route(s, layer, x);
        let routed = routed_experts(s, routing, x, self.moe_intermediate_size, self.routed_activations[layer]);
        let sum = residual.map_or(routed, |residual| residual + routed);
        match self.shared_intermediate_size {
            0 => sum,
            size => sum + shared_expert(s, x, size, self.dense_activation(layer)),
        }
    }

    fn route<'g>(&self, s: Scope<'g>, layer: usize, x: Value<'g>) -> Routing<'g> {
        let logits = router_logits(s, x, self.n_routed_experts);
        let mut routing = if layer < self.num_hash_layers {
            let table = s.weight("ffn_gate_tid2eid");
            let table = table.expect_shape(&[table.shape().axes()[0], self.num_experts_per_tok]);
            Routing::given(self.scoring_func.apply(logits), look_up(s.token_ids(), table))
        } else {
            let has_bias = s.has("exp_probs_b.bias");
            let bias = has_bias.then(|| s.tensor("exp_probs_b.bias").expect_shape(&[self.n_routed_experts]));
            let scores = self.scoring_func.apply(logits);
            let mut for_choice = bias.map_or(scores, |bias| scores + bias);
            if let Some(groups) = self.groups {
                let rank = if self.scoring_func == Scoring::Softmax { GroupRank::Best } else { GroupRank::BestTwo };
                for_choice = groups.limit(for_choice, rank);
            }
            Routing::given(scores, top_k(for_choice, self.num_experts_per_tok))
        };
        if let Some(eps) = self.norm_topk_eps {
            routing = routing.normalised_with_eps(eps);
        }
        if self.routed_scaling_factor == 1.0 { routing } else { routing.scaled(self.routed_scaling_factor) }
    }
}

/// The size of all shared experts together, which a file gives directly or as a number of experts.
fn read_shared_intermediate_size(source: &Source<'_>, moe_intermediate_size: usize) -> Result<usize> {
    let n_shared_experts: u32 = source.get(("expert_shared_count", &["n_shared_experts"]))?.unwrap_or(0);
    let key: Key<'_> = ("expert_shared_feed_forward_length", &["moe_shared_expert_intermediate_size"]);
    match source.get::<usize>(key)? {
        Some(1..) => source.size(key),
        _ => Ok(n_shared_experts as usize * moe_intermediate_size),
    }
}

fn read_routed_scaling_factor(source: &Source<'_>) -> Result<f32> {
    let key: Key<'_> = ("expert_weights_scale", &["routed_scaling_factor"]);
    if source.is_gguf() {
        // To llama.cpp, zero means no scaling.
        return Ok(source.get(key)?.filter(|&scale| scale != 0.0).unwrap_or(1.0));
    }
    source.positive(key, None)
}
