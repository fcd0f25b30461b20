//! Qwen3.8 Flash Next: Qwen3.5's layers and experts around a gated residual of four streams, with attention over
//! chosen blocks of tokens, and an embedding of n-grams.

use tensorweld_graph::{Error, Extent, Input, Scope, Value, Weights, ensure};
use tensorweld_ops::{Attend, Layers, NGrams, Rope, append, append_keys, append_latents, choose_keys};
use tensorweld_ops::{group_rms_norm, mean_pool, select_rows, silu, spaced_conv};

use crate::decoder::{project, require_silu};
use crate::draft_block::draft_block_over;
use crate::glm_dsa::Indexer;
use crate::hyper::{STREAMS, check_streams, mean, spread};
use crate::qwen35::{self, FeedForward, delta_net, gated_attention};
use crate::{Family, Result, Source, folders};

pub(crate) const FAMILY: Family = Family::new("qwen4exp", build)
    .with_folders(&folders::qwen4exp::FOLDER)
    .with_harmless_keys(&["ple.layer_multipliers"]);

fn build<'g>(s: Scope<'g>, source: &Source<'_>) -> Result<Value<'g>> {
    let cfg = Config::read(source)?;
    let (base, decoder) = (&cfg.base, &cfg.base.decoder);
    let layer = |s, rope: &Rope<'g>, layer: usize, streams| {
        let is_recurrent = layer < decoder.layers && base.recurrent[layer];
        if cfg.blocks[layer] == 0 {
            source.ignore(&format!("blk.{layer}.indexer."));
        }
        let streams = cfg.around(s, "hc_attn", streams, |x| match is_recurrent {
            true => delta_net(s, base, x, if cfg.has_sigmoid_gate { Value::sigmoid } else { silu }),
            false => attention(s, &cfg, rope, cfg.blocks[layer], x),
        });
        cfg.around(s, "hc_ffn", streams, |x| cfg.ffn.apply(s, x))
    };

    // It comes first so that a GPU, which leaves this lookup to the CPU, need not stop for it.
    let ngrams = look_up_ngrams(s, source, decoder.layers)?;
    let (rope, mut streams) = (base.rope(s, source)?, spread(decoder.embedding(s)));
    for (nth, s) in decoder.blocks(s).enumerate() {
        if let Some(lookup) = ngrams.as_ref().filter(|lookup| lookup.layer == nth) {
            streams = add_ngrams(s, &cfg, lookup, streams);
        }
        streams = s.tap(layer(s, &rope, nth, streams));
    }
    let logits = decoder.head(s, cfg.merge(s, "output_hc", select_rows(streams)));

    if source.uses_draft_block()? {
        let layer = |root, s, streams| Ok(layer(s, &base.rope(root, source)?, decoder.layers, streams));
        let finish = |_, nextn, streams| [streams, cfg.merge(nextn, "hc_head", streams)];
        draft_block_over(s, decoder, streams, |s, name, x| cfg.norm(s, name, x), layer, finish)?;
    }
    Ok(logits)
}

/// Attends to the tokens of the chosen blocks and of the unfinished one or, if `block` is zero, to all.
fn attention<'g>(s: Scope<'g>, cfg: &Config, rope: &Rope<'g>, block: usize, x: Value<'g>) -> Value<'g> {
    let (attend, decoder) = (Attend::for_width(cfg.base.heads.width), &cfg.base.decoder);
    gated_attention(s, &cfg.base, rope, x, |[q, k, v]| {
        let Some(&Indexer { heads, width, top_k }) = cfg.indexer.as_ref().filter(|_| block > 0) else {
            return attend.over(q, append(s, k, v), None);
        };
        let own = s.child("indexer");
        let [probes, key] = project(own, "qk_proj", [("q_proj", heads * width), ("k_proj", width)], x);
        let key = cfg.base.norm(own, "k_norm", mean_pool(own, key, block));
        let first = if decoder.sees_images { rope.remembered_at_start_of(own, block) } else { rope.at_start_of(block) };
        let keys = append_keys(own, Extent::Blocks(block), first.apply(key));
        let probes = cfg.base.norm(own, "q_norm", probes.reshape(&[heads, width]));
        let equal_weights = probes.slice(0..1).flatten() * 0.0 + 1.0;
        let chosen = choose_keys(rope.apply(probes), equal_weights, keys, top_k / block);

        let attend = Attend { value_width: Some(v.shape().last()), run: Some(block), ..attend };
        attend.over(q, append_latents(s, Extent::Whole, v.concat(k)), Some(chosen))
    })
}

