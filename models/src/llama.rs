//! Llama and its kin: pre-norm grouped-query attention with RoPE, and SwiGLU.

use tensorweld_graph::{Extent, Scope, Value};
use tensorweld_ops::{Layers, Pairing, Rope, append_within, attend, gated_mlp, rms_norm, select_rows};

use crate::decoder::{Decoder, Heads, dense_width};
use crate::{Family, Result, Source, folders, rope, windows};

pub(crate) const FAMILY: Family =
    Family::new("llama", build).with_folders(&folders::llama::FOLDER).with_harmless_keys(&[]);

fn build<'g>(s: Scope<'g>, source: &Source<'_>) -> Result<Value<'g>> {
    let cfg = Decoder::read_with_windows(source)?;
    let ffn_width = dense_width(source)?;
    let heads = Heads::read(source, &cfg)?;
    // GGUF's converter interleaves the two halves of each query and key head.
    let pairing = if source.is_gguf() { Pairing::Adjacent } else { Pairing::Halves };
    let rope = rope::Settings::of(source)?.whole_rope(s, heads.width, pairing)?;
    let extents = windows::extents(source, cfg.layers, true)?;

    let mut x = cfg.embedding(s);
    for (s, extent) in cfg.blocks(s).zip(extents) {
        x = x + attention(s, &cfg, heads, &rope, extent, rms_norm(x, s.weight("attn_norm"), cfg.eps));
        x = s.tap(x + gated_mlp(s, rms_norm(x, s.weight("ffn_norm"), cfg.eps), ffn_width));
    }
    Ok(cfg.head(s, rms_norm(select_rows(x), s.weight("output_norm"), cfg.eps)))
}

fn attention<'g>(
    s: Scope<'g>,
    cfg: &Decoder,
    heads: Heads,
    rope: &Rope<'g>,
    extent: Extent,
    x: Value<'g>,
) -> Value<'g> {
    let q = rope.apply(heads.project(s, "attn_q", x, heads.queries));
    let k = rope.apply(heads.project(s, "attn_k", x, heads.keys));
    let v = heads.project(s, "attn_v", x, heads.keys);
    s.linear("attn_output", attend(q, append_within(s, extent, k, v)).flatten(), cfg.width)
}
