//! DFlash and DFlash2: a few Qwen3 layers that attend to the model's residuals, and draft a whole block in one step.
//!
//! A drafter is part of its model's graph, whose embedding and head it borrows. The trunk's steps fill its cache.

mod pair;
mod selector;

pub(crate) use pair::Pair;
pub use selector::DFlash;
use tensorweld_graph::{Error, Extent, Scope, Value, ensure};
use tensorweld_ops::{Attend, Layers, Pairing, Rope, append_within, earlier_in_step, gated_mlp, select_rows, tanh};

use crate::decoder::{Decoder, Heads, dense_width, require_silu};
use crate::family::DRAFT_LOGITS;
use crate::hyper::mean;
use crate::{Result, Source, rope};

/// The scope of a drafter within its model's graph.
const SCOPE: &str = "dflash";

/// Returns the normalised vector of each slot after the anchor, and its logits.
fn build<'g>(root: Scope<'g>, target: &Decoder, source: &Source<'_>, cfg: &Config) -> Result<[Value<'g>; 2]> {
    let (own, heads) = (&cfg.decoder, cfg.heads);
    let rope_in = |s| rope::read(s, source, heads.width, Pairing::Halves, |_| 0);
    let cache = |s, rope: &Rope<'g>, sight: &Attend, x| {
        let keys = rope.apply(own.norm(s, "attn_k_norm", heads.project(s, "attn_k", x, heads.keys)));
        append_within(s, sight.extent, keys, heads.project(s, "attn_v", x, heads.keys))
    };

    let s = root.child(SCOPE);
    let (context, rope) = (own.norm(s, "enc.output_norm", s.linear("fc", taps(root, cfg)?, own.width)), rope_in(s)?);
    own.blocks(s).zip(&cfg.sights).for_each(|(s, sight)| _ = cache(s, &rope, sight, context));

    let (root, s) = (root.drafting(), s.drafting());
    let (rope, mut x) = (rope_in(s)?, scaled(target.embedding(root), cfg.input_scale));
    for (s, sight) in own.blocks(s).zip(&cfg.sights) {
        x = x + cfg.convolved(s, "attn", own.norm(s, "attn_norm", x), |x| {
            let queries = rope.apply(own.norm(s, "attn_q_norm", heads.project(s, "attn_q", x, heads.queries)));
            s.linear("attn_output", sight.over(queries, cache(s, &rope, sight, x), None).flatten(), own.width)
        });
        x = x + cfg.convolved(s, "ffn", own.norm(s, "ffn_norm", x), |x| gated_mlp(s, x, cfg.ffn_width));
    }
    let hidden = own.norm(s, "output_norm", select_rows(x));
    let logits = scaled(target.head(root, hidden), cfg.output_scale);
    let logits = cfg.cap.map_or(logits, |cap| tanh(logits / cap) * cap);
    root.output(DRAFT_LOGITS, logits);
    Ok([hidden, logits])
}

fn scaled(x: Value<'_>, factor: f32) -> Value<'_> {
    if factor == 1.0 { x } else { x * factor }
}

/// The residuals that leave the tapped layers, side by side. Of several streams, it reads their mean.
fn taps<'g>(root: Scope<'g>, cfg: &Config) -> Result<Value<'g>> {
    let tap = |layer: &usize| {
        let tapped = root.child(&format!("blk.{layer}")).tapped();
        let residual =
            tapped.ok_or_else(|| Error(format!("it reads layer {layer}, which the model does not offer")))?;
        Ok(if residual.shape().rank() > 1 { mean(residual) } else { residual })
    };
    let all = cfg.taps.iter().map(tap).collect::<Result<Vec<_>>>()?;
    Ok(all.into_iter().reduce(Value::concat).ok_or_else(|| Error("it reads no layer".to_owned()))?)
}

struct Config {
    decoder: Decoder,
    heads: Heads,
    ffn_width: usize,
    /// The model's layers, from 0.
    taps: Vec<usize>,
    /// For each layer.
    sights: Vec<Attend>,
    /// DFlash2's taps, and the channels that share the changes to them.
    convolution: Option<[usize; 2]>,
    input_scale: f32,
    output_scale: f32,
    cap: Option<f32>,
}

