//! Qwen3.5 and Qwen3.8, the base of Bonsai 2: Gated DeltaNet layers, with gated attention in every few. Their
//! feed-forward networks are dense or, as `qwen35moe`, mixtures of experts.

use tensorweld_graph::{Error, Scope, Value, Weights, ensure};
use tensorweld_ops::{Activation, Attend, HeadOrder, Layers, Pairing, Rope, Routing};
use tensorweld_ops::{append, causal_conv, gated_mlp, l2_norm, rms_norm, scan, select_rows, silu, softmax};

use crate::decoder::{Decoder, Heads, dense_width, project};
use crate::draft_block::draft_block;
use crate::mixture::refuse_groups;
use crate::{Family, Result, Source, folders, rope};

pub(crate) const FAMILY: Family =
    Family::new("qwen35", |s, source| build(s, source, FeedForward::Dense { width: dense_width(source)? }))
        .with_folders(&folders::qwen::QWEN35)
        .with_harmless_keys(&[]);

pub(crate) const MOE_FAMILY: Family =
    Family::new("qwen35moe", |s, source| build(s, source, FeedForward::read_experts(source)?))
        .with_folders(&folders::qwen::QWEN35_MOE)
        .with_harmless_keys(&[]);

fn build<'g>(s: Scope<'g>, source: &Source<'_>, ffn: FeedForward) -> Result<Value<'g>> {
    let cfg = Config::read(source)?;
    let (decoder, attend) = (&cfg.decoder, Attend::for_width(cfg.heads.width));
    let attention = |s, rope: &Rope<'g>, attend: Attend, x| {
        gated_attention(s, &cfg, rope, x, |[q, k, v]| attend.over(q, append(s, k, v), None))
    };
    let add_feed_forward = |s, x: Value<'g>| x + ffn.apply(s, cfg.norm(s, "post_attention_norm", x));

    let (rope, mut x) = (cfg.rope(s, source)?, decoder.embedding(s));
    for (s, &recurrent) in decoder.blocks(s).zip(&cfg.recurrent) {
        let h = cfg.norm(s, "attn_norm", x);
        x = x + if recurrent { delta_net(s, &cfg, h, silu) } else { attention(s, &rope, attend, h) };
        x = s.tap(add_feed_forward(s, x));
    }
    let logits = decoder.head(s, cfg.norm(s, "output_norm", select_rows(x)));

    if source.uses_draft_block()? {
        let layer = |root, s, x| {
            let (rope, from_second) = (cfg.rope(root, source)?, Attend { skips_first: true, ..attend });
            Ok(add_feed_forward(s, x + attention(s, &rope, from_second, cfg.norm(s, "attn_norm", x))))
        };
        draft_block(s, decoder, cfg.norm(s, "output_norm", x), |s, name, x| cfg.norm(s, name, x), layer)?;
    }
    Ok(logits)
}

/// `attend` takes the queries, the keys and the values.
pub(crate) fn gated_attention<'g>(
    s: Scope<'g>,
    cfg: &Config,
    rope: &Rope<'g>,
    x: Value<'g>,
    attend: impl FnOnce([Value<'g>; 3]) -> Value<'g>,
) -> Value<'g> {
    let Heads { queries: heads, keys: kv_heads, width: head_width } = cfg.heads;
    let [q, gate] =
        s.linear("attn_q", x, heads * 2 * head_width).reshape(&[heads, 2 * head_width]).split([head_width; 2]);
    let q = rope.apply(cfg.norm(s, "attn_q_norm", q));
    let k = rope.apply(cfg.norm(s, "attn_k_norm", cfg.heads.project(s, "attn_k", x, kv_heads)));
    let mixed = attend([q, k, cfg.heads.project(s, "attn_v", x, kv_heads)]) * gate.sigmoid();
    s.linear("attn_output", mixed.flatten(), cfg.decoder.width)
}

