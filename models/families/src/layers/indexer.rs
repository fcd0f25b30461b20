//! The lightning indexer of DeepSeek sparse attention (DSA): a few small heads that score every earlier token, so that
//! attention reads only the best `index_topk`.

use tensorweld_extend::{BuildResult, Layers, NameTable, Scope, Source, Value, ensure, layer_norm};

pub(crate) const INDEXER_NAMES: NameTable = &[
    ("indexer.attn_k", "self_attn.indexer.wk"),
    ("indexer.attn_q_b", "self_attn.indexer.wq_b"),
    ("indexer.proj", "self_attn.indexer.weights_proj"),
    ("indexer", "self_attn.indexer"),
];

/// An indexer's sizes. Its weights are in the scope `indexer` of its layer.
#[derive(Clone, Copy)]
pub(crate) struct Indexer {
    pub index_n_heads: usize,
    pub index_head_dim: usize,
    pub index_topk: usize,
}

impl Indexer {
    /// `[index_head_dim]`: each token's key, which all heads share.
    pub fn key<'g>(&self, s: Scope<'g>, x: Value<'g>, eps: f32) -> Value<'g> {
        layer_norm(s.linear("attn_k", x, self.index_head_dim), s.weight("k_norm"), s.tensor("k_norm.bias"), eps)
    }

    /// `[index_n_heads, index_head_dim]`: each token's queries, from the attention layer's low-rank query.
    pub fn queries<'g>(&self, s: Scope<'g>, low_rank_query: Value<'g>) -> Value<'g> {
        let shape = [self.index_n_heads, self.index_head_dim];
        s.linear("attn_q_b", low_rank_query, shape.iter().product()).reshape(&shape)
    }

    /// `[index_n_heads]`: the weight of each head in a token's scores.
    pub fn head_weights<'g>(&self, s: Scope<'g>, x: Value<'g>) -> Value<'g> {
        let scale = ((self.index_n_heads * self.index_head_dim) as f32).sqrt().recip();
        s.linear("proj", x, self.index_n_heads) * scale
    }

    /// The number of blocks that are chosen, where the indexer scores blocks of `block_size` and `index_topk` counts
    /// tokens.
    pub fn blocks_chosen(&self, block_size: usize) -> BuildResult<usize> {
        let top_k = self.index_topk;
        let is_whole_blocks = block_size.is_power_of_two() && top_k.is_multiple_of(block_size);
        ensure!(is_whole_blocks, "the indexer's top_k of {top_k} must be whole blocks of {block_size}, a power of two");
        Ok(top_k / block_size)
    }

    pub fn read(source: &Source<'_>) -> BuildResult<Self> {
        Ok(Self {
            index_n_heads: source.size(("attention.indexer.head_count", &["index_n_heads"]))?,
            index_head_dim: source.size(("attention.indexer.key_length", &["index_head_dim"]))?,
            index_topk: source.size(("attention.indexer.top_k", &["index_topk"]))?,
        })
    }
}
