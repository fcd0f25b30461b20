//! The feed-forward networks of a decoder whose layers are dense, mixtures of experts, or some of each.

use tensorweld_extend::{
    Activation, BuildResult, Key, Moe, Scope, Scoring, Source, Value, mlp, read_intermediate_size,
};

pub(crate) const INTERMEDIATE_SIZE: Key<'static> = ("feed_forward_length", &["intermediate_size"]);
pub(crate) const MOE_INTERMEDIATE_SIZE: Key<'static> = ("expert_feed_forward_length", &["moe_intermediate_size"]);

/// The networks of all layers. A layer is a mixture of experts if it has a router, since the settings that say so have
/// had many spellings.
pub(crate) struct FeedForward {
    /// The size of a dense layer's MLP.
    pub intermediate_size: usize,
    pub moe: Option<Moe>,
}

impl FeedForward {
    /// The output of a layer's network, added to `residual` if there is one.
    pub fn apply<'g>(&self, s: Scope<'g>, layer: usize, x: Value<'g>, residual: Option<Value<'g>>) -> Value<'g> {
        let activation = match &self.moe {
            Some(moe) if s.has("ffn_gate_inp.weight") => return moe.apply(s, layer, x, residual),
            Some(moe) => moe.dense_activation(layer),
            None => Activation::Silu,
        };
        let y = mlp(s, x, self.intermediate_size, activation);
        residual.map_or(y, |residual| residual + y)
    }

    /// A SwiGLU MLP in every layer.
    pub fn dense(source: &Source<'_>) -> BuildResult<Self> {
        Ok(Self { intermediate_size: read_intermediate_size(source)?, moe: None })
    }

    /// `moe` in every layer that has a router.
    pub fn sparse(source: &Source<'_>, moe: Moe) -> BuildResult<Self> {
        Ok(Self { intermediate_size: source.size(INTERMEDIATE_SIZE)?, moe: Some(moe) })
    }

    /// DeepSeek-V3's design: a few dense layers, and then sigmoid routing with a bias, and shared experts.
    pub fn read_deepseek(source: &Source<'_>) -> BuildResult<Self> {
        Self::sparse(source, Moe::read(source, Activation::Silu, Scoring::Sigmoid)?)
    }
}
