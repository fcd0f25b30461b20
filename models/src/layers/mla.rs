//! Multi-head latent attention (MLA), in its absorbed form: the KV cache holds one compressed latent for each token.

use tensorweld_graph::{Extent, Scope, Value};
use tensorweld_ops::{Attention, Layers, Rope, append_latents, linear, rms_norm, stacked_linears};

use crate::{Key, NameTable, Result, Source};

/// The safetensors names of MLA's tensors. A folder's `kv_b_proj` is split into `embed_q` and `unembed_out` when it is
/// opened, but an adapter keeps that name.
pub const MLA_NAMES: NameTable = &[
    ("attn_q_a", "self_attn.q_a_proj"),
    ("attn_q_a_norm", "self_attn.q_a_layernorm"),
    ("attn_q_b", "self_attn.q_b_proj"),
    ("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"),
    ("attn_kv_a_norm", "self_attn.kv_a_layernorm"),
    ("attn_kv_b", "self_attn.kv_b_proj"),
    ("attn_k_b", "self_attn.embed_q"),
    ("attn_v_b", "self_attn.unembed_out"),
];

/// A multi-head latent attention layer, as in DeepSeek-V3 and GLM-5.
#[derive(Debug, Clone, Copy)]
pub struct Mla {
    num_attention_heads: usize,
    qk_head_dim: usize,
    v_head_dim: usize,
    /// `None` if the queries are projected straight from the hidden states, as in DeepSeek-V2-Lite.
    q_lora_rank: Option<usize>,
    kv_lora_rank: usize,
    /// The epsilon of the norms of the low-rank query and of the latent.
    eps: f32,
}

impl Mla {
    /// Reads the sizes. `eps` is for the norms of the low-rank query and of the latent.
    pub fn read(source: &Source<'_>, eps: f32) -> Result<Self> {
        // GGUF files from before llama.cpp absorbed MLA give a head's sizes under the keys without `_mla`.
        let has_expanded_heads = source.get::<usize>(("attention.key_length_mla", &[]))?.is_none()
            && source.get(("attention.head_count_kv", &[]))?.is_some_and(|heads: usize| heads > 1);
        let suffix = if has_expanded_heads { "" } else { "_mla" };
        let head_dim = |key: &str, fields| source.size((&format!("{key}{suffix}"), fields));
        let q_lora_rank: Key<'_> = ("attention.q_lora_rank", &["q_lora_rank"]);
        let has_plain_queries = source.layer_has(0, "attn_q.weight") && source.layer_has(0, "attn_kv_a_mqa.weight");
        let qk_head_dim = if source.is_gguf() {
            head_dim("attention.key_length", &[])?
        } else {
            let qk_rope_head_dim: u32 = source.get(("", &["qk_rope_head_dim"]))?.unwrap_or(0);
            source.size(("", &["qk_nope_head_dim"]))? + qk_rope_head_dim as usize
        };
        Ok(Self {
            num_attention_heads: source.size(("attention.head_count", &["num_attention_heads"]))?,
            qk_head_dim,
            v_head_dim: head_dim("attention.value_length", &["v_head_dim"])?,
            q_lora_rank: (!has_plain_queries).then(|| source.size(q_lora_rank)).transpose()?,
            kv_lora_rank: source.size(("attention.kv_lora_rank", &["kv_lora_rank"]))?,
            eps,
        })
    }

    /// The size of a query head, `qk_nope_head_dim + qk_rope_head_dim`. The usual scale of the scores follows from it.
    pub fn qk_head_dim(&self) -> usize {
        self.qk_head_dim
    }

    /// `[q_lora_rank]`: the normalised low-rank query of the hidden states `x`. A sparse-attention indexer reads it
    /// too. In a layer without a low-rank query, it is `x` itself.
    pub fn low_rank_query<'g>(&self, s: Scope<'g>, x: Value<'g>) -> Value<'g> {
        let Some(q_lora_rank) = self.q_lora_rank else { return x };
        let projected = self.fused_projections(s, x).map_or_else(|| s.linear("attn_q_a", x, q_lora_rank), |[q, _]| q);
        rms_norm(projected, s.weight("attn_q_a_norm"), self.eps)
    }

    /// The low-rank query and the compressed keys and values, if the file has their projections in one matrix.
    fn fused_projections<'g>(&self, s: Scope<'g>, x: Value<'g>) -> Option<[Value<'g>; 2]> {
        let q_lora_rank = self.q_lora_rank.filter(|_| s.has("attn_qkv_a.weight"))?;
        let kv_rows = s.weight("attn_qkv_a").shape().axes()[0].saturating_sub(q_lora_rank);
        Some(stacked_linears(s, "attn_qkv_a", [("attn_q_a", q_lora_rank), ("attn_kv_a_mqa", kv_rows)], x))
    }

    /// The layer's output for the normalised hidden states `x`, given their [low-rank query](Self::low_rank_query).
    ///
    /// `attention` gives the scale and other options. `rope` rotates the last elements of each query and key. With
    /// `chosen`, attention is sparse: see [`Attention::over_chosen`].
    ///
    /// Keys and values are never expanded: `attn_k_b` maps each query into the latent space, and `attn_v_b` maps each
    /// head's result back out.
    pub fn apply<'g>(
        &self,
        s: Scope<'g>,
        attention: Attention,
        rope: Option<&Rope<'g>>,
        x: Value<'g>,
        low_rank_query: Value<'g>,
        chosen: Option<Value<'g>>,
    ) -> Value<'g> {
        let Self { num_attention_heads: heads, qk_head_dim, v_head_dim, kv_lora_rank, .. } = *self;
        let rope_dim = rope.map_or(0, Rope::width);
        let nope_dim = qk_head_dim.saturating_sub(rope_dim);
        // Appends to `front` the rotated part of `projected`, which begins at `start`.
        let with_rope_part = |front: Value<'g>, projected: Value<'g>, start: usize| match rope {
            Some(rope) => front.concat(rope.apply(projected.slice(start..start + rope_dim))),
            None => front,
        };

        let query_weight = if self.q_lora_rank.is_some() { "attn_q_b" } else { "attn_q" };
        let queries = s.linear(query_weight, low_rank_query, heads * qk_head_dim).reshape(&[heads, qk_head_dim]);
        let to_latent_space = s.weight("attn_k_b").expect_shape(&[heads, kv_lora_rank, nope_dim]);
        let absorbed_queries = linear(queries.slice(0..nope_dim), to_latent_space);

        let compressed_kv = match self.fused_projections(s, x) {
            Some([_, compressed_kv]) => compressed_kv.expect_shape(&[kv_lora_rank + rope_dim]),
            None => s.linear("attn_kv_a_mqa", x, kv_lora_rank + rope_dim),
        };
        let latent = rms_norm(compressed_kv.slice(0..kv_lora_rank), s.weight("attn_kv_a_norm"), self.eps);
        let kv_cache = append_latents(s, Extent::Whole, with_rope_part(latent, compressed_kv, kv_lora_rank));

        let queries = with_rope_part(absorbed_queries, queries, nope_dim);
        let attended = attention.latent(kv_lora_rank).over_chosen(queries, kv_cache, chosen);
        let values = linear(attended, s.weight("attn_v_b").expect_shape(&[heads, v_head_dim, kv_lora_rank]));
        s.linear("attn_output", values.flatten(), x.shape().last())
    }
}
