//! MiniMax-M2: Llama's decoder with norms over all query heads and all key heads, RoPE on part of each head, and
//! sigmoid routing with a bias.

use tensorweld_extend::{Activation, BuildResult, EXPERT_NAMES, Family, LAYER_NAMES, Moe, NameTable, RopeSettings};
use tensorweld_extend::{Scoring, Source, check_rotary_dim};

use crate::layers::feed_forward::FeedForward;
use crate::llama::{Config, QkNorm, build};

pub(crate) const FAMILY: Family = Family::new("minimax-m2", |s, source| build(s, source, &read_config(source)?))
    .with_safetensors(&["minimax_m2", "minimax"], &[NAMES, LAYER_NAMES, EXPERT_NAMES])
    .with_config_defaults(CONFIG_DEFAULTS)
    .with_strict_checks(&[]);

const CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 3072, "intermediate_size": 1536, "num_hidden_layers": 62, "num_attention_heads": 48,
    "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 196608, "rms_norm_eps": 1e-06,
    "rope_theta": 5000000.0, "num_local_experts": 256, "num_experts_per_tok": 8
}"#;

fn read_config(source: &Source<'_>) -> BuildResult<Config> {
    source.require_if_present(("expert_gating_func", &[]), 2u32)?;
    let size = source.size(("expert_feed_forward_length", &["intermediate_size"]))?;
    let moe = Moe::plain(source, size, Activation::Silu, Scoring::Sigmoid)?;
    let mut config = Config { qk_norm: QkNorm::AllHeads, ..Config::read(source, FeedForward::sparse(source, moe)?)? };

    // Published configs give `rotary_dim` in place of `partial_rotary_factor`.
    let rope = RopeSettings::read(source)?;
    if let Some(rotary_dim) = source.size_if_present(("", &["rotary_dim"]))?
        && rope.get::<f32>("", "partial_rotary_factor")?.is_none()
    {
        check_rotary_dim(rotary_dim, config.heads.width)?;
        config.rope = rope.frequencies(rotary_dim)?;
    }
    Ok(config)
}

const NAMES: NameTable = &[
    ("ffn_gate_inp", "block_sparse_moe.gate"),
    ("exp_probs_b.bias", "block_sparse_moe.e_score_correction_bias"),
    ("exp_probs_b.bias", "mlp.e_score_correction_bias"),
    ("ffn_gate_exps", "block_sparse_moe.experts.w1"),
    ("ffn_up_exps", "block_sparse_moe.experts.w3"),
    ("ffn_down_exps", "block_sparse_moe.experts.w2"),
    ("ffn_gate_exps", "block_sparse_moe.switch_mlp.gate_proj"),
    ("ffn_up_exps", "block_sparse_moe.switch_mlp.up_proj"),
    ("ffn_down_exps", "block_sparse_moe.switch_mlp.down_proj"),
];
