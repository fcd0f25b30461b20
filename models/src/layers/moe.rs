//! Mixtures of experts (MoE): the router, the routed experts and the shared expert, and DeepSeek's way of joining them.

use tensorweld_graph::{Scope, Value, bail, ensure};
use tensorweld_ops::{Activation, Layers, Routing, look_up, softmax};

use crate::{Key, NameTable, Result, Source};

/// The usual safetensors names of a router and its experts. The routed experts may be stacked as transformers or MLX
/// stacks them, or stored one by one.
pub const EXPERT_NAMES: NameTable = &[
    ("ffn_gate_inp", "mlp.gate"),
    ("exp_probs_b.bias", "mlp.gate.e_score_correction_bias"),
    ("ffn_gate_up_exps.weight", "mlp.experts.gate_up_proj"),
    ("ffn_down_exps.weight", "mlp.experts.down_proj"),
    ("ffn_gate_exps", "mlp.switch_mlp.gate_proj"),
    ("ffn_up_exps", "mlp.switch_mlp.up_proj"),
    ("ffn_down_exps", "mlp.switch_mlp.down_proj"),
    ("ffn_gate_exps", "mlp.experts.gate_proj"),
    ("ffn_up_exps", "mlp.experts.up_proj"),
    ("ffn_down_exps", "mlp.experts.down_proj"),
    ("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
    ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
];

/// `[num_experts]`: the router's logits, from the weight `ffn_gate_inp`. What is computed from them is named under
/// `router`.
pub fn router_logits<'g>(s: Scope<'g>, x: Value<'g>, num_experts: usize) -> Value<'g> {
    s.linear("ffn_gate_inp", x, num_experts).within(s.child("router"))
}

/// The weighted sum of the MLPs of the experts that `routing` chose.
///
/// The weights are `ffn_down_exps`, and either `ffn_gate_exps` and `ffn_up_exps` or the fused `ffn_gate_up_exps`.
pub fn routed_experts<'g>(
    s: Scope<'g>,
    routing: Routing<'g>,
    x: Value<'g>,
    intermediate_size: usize,
    activation: Activation,
) -> Value<'g> {
    let activated = if s.has("ffn_gate_up_exps.weight") {
        let [gate, up] = routing.linear(s, "ffn_gate_up_exps", x, 2 * intermediate_size).split([intermediate_size; 2]);
        activation.apply(|| gate, || up)
    } else {
        let project = |name| routing.linear(s, name, x, intermediate_size);
        activation.apply(|| project("ffn_gate_exps"), || project("ffn_up_exps"))
    };
    routing.combine(routing.linear(s, "ffn_down_exps", activated, x.shape().last()))
}

/// The MLP that every token passes through beside its routed experts, with the weights `ffn_gate_shexp`, `ffn_up_shexp`
/// and `ffn_down_shexp`.
pub fn shared_expert<'g>(s: Scope<'g>, x: Value<'g>, intermediate_size: usize, activation: Activation) -> Value<'g> {
    let project = |name| s.linear(name, x, intermediate_size);
    let activated = activation.apply(|| project("ffn_gate_shexp"), || project("ffn_up_shexp"));
    s.linear("ffn_down_shexp", activated, x.shape().last())
}

/// Refuses group-limited routing. `key` is the setting that gives the number of groups of experts.
pub fn refuse_expert_groups(source: &Source<'_>, key: Key<'_>) -> Result<()> {
    let groups: usize = source.get(key)?.unwrap_or(1);
    ensure!(groups <= 1, "{} is {groups}; routing by groups of experts is not supported", source.spelling(key));
    Ok(())
}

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

/// DeepSeek's mixture of experts: top-k routing with a bias that affects only the choice, scaled routing weights, and
/// shared experts.
pub struct Moe {
    n_routed_experts: usize,
    num_experts_per_tok: usize,
    moe_intermediate_size: usize,
    /// The size of all shared experts together, which is zero if there are none.
    shared_intermediate_size: usize,
    scoring_func: Scoring,
    norm_topk_prob: bool,
    routed_scaling_factor: f32,
    /// The number of leading layers that choose experts by the token's id alone.
    num_hash_layers: usize,
    /// The routed experts' activation in each layer, and then in the MTP head.
    routed_activations: Vec<Activation>,
    /// The activation of the shared experts or the dense MLP in each layer, and then in the MTP head.
    dense_activations: Vec<Activation>,
}

impl Moe {
    /// Reads the settings. A `swiglu_limit` in the file replaces `activation` with [`Activation::ClampedSilu`], and
    /// `default_scoring` is for a `config.json` that has no `scoring_func`.
    pub fn read(source: &Source<'_>, activation: Activation, default_scoring: Scoring) -> Result<Self> {
        refuse_expert_groups(source, ("expert_group_count", &["n_group"]))?;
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
        Ok(Self {
            n_routed_experts: source
                .size(("expert_count", &["num_local_experts", "num_experts", "n_routed_experts"]))?,
            num_experts_per_tok: source.size(("expert_used_count", &["num_experts_per_tok"]))?,
            moe_intermediate_size,
            shared_intermediate_size: read_shared_intermediate_size(source, moe_intermediate_size)?,
            scoring_func: Scoring::read(source, default_scoring)?,
            // The two formats have opposite defaults.
            norm_topk_prob: source.get(("expert_weights_norm", &["norm_topk_prob"]))?.unwrap_or(!source.is_gguf()),
            routed_scaling_factor: read_routed_scaling_factor(source)?,
            num_hash_layers: if source.is_gguf() {
                source.get(("hash_layer_count", &[]))?.unwrap_or(0)
            } else {
                source.leading_layers_with("ffn_gate_tid2eid.weight")?
            },
            routed_activations: activations(&routed_limits),
            dense_activations: activations(&dense_limits),
        })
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
            Routing::top(self.scoring_func.apply(logits), bias, self.num_experts_per_tok)
        };
        if self.norm_topk_prob {
            routing = routing.normalised();
        }
        routing.scaled(self.routed_scaling_factor)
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
