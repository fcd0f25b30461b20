//! Nemotron 3 Nano and 3.5 Lightning: each layer is a single sublayer, which is Mamba-2, a mixture of experts, or
//! attention without RoPE.

use tensorweld_extend::{
    Activation, BuildResult, Decoder, Family, Heads, Key, MTP_NAMES, Moe, NameTable, Scope, Scoring,
};
use tensorweld_extend::{SelfAttention, Source, Value, mtp_head, select_rows};

use crate::layers::mamba2::Mamba2;
use crate::layers::state_space::decay_transforms;

pub(crate) const FAMILY: Family = Family::new("nemotron_h_moe", build)
    .with_safetensors(&["nemotron_h"], &[NAMES, MTP_NAMES])
    .with_config_defaults(CONFIG_DEFAULTS)
    .with_layer_count(count_layers)
    .with_transforms(decay_transforms)
    .with_strict_checks(&["rope.*"]);

fn build<'g>(s: Scope<'g>, source: &Source<'_>) -> BuildResult<Value<'g>> {
    let config = Config::read(source)?;
    let Config { decoder, moe, .. } = &config;
    let attention = |s, layer: usize, x| {
        let heads = Heads::new(config.num_attention_heads, config.num_key_value_heads[layer], config.head_dim);
        SelfAttention::new(heads).apply(s, x)
    };

    let mut x = decoder.embedding(s);
    for (layer, s) in decoder.blocks(s).enumerate() {
        let normed = decoder.norm(s, "attn_norm", x);
        x = s.tap(match config.layers_block_type[layer] {
            BlockType::Mamba => x + config.mamba.apply(s, normed, decoder.eps),
            BlockType::Attention => x + attention(s, layer, normed),
            BlockType::Moe => moe.apply(s, layer, normed, Some(x)),
        });
    }
    let logits = decoder.head(s, decoder.norm(s, "output_norm", select_rows(x)));

    if source.uses_mtp_head()? {
        mtp_head(s, decoder, decoder.norm(s, "output_norm", x), |s, x| {
            let x = x + attention(s, decoder.layers, decoder.norm(s, "attn_norm", x));
            Ok(moe.apply(s, decoder.layers, decoder.norm(s, "post_attention_norm", x), Some(x)))
        })?;
    }
    Ok(logits)
}

struct Config {
    decoder: Decoder,
    layers_block_type: Vec<BlockType>,
    num_attention_heads: usize,
    /// The number of KV heads in each layer and then in the MTP head. It is zero in a layer without attention.
    num_key_value_heads: Vec<usize>,
    head_dim: usize,
    mamba: Mamba2,
    moe: Moe,
}

#[derive(Clone, Copy)]
enum BlockType {
    Mamba,
    Attention,
    Moe,
}

const CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
    "max_position_embeddings": 4096, "ssm_state_size": 128, "mamba_num_heads": 128, "mamba_head_dim": 64,
    "n_groups": 8, "conv_kernel": 4, "use_conv_bias": true, "n_routed_experts": 8, "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688, "num_experts_per_tok": 2, "routed_scaling_factor": 1.0,
    "layer_norm_epsilon": 1e-05
}"#;

impl Config {
    fn read(source: &Source<'_>) -> BuildResult<Self> {
        refuse_variants(source)?;
        let eps: Key<'_> = ("attention.layer_norm_rms_epsilon", &["rms_norm_eps", "layer_norm_epsilon"]);
        let decoder = Decoder::read_sizes(source, eps)?;
        let mamba = Mamba2::read(source, || {
            Ok(source.size(("", &["mamba_num_heads"]))? * source.size(("", &["mamba_head_dim"]))?)
        })?;
        let moe = Moe::read(source, Activation::SquaredRelu, Scoring::Sigmoid)?;
        let is_moe = read_is_moe(source, decoder.layers)?;
        let num_key_value_heads = read_kv_heads(source, decoder.layers)?;
        let block_type = |layer: usize| match num_key_value_heads[layer] {
            _ if is_moe[layer] => BlockType::Moe,
            0 => BlockType::Mamba,
            _ => BlockType::Attention,
        };
        let num_attention_heads = source.size(("attention.head_count", &["num_attention_heads"]))?;
        Ok(Self {
            layers_block_type: (0..decoder.layers).map(block_type).collect(),
            head_dim: source.size_or(("attention.key_length", &["head_dim"]), decoder.width / num_attention_heads)?,
            num_attention_heads,
            num_key_value_heads,
            decoder,
            mamba,
            moe,
        })
    }
}

