//! Qwen3.5 and Qwen3.8, the base of Bonsai 2: Gated DeltaNet layers, with gated attention in every few. Their
//! feed-forward networks are dense or, as `qwen35moe`, mixtures of experts.

use tensorweld_graph::{Error, Scope, Value, ensure};
use tensorweld_ops::{HeadOrder, Layers, Pairing, Rope, Route};
use tensorweld_ops::{
    append, attend_from, causal_conv, delta_rule, gated_experts, gated_mlp, l2_norm, linear, rms_norm, select_rows,
    shared_expert, silu, softmax,
};

use crate::decoder::{Decoder, Heads, LAYER_NAMES, dense_width};
use crate::draft_block::draft_block;
use crate::{Family, Result, Source, rope};

pub(crate) const FAMILY: Family = Family {
    name: "qwen35",
    model_types: &["qwen3_5", "qwen3_5_text"],
    layer_names: &[LAYER_NAMES, OWN_NAMES],
    build: |s, source| build(s, source, FeedForward::Dense { width: dense_width(source)? }),
};

pub(crate) const MOE_FAMILY: Family = Family {
    name: "qwen35moe",
    model_types: &[],
    layer_names: &[],
    build: |s, source| build(s, source, FeedForward::read_experts(source)?),
};

const OWN_NAMES: &[(&str, &str)] = &[
    ("post_attention_norm", "post_attention_layernorm"),
    ("attn_qkv", "linear_attn.in_proj_qkv"),
    ("attn_gate", "linear_attn.in_proj_z"),
    ("ssm_alpha", "linear_attn.in_proj_a"),
    ("ssm_beta", "linear_attn.in_proj_b"),
    ("ssm_a", "linear_attn.A_log"),
    ("ssm_dt.bias", "linear_attn.dt_bias"),
    ("ssm_conv1d", "linear_attn.conv1d"),
    ("ssm_norm", "linear_attn.norm"),
    ("ssm_out", "linear_attn.out_proj"),
];

fn build<'g>(s: Scope<'g>, source: &Source<'_>, ffn: FeedForward) -> Result<Value<'g>> {
    let cfg = Config::read(source)?;
    let Config { decoder, sections, .. } = &cfg;
    // Time, row and column take turns among the pairs, until the row's or column's section is used up.
    let axis = |pair: usize| if sections.get(pair % 3).is_some_and(|&count| pair / 3 < count) { pair % 3 } else { 0 };
    let rope_in = |s| rope::read(s, source, cfg.heads.width, Pairing::Halves, axis);
    let add_feed_forward = |s, x: Value<'g>| x + ffn.apply(s, cfg.norm(s, "post_attention_norm", x));

    let (rope, mut x) = (rope_in(s)?, decoder.embedding(s));
    for (s, &recurrent) in decoder.blocks(s).zip(&cfg.recurrent) {
        let h = cfg.norm(s, "attn_norm", x);
        x = add_feed_forward(
            s,
            x + if recurrent { delta_net(s, &cfg, h) } else { gated_attention(s, &cfg, &rope, h, false) },
        );
    }
    let logits = decoder.head(s, cfg.norm(s, "output_norm", select_rows(x)));

    if source.uses_draft_block()? {
        let layer = |root, s, x| {
            Ok(add_feed_forward(s, x + gated_attention(s, &cfg, &rope_in(root)?, cfg.norm(s, "attn_norm", x), true)))
        };
        draft_block(s, decoder, cfg.norm(s, "output_norm", x), |s, name, x| cfg.norm(s, name, x), layer)?;
    }
    Ok(logits)
}

fn gated_attention<'g>(s: Scope<'g>, cfg: &Config, rope: &Rope<'g>, x: Value<'g>, skips_first: bool) -> Value<'g> {
    let Heads { queries: heads, keys: kv_heads, width: head_width } = cfg.heads;
    let [q, gate] =
        s.linear("attn_q", x, heads * 2 * head_width).reshape(&[heads, 2 * head_width]).split([head_width; 2]);
    let q = rope.apply(cfg.norm(s, "attn_q_norm", q));
    let k = rope.apply(cfg.norm(s, "attn_k_norm", cfg.heads.project(s, "attn_k", x, kv_heads)));
    let v = cfg.heads.project(s, "attn_v", x, kv_heads);
    let mixed = attend_from(q, append(s, k, v), skips_first) * gate.sigmoid();
    s.linear("attn_output", mixed.flatten(), cfg.decoder.width)
}

