//! Gemma 4: windowed attention with a global layer in every few, and a dense network with, in the 26B, a mixture of
//! experts beside it. Every sublayer is normalised on both sides.

use tensorweld_graph::{Extent, Scope, Value};
use tensorweld_ops::{Activation, Attend, Layers, Pairing, Rope, Routing};
use tensorweld_ops::{append_within, rms_norm, select_rows, softmax, tanh, unit_rms};

use crate::decoder::{Decoder, Heads};
use crate::mixture::refuse_groups;
use crate::rope::Settings;
use crate::{Family, Result, Source, folders, rope};

pub(crate) const FAMILY: Family =
    Family::new("gemma4", build).with_folders(&folders::gemma4::FOLDER).with_harmless_keys(&[]);

fn build<'g>(s: Scope<'g>, source: &Source<'_>) -> Result<Value<'g>> {
    refuse_variants(source)?;
    let (cfg, experts) = (Decoder::read(source)?, Experts::read(source)?);
    let (ffn_widths, kv_heads) = (source.sizes("feed_forward_length")?, source.sizes("attention.head_count_kv")?);
    let (queries, kinds) =
        (source.size(("attention.head_count", &[]))?, [Kind::global(s, source)?, Kind::windowed(s, source)?]);
    let pattern = "attention.sliding_window_pattern";
    let is_windowed: Vec<bool> = source.per_block(pattern)?.map_or_else(|| source.require(pattern), Ok)?;

    let mut x = cfg.embedding(s) * (cfg.width as f32).sqrt();
    for (layer, s) in cfg.blocks(s).enumerate() {
        let kind = &kinds[usize::from(is_windowed[layer])];
        let heads = Heads { queries, keys: kv_heads[layer], width: kind.head_width };
        x = x + cfg.norm(s, "post_attention_norm", attention(s, &cfg, kind, heads, cfg.norm(s, "attn_norm", x)));

        let mut y = Activation::Gelu.mlp(s, cfg.norm(s, "ffn_norm", x), ffn_widths[layer]);
        if let Some(experts) = experts.as_ref().filter(|_| s.has("ffn_gate_inp.weight")) {
            y = cfg.norm(s, "post_ffw_norm_1", y) + cfg.norm(s, "post_ffw_norm_2", experts.apply(s, &cfg, x));
        }
        x = x + cfg.norm(s, "post_ffw_norm", y);
        if s.has("layer_output_scale.weight") {
            x = x * s.weight("layer_output_scale").expect_shape(&[1]);
        }
        s.tap(x);
    }
    let logits = cfg.head(s, cfg.norm(s, "output_norm", select_rows(x)));
    // llama.cpp has a cap of its own for a file that names none.
    let cap = source.get::<f32>(("final_logit_softcapping", &[]))?.or(source.is_gguf().then_some(30.0));
    let cap = cap.filter(|&cap| cap > 0.0);
    Ok(cap.map_or(logits, |cap| tanh(logits / cap) * cap))
}

pub(crate) fn refuse_variants(source: &Source<'_>) -> Result<()> {
    source.refuse_variant("embedding_length_per_layer_input", "per-layer embeddings, such as Gemma's E2B and E4B,")?;
    source.refuse_variant("attention.shared_kv_layers", "layers that share their keys and values")
}

fn attention<'g>(s: Scope<'g>, cfg: &Decoder, kind: &Kind<'g>, heads: Heads, x: Value<'g>) -> Value<'g> {
    let (q, k) = (heads.project(s, "attn_q", x, heads.queries), heads.project(s, "attn_k", x, heads.keys));
    let v = unit_rms(if s.has("attn_v.weight") { heads.project(s, "attn_v", x, heads.keys) } else { k }, cfg.eps);
    let [q, k] = [("attn_q_norm", q), ("attn_k_norm", k)].map(|(name, x)| kind.rope.apply(cfg.norm(s, name, x)));
    let mixed = Attend { scale: 1.0, ..Attend::default() }.over(q, append_within(s, kind.extent, k, v), None);
    s.linear("attn_output", mixed.flatten(), cfg.width)
}

/// What global layers and windowed ones differ in.
struct Kind<'g> {
    extent: Extent,
    head_width: usize,
    rope: Rope<'g>,
}

impl<'g> Kind<'g> {
    /// Most of its pairs do not turn, which GGUF says in `rope_freqs`.
    fn global(s: Scope<'g>, source: &Source<'_>) -> Result<Self> {
        let head_width = source.size(("attention.key_length", &[]))?;
        source.require_if_present(("attention.value_length", &[]), head_width)?;
        let rope = Settings::of_kind(source, "full_attention").whole_rope(s, head_width, Pairing::Halves)?;
        Ok(Self { extent: Extent::Whole, head_width, rope })
    }

    fn windowed(s: Scope<'g>, source: &Source<'_>) -> Result<Self> {
        let head_width = source.size(("attention.key_length_swa", &[]))?;
        source.require_if_present(("attention.value_length_swa", &[]), head_width)?;
        let settings = Settings::of_kind(source, "sliding_attention");
        let rope = if source.is_gguf() {
            // GGUF's scheme is for global layers alone.
            let turning = source.size_or(("rope.dimension_count_swa", &[]), head_width)?;
            rope::check_fits(turning, head_width)?;
            let frequencies = Rope::frequencies(turning, source.positive(("rope.freq_base_swa", &[]), Some(10_000.0))?);
            Rope::new(s, s.child("rope").constant(&frequencies), |_| 0, Pairing::Halves).stretched(settings.gain()?)
        } else {
            settings.whole_rope(s, head_width, Pairing::Halves)?
        };
        Ok(Self { extent: Extent::Window(source.size(("attention.sliding_window", &[]))?), head_width, rope })
    }
}

struct Experts {
    count: usize,
    used: usize,
    width: usize,
}

impl Experts {
    fn read(source: &Source<'_>) -> Result<Option<Self>> {
        let size = |key: &str| source.size((&format!("expert_{key}"), &[]));
        if source.get(("expert_count", &[]))?.unwrap_or(0usize) == 0 {
            return Ok(None);
        }
        refuse_groups(source)?;
        Ok(Some(Self { count: size("count")?, used: size("used_count")?, width: size("feed_forward_length")? }))
    }

    /// The router and the experts each normalise the residual in their own way.
    fn apply<'g>(&self, s: Scope<'g>, cfg: &Decoder, x: Value<'g>) -> Value<'g> {
        let gain = s.child("ffn_gate_inp").tensor("scale") / (cfg.width as f32).sqrt();
        let scores = softmax(s.linear("ffn_gate_inp", rms_norm(x, gain, cfg.eps), self.count));
        let mut route = Routing::top(scores, None, self.used).normalised();
        if s.has("ffn_down_exps.scale") {
            route = route.scaled_each(s.tensor("ffn_down_exps.scale"));
        }
        route.apply(s, cfg.norm(s, "pre_ffw_norm_2", x), self.width, Activation::Gelu)
    }
}