/// `opening` is the activation of the output's gate.
pub(crate) fn delta_net<'g>(
    s: Scope<'g>,
    cfg: &Config,
    x: Value<'g>,
    opening: fn(Value<'g>) -> Value<'g>,
) -> Value<'g> {
    let (key_shape, value_shape) = ([cfg.key_heads, cfg.key_width], [cfg.value_heads, cfg.value_width]);
    let (keys, values, heads) = (cfg.key_heads * cfg.key_width, cfg.value_heads * cfg.value_width, cfg.value_heads);
    let channels = 2 * keys + values;
    let [qkv, gate] = project(s, "attn_qkv_gate", [("attn_qkv", channels), ("attn_gate", values)], x);
    let [beta, alpha] = project(s, "ssm_beta_alpha", [("ssm_beta", heads), ("ssm_alpha", heads)], x);

    let taps_shape: &[usize] = match cfg.writer {
        Writer::Transformers => &[channels, 1, cfg.taps],
        Writer::Mlx => &[channels, cfg.taps, 1],
        Writer::Gguf => &[channels, cfg.taps],
    };
    let taps = s.weight("ssm_conv1d").expect_shape(taps_shape).reshape(&[channels, cfg.taps]);
    let [q, k, v] = silu(causal_conv(qkv, taps)).split([keys, keys, values]);
    let [q, k] = [q, k].map(|x| l2_norm(x.reshape(&key_shape), 1e-6));
    let q = q * (cfg.key_width as f32).sqrt().recip();

    let [rate, bias] = [cfg.decoder.decay_rates(s), s.tensor("ssm_dt.bias")].map(|each| each.expect_shape(&[heads]));
    let order = if cfg.writer == Writer::Gguf { HeadOrder::Tiled } else { HeadOrder::Grouped };
    let decay = (rate * (alpha + bias).softplus()).exp();

    let y = scan(s, [q, k, v.reshape(&value_shape)], decay, Some(beta.sigmoid()), order);
    let y = rms_norm(y, s.weight("ssm_norm"), cfg.decoder.eps) * opening(gate.reshape(&value_shape));
    s.linear("ssm_out", y.flatten(), cfg.decoder.width)
}

#[derive(Clone, Copy)]
pub(crate) enum FeedForward {
    Dense { width: usize },
    Experts { count: usize, used: usize, width: usize, shared_width: usize, normalises_weights: bool },
}

impl FeedForward {
    pub fn read_experts(source: &Source<'_>) -> Result<Self> {
        let size = |gguf: &str, json: &str| source.size((gguf, &[json]));
        refuse_groups(source)?;
        source.require_if_present(("expert_gating_func", &[]), 1u32)?;
        source.require_if_present(("expert_weights_scale", &[]), 1f32)?;
        Ok(Self::Experts {
            normalises_weights: source.get(("expert_weights_norm", &[]))?.unwrap_or(true),
            count: size("expert_count", "num_experts")?,
            used: size("expert_used_count", "num_experts_per_tok")?,
            width: size("expert_feed_forward_length", "moe_intermediate_size")?,
            shared_width: size("expert_shared_feed_forward_length", "shared_expert_intermediate_size")?,
        })
    }

    pub fn apply<'g>(self, s: Scope<'g>, x: Value<'g>) -> Value<'g> {
        match self {
            Self::Dense { width } => gated_mlp(s, x, width),
            Self::Experts { count, used, width, shared_width, normalises_weights } => {
                let route = Routing::top(softmax(s.linear("ffn_gate_inp", x, count)), None, used);
                let route = if normalises_weights { route.normalised() } else { route };
                // Files hold this as a matrix of one row, or as a vector.
                let gate = (x * s.weight("ffn_gate_inp_shexp").flatten().expect_shape(x.shape().axes())).sum();
                route.apply(s, x, width, Activation::Silu)
                    + Activation::Silu.shared_expert(s, x, shared_width) * gate.sigmoid()
            }
        }
    }
}

pub(crate) struct Config {
    pub decoder: Decoder,
    pub heads: Heads,
    /// For each layer, whether it is a DeltaNet.
    pub recurrent: Vec<bool>,
    /// The coordinate that each RoPE pair follows.
    axes: Vec<usize>,
    taps: usize,
    key_heads: usize,
    key_width: usize,
    value_heads: usize,
    value_width: usize,
    writer: Writer,
    /// Whether the file holds each norm's gain less 1.
    pub has_centred_gains: bool,
}

/// Whose conventions the tensors follow.
#[derive(Clone, Copy, PartialEq)]
enum Writer {
    Transformers,
    /// It adds 1 to Qwen3.5's norm gains. Only the order of the convolution's axes shows that it has.
    Mlx,
    /// It adds 1 too, and reorders the value heads.
    Gguf,
}

impl Writer {
    fn of(source: &Source<'_>, layers: usize) -> Self {
        if source.is_gguf() {
            return Self::Gguf;
        }
        let taps = (0..layers).find_map(|layer| source.find(&format!("blk.{layer}.ssm_conv1d.weight")).ok());
        if taps.is_some_and(|taps| taps.shape.last() == 1) { Self::Mlx } else { Self::Transformers }
    }
}