fn delta_net<'g>(s: Scope<'g>, cfg: &Config, x: Value<'g>) -> Value<'g> {
    let (key_shape, value_shape) = ([cfg.key_heads, cfg.key_width], [cfg.value_heads, cfg.value_width]);
    let (keys, values, heads) = (cfg.key_heads * cfg.key_width, cfg.value_heads * cfg.value_width, cfg.value_heads);
    let channels = 2 * keys + values;
    let [qkv, gate] = project_pair(s, "attn_qkv_gate", [("attn_qkv", channels), ("attn_gate", values)], x);
    let [beta, alpha] = project_pair(s, "ssm_beta_alpha", [("ssm_beta", heads), ("ssm_alpha", heads)], x);

    let taps_shape: &[usize] = if cfg.converted { &[channels, cfg.taps] } else { &[channels, 1, cfg.taps] };
    let taps = s.weight("ssm_conv1d").expect_shape(taps_shape).reshape(&[channels, cfg.taps]);
    let [q, k, v] = silu(causal_conv(qkv, taps)).split([keys, keys, values]);
    let [q, k] = [q, k].map(|x| l2_norm(x.reshape(&key_shape), 1e-6));
    let q = q * (cfg.key_width as f32).sqrt().recip();

    let [rate, bias] = ["ssm_a", "ssm_dt.bias"].map(|name| s.tensor(name).expect_shape(&[heads]));
    let (rate, order) = if cfg.converted { (rate, HeadOrder::Tiled) } else { (-rate.exp(), HeadOrder::Grouped) };
    let decay = (rate * (alpha + bias).softplus()).exp();

    let y = delta_rule(s, [q, k, v.reshape(&value_shape)], decay, beta.sigmoid(), order);
    let y = rms_norm(y, s.weight("ssm_norm"), cfg.decoder.eps) * silu(gate.reshape(&value_shape));
    s.linear("ssm_out", y.flatten(), cfg.decoder.width)
}

/// Two projections of `x`, which newer files stack in the one matrix `fused`.
fn project_pair<'g>(s: Scope<'g>, fused: &str, parts: [(&str, usize); 2], x: Value<'g>) -> [Value<'g>; 2] {
    if s.has(&format!("{fused}.weight")) {
        s.stacked(fused, parts).map(|weight| linear(x, weight))
    } else {
        parts.map(|(name, outputs)| s.linear(name, x, outputs))
    }
}

#[derive(Clone, Copy)]
enum FeedForward {
    Dense { width: usize },
    Experts { count: usize, used: usize, width: usize, shared_width: usize },
}

impl FeedForward {
    fn read_experts(source: &Source<'_>) -> Result<Self> {
        let size = |key: &str| source.size((key, &[]));
        Ok(Self::Experts {
            count: size("expert_count")?,
            used: size("expert_used_count")?,
            width: size("expert_feed_forward_length")?,
            shared_width: size("expert_shared_feed_forward_length")?,
        })
    }

    fn apply<'g>(self, s: Scope<'g>, x: Value<'g>) -> Value<'g> {
        match self {
            Self::Dense { width } => gated_mlp(s, x, width),
            Self::Experts { count, used, width, shared_width } => {
                let route = Route::top(softmax(s.linear("ffn_gate_inp", x, count)), None, used).normalised();
                // Files hold this as a matrix of one row, or as a vector.
                let gate = (x * s.weight("ffn_gate_inp_shexp").flatten().expect_shape(x.shape().axes())).sum();
                gated_experts(s, x, route, width) + shared_expert(s, x, shared_width) * gate.sigmoid()
            }
        }
    }
}

struct Config {
    decoder: Decoder,
    heads: Heads,
    /// For each layer, whether it is a DeltaNet.
    recurrent: Vec<bool>,
    /// How many RoPE pairs follow each coordinate.
    sections: Vec<usize>,
    taps: usize,
    key_heads: usize,
    key_width: usize,
    value_heads: usize,
    value_width: usize,
    /// GGUF's converter adds 1 to norm gains, stores the decay rate as `−exp(A_log)` and reorders the value heads.
    converted: bool,
}

impl Config {
    fn read(source: &Source<'_>) -> Result<Self> {
        let decoder = Decoder::read(source)?;
        let key_width = source.size(("ssm.state_size", &["linear_key_head_dim"]))?;
        let value_heads = source.size(("ssm.time_step_rank", &["linear_num_value_heads"]))?;
        let value_width = source.size_or(("", &["linear_value_head_dim"]), key_width)?;
        source.require_if_present(("ssm.inner_size", &[]), value_heads * value_width)?;
        Ok(Self {
            recurrent: recurrent_layers(source, decoder.layers)?,
            heads: Heads::read(source, &decoder)?,
            decoder,
            sections: source.get(("rope.dimension_sections", &["rope_parameters.mrope_section"]))?.unwrap_or_default(),
            taps: source.size(("ssm.conv_kernel", &["linear_conv_kernel_dim"]))?,
            key_heads: source.size(("ssm.group_count", &["linear_num_key_heads"]))?,
            key_width,
            value_heads,
            value_width,
            converted: source.is_gguf(),
        })
    }

    fn norm<'g>(&self, s: Scope<'g>, name: &str, x: Value<'g>) -> Value<'g> {
        let gain = s.weight(name);
        rms_norm(x, if self.converted { gain } else { gain + 1.0 }, self.decoder.eps)
    }
}

fn recurrent_layers(source: &Source<'_>, layers: usize) -> Result<Vec<bool>> {
    let is_recurrent = |kind: &str| match kind {
        "linear_attention" => Ok(true),
        "full_attention" => Ok(false),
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
