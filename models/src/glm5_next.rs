//! GLM-5.3-Flash: Kimi delta attention, with latent attention over chosen pools of tokens in every few layers, between
//! hyper-connections. It has no RoPE.

use tensorweld_graph::{Extent, Scope, Value, ensure};
use tensorweld_ops::{Attend, HeadOrder, Layers, append_keys, causal_conv, choose_keys, l2_norm, pool, scan};
use tensorweld_ops::{select_rows, silu};

use crate::decoder::Decoder;
use crate::draft_block::draft_block;
use crate::glm_dsa::{FeedForward, INNER_EPS, Indexer, Latents};
use crate::hyper::{HyperConnections, mean, spread};
use crate::{Family, Result, Source, folders};

/// It has no RoPE.
const HARMLESS_KEYS: &[&str] = &["rope.*"];

pub(crate) const FAMILY: Family =
    Family::new("glm5-next", build).with_folders(&folders::glm::NEXT).with_harmless_keys(HARMLESS_KEYS);
pub(crate) const OTHER_SPELLING: Family = Family::new("glm5next", build).with_harmless_keys(HARMLESS_KEYS);

fn build<'g>(s: Scope<'g>, source: &Source<'_>) -> Result<Value<'g>> {
    let cfg = Config::read(source)?;
    let Config { decoder, hyper, ffn, .. } = &cfg;

    let (mut streams, mut chosen) = (spread(decoder.embedding(s)), None);
    for (layer, s) in decoder.blocks(s).enumerate() {
        streams = hyper.around(s, "hc_attn", streams, |x| {
            let x = decoder.norm(s, "attn_norm", x);
            if cfg.kv_heads[layer] == 0 {
                return delta_attention(s, &cfg, x);
            }
            // A layer that has no indexer of its own reuses the last choice.
            if cfg.indexes.get(layer) == Some(&false) && chosen.is_some() {
                source.ignore(&format!("blk.{layer}.indexer"));
            } else {
                chosen = None;
            }
            sparse_attention(s, &cfg, x, &mut chosen)
        });
        streams = hyper.around(s, "hc_ffn", streams, |x| ffn.apply(s, layer, decoder.norm(s, "ffn_norm", x), None));
        s.tap(streams);
    }
    let logits = decoder.head(s, decoder.norm(s, "output_norm", select_rows(mean(streams))));

    if source.uses_draft_block()? {
        let layer = |_, s, x| {
            let x = x + sparse_attention(s, &cfg, decoder.norm(s, "attn_norm", x), &mut None);
            Ok(ffn.apply(s, decoder.layers, decoder.norm(s, "ffn_norm", x), Some(x)))
        };
        let hidden = decoder.norm(s, "output_norm", mean(streams));
        draft_block(s, decoder, hidden, |s, name, x| decoder.norm(s, name, x), layer)?;
    }
    Ok(logits)
}

/// The delta rule, with a decay for each element of a key.
fn delta_attention<'g>(s: Scope<'g>, cfg: &Config, x: Value<'g>) -> Value<'g> {
    let (shape @ [heads, head_width], width) = (cfg.delta_heads, cfg.delta_heads.iter().product());
    let [q, k, v] = ["q", "k", "v"].map(|part| {
        let taps = s.weight(&format!("ssm_conv1d_{part}")).reshape(&[width, cfg.taps]);
        silu(causal_conv(s.linear(&format!("attn_{part}"), x, width), taps)).reshape(&shape)
    });
    let (q, k) = (l2_norm(q, 1e-6) * (head_width as f32).sqrt().recip(), l2_norm(k, 1e-6));
    let low_rank = |name: &str| s.linear(&format!("{name}_b"), s.linear(&format!("{name}_a"), x, head_width), width);

    let time = (low_rank("ssm_f") + s.tensor("ssm_dt.bias").expect_shape(&[width])).reshape(&shape);
    let rate = cfg.decoder.decay_rates(s).reshape(&[heads, 1]);
    let decay = cfg.decay_bound.map_or_else(|| time.softplus() * rate, |bound| (time * -rate).sigmoid() * bound).exp();

    let y = scan(s, [q, k, v], decay, Some(s.linear("ssm_beta", x, heads).sigmoid()), HeadOrder::Grouped);
    let y = cfg.decoder.norm(s, "ssm_norm", y).flatten() * low_rank("ssm_g").sigmoid();
    s.linear("attn_output", y, cfg.decoder.width)
}

/// Attends to the tokens of the `chosen` pools, which it chooses if there are none, and to those of the unfinished one.
fn sparse_attention<'g>(s: Scope<'g>, cfg: &Config, x: Value<'g>, chosen: &mut Option<Value<'g>>) -> Value<'g> {
    let (query, Config { indexer, pool: block, .. }) = (cfg.latents.query(s, x), cfg);
    chosen.get_or_insert_with(|| {
        let (own, row) = (s.child("indexer"), [1, indexer.width]);
        let key = indexer.key(own, x, cfg.key_eps);
        let scores = s.linear("indexer_compressor_gate", x, indexer.width);
        let bias = s.weight("indexer_compressor_ape").reshape(&[*block, 1, indexer.width]);
        let pooled = pool(own, key.reshape(&row), scores.reshape(&row), bias);
        let (queries, weights) = indexer.probes(own, x, query);
        choose_keys(queries, weights, append_keys(own, Extent::Blocks(*block), pooled), cfg.pools_kept)
    });
    cfg.latents.attend(s, Attend { run: Some(*block), ..Attend::default() }, None, [x, query], *chosen)
}

struct Config {
    decoder: Decoder,
    hyper: HyperConnections,
    ffn: FeedForward,
    /// For each layer. With none, it is delta attention.
    kv_heads: Vec<usize>,
    /// Their number and their width.
    delta_heads: [usize; 2],
    taps: usize,
    /// The least logarithm of a decay.
    decay_bound: Option<f32>,
    latents: Latents,
    indexer: Indexer,
    /// Of the norm of the indexer's key.
    key_eps: f32,
    /// For each layer, whether it has an indexer. Those that it does not cover have.
    indexes: Vec<bool>,
    /// The tokens of a pool.
    pool: usize,
    pools_kept: usize,
}

impl Config {
    fn read(source: &Source<'_>) -> Result<Self> {
        let size = |key: &str| source.size((key, &[]));
        let (decoder, indexer, pool) =
            (Decoder::read(source)?, Indexer::read(source)?, size("attention.indexer.kpool")?);
        source.refuse_variant("rope.dimension_count", "RoPE in this family's attention")?;
        source.require_if_present(("attention.indexer.kpool_select_tail", &[]), true)?;
        let kv_heads = source.sizes("attention.head_count_kv")?;
        ensure!(kv_heads.iter().all(|&heads| heads <= 1), "attention.head_count_kv must be 0 or 1 for each layer");
        Ok(Self {
            hyper: HyperConnections::read(source, &decoder)?,
            ffn: FeedForward::read(source)?,
            kv_heads,
            delta_heads: [size("attention.head_count")?, size("kda.head_dim")?],
            taps: size("ssm.conv_kernel")?,
            decay_bound: source.get(("kda.gate_lower_bound", &[]))?,
            latents: Latents::read(source, decoder.eps)?,
            indexes: source.get(("attention.indexer.types", &[]))?.unwrap_or_default(),
            key_eps: source.positive(("attention.layer_norm_epsilon", &[]), Some(INNER_EPS))?,
            pools_kept: indexer.blocks(pool)?,
            indexer,
            pool,
            decoder,
        })
    }
}