/// The number of layers in a folder, which is the length of its list or its string of layer types if it has one.
fn count_layers(source: &Source<'_>) -> BuildResult<usize> {
    let listed = source.get::<Vec<&str>>(("", &["layer_types", "layers_block_type"]))?.map(|types| types.len());
    let letters = source.get::<&str>(("", &["hybrid_override_pattern"]))?.map(str::len);
    listed.or(letters).map_or_else(|| source.layers(), Ok)
}

fn refuse_variants(source: &Source<'_>) -> BuildResult<()> {
    source.refuse_variant(("moe_latent_size", &["moe_latent_size"]), "latent experts")?;
    source.require_if_present(("expert_gating_func", &[]), 2u32)?;
    source.require_if_present(("", &["scoring_func"]), "sigmoid")?;
    source.require_if_present(("", &["mlp_hidden_act"]), "relu2")?;
    source.require_silu("mamba_hidden_act")?;
    source.require_silu("hidden_act")?;
    source.require_if_present(("", &["use_sliding_window"]), false)?;
    source.require_if_present(("attention.causal", &["is_causal"]), true)?;
    Ok(())
}

/// Whether each layer is a mixture of experts. In a folder, the tensors say so more simply than the settings, whose
/// spellings have changed.
fn read_is_moe(source: &Source<'_>, layers: usize) -> BuildResult<Vec<bool>> {
    if source.is_gguf() {
        return Ok(source.sizes_per_layer(("feed_forward_length", &[]))?.into_iter().map(|size| size > 0).collect());
    }
    Ok((0..layers).map(|layer| source.layer_has(layer, "ffn_gate_inp.weight")).collect())
}

fn read_kv_heads(source: &Source<'_>, layers: usize) -> BuildResult<Vec<usize>> {
    if source.is_gguf() {
        return source.sizes_per_layer(("attention.head_count_kv", &[]));
    }
    let kv_heads = source.size(("", &["num_key_value_heads"]))?;
    let has_attention = |layer| layer == layers || source.layer_has(layer, "attn_q.weight");
    Ok((0..=layers).map(|layer| if has_attention(layer) { kv_heads } else { 0 }).collect())
}

const NAMES: NameTable = &[
    ("token_embd", "embeddings"),
    ("output_norm", "norm_f"),
    ("attn_norm", "norm"),
    ("attn_q", "mixer.q_proj"),
    ("attn_k", "mixer.k_proj"),
    ("attn_v", "mixer.v_proj"),
    ("attn_output", "mixer.o_proj"),
    ("ssm_in", "mixer.in_proj"),
    ("ssm_conv1d", "mixer.conv1d"),
    ("ssm_dt.bias", "mixer.dt_bias"),
    ("ssm_a", "mixer.A_log"),
    ("ssm_d", "mixer.D"),
    ("ssm_norm", "mixer.norm"),
    ("ssm_out", "mixer.out_proj"),
    ("ffn_gate_inp", "mixer.gate"),
    ("exp_probs_b.bias", "mixer.gate.e_score_correction_bias"),
    ("ffn_up_exps", "mixer.experts.up_proj"),
    ("ffn_down_exps", "mixer.experts.down_proj"),
    ("ffn_up_exps", "mixer.switch_mlp.fc1"),
    ("ffn_down_exps", "mixer.switch_mlp.fc2"),
    ("ffn_up_shexp", "mixer.shared_experts.up_proj"),
    ("ffn_down_shexp", "mixer.shared_experts.down_proj"),
    ("post_attention_norm", "mtp.layers.1.norm"),
    ("nextn.shared_head_norm", "final_layernorm"),
];
