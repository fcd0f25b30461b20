//! DeepSeek-V4: attention to a short window and to compressed blocks of tokens, and a mixture of experts, between
//! hyper-connections.

use tensorweld_graph::{Extent, Scope, Value, ensure};
use tensorweld_ops::{Activation, Attend, Layers, Pairing, Rope};
use tensorweld_ops::{append_keys, append_latents, choose_keys, linear, merge, pool, select_rows, unit_rms};

use crate::decoder::Decoder;
use crate::draft_block::{draft_block_over, last_norm};
use crate::glm_dsa::Indexer;
use crate::hyper::{HyperConnections, spread};
use crate::mixture::Mixture;
use crate::rope::{Scaled, Settings};
use crate::{Family, Result, Source, folders, rope};

pub(crate) const FAMILY: Family =
    Family::new("deepseek4", build).with_folders(&folders::deepseek4::FOLDER).with_harmless_keys(&[]);

/// The tokens of a block in layers that choose among their blocks. There, a row also covers the block before.
const INDEXED_BLOCK: usize = 4;
/// And in those that attend to all.
const LONG_BLOCK: usize = 128;

fn build<'g>(s: Scope<'g>, source: &Source<'_>) -> Result<Value<'g>> {
    let cfg = Config::read(source)?;
    let Config { decoder, hyper, .. } = &cfg;
    let norm = |s, name: &str, x| decoder.norm(s, name, x);
    let ropes_in = |s: Scope<'g>| {
        cfg.ropes.each_ref().map(|Scaled { frequencies, gain }| {
            Rope::new(s, s.child("rope").constant(frequencies), |_| 0, Pairing::Adjacent).stretched(*gain)
        })
    };
    let layer = |s, ropes: &[Rope<'g>; 2], layer: usize, streams| {
        let (block, rope) = (cfg.blocks[layer], &ropes[usize::from(cfg.blocks[layer] > 0)]);
        source.ignore(&format!("blk.{layer}.exp_probs_b_vl."));
        let streams = hyper.around(s, "hc_attn", streams, |x| attention(s, &cfg, rope, block, norm(s, "attn_norm", x)));
        hyper.around(s, "hc_ffn", streams, |x| cfg.mixture.apply(s, layer, norm(s, "ffn_norm", x), None))
    };

    let (ropes, mut streams) = (ropes_in(s), spread(decoder.embedding(s)));
    for (nth, s) in decoder.blocks(s).enumerate() {
        streams = s.tap(layer(s, &ropes, nth, streams));
    }
    let logits = decoder.head(s, norm(s, "output_norm", hyper.merge(s, select_rows(streams))));

    if source.uses_draft_block()? {
        let layer = |root, s, streams| Ok(layer(s, &ropes_in(root), decoder.layers, streams));
        let finish = |root, nextn: Scope<'g>, streams| {
            let merged = hyper.merge(if nextn.has("output_hc_fn.weight") { nextn } else { root }, streams);
            [streams, last_norm(root, nextn, norm, merged)]
        };
        draft_block_over(s, decoder, streams, norm, layer, finish)?;
    }
    Ok(logits)
}

/// One vector is a token's key and its value, so the result is turned back. `block` is zero if there is only the window.
fn attention<'g>(s: Scope<'g>, cfg: &Config, rope: &Rope<'g>, block: usize, x: Value<'g>) -> Value<'g> {
    let &Config { ref decoder, ref indexer, heads, head_width, groups, output_rank, .. } = cfg;
    let query = decoder.norm(s, "attn_q_a_norm", s.linear("attn_q_a", x, cfg.query_rank));
    let queries = s.linear("attn_q_b", query, heads * head_width).reshape(&[heads, head_width]);
    let queries = rope.apply_to_tail(unit_rms(queries, decoder.eps));
    let latent = rope.apply_to_tail(decoder.norm(s, "attn_kv_a_norm", s.linear("attn_kv", x, head_width)));

    let attend = Attend { value_width: Some(head_width), is_partial: true, ..Attend::for_width(head_width) };
    let mut partials = vec![attend.over(queries, append_latents(s, Extent::Window(cfg.window), latent), None)];
    if block > 0 {
        let compressed = |name, width| compress(s, name, cfg, &rope.at_start_of(block), [block, width], x);
        let chosen = (block == INDEXED_BLOCK).then(|| {
            let own = s.child("indexer");
            let keys = append_keys(own, Extent::Blocks(block), compressed("indexer_compressor", indexer.width));
            let (probes, weights) = indexer.probes(own, x, query);
            choose_keys(rope.apply_to_tail(probes), weights, keys, indexer.top_k)
        });
        let rows = compressed("attn_compressor", head_width);
        partials.push(attend.over(queries, append_latents(s.child("compressed"), Extent::Blocks(block), rows), chosen));
    }
    let mixed = rope.reversed().apply_to_tail(merge(&partials, s.weight("attn_sinks").expect_shape(&[heads])));

    let group_width = heads * head_width / groups;
    let low =
        linear(mixed.reshape(&[groups, group_width]), s.stack("attn_output_a", [groups, output_rank, group_width]));
    s.linear("attn_output_b", low.flatten(), decoder.width)
}

