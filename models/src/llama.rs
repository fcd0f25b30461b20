//! Llama and its kin: pre-norm grouped-query attention with RoPE, and SwiGLU.

use tensorweld_graph::{Scope, Value};
use tensorweld_ops::{Layers, Pairing, Rope, append, attend, gated_mlp, rms_norm, select_rows};

use crate::decoder::{Decoder, LAYER_NAMES};
use crate::{Family, Result, Source, rope};

pub(crate) const FAMILY: Family = Family { name: "llama", model_types: &["llama"], layer_names: &[LAYER_NAMES], build };

fn build<'g>(s: Scope<'g>, source: &Source<'_>) -> Result<Value<'g>> {
    let cfg = Decoder::read(source)?;
    // GGUF's converter interleaves the two halves of each query and key head.
    let pairing = if source.is_gguf() { Pairing::Adjacent } else { Pairing::Halves };
    let rope = rope::read(s, source, cfg.head_width, pairing, |_| 0)?;

    let mut x = cfg.embedding(s);
    for s in cfg.blocks(s) {
        x = x + attention(s, &cfg, &rope, rms_norm(x, s.weight("attn_norm"), cfg.eps));
        x = x + gated_mlp(s, rms_norm(x, s.weight("ffn_norm"), cfg.eps), cfg.ffn_width);
    }
    Ok(cfg.head(s, rms_norm(select_rows(x), s.weight("output_norm"), cfg.eps)))
}

fn attention<'g>(s: Scope<'g>, cfg: &Decoder, rope: &Rope<'g>, x: Value<'g>) -> Value<'g> {
    let q = rope.apply(cfg.project(s, "attn_q", x, cfg.heads));
    let k = rope.apply(cfg.project(s, "attn_k", x, cfg.kv_heads));
    let v = cfg.project(s, "attn_v", x, cfg.kv_heads);
    s.linear("attn_output", attend(q, append(s, k, v)).flatten(), cfg.width)
}
