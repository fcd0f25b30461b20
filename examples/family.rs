//! A new model family, Mixtral, with every command of `tensorweld` over it:
//! `cargo run --release --example family -- check tests/fixtures/mixtral`.
//!
//! Mixtral is a mixture of experts with sliding-window attention. Like a built-in family, it has three parts: its
//! mathematics, its config and its weight names.

use tensorweld::Registry;
use tensorweld::extend::{
    Activation, BuildResult, Decoder, Family, Heads, LAYER_NAMES, NameTable, Pairing, Routing, Scope, SelfAttention,
    Source, Value, read_rope, routed_experts, router_logits, select_rows, softmax,
};

/// The family, as a [`Registry`] takes it.
pub const MIXTRAL: Family = Family::new("mixtral", build)
    .with_safetensors(&["mixtral"], &[LAYER_NAMES, EXPERT_NAMES])
    .with_config_defaults(CONFIG_DEFAULTS);

fn build<'g>(s: Scope<'g>, source: &Source<'_>) -> BuildResult<Value<'g>> {
    let config = Config::read(source)?;
    let decoder = &config.decoder;
    let rope = read_rope(s, source, config.heads.width, Pairing::Halves, |_| 0)?;
    let attention = SelfAttention::new(config.heads).with_rope(rope).with_sliding_window(config.sliding_window);

    let mut x = decoder.embedding(s);
    for s in decoder.blocks(s) {
        x = x + attention.apply(s, decoder.norm(s, "attn_norm", x));
        x = s.tap(x + sparse_moe(s, &config, decoder.norm(s, "ffn_norm", x)));
    }
    Ok(decoder.head(s, decoder.norm(s, "output_norm", select_rows(x))))
}

/// Each token passes through its best few experts, weighted by their renormalised probabilities.
fn sparse_moe<'g>(s: Scope<'g>, config: &Config, x: Value<'g>) -> Value<'g> {
    let probabilities = softmax(router_logits(s, x, config.num_local_experts));
    let routing = Routing::top(probabilities, None, config.num_experts_per_tok).normalised();
    routed_experts(s, routing, x, config.intermediate_size, Activation::Silu)
}

struct Config {
    decoder: Decoder,
    heads: Heads,
    sliding_window: Option<usize>,
    num_local_experts: usize,
    num_experts_per_tok: usize,
    intermediate_size: usize,
}

/// The values that transformers' `MixtralConfig` gives to the fields which `config.json` leaves out.
const CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-05, "rope_theta": 1000000.0,
    "num_local_experts": 8, "num_experts_per_tok": 2
}"#;

impl Config {
    /// Each setting is named by its GGUF key and by its fields in `config.json`.
    fn read(source: &Source<'_>) -> BuildResult<Self> {
        let decoder = Decoder::read(source)?;
        Ok(Self {
            heads: Heads::read(source, &decoder)?,
            sliding_window: source.size_if_present(("attention.sliding_window", &["sliding_window"]))?,
            num_local_experts: source.size(("expert_count", &["num_local_experts"]))?,
            num_experts_per_tok: source.size(("expert_used_count", &["num_experts_per_tok"]))?,
            intermediate_size: source.size(("feed_forward_length", &["intermediate_size"]))?,
            decoder,
        })
    }
}

/// A model asks for a tensor by its GGUF name. A folder's `experts.0.w1`, `experts.1.w1` and so on are stacked as
/// `experts.w1` when it is opened.
const EXPERT_NAMES: NameTable = &[
    ("ffn_gate_inp", "block_sparse_moe.gate"),
    ("ffn_gate_exps", "block_sparse_moe.experts.w1"),
    ("ffn_down_exps", "block_sparse_moe.experts.w2"),
    ("ffn_up_exps", "block_sparse_moe.experts.w3"),
];

fn main() -> std::process::ExitCode {
    tensorweld::cli::main(Registry::default().with_family(MIXTRAL))
}