/// The row of each block's last token: a weighted mean over the block, normalised and turned.
fn compress<'g>(
    s: Scope<'g>,
    name: &str,
    cfg: &Config,
    rope: &Rope<'g>,
    [block, width]: [usize; 2],
    x: Value<'g>,
) -> Value<'g> {
    let (parts, named) = (if block == INDEXED_BLOCK { 2 } else { 1 }, |part: &str| format!("{name}_{part}"));
    let [values, scores] = ["kv", "gate"].map(|part| s.linear(&named(part), x, parts * width).reshape(&[parts, width]));
    let pooled = pool(s.child(name), values, scores, s.weight(&named("ape")).reshape(&[block, parts, width]));
    rope.apply_to_tail(cfg.decoder.norm(s, &named("norm"), pooled))
}

struct Config {
    decoder: Decoder,
    hyper: HyperConnections,
    mixture: Mixture,
    indexer: Indexer,
    heads: usize,
    head_width: usize,
    query_rank: usize,
    window: usize,
    /// For each layer, the tokens of a compressed block, or zero.
    blocks: Vec<usize>,
    /// Of heads, each of which has its own output matrix of `output_rank`.
    groups: usize,
    output_rank: usize,
    /// In layers without blocks and in those with.
    ropes: [Scaled; 2],
}

impl Config {
    fn read(source: &Source<'_>) -> Result<Self> {
        let size = |key: &str| source.size((key, &[]));
        let (decoder, indexer, head_width) =
            (Decoder::read(source)?, Indexer::read(source)?, size("attention.key_length")?);
        source.require_if_present(("attention.head_count_kv", &[]), 1usize)?;
        source.require_if_present(("attention.value_length", &[]), head_width)?;
        let blocks = source.sizes("attention.compress_ratios")?;
        let other = blocks.iter().find(|block| ![0, INDEXED_BLOCK, LONG_BLOCK].contains(block)).unwrap_or(&0);
        ensure!(*other == 0, "attention.compress_ratios holds {other}; only 0, 4 and 128 are supported");

        let turning = size("rope.dimension_count")?;
        // To llama.cpp, every layer has a window.
        source.require_if_present(("rope.dimension_count_swa", &[]), turning)?;
        rope::check_fits(turning, head_width.min(indexer.width))?;
        Ok(Self {
            hyper: HyperConnections::read(source, &decoder)?,
            mixture: Mixture::read(source, Activation::Silu)?,
            heads: size("attention.head_count")?,
            head_width,
            query_rank: size("attention.q_lora_rank")?,
            window: size("attention.sliding_window")?,
            blocks,
            groups: size("attention.output_group_count")?,
            output_rank: size("attention.output_lora_rank")?,
            ropes: ropes(source, turning)?,
            indexer,
            decoder,
        })
    }
}

/// The RoPE of layers without blocks, and that of layers with. A file with one scheme scales only the second.
fn ropes(source: &Source<'_>, turning: usize) -> Result<[Scaled; 2]> {
    let compressed_base = source.positive(("attention.compress_rope_freq_base", &[]), None)?;
    if source.has_object("rope_parameters.main") && !source.has_object("rope_scaling") {
        let [main, compressed] = ["main", "compress"].map(|kind| Settings::of_kind(source, kind));
        return Ok([main.scaled(turning, main.base()?)?, compressed.scaled(turning, compressed_base)?]);
    }
    let settings = Settings::of(source)?;
    let base = source.positive(("rope.freq_base", &["rope_theta"]), Some(10_000.0))?;
    // YaRN's usual gain does not apply, and llama.cpp applies none at all.
    let gain = if source.is_gguf() { None } else { settings.get("", "attention_factor")? };
    let compressed = Scaled { gain: gain.unwrap_or(1.0), ..settings.scaled(turning, compressed_base)? };
    Ok([Scaled { frequencies: Rope::frequencies(turning, base), gain: 1.0 }, compressed])
}
