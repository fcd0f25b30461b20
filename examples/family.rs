//! A new model family, OLMo 2, with every command of `tensorweld` over it:
//! `cargo run --release --example family -- check tests/fixtures/olmo2`.

use tensorweld::Registry;
use tensorweld::extend::{
    BuildResult, Decoder, Family, Heads, LAYER_NAMES, Layers, Pairing, Rope, Scope, Source, Value, append, attend,
    gated_mlp, read_rope, rms_norm, select_rows,
};

/// A model asks for tensors by their GGUF names. These differ from the usual ones in safetensors.
const NORMS: &[(&str, &str)] =
    &[("post_attention_norm", "post_attention_layernorm"), ("post_ffw_norm", "post_feedforward_layernorm")];

/// A Llama that normalises what a sublayer gives, and not what it takes.
pub const OLMO2: Family = Family::new("olmo2", build).with_safetensors(&["olmo2"], &[NORMS, LAYER_NAMES]);

fn build<'g>(s: Scope<'g>, source: &Source<'_>) -> BuildResult<Value<'g>> {
    let cfg = Decoder::read(source)?;
    let (heads, hidden) = (Heads::read(source, &cfg)?, source.size(("feed_forward_length", &["intermediate_size"]))?);
    let rope = read_rope(s, source, heads.width, Pairing::Halves, |_| 0)?;

    let mut x = cfg.embedding(s);
    for s in cfg.blocks(s) {
        x = x + rms_norm(attention(s, &cfg, heads, &rope, x), s.weight("post_attention_norm"), cfg.eps);
        x = x + rms_norm(gated_mlp(s, x, hidden), s.weight("post_ffw_norm"), cfg.eps);
    }
    Ok(cfg.head(s, rms_norm(select_rows(x), s.weight("output_norm"), cfg.eps)))
}

/// Queries and keys are normalised across all of their heads.
fn attention<'g>(s: Scope<'g>, cfg: &Decoder, heads: Heads, rope: &Rope<'g>, x: Value<'g>) -> Value<'g> {
    let [q, k] = [("attn_q", heads.queries), ("attn_k", heads.keys)].map(|(name, count)| {
        let whole = s.linear(name, x, count * heads.width);
        rope.apply(rms_norm(whole, s.weight(&format!("{name}_norm")), cfg.eps).reshape(&[count, heads.width]))
    });
    let v = heads.project(s, "attn_v", x, heads.keys);
    s.linear("attn_output", attend(q, append(s, k, v)).flatten(), cfg.width)
}

fn main() -> std::process::ExitCode {
    tensorweld::cli::main(Registry::default().with_family(OLMO2))
}
