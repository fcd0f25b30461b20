//! Grouped-query attention (GQA), with optional RoPE, query and key norms, and a sliding window.

use tensorweld_graph::{Extent, Scope, Value, ensure};
use tensorweld_ops::{Layers, Rope, append_within, attend, rms_norm};

use super::Decoder;
use crate::{Result, Source};

/// The heads of grouped-query attention.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Heads {
    /// The number of query heads: transformers' `num_attention_heads`.
    pub queries: usize,
    /// The number of key and value heads: transformers' `num_key_value_heads`.
    pub keys: usize,
    /// The size of each head: transformers' `head_dim`.
    pub width: usize,
}

impl Heads {
    /// The heads of a family whose layers differ in them. Other families [`read`](Self::read) theirs.
    pub fn new(num_attention_heads: usize, num_key_value_heads: usize, head_dim: usize) -> Self {
        Self { queries: num_attention_heads, keys: num_key_value_heads, width: head_dim }
    }

    /// Reads the heads from their usual keys.
    pub fn read(source: &Source<'_>, decoder: &Decoder) -> Result<Self> {
        let queries = source.size(("attention.head_count", &["num_attention_heads"]))?;
        let keys = source.size_or(("attention.head_count_kv", &["num_key_value_heads"]), queries)?;
        ensure!(queries.is_multiple_of(keys), "{queries} attention heads cannot share {keys} key heads evenly");
        let width = source.size_or(("attention.key_length", &["head_dim"]), decoder.width / queries)?;
        source.require_if_present(("attention.value_length", &[]), width)?;
        Ok(Self { queries, keys, width })
    }

    /// Applies the linear layer `name` to `x`, and splits the result into `[count, head_dim]`.
    pub fn project<'g>(self, s: Scope<'g>, name: &str, x: Value<'g>, count: usize) -> Value<'g> {
        s.linear(name, x, count * self.width).reshape(&[count, self.width])
    }
}

/// A causal self-attention layer, with the weights `attn_q`, `attn_k`, `attn_v` and `attn_output`.
#[derive(Clone, Copy)]
pub struct SelfAttention<'g> {
    heads: Heads,
    rope: Option<Rope<'g>>,
    /// The epsilon of the query and key norms, if the layer has them.
    qk_norm_eps: Option<f32>,
    extent: Extent,
}

impl<'g> SelfAttention<'g> {
    /// Full attention with these heads, and no position embedding.
    pub fn new(heads: Heads) -> Self {
        Self { heads, rope: None, qk_norm_eps: None, extent: Extent::Whole }
    }

    /// Applies RoPE to the queries and the keys.
    pub fn with_rope(self, rope: Rope<'g>) -> Self {
        Self { rope: Some(rope), ..self }
    }

    /// Applies RMSNorm to each query and key head before RoPE, with the weights `attn_q_norm` and `attn_k_norm`.
    pub fn with_qk_norm(self, eps: f32) -> Self {
        Self { qk_norm_eps: Some(eps), ..self }
    }

    /// Attends only to the last `window` tokens, which include the current one. `None` means full attention.
    pub fn with_sliding_window(self, window: Option<usize>) -> Self {
        Self { extent: window.map_or(Extent::Whole, Extent::Window), ..self }
    }

    /// The layer's output for the normalised hidden states `x`. It declares its KV cache in `s`.
    pub fn apply(self, s: Scope<'g>, x: Value<'g>) -> Value<'g> {
        let queries = self.queries_or_keys(s, "attn_q", x, self.heads.queries);
        let keys = self.queries_or_keys(s, "attn_k", x, self.heads.keys);
        let values = self.heads.project(s, "attn_v", x, self.heads.keys);
        let kv_cache = append_within(s, self.extent, keys, values);
        s.linear("attn_output", attend(queries, kv_cache).flatten(), x.shape().last())
    }

    /// Projects `count` heads, and applies the norm and RoPE to them.
    fn queries_or_keys(self, s: Scope<'g>, name: &str, x: Value<'g>, count: usize) -> Value<'g> {
        let mut heads = self.heads.project(s, name, x, count);
        if let Some(eps) = self.qk_norm_eps {
            heads = rms_norm(heads, s.weight(&format!("{name}_norm")), eps);
        }
        self.rope.map_or(heads, |rope| rope.apply(heads))
    }
}