/// A setting that `config.json` has in `dflash_config`, or else at the top.
fn setting<T>(gguf: &str, json: &str, read: impl FnOnce(crate::Key<'_>) -> T) -> T {
    read((gguf, &[&format!("dflash_config.{json}"), json]))
}

impl Config {
    /// Windows are rings in a sequence's slot if the model `uses_slots`. Otherwise prefixes could not be cut short.
    fn read(source: &Source<'_>, uses_slots: bool) -> Result<Self> {
        require_silu(source, "hidden_act")?;
        source.require_if_present(("hidden_activation", &[]), "silu")?;
        let (decoder, size) = (Decoder::read_sizes(source)?, |key| setting(key, key, |key| source.size(key)));
        let (heads, scale) =
            (Heads::read(source, &decoder)?, |gguf, json| setting(gguf, json, |key| source.positive(key, Some(1.0))));

        let taps: Vec<usize> = setting("target_layers", "target_layer_ids", |key| source.get(key))?.unwrap_or_default();
        let is_from_one = usize::from(source.is_gguf());
        ensure!(taps.iter().all(|&layer| layer >= is_from_one), "target_layers must count from 1");

        let window = source.get::<usize>(("attention.sliding_window", &["sliding_window"]))?.filter(|&it| it > 0);
        let slides = match source.get::<Vec<&str>>(("", &["layer_types"]))? {
            Some(kinds) => kinds.into_iter().map(|kind| kind == "sliding_attention").collect(),
            None => source.per_block("attention.sliding_window_pattern")?.unwrap_or_default(),
        };
        let is_causal: Option<bool> = source.get(("attention.causal", &["is_causal"]))?;
        let sight = |layer: usize| {
            let window = window.filter(|_| slides.get(layer) == Some(&true));
            let extent = window.filter(|_| uses_slots).map_or(Extent::Whole, Extent::Window);
            let (sees_ahead, reach) = (!is_causal.unwrap_or(window.is_some()), window.filter(|_| !uses_slots));
            Attend { sees_ahead, reach, extent, ..Attend::for_width(heads.width) }
        };
        let convolves = setting("conv_kernel_size", "conv_kernel_size", |key| source.get(key))?.unwrap_or(0usize) > 0;
        let cap = setting("final_logit_softcapping", "final_logit_softcapping", |key| source.get::<f32>(key))?;
        Ok(Self {
            taps: taps.into_iter().map(|layer| layer - is_from_one).collect(),
            sights: (0..decoder.layers).map(sight).collect(),
            convolution: if convolves { Some([size("conv_kernel_size")?, size("conv_group_size")?]) } else { None },
            input_scale: scale("embedding_scale", "input_embedding_scale")?,
            output_scale: scale("logit_scale", "output_multiplier")?,
            cap: cap.filter(|&cap| cap > 0.0),
            ffn_width: dense_width(source)?,
            decoder,
            heads,
        })
    }

    /// DFlash2 convolves a sublayer's input and its result along the block, with taps that the input changes.
    fn convolved<'g>(
        &self,
        s: Scope<'g>,
        name: &str,
        x: Value<'g>,
        sublayer: impl FnOnce(Value<'g>) -> Value<'g>,
    ) -> Value<'g> {
        let Some([taps, group]) = self.convolution else { return sublayer(x) };
        let (width, groups) = (self.decoder.width, self.decoder.width / group);
        let bases = s.tensor(&format!("{name}_conv_base")).expect_shape(&[2, taps, width]).flatten();
        let changes = s.linear(&format!("{name}_conv_proj"), x, 2 * taps * groups);
        let convolve = |first: usize, signal: Value<'g>| {
            let term = |lag: usize| {
                let part = |all: Value<'g>, size: usize| all.slice((first + lag) * size..(first + lag + 1) * size);
                let tap = part(bases, width).reshape(&[groups, group]) + part(changes, groups).reshape(&[groups, 1]);
                tap.flatten() * if lag == 0 { signal } else { earlier_in_step(signal, lag) }
            };
            (1..taps.min(DFlash::MAX_TOKENS)).fold(term(0), |sum, lag| sum + term(lag))
        };
        convolve(taps, sublayer(convolve(0, x)))
    }
}
