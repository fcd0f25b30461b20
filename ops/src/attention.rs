//! Scaled dot-product attention as a model describes it. Each description becomes one [`Attend`] anchor.

use tensorweld_graph::Value;

use crate::Attend;

/// Causal attention of `[heads, head_dim]` queries over a KV cache from [`append`](crate::append), with the usual scale
/// of `1 / √head_dim`.
///
/// Consecutive query heads share a KV head. The result is `[heads, value head_dim]`. [`Attention`] has the variants.
pub fn attend<'g>(queries: Value<'g>, kv_cache: Value<'g>) -> Value<'g> {
    Attention::for_head_dim(queries.shape().last()).over(queries, kv_cache)
}

/// The options of causal scaled dot-product attention.
///
/// There is no mask. For a sliding window, give the KV cache that [`Extent`](tensorweld_graph::Extent).
#[derive(Debug, Clone, Copy)]
pub struct Attention(Attend);

impl Attention {
    /// Attention whose scores are multiplied by `scale` before the softmax.
    pub fn with_scale(scale: f32) -> Self {
        Self(Attend { scale, ..Attend::default() })
    }

    /// Attention with the usual scale, `1 / √head_dim`.
    pub fn for_head_dim(head_dim: usize) -> Self {
        Self(Attend::for_width(head_dim))
    }

    /// Hides a sequence's first token from all later ones. An MTP head needs this if it was trained on pairs of a
    /// hidden state and the next token, since the first token is in no such pair.
    pub fn skipping_first_token(self) -> Self {
        Self(Attend { skips_first: true, ..self.0 })
    }

    /// Lets each token of an image also see the later tokens of that image, as in Gemma 3. A sliding window still limits
    /// how far back it sees. Such an image is never split between forward passes.
    pub fn bidirectional_in_images(self) -> Self {
        Self(Attend { sees_whole_images: true, ..self.0 })
    }

    /// For a drafter that has no keys of its own, over [its model's KV cache](crate::kv_cache_of). Every token of a
    /// draft sees what the last token that the model computed saw, and has the RoPE position that follows that token.
    pub fn lagging(self) -> Self {
        Self(Attend { lags: true, ..self.0 })
    }

    /// Reads a cache from [`append_latents`](crate::append_latents), as multi-head latent attention (MLA) does.
    ///
    /// The value is the first `value_dim` elements of a latent. The key is as many of its last elements as a query has,
    /// so the two may overlap.
    pub fn latent(self, value_dim: usize) -> Self {
        Self(Attend { value_width: Some(value_dim), ..self.0 })
    }

    /// Makes each index that is passed to [`over_chosen`](Self::over_chosen) stand for a block of this many rows, a
    /// power of two. The unfinished block at the end of the sequence is always attended to.
    pub fn choosing_blocks_of(self, block_size: usize) -> Self {
        Self(Attend { run: Some(block_size), ..self.0 })
    }

    /// Gives a partial result, which carries its softmax's row max and row sum and must be passed to [`merge`].
    pub fn partial(self) -> Self {
        Self(Attend { is_partial: true, ..self.0 })
    }

    /// Attends with `[heads, head_dim]` queries to every row that the cache has, up to each query's own token.
    pub fn over<'g>(self, queries: Value<'g>, kv_cache: Value<'g>) -> Value<'g> {
        self.0.over(queries, kv_cache, None)
    }

    /// Sparse attention: attends only to the rows of a latent cache that [`choose_keys`](crate::choose_keys) chose, or
    /// to all of them if `chosen` is `None`.
    pub fn over_chosen<'g>(self, queries: Value<'g>, kv_cache: Value<'g>, chosen: Option<Value<'g>>) -> Value<'g> {
        self.0.over(queries, kv_cache, chosen)
    }
}

/// The result of a [partial](Attention::partial) attention, taken apart.
struct PartialResult<'g> {
    /// `[heads, value_dim]`, normalised by this attention's own softmax.
    values: Value<'g>,
    /// `[heads, 1]`: the highest score.
    row_max: Value<'g>,
    /// `[heads, 1]`: the sum of `exp(score − row_max)`.
    row_sum: Value<'g>,
}

/// Merges [partial](Attention::partial) attentions into the result of one softmax over all of their keys.
///
/// `sinks` has an attention sink for each head: a logit that takes part in the softmax and has no value.
pub fn merge<'g>(partials: &[Value<'g>], sinks: Value<'g>) -> Value<'g> {
    sinks.scoped("merge", |sinks| {
        let sinks = sinks.reshape(&[sinks.shape().width(), 1]);
        let take_apart = |partial: &Value<'g>| {
            let value_dim = partial.shape().last().saturating_sub(Attend::TRAILER);
            let [values, row_max, row_sum, _padding] =
                partial.within(sinks.scope()).split([value_dim, 1, 1, Attend::TRAILER - 2]);
            PartialResult { values, row_max, row_sum }
        };
        let parts: Vec<_> = partials.iter().map(take_apart).collect();
        let row_max = parts.iter().fold(sinks, |row_max, part| part.row_max.maximum(row_max));
        let weights: Vec<_> = parts.iter().map(|part| part.row_sum * (part.row_max - row_max).exp()).collect();
        let total = weights.iter().fold((sinks - row_max).exp(), |total, &weight| total + weight);
        let terms = parts.iter().zip(weights).map(|(part, weight)| part.values * (weight / total));
        terms.reduce(|sum, term| sum + term).unwrap_or(sinks * 0.0)
    })
}
