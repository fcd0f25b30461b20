//! Grouped-query attention (GQA), with optional RoPE, query and key norms, attention sinks and a sliding window.

use tensorweld_graph::{Extent, Scope, Value, ensure};
use tensorweld_ops::{Attention, Layers, Rope, append_within, merge, rms_norm, stacked_linears};

use super::Decoder;
use crate::{Key, Result, Source};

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
        let keys = read_kv_heads(source, queries)?;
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

/// The number of KV heads. A hybrid model's GGUF file has a list, with a zero for each layer that has no attention.
fn read_kv_heads(source: &Source<'_>, default: usize) -> Result<usize> {
    let key: Key<'_> = ("attention.head_count_kv", &["num_key_value_heads"]);
    if source.get::<usize>(key).is_ok() {
        return source.size_or(key, default);
    }
    let mut counts = source.sizes_per_layer(key)?;
    counts.retain(|&count| count > 0);
    counts.dedup();
    ensure!(counts.len() <= 1, "{} differs between the attention layers", source.spelling(key));
    Ok(counts.first().copied().unwrap_or(default))
}

/// A causal self-attention layer. Its weights are `attn_output`, and either `attn_q`, `attn_k` and `attn_v` or the fused
/// `attn_qkv`.
#[derive(Clone, Copy)]
pub struct SelfAttention<'g> {
    heads: Heads,
    attention: Attention,
    rope: Option<Rope<'g>>,
    qk_norm: Option<QkNorm>,
    /// `[1]`: each token's factor for its queries.
    query_scale: Option<Value<'g>>,
    has_sinks: bool,
    extent: Extent,
}

/// The RMSNorm of the queries and of the keys.
#[derive(Clone, Copy)]
struct QkNorm {
    eps: f32,
    /// Whether all heads are normalised together.
    spans_heads: bool,
}

impl<'g> SelfAttention<'g> {
    /// Full attention with these heads, the usual scale, and no position embedding.
    pub fn new(heads: Heads) -> Self {
        Self {
            heads,
            attention: Attention::for_head_dim(heads.width),
            rope: None,
            qk_norm: None,
            query_scale: None,
            has_sinks: false,
            extent: Extent::Whole,
        }
    }

    /// Replaces the scale of the scores, and the other options of the softmax.
    pub fn with_options(self, attention: Attention) -> Self {
        Self { attention, ..self }
    }

    /// Applies RoPE to the queries and the keys.
    pub fn with_rope(self, rope: Rope<'g>) -> Self {
        Self { rope: Some(rope), ..self }
    }

    /// Applies RMSNorm to each query and key head before RoPE, with the weights `attn_q_norm` and `attn_k_norm`.
    pub fn with_qk_norm(self, eps: f32) -> Self {
        Self { qk_norm: Some(QkNorm { eps, spans_heads: false }), ..self }
    }

    /// Like [`with_qk_norm`](Self::with_qk_norm), with one norm over all query heads and one over all key heads.
    pub fn with_qk_norm_across_heads(self, eps: f32) -> Self {
        Self { qk_norm: Some(QkNorm { eps, spans_heads: true }), ..self }
    }

    /// Multiplies each token's queries by its `scale`, which is `[1]`, after RoPE.
    pub fn with_query_scale(self, scale: Value<'g>) -> Self {
        Self { query_scale: Some(scale), ..self }
    }

    /// Adds each head's attention sink, from the weight `attn_sinks`, to its softmax. See [`merge`].
    pub fn with_sinks(self) -> Self {
        Self { has_sinks: true, ..self }
    }

    /// Attends only to the last `window` tokens, which include the current one. `None` means full attention.
    pub fn with_sliding_window(self, window: Option<usize>) -> Self {
        Self { extent: window.map_or(Extent::Whole, Extent::Window), ..self }
    }

    /// The layer's output for the normalised hidden states `x`. It declares its KV cache in `s`.
    pub fn apply(self, s: Scope<'g>, x: Value<'g>) -> Value<'g> {
        let Heads { queries: query_heads, keys: kv_heads, width } = self.heads;
        let parts = [("attn_q", query_heads * width), ("attn_k", kv_heads * width), ("attn_v", kv_heads * width)];
        let fused = s.has("attn_qkv.weight").then(|| stacked_linears(s, "attn_qkv", parts, x));
        let project =
            |part: usize| fused.map_or_else(|| s.linear(parts[part].0, x, parts[part].1), |fused| fused[part]);

        let queries = self.queries_or_keys(s, "attn_q_norm", project(0), query_heads);
        let queries = self.query_scale.map_or(queries, |scale| queries * scale);
        let keys = self.queries_or_keys(s, "attn_k_norm", project(1), kv_heads);
        let kv_cache = append_within(s, self.extent, keys, project(2).reshape(&[kv_heads, width]));
        let attended = if self.has_sinks {
            let partial = self.attention.partial().over(queries, kv_cache);
            merge(&[partial], s.weight("attn_sinks").expect_shape(&[query_heads]))
        } else {
            self.attention.over(queries, kv_cache)
        };
        s.linear("attn_output", attended.flatten(), x.shape().last())
    }

    /// Splits a projection into `count` heads, and applies the norm with the weight `norm` and RoPE to them.
    fn queries_or_keys(self, s: Scope<'g>, norm: &str, projected: Value<'g>, count: usize) -> Value<'g> {
        let shape = [count, self.heads.width];
        let heads = match self.qk_norm {
            None => projected.reshape(&shape),
            Some(QkNorm { eps, spans_heads: false }) => rms_norm(projected.reshape(&shape), s.weight(norm), eps),
            Some(QkNorm { eps, spans_heads: true }) => rms_norm(projected, s.weight(norm), eps).reshape(&shape),
        };
        self.rope.map_or(heads, |rope| rope.apply(heads))
    }
}
