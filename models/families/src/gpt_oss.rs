//! gpt-oss: Llama's decoder with attention sinks, a sliding window in every other layer, and a mixture of experts with a
//! clamped SwiGLU. Nearly every matrix has a bias.

use tensorweld_extend::{Activation, BuildResult, EXPERT_NAMES, Family, LAYER_NAMES, Moe, NameTable, RopeSettings};
use tensorweld_extend::{Key, Reordering, Scoring, Source};

use crate::layers::feed_forward::FeedForward;
use crate::layers::windows::{self, SLIDING_WINDOW};
use crate::llama::{Config, build};

pub(crate) const FAMILY: Family = Family::new("gpt-oss", |s, source| build(s, source, &read_config(source)?))
    .with_safetensors(&["gpt_oss"], &[NAMES, LAYER_NAMES, EXPERT_NAMES])
    .with_config_defaults(CONFIG_DEFAULTS)
    .with_reorderings(deinterleaved_experts)
    .with_strict_checks(&[]);

const CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36, "num_attention_heads": 64,
    "num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131072, "rms_norm_eps": 1e-05,
    "sliding_window": 128, "num_local_experts": 128, "num_experts_per_tok": 4, "attention_bias": true, "mlp_bias": true,
    "rope_theta": 150000.0,
    "rope_parameters": {"rope_type": "yarn", "factor": 32.0, "truncate": false, "original_max_position_embeddings": 4096}
}"#;

const EXPERT_SIZE: Key<'static> = ("expert_feed_forward_length", &["intermediate_size"]);

fn read_config(source: &Source<'_>) -> BuildResult<Config> {
    let activation = Activation::SwigluOai {
        alpha: source.positive(("", &["swiglu_alpha"]), Some(1.702))?,
        limit: source.positive(("", &["swiglu_limit"]), Some(7.0))?,
    };
    // The softmax of the best logits is the softmax of all of them, normalised over the best.
    let size = source.size(EXPERT_SIZE)?;
    let moe = Moe::plain(source, size, activation, Scoring::Softmax)?;
    let config = Config::read_with_whole_rope(source, FeedForward::sparse(source, moe)?)?;

    let rope = RopeSettings::read(source)?.untruncated_in_gguf();
    source.require_if_present(("rope.freq_base_swa", &[]), rope.theta()?)?;
    let is_sliding = windows::read_pattern(source, 2)?;
    let window = windows::read_window(source, SLIDING_WINDOW)?;
    Ok(Config {
        rope: rope.frequencies(rope.rotary_dim(config.heads.width)?)?,
        has_sinks: true,
        sliding_windows: windows::by_layer_types(source, window, |layer| is_sliding[layer])?,
        ffn_norm: "post_attention_norm",
        ..config
    })
}

/// In transformers, the even outputs of an expert's first matrix are its gate, and the odd ones its up projection.
fn deinterleaved_experts(source: &Source<'_>) -> BuildResult<Vec<Reordering>> {
    let rows = 2 * source.size(EXPERT_SIZE)?;
    let part = |(name, first)| Reordering::of_rows(name, (first..rows).step_by(2)).taken_from("ffn_gate_up_exps", rows);
    Ok([("ffn_gate_exps", 0), ("ffn_up_exps", 1)].map(part).into())
}

/// A folder's interleaved and transposed experts have been put into the usual form when it was opened.
const NAMES: NameTable = &[
    ("attn_sinks.weight", "self_attn.sinks"),
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_gate_inp", "mlp.router"),
];
