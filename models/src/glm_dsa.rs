//! GLM-5, 5.2 and 5.3: latent attention over the tokens that an indexer chooses, and a mixture of experts.

use tensorweld_graph::{Extent, Scope, Value, ensure};
use tensorweld_ops::{Activation, Attend, Layers, Pairing, Rope};
use tensorweld_ops::{append_keys, append_latents, choose_keys, layer_norm, linear, rms_norm, select_rows};

use crate::decoder::Decoder;
use crate::draft_block::draft_block;
use crate::mixture::Mixture;
use crate::{Family, Result, Source, folders, rope};

pub(crate) const FAMILY: Family =
    Family::new("glm-dsa", build).with_folders(&folders::glm::DSA).with_harmless_keys(&[]);

/// For the norms inside attention. The file's epsilon is for those on the residual.
pub(crate) const INNER_EPS: f32 = 1e-6;

fn build<'g>(s: Scope<'g>, source: &Source<'_>) -> Result<Value<'g>> {
    let (decoder, latents) = (Decoder::read(source)?, Latents::read(source, INNER_EPS)?);
    let (indexer, ffn) = (Indexer::read(source)?, FeedForward::read(source)?);
    let indexes = indexing_layers(source, decoder.layers)?;
    source.require_if_present(("attention.head_count_kv", &[]), 1usize)?;
    // A scaled RoPE would also change attention's scale here.
    rope::Settings::of(source)?.require_plain()?;
    let (rope_width, head_width, index_width) =
        (source.size(("rope.dimension_count", &[]))?, latents.head_width, indexer.width);
    let fits = rope_width < head_width && rope_width <= index_width;
    ensure!(fits, "RoPE cannot turn {rope_width} values in heads of {head_width} and {index_width}");
    let rope_in = |s| rope::read(s, source, rope_width, Pairing::Adjacent, |_| 0);
    let add_feed_forward = |s, layer, x| ffn.apply(s, layer, decoder.norm(s, "ffn_norm", x), Some(x));

    let (rope, mut x, mut chosen) = (rope_in(s)?, decoder.embedding(s), None);
    for (layer, s) in decoder.blocks(s).enumerate() {
        let h = decoder.norm(s, "attn_norm", x);
        let query = latents.query(s, h);
        if indexes[layer] {
            // The rotation changes no score. It spreads outliers, which would otherwise round badly in the cache.
            let (s, turn) = (s.child("indexer"), |x| rope.apply(x).hadamard(1 << index_width.trailing_zeros()));
            let key = indexer.key(s, h, INNER_EPS);
            let (queries, weights) = indexer.probes(s, h, query);
            chosen = Some(choose_keys(turn(queries), weights, append_keys(s, Extent::Whole, turn(key)), indexer.top_k));
        } else {
            source.ignore(&format!("blk.{layer}.indexer."));
        }
        x = add_feed_forward(s, layer, x + latents.attend(s, Attend::default(), Some(&rope), [h, query], chosen));
        s.tap(x);
    }
    let logits = decoder.head(s, decoder.norm(s, "output_norm", select_rows(x)));

    if source.uses_draft_block()? {
        // It has no choice of keys. It attends to all that it has, which begin at the second token.
        let layer = |root, s, x| {
            let (h, from_second) = (decoder.norm(s, "attn_norm", x), Attend { skips_first: true, ..Attend::default() });
            let mixed = latents.attend(s, from_second, Some(&rope_in(root)?), [h, latents.query(s, h)], None);
            Ok(add_feed_forward(s, decoder.layers, x + mixed))
        };
        draft_block(s, &decoder, decoder.norm(s, "output_norm", x), |s, name, x| decoder.norm(s, name, x), layer)?;
    }
    Ok(logits)
}

/// Latent attention.
pub(crate) struct Latents {
    heads: usize,
    /// Of a query before `attn_k_b`. RoPE turns its last elements.
    head_width: usize,
    value_width: usize,
    query_rank: usize,
    latent_width: usize,
    eps: f32,
}

impl Latents {
    pub fn read(source: &Source<'_>, eps: f32) -> Result<Self> {
        let size = |key: &str| source.size((key, &[]));
        Ok(Self {
            heads: size("attention.head_count")?,
            head_width: size("attention.key_length_mla")?,
            value_width: size("attention.value_length_mla")?,
            query_rank: size("attention.q_lora_rank")?,
            latent_width: size("attention.kv_lora_rank")?,
            eps,
        })
    }

    /// The low-rank query that attention and the indexer share.
    pub fn query<'g>(&self, s: Scope<'g>, x: Value<'g>) -> Value<'g> {
        rms_norm(s.linear("attn_q_a", x, self.query_rank), s.weight("attn_q_a_norm"), self.eps)
    }

