//! What decoder-only families have in common: their main sizes, the embedding and the head.

use tensorweld_graph::{Input, Scope, Value, ensure};
use tensorweld_ops::{Layers, embed, linear, rms_norm, stacked_linears};

use crate::{Result, Source, VisionTower};

/// The safetensors names of the tensors that most layers have.
pub const LAYER_NAMES: &[(&str, &str)] = &[
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_output", "self_attn.o_proj"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
];

/// A decoder's main sizes.
pub struct Decoder {
    /// In the trunk.
    pub layers: usize,
    /// Of the residual stream.
    pub width: usize,
    /// Of its norms.
    pub eps: f32,
    /// Whether the head reuses the embedding, where the settings say. Otherwise it does if it has no tensor.
    tied: Option<bool>,
    pub(crate) sees_images: bool,
    is_gguf: bool,
}

impl Decoder {
    /// From the usual keys. A file with another activation than SiLU, with a sliding window, or whose tokens see later
    /// ones is refused.
    pub fn read(source: &Source<'_>) -> Result<Self> {
        source.require_if_present(("", &["use_sliding_window"]), false)?;
        Self::read_with_windows(source)
    }

    /// The same for a family that reads its windows itself.
    pub(crate) fn read_with_windows(source: &Source<'_>) -> Result<Self> {
        require_silu(source, "hidden_act")?;
        source.require_if_present(("attention.causal", &["is_causal"]), true)?;
        Self::read_sizes(source)
    }

    pub(crate) fn read_sizes(source: &Source<'_>) -> Result<Self> {
        Ok(Self {
            sees_images: source.extras.images,
            is_gguf: source.is_gguf(),
            layers: source.layers()?,
            width: source.size(("embedding_length", &["hidden_size"]))?,
            eps: source.positive(
                ("attention.layer_norm_rms_epsilon", &["rms_norm_eps"]),
                source.get(("attention.layer_norm_epsilon", &[]))?,
            )?,
            tied: source.get(("", &["tie_word_embeddings"]))?,
        })
    }

    /// `[tokens, width]`
    pub fn embedding<'g>(&self, s: Scope<'g>) -> Value<'g> {
        let rows = self.look_up(s, "token_embd");
        if !self.sees_images || s.is_drafting() {
            return rows;
        }
        let [vectors, is_given, _] =
            s.input(Input::Vectors(self.width + VisionTower::TRAILER.len())).split([self.width, 1, 3]);
        rows * (-is_given + 1.0) + vectors
    }

    /// Each token's row of the table `name`.
    pub fn look_up<'g>(&self, s: Scope<'g>, name: &str) -> Value<'g> {
        let table = s.weight(name);
        embed(s.input(Input::Tokens), table.operand_of("embed", &[table.shape().axes()[0], self.width]))
    }

    /// The RMS norm of `x` with the gain `name`.
    pub fn norm<'g>(&self, s: Scope<'g>, name: &str, x: Value<'g>) -> Value<'g> {
        rms_norm(x, s.weight(name), self.eps)
    }

    /// The negative rates of a scan's decay. Safetensors hold their logarithms.
    pub(crate) fn decay_rates<'g>(&self, s: Scope<'g>) -> Value<'g> {
        if self.is_gguf { s.tensor("ssm_a") } else { -s.tensor("ssm_a").exp() }
    }

    /// The scope of each layer, in order.
    pub fn blocks<'g>(&self, s: Scope<'g>) -> impl Iterator<Item = Scope<'g>> {
        (0..self.layers).map(move |layer| s.child(&format!("blk.{layer}")))
    }

    /// The logits of normalised rows.
    pub fn head<'g>(&self, s: Scope<'g>, x: Value<'g>) -> Value<'g> {
        let table = s.weight("token_embd");
        if s.has("output.weight") || self.tied == Some(false) {
            s.linear("output", x, table.shape().axes()[0])
        } else {
            linear(x, table.within(s.child("output")))
        }
    }
}

/// Refuses a folder whose `field` names another activation than SiLU, which transformers also calls `swish`.
pub(crate) fn require_silu(source: &Source<'_>, field: &str) -> Result<()> {
    let key = ("", &[field][..]);
    if source.get(key)? == Some("swish") { Ok(()) } else { source.require_if_present(key, "silu") }
}

/// The hidden units of each layer's feed-forward network, in a model without experts.
pub(crate) fn dense_width(source: &Source<'_>) -> Result<usize> {
    source.require_if_present(("expert_count", &[]), 0usize)?;
    source.size(("feed_forward_length", &["intermediate_size"]))
}

/// Projections of `x`, which some files stack in the one matrix `fused`.
pub(crate) fn project<'g, const N: usize>(
    s: Scope<'g>,
    fused: &str,
    parts: [(&str, usize); N],
    x: Value<'g>,
) -> [Value<'g>; N] {
    if s.has(&format!("{fused}.weight")) {
        stacked_linears(s, fused, parts, x)
    } else {
        parts.map(|(name, outputs)| s.linear(name, x, outputs))
    }
}

/// The heads of grouped-query attention.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Heads {
    /// Query heads.
    pub queries: usize,
    /// Key and value heads.
    pub keys: usize,
    /// Of each.
    pub width: usize,
}

impl Heads {
    /// From the usual keys.
    pub fn read(source: &Source<'_>, decoder: &Decoder) -> Result<Self> {
        let queries = source.size(("attention.head_count", &["num_attention_heads"]))?;
        let keys = source.size_or(("attention.head_count_kv", &["num_key_value_heads"]), queries)?;
        ensure!(queries.is_multiple_of(keys), "{queries} attention heads cannot share {keys} key heads evenly");
        let width = source.size_or(("attention.key_length", &["head_dim"]), decoder.width / queries)?;
        source.require_if_present(("attention.value_length", &[]), width)?;
        Ok(Self { queries, keys, width })
    }

    /// The product of the projection `name` with `x`, as `[count, width]`.
    pub fn project<'g>(self, s: Scope<'g>, name: &str, x: Value<'g>, count: usize) -> Value<'g> {
        s.linear(name, x, count * self.width).reshape(&[count, self.width])
    }
}
