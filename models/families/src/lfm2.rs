//! LFM2 and LFM2.5: gated short convolutions, with attention in every few layers. The feed-forward networks are dense
//! or, in `lfm2moe`, mostly mixtures of experts.

use tensorweld_extend::{
    Activation, BuildResult, Decoder, Family, Heads, LAYER_NAMES, Layers, Moe, NameTable, Pairing,
};
use tensorweld_extend::{RopeSettings, Scope, Scoring, SelfAttention, Source, Value};
use tensorweld_extend::{causal_conv, read_rope, select_rows, stacked_linears};

use crate::layers::feed_forward::{FeedForward, MOE_INTERMEDIATE_SIZE};
use crate::layers::windows::read_window;

pub(crate) const FAMILY: Family = Family::new("lfm2", |s, source| build(s, source, read_dense(source)?))
    .with_safetensors(&["lfm2"], &[NAMES, LAYER_NAMES])
    .with_config_defaults(CONFIG_DEFAULTS)
    .with_strict_checks(&[]);

pub(crate) const MOE_FAMILY: Family = Family::new("lfm2moe", |s, source| build(s, source, read_experts(source)?))
    .with_safetensors(&["lfm2_moe"], &[NAMES, LAYER_NAMES])
    .with_config_defaults(MOE_CONFIG_DEFAULTS)
    .with_strict_checks(&[]);

fn build<'g>(s: Scope<'g>, source: &Source<'_>, feed_forward: FeedForward) -> BuildResult<Value<'g>> {
    let Config { decoder, heads, conv_kernel, sliding_window } = Config::read(source)?;
    let attention = SelfAttention::new(heads)
        .with_rope(read_rope(s, source, heads.width, Pairing::Halves, |_| 0)?)
        .with_qk_norm(decoder.eps)
        .with_sliding_window(sliding_window);

    let mut x = decoder.embedding(s);
    for (layer, s) in decoder.blocks(s).enumerate() {
        let normed = decoder.norm(s, "attn_norm", x);
        let is_conv = s.has("shortconv.conv.weight");
        x = x + if is_conv {
            short_conv(s.child("shortconv"), normed, conv_kernel)
        } else {
            attention.apply(s, normed)
        };
        x = s.tap(feed_forward.apply(s, layer, decoder.norm(s, "ffn_norm", x), Some(x)));
    }
    // Despite its name, this is the final norm.
    Ok(decoder.head(s, decoder.norm(s, "token_embd_norm", select_rows(x))))
}

/// `out_proj(C · conv(B · x))`, with a causal depthwise convolution and no activation.
fn short_conv<'g>(s: Scope<'g>, hidden: Value<'g>, conv_kernel: usize) -> Value<'g> {
    let width = hidden.shape().last();
    let [b, c, x] = stacked_linears(s, "in_proj", [("b", width), ("c", width), ("x", width)], hidden);
    let mut convolved = causal_conv(b * x, s.weight("conv").reshape(&[width, conv_kernel]));
    if s.has("conv.bias") {
        convolved = convolved + s.tensor("conv.bias").expect_shape(&[width]);
    }
    s.linear("out_proj", c * convolved, width)
}

struct Config {
    decoder: Decoder,
    heads: Heads,
    /// The number of taps: transformers' `conv_L_cache`.
    conv_kernel: usize,
    sliding_window: Option<usize>,
}

const CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 2560, "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
    "max_position_embeddings": 128000, "norm_eps": 1e-05, "rope_theta": 1000000.0, "conv_L_cache": 3
}"#;

const MOE_CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 2048, "intermediate_size": 7168, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": 8, "max_position_embeddings": 128000, "norm_eps": 1e-05, "rope_theta": 1000000.0,
    "conv_L_cache": 3, "moe_intermediate_size": 1792, "num_experts": 32, "num_experts_per_tok": 4
}"#;

impl Config {
    fn read(source: &Source<'_>) -> BuildResult<Self> {
        source.require_if_present(("attention.causal", &["is_causal"]), true)?;
        RopeSettings::read(source)?.require_whole_heads()?;
        let decoder = Decoder::read_sizes(source, ("attention.layer_norm_rms_epsilon", &["norm_eps"]))?;
        Ok(Self {
            heads: Heads::read(source, &decoder)?,
            conv_kernel: source.size(("shortconv.l_cache", &["conv_L_cache"]))?,
            sliding_window: read_window(source, ("attention.sliding_window", &[]))?,
            decoder,
        })
    }
}

/// The MLP's size comes from its tensors, since `block_auto_adjust_ff_dim` changes the one that a folder states.
fn read_dense(source: &Source<'_>) -> BuildResult<FeedForward> {
    Ok(FeedForward { intermediate_size: source.tensor_shape(0, "ffn_down.weight")?.last(), moe: None })
}

fn read_experts(source: &Source<'_>) -> BuildResult<FeedForward> {
    source.require_if_present(("expert_gating_func", &[]), 2u32)?;
    let moe = Moe::plain(source, source.size(MOE_INTERMEDIATE_SIZE)?, Activation::Silu, Scoring::Sigmoid)?
        .with_scaling_factor(source.positive(("expert_weights_scale", &["routed_scaling_factor"]), Some(1.0))?);
    let norm_topk_prob = source.get(("expert_weights_norm", &["norm_topk_prob"]))?.unwrap_or(true);
    FeedForward::sparse(source, if norm_topk_prob { moe.normalising_with_eps(1e-6) } else { moe.without_normalising() })
}

const NAMES: NameTable = &[
    ("token_embd_norm", "embedding_norm"),
    ("attn_norm", "operator_norm"),
    ("attn_q_norm", "self_attn.q_layernorm"),
    ("attn_k_norm", "self_attn.k_layernorm"),
    ("attn_output", "self_attn.out_proj"),
    ("shortconv", "conv"),
    ("ffn_norm", "ffn_norm"),
    ("ffn_gate", "feed_forward.w1"),
    ("ffn_up", "feed_forward.w3"),
    ("ffn_down", "feed_forward.w2"),
    ("ffn_gate", "feed_forward.gate_proj"),
    ("ffn_up", "feed_forward.up_proj"),
    ("ffn_down", "feed_forward.down_proj"),
    ("ffn_gate_inp", "feed_forward.gate"),
    ("exp_probs_b.bias", "feed_forward.expert_bias"),
    ("ffn_gate_exps", "feed_forward.experts.w1"),
    ("ffn_up_exps", "feed_forward.experts.w3"),
    ("ffn_down_exps", "feed_forward.experts.w2"),
    ("ffn_gate_up_exps.weight", "feed_forward.experts.gate_up_proj"),
    ("ffn_down_exps.weight", "feed_forward.experts.down_proj"),
    ("ffn_gate_exps", "feed_forward.switch_mlp.gate_proj"),
    ("ffn_up_exps", "feed_forward.switch_mlp.up_proj"),
    ("ffn_down_exps", "feed_forward.switch_mlp.down_proj"),
];