impl Config {
    pub fn read(source: &Source<'_>) -> Result<Self> {
        let decoder = Decoder::read(source)?;
        let key_width = source.size(("ssm.state_size", &["linear_key_head_dim"]))?;
        let value_heads = source.size(("ssm.time_step_rank", &["linear_num_value_heads"]))?;
        let value_width = source.size_or(("", &["linear_value_head_dim"]), key_width)?;
        source.require_if_present(("ssm.inner_size", &[]), value_heads * value_width)?;
        let writer = Writer::of(source, decoder.layers);
        let heads = Heads::read(source, &decoder)?;
        Ok(Self {
            recurrent: recurrent_layers(source, decoder.layers)?,
            axes: rope_axes(source, heads.width)?,
            heads,
            writer,
            has_centred_gains: writer == Writer::Transformers,
            decoder,
            taps: source.size(("ssm.conv_kernel", &["linear_conv_kernel_dim"]))?,
            key_heads: source.size(("ssm.group_count", &["linear_num_key_heads"]))?,
            key_width,
            value_heads,
            value_width,
        })
    }

    /// Whether MLX's tools have converted the file.
    pub fn is_from_mlx(&self) -> bool {
        self.writer == Writer::Mlx
    }

    pub fn rope<'g>(&self, s: Scope<'g>, source: &Source<'_>) -> Result<Rope<'g>> {
        rope::read(s, source, self.heads.width, Pairing::Halves, |pair| self.axes[pair])
    }

    pub fn gain<'g>(&self, s: Scope<'g>, name: &str) -> Value<'g> {
        if self.has_centred_gains { s.weight(name) + 1.0 } else { s.weight(name) }
    }

    pub fn norm<'g>(&self, s: Scope<'g>, name: &str, x: Value<'g>) -> Value<'g> {
        rms_norm(x, self.gain(s, name), self.decoder.eps)
    }
}

/// Time, row and column take turns among the pairs, until the row's or column's section is used up.
fn rope_axes(source: &Source<'_>, head_width: usize) -> Result<Vec<usize>> {
    let settings = rope::Settings::of(source)?;
    let pairs = settings.dims(head_width)? / 2;
    let sections: Vec<usize> = settings.get("dimension_sections", "mrope_section")?.unwrap_or(vec![11, 11, 10]);
    let has_room = |pair: usize| sections.get(pair % 3).is_some_and(|&count| pair / 3 < count);

    // llama.cpp repeats the sections, and gives a pair without room a fourth coordinate, which stands still in text.
    let total = sections.iter().fold(0, |total, &count| usize::saturating_add(total, count));
    let period = if source.is_gguf() { total.max(1) } else { pairs };
    let order = ("rope.section_order", &[][..]);
    if source.get(order)?.unwrap_or("tyxz") == "tyxz" {
        let is_covered = !source.is_gguf() || (0..pairs).all(|pair| has_room(pair % period));
        ensure!(is_covered, "rope.dimension_sections is {sections:?}, which leaves pairs to a fourth coordinate");
    } else if source.extras.images {
        // Another order changes nothing in text.
        source.require_if_present(order, "tyxz")?;
    }
    Ok((0..pairs).map(|pair| pair % period).map(|pair| if has_room(pair) { pair % 3 } else { 0 }).collect())
}

fn recurrent_layers(source: &Source<'_>, layers: usize) -> Result<Vec<bool>> {
    let is_recurrent = |kind: &str| match kind {
        "linear_attention" => Ok(true),
        "full_attention" | "indexed_attention" => Ok(false),
        other => Err(Error(format!("layer_types holds {other:?}; expected linear_attention or full_attention"))),
    };
    let flags: Vec<bool> = if let Some(flags) = source.get(("attention.recurrent_layers", &[]))? {
        flags
    } else if let Some(kinds) = source.get::<Vec<&str>>(("", &["layer_types"]))? {
        kinds.into_iter().map(is_recurrent).collect::<std::result::Result<_, _>>()?
    } else {
        let interval = source.size_or(("full_attention_interval", &["full_attention_interval"]), 4)?;
        (1..=layers).map(|nth| nth % interval != 0).collect()
    };
    ensure!(flags.len() >= layers, "the file gives the kinds of {} of its {layers} layers", flags.len());
    Ok(flags)
}
