//! Granite: a decoder with multipliers on its embedding, attention scores, residual branches and logits. Its
//! feed-forward networks may be mixtures of experts, and in the hybrids most layers have Mamba-2 in place of attention.

use tensorweld_extend::{Activation, Attention, BuildResult, Decoder, Family, Heads, Key, LAYER_NAMES, Moe, NameTable};
use tensorweld_extend::{RopeSettings, Scope, Scoring, SelfAttention, Source, Value, read_rope, select_rows};

use crate::layers::feed_forward::{FeedForward, INTERMEDIATE_SIZE};
use crate::layers::mamba2::Mamba2;
use crate::layers::state_space::decay_transforms;
use crate::llama::{permuted_heads, permuted_pairing};

pub(crate) const FAMILY: Family = family("granite", &["granite"]);
pub(crate) const MOE_FAMILY: Family = family("granitemoe", &["granitemoe", "granitemoeshared"]);
pub(crate) const HYBRID_FAMILY: Family = family("granitehybrid", &["granitemoehybrid"]);

const fn family(name: &'static str, model_types: &'static [&'static str]) -> Family {
    Family::new(name, build)
        .with_safetensors(model_types, &[LAYER_NAMES, NAMES])
        .with_config_defaults(CONFIG_DEFAULTS)
        .with_transforms(decay_transforms)
        .with_reorderings(permuted_heads)
        // A model without RoPE still has its keys.
        .with_strict_checks(&["rope.*"])
}

fn build<'g>(s: Scope<'g>, source: &Source<'_>) -> BuildResult<Value<'g>> {
    let config = Config::read(source)?;
    let Config { decoder, heads, feed_forward, residual_multiplier, .. } = &config;
    let mut attention = SelfAttention::new(*heads).with_options(Attention::with_scale(config.attention_multiplier));
    if config.has_rope {
        attention = attention.with_rope(read_rope(s, source, heads.width, permuted_pairing(source), |_| 0)?);
    }

    let mut x = decoder.scaled_embedding(s, config.embedding_multiplier);
    for (layer, s) in decoder.blocks(s).enumerate() {
        let normed = decoder.norm(s, "attn_norm", x);
        let mixed = match config.mamba.filter(|_| s.has("ssm_in.weight")) {
            Some(mamba) => mamba.apply(s, normed, decoder.eps),
            None => attention.apply(s, normed),
        };
        x = x + mixed * *residual_multiplier;
        x = s.tap(x + feed_forward.apply(s, layer, decoder.norm(s, "ffn_norm", x), None) * *residual_multiplier);
    }
    Ok(decoder.head(s, decoder.norm(s, "output_norm", select_rows(x))) / config.logits_scaling)
}

struct Config {
    decoder: Decoder,
    heads: Heads,
    has_rope: bool,
    mamba: Option<Mamba2>,
    feed_forward: FeedForward,
    embedding_multiplier: f32,
    /// The scale of the attention scores, in place of `1 / √head_dim`.
    attention_multiplier: f32,
    residual_multiplier: f32,
    /// What the logits are divided by.
    logits_scaling: f32,
}

const CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32,
    "max_position_embeddings": 2048, "rms_norm_eps": 1e-06, "attention_multiplier": 1.0, "num_local_experts": 8,
    "num_experts_per_tok": 2, "shared_intermediate_size": 1024, "mamba_n_heads": 128, "mamba_n_groups": 1,
    "mamba_d_state": 256, "mamba_d_conv": 4, "mamba_expand": 2
}"#;

impl Config {
    fn read(source: &Source<'_>) -> BuildResult<Self> {
        let decoder = Decoder::read(source)?;
        let heads = Heads::read(source, &decoder)?;
        RopeSettings::read(source)?.require_whole_heads()?;
        let has_rope = match source.get(("", &["model_type"]))? {
            Some("granitemoehybrid") => source.get(("", &["position_embedding_type"]))? == Some("rope"),
            _ => source.get(("rope.scaling.finetuned", &[]))?.unwrap_or(true),
        };
        let has_mamba = (0..decoder.layers).any(|layer| source.layer_has(layer, "ssm_in.weight"));
        let read_mamba = || Mamba2::read(source, || Ok(source.size(("", &["mamba_expand"]))? * decoder.width));
        // To llama.cpp, zero means that there is no multiplier.
        let multiplier = |key: Key<'_>, default: f32| match source.get(key)? {
            Some(0f32) if source.is_gguf() => Ok(default),
            _ => source.positive(key, Some(default)),
        };
        let usual_scale = (heads.width as f32).sqrt().recip();
        Ok(Self {
            has_rope,
            mamba: has_mamba.then(read_mamba).transpose()?,
            feed_forward: read_feed_forward(source)?,
            embedding_multiplier: multiplier(("embedding_scale", &["embedding_multiplier"]), 1.0)?,
            attention_multiplier: multiplier(("attention.scale", &["attention_multiplier"]), usual_scale)?,
            residual_multiplier: multiplier(("residual_scale", &["residual_multiplier"]), 1.0)?,
            logits_scaling: multiplier(("logit_scale", &["logits_scaling"]), 1.0)?,
            decoder,
            heads,
        })
    }
}

/// In a hybrid's folder, the MLP of a model without experts is its shared one.
fn read_feed_forward(source: &Source<'_>) -> BuildResult<FeedForward> {
    let shared_size: Key<'_> = ("expert_shared_feed_forward_length", &["shared_intermediate_size"]);
    let has_shared_mlp = source.layer_has(0, "ffn_up_shexp.weight");
    if !source.layer_has(0, "ffn_gate_inp.weight") {
        let intermediate_size = source.size(if has_shared_mlp { shared_size } else { INTERMEDIATE_SIZE })?;
        return Ok(FeedForward { intermediate_size, moe: None });
    }
    // The softmax of the best logits is the softmax of all of them, normalised over the best.
    let moe = Moe::plain(source, source.size(INTERMEDIATE_SIZE)?, Activation::Silu, Scoring::Softmax)?;
    FeedForward::sparse(source, moe.with_shared_expert(if has_shared_mlp { source.size(shared_size)? } else { 0 }))
}

const NAMES: NameTable = &[
    ("ffn_up", "shared_mlp.input_linear"),
    ("ffn_down", "shared_mlp.output_linear"),
    ("ffn_up_shexp", "shared_mlp.input_linear"),
    ("ffn_down_shexp", "shared_mlp.output_linear"),
    ("ffn_gate_inp", "block_sparse_moe.router.layer"),
    ("ffn_gate_inp", "block_sparse_moe.router"),
    ("ffn_gate_up_exps", "block_sparse_moe.input_linear"),
    ("ffn_down_exps", "block_sparse_moe.output_linear"),
    ("ffn_gate_up_exps.weight", "block_sparse_moe.experts.gate_up_proj"),
    ("ffn_down_exps.weight", "block_sparse_moe.experts.down_proj"),
    ("ffn_gate_exps", "block_sparse_moe.switch_mlp.gate_proj"),
    ("ffn_up_exps", "block_sparse_moe.switch_mlp.up_proj"),
    ("ffn_down_exps", "block_sparse_moe.switch_mlp.down_proj"),
    ("ssm_in", "mamba.in_proj"),
    ("ssm_conv1d", "mamba.conv1d"),
    ("ssm_dt.bias", "mamba.dt_bias"),
    ("ssm_a", "mamba.A_log"),
    ("ssm_d", "mamba.D"),
    ("ssm_norm", "mamba.norm"),
    ("ssm_out", "mamba.out_proj"),
];