/// Each token's n-grams, and where they join the streams.
struct Lookup<'g> {
    embedding: Value<'g>,
    layer: usize,
    taps: usize,
    longest: usize,
}

fn look_up_ngrams<'g>(s: Scope<'g>, source: &Source<'_>, layers: usize) -> Result<Option<Lookup<'g>>> {
    let layer = match source.get::<Vec<usize>>(("ple.layers", &[]))?.unwrap_or_default()[..] {
        [] => return Ok(None),
        [layer] if layer < layers => layer,
        ref other => return Err(Error(format!("ple.layers is {other:?}; expected one of the {layers} layers")).into()),
    };
    let size = |key: &str| source.size((key, &[]));
    let (longest, multipliers) = (size("ple.ngram_size")?, source.require::<Vec<i64>>("ple.layer_multipliers")?);
    let [firsts, counts] = ["ple.head_offsets", "ple.head_vocab_sizes"].map(|key| source.require::<Vec<usize>>(key));
    let heads: Vec<_> = firsts?.into_iter().zip(counts?).map(Into::into).collect();
    let agree = multipliers.len() == longest && heads.len() == (longest - 1) * size("ple.heads_per_ngram")?;
    ensure!(agree, "the multipliers and the heads under ple do not match its ngram_size of {longest}");

    let ngrams = NGrams { multipliers, heads, boundary: source.require("ple.eos_token_id")? };
    let owner = if source.is_gguf() { String::new() } else { format!("blk.{layer}.") };
    let table = s.weight(&format!("{owner}per_layer_token_embd"));
    let mut embedding = ngrams.embed(s.input(Input::Tokens), table);
    if table.scope().has("scale") {
        embedding = embedding * table.scope().tensor("scale").expect_shape(&[1]);
    }
    Ok(Some(Lookup { embedding, layer, taps: size("ple.conv_kernel")?, longest }))
}

/// Each stream takes as much of the n-grams' value as their key matches it, and a convolution of that.
fn add_ngrams<'g>(s: Scope<'g>, cfg: &Config, lookup: &Lookup<'g>, streams: Value<'g>) -> Value<'g> {
    let (shape, width) = (streams.shape(), cfg.base.decoder.width);
    let key = s.linear("ple_key", lookup.embedding, shape.width()).reshape(shape.axes());
    let affinity = (cfg.norm(s, "ple_norm_key", key) * cfg.norm(s, "ple_norm_query", streams)).sum();
    let affinity = affinity / (width as f32).sqrt();
    let sign = (affinity * 1e30).at_most(1.0).at_least(-1.0);
    let gate = ((affinity * sign).at_least(1e-6).sqrt() * sign).sigmoid();
    let gated = gate * s.linear("ple_value", lookup.embedding, width);

    let taps = s.weight("ple_conv1d").reshape(&[shape.width(), lookup.taps]);
    let filtered = spaced_conv(cfg.norm(s, "ple_norm_conv", gated).flatten(), taps, lookup.longest);
    streams + (gated + silu(filtered).reshape(shape.axes()))
}

struct Config {
    base: qwen35::Config,
    ffn: FeedForward,
    /// Of the gates on reading the streams.
    rank: usize,
    /// For each layer, the tokens of a block that its indexer scores, or zero.
    blocks: Vec<usize>,
    indexer: Option<Indexer>,
    /// Whether the gate on a delta net's output is a sigmoid, as in every GGUF file, or SiLU.
    has_sigmoid_gate: bool,
}