    /// Keys and values are never expanded: `attn_k_b` moves each query into the latent space, and `attn_v_b` back out.
    pub fn attend<'g>(
        &self,
        s: Scope<'g>,
        sight: Attend,
        rope: Option<&Rope<'g>>,
        [x, query]: [Value<'g>; 2],
        chosen: Option<Value<'g>>,
    ) -> Value<'g> {
        let (&Self { heads, head_width, latent_width, value_width, .. }, rope_width) =
            (self, rope.map_or(0, Rope::width));
        // What follows the first `still` elements of `whole` is turned, and put after `front`.
        let with_turned = |front: Value<'g>, whole: Value<'g>, still: usize| {
            rope.map_or(front, |rope| front.concat(rope.apply(whole.slice(still..still + rope_width))))
        };
        let plain_width = head_width.saturating_sub(rope_width);
        let queries = s.linear("attn_q_b", query, heads * head_width).reshape(&[heads, head_width]);
        let to_latents = s.weight("attn_k_b").expect_shape(&[heads, latent_width, plain_width]);
        let absorbed = linear(queries.slice(0..plain_width), to_latents);

        let projected = s.linear("attn_kv_a_mqa", x, latent_width + rope_width);
        let latent = rms_norm(projected.slice(0..latent_width), s.weight("attn_kv_a_norm"), self.eps);
        let history = append_latents(s, Extent::Whole, with_turned(latent, projected, latent_width));

        let attend = Attend { scale: Attend::for_width(head_width).scale, value_width: Some(latent_width), ..sight };
        let mixed = attend.over(with_turned(absorbed, queries, plain_width), history, chosen);
        let values = linear(mixed, s.weight("attn_v_b").expect_shape(&[heads, value_width, latent_width]));
        s.linear("attn_output", values.flatten(), x.shape().last())
    }
}

/// What chooses the rows that a layer attends to.
pub(crate) struct Indexer {
    pub heads: usize,
    pub width: usize,
    pub top_k: usize,
}

impl Indexer {
    pub fn read(source: &Source<'_>) -> Result<Self> {
        let size = |key: &str| source.size((&format!("attention.indexer.{key}"), &[]));
        Ok(Self { heads: size("head_count")?, width: size("key_length")?, top_k: size("top_k")? })
    }

    pub fn key<'g>(&self, s: Scope<'g>, x: Value<'g>, eps: f32) -> Value<'g> {
        layer_norm(s.linear("attn_k", x, self.width), s.weight("k_norm"), s.tensor("k_norm.bias"), eps)
    }

    /// Its queries, from the low-rank one, and their weights.
    pub fn probes<'g>(&self, s: Scope<'g>, x: Value<'g>, query: Value<'g>) -> (Value<'g>, Value<'g>) {
        let Self { heads, width, .. } = *self;
        let queries = s.linear("attn_q_b", query, heads * width).reshape(&[heads, width]);
        (queries, s.linear("proj", x, heads) * ((heads * width) as f32).sqrt().recip())
    }

    /// How many blocks of this many tokens it keeps, where its `top_k` counts tokens.
    pub fn blocks(&self, block: usize) -> Result<usize> {
        let (top_k, is_whole) = (self.top_k, block.is_power_of_two() && self.top_k.is_multiple_of(block));
        ensure!(is_whole, "the indexer's top_k of {top_k} must be whole blocks of {block}, a power of two");
        Ok(top_k / block)
    }
}

/// A few dense layers, and then mixtures of experts.
pub(crate) struct FeedForward {
    dense_layers: usize,
    dense_width: usize,
    mixture: Mixture,
}

impl FeedForward {
    pub fn read(source: &Source<'_>) -> Result<Self> {
        Ok(Self {
            dense_layers: source.get(("leading_dense_block_count", &[]))?.unwrap_or(0),
            dense_width: source.size(("feed_forward_length", &[]))?,
            mixture: Mixture::read(source, Activation::Silu)?,
        })
    }

    /// Its result, added to `residual` if there is one.
    pub fn apply<'g>(&self, s: Scope<'g>, layer: usize, x: Value<'g>, residual: Option<Value<'g>>) -> Value<'g> {
        if layer >= self.dense_layers {
            return self.mixture.apply(s, layer, x, residual);
        }
        let y = self.mixture.activation(layer).mlp(s, x, self.dense_width);
        residual.map_or(y, |residual| residual + y)
    }
}

/// Files may hold an indexer for every layer whichever are used, so the tensors say nothing about this.
fn indexing_layers(source: &Source<'_>, layers: usize) -> Result<Vec<bool>> {
    // Sharing came with GLM-5.2 and its context of a million tokens.
    let shares = source.context_length()? >= 1 << 20;
    let usual = || (0..layers).map(|layer| !shares || layer < 3 || layer % 4 == 2).collect();
    let flags: Vec<bool> = source.get(("attention.indexer.types", &[]))?.unwrap_or_else(usual);
    ensure!(flags.len() >= layers, "attention.indexer.types covers {} of the {layers} layers", flags.len());
    ensure!(flags[0], "attention.indexer.types gives the first layer no indexer, so it has no choice to reuse");
    Ok(flags)
}
