//! The mixture of experts that DeepSeek introduced: a biased choice, scaled weights, and experts that all tokens share.

use tensorweld_graph::{Error, Input, Scope, Value, ensure};
use tensorweld_ops::{Activation, Layers, Routing, look_up, softmax};

use crate::{Result, Source};

pub(crate) struct Mixture {
    count: usize,
    used: usize,
    width: usize,
    /// Of all shared experts together. It may be zero.
    shared_width: usize,
    scoring: for<'g> fn(Value<'g>) -> Value<'g>,
    normalises_weights: bool,
    weight_scale: f32,
    /// How many leading layers choose by the token's id alone.
    table_layers: usize,
    /// For each block: that of the routed experts, and that of the other networks.
    activations: Vec<[Activation; 2]>,
}

impl Mixture {
    /// The file's clamps, if it has any, make the activation a clamped SiLU.
    pub fn read(source: &Source<'_>, activation: Activation) -> Result<Self> {
        let size = |key: &str| source.size((key, &[]));
        refuse_groups(source)?;
        let (width, shared) = (size("expert_feed_forward_length")?, source.get::<u32>(("expert_shared_count", &[]))?);
        let routed = source.per_block::<f32>("swiglu_clamp_exp")?;
        let others = source.per_block("swiglu_clamp_shexp")?.or(routed.clone());
        let clamped = |limits: &Option<Vec<f32>>, block: usize| match limits.as_ref().and_then(|all| all.get(block)) {
            Some(&limit) if limit > 0.0 => Activation::ClampedSilu(limit),
            _ => activation,
        };
        Ok(Self {
            count: size("expert_count")?,
            used: size("expert_used_count")?,
            width,
            shared_width: match source.get::<usize>(("expert_shared_feed_forward_length", &[]))? {
                Some(1..) => size("expert_shared_feed_forward_length")?,
                _ => shared.unwrap_or(0) as usize * width,
            },
            scoring: match source.get(("expert_gating_func", &[]))? {
                Some(1u32) => softmax,
                None | Some(0 | 2) => |logits| logits.sigmoid(),
                Some(4) => |logits| logits.softplus().sqrt(),
                Some(other) => return Err(Error(format!("expert_gating_func is {other}; expected 1, 2 or 4")).into()),
            },
            normalises_weights: source.get(("expert_weights_norm", &[]))?.unwrap_or(false),
            weight_scale: source.get(("expert_weights_scale", &[]))?.filter(|&scale| scale != 0.0).unwrap_or(1.0),
            table_layers: source.get(("hash_layer_count", &[]))?.unwrap_or(0),
            activations: (0..=source.layers()?).map(|at| [clamped(&routed, at), clamped(&others, at)]).collect(),
        })
    }

    /// The activation of a layer's dense or shared network.
    pub fn activation(&self, layer: usize) -> Activation {
        self.activations[layer][1]
    }

    /// The routed and the shared experts' results, added to `residual` if there is one.
    pub fn apply<'g>(&self, s: Scope<'g>, layer: usize, x: Value<'g>, residual: Option<Value<'g>>) -> Value<'g> {
        let routed = self.route(s, layer, x).apply(s, x, self.width, self.activations[layer][0]);
        let sum = residual.map_or(routed, |residual| residual + routed);
        if self.shared_width > 0 { sum + self.activation(layer).shared_expert(s, x, self.shared_width) } else { sum }
    }

    fn route<'g>(&self, s: Scope<'g>, layer: usize, x: Value<'g>) -> Routing<'g> {
        let logits = s.linear("ffn_gate_inp", x, self.count);
        let route = if layer < self.table_layers {
            let table = s.weight("ffn_gate_tid2eid");
            let table = table.expect_shape(&[table.shape().axes()[0], self.used]);
            Routing::given((self.scoring)(logits), look_up(s.input(Input::Tokens), table))
        } else {
            let bias = s.has("exp_probs_b.bias").then(|| s.tensor("exp_probs_b.bias").expect_shape(&[self.count]));
            Routing::top((self.scoring)(logits), bias, self.used)
        };
        if self.normalises_weights { route.normalised() } else { route }.scaled(self.weight_scale)
    }
}

/// Refuses a file whose experts are chosen by groups.
pub(crate) fn refuse_groups(source: &Source<'_>) -> Result<()> {
    let key = ("expert_group_count", &[][..]);
    let groups = source.get(key)?.unwrap_or(1usize);
    ensure!(groups <= 1, "{} is {groups}; routing by groups of experts is not supported", source.spelling(key));
    Ok(())
}