impl Config {
    fn read(source: &Source<'_>) -> Result<Self> {
        let mut base = qwen35::Config::read(source)?;
        if base.is_from_mlx() {
            base.has_centred_gains = has_centred_gains(source, base.decoder.layers)?;
        }
        let has_sigmoid_gate = source.is_gguf() || source.get(("", &["output_gate_type"]))? == Some("sigmoid");
        if !has_sigmoid_gate {
            require_silu(source, "output_gate_type")?;
        }
        let blocks = source.per_block("attention.compress_ratios")?.unwrap_or(vec![0; base.decoder.layers + 1]);
        let indexer = blocks.iter().any(|&block| block > 0).then(|| Indexer::read(source)).transpose()?;
        for (indexer, &block) in indexer.iter().cycle().zip(&blocks).filter(|&(_, &block)| block > 0) {
            indexer.blocks(block)?;
        }
        check_streams(source)?;
        let rank = source.size(("hyper_connection.low_rank", &[]))?;
        Ok(Self { base, ffn: FeedForward::read_experts(source)?, rank, blocks, indexer, has_sigmoid_gate })
    }

    /// Normalises each stream on its own.
    fn norm<'g>(&self, s: Scope<'g>, name: &str, x: Value<'g>) -> Value<'g> {
        group_rms_norm(x, self.base.gain(s, name), self.base.decoder.eps)
    }

    /// Passes `[streams, width]` through a sublayer, whose gates' tensors are named after `name`.
    fn around<'g>(
        &self,
        s: Scope<'g>,
        name: &str,
        streams: Value<'g>,
        sublayer: impl FnOnce(Value<'g>) -> Value<'g>,
    ) -> Value<'g> {
        let [norm, fused, down, inject] =
            ["norm", "down_inject", "down", "inject"].map(|part| format!("{name}_{part}"));
        let normalised = self.norm(s, &norm, streams);
        let [low, write] = project(s, &fused, [(&down, self.rank), (&inject, STREAMS)], normalised.flatten());
        let write = (write / STREAMS as f32).sigmoid() * 2.0;
        streams + sublayer(self.gated_mean(s, name, normalised, low)) * write.reshape(&[STREAMS, 1])
    }

    /// Reads the streams one last time.
    fn merge<'g>(&self, s: Scope<'g>, name: &str, streams: Value<'g>) -> Value<'g> {
        let normalised = self.norm(s, &format!("{name}_norm"), streams);
        self.gated_mean(s, name, normalised, s.linear(&format!("{name}_down"), normalised.flatten(), self.rank))
    }

    fn gated_mean<'g>(&self, s: Scope<'g>, name: &str, normalised: Value<'g>, low: Value<'g>) -> Value<'g> {
        let shape = normalised.shape();
        let gates = s.linear(&format!("{name}_up"), silu(low / STREAMS as f32), shape.width()).sigmoid();
        mean(normalised * gates.reshape(shape.axes()))
    }
}

/// mlx-vlm leaves norm gains as transformers has them, less 1, but other conversions to MLX add the 1. Nothing but their
/// values tells them apart: in the published model, some kinds of gain average about zero without it.
fn has_centred_gains(source: &Source<'_>, layers: usize) -> Result<bool> {
    for kind in ["hc_attn_norm", "hc_ffn_norm", "attn_q_norm", "indexer.q_norm"] {
        let mut gains = Vec::new();
        for weight in (0..layers).filter_map(|layer| source.find(&format!("blk.{layer}.{kind}.weight")).ok()) {
            let start = gains.len();
            gains.resize(start + weight.shape.width(), 0.0);
            weight.format.decode(&weight.blocks(source.checkpoint)?.to_bytes(), &mut gains[start..]);
        }
        if gains.iter().sum::<f32>() < 0.5 * gains.len() as f32 {
            return Ok(true);
        }
    }
    Ok(false)
}
