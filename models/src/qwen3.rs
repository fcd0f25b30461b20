//! Qwen3, the base of the first Bonsai generation: a Llama whose query and key heads are normalised.

use tensorweld_graph::{Extent, Scope, Value};
use tensorweld_ops::{Layers, Pairing, Rope, append_within, attend, gated_mlp, rms_norm, select_rows};

use crate::decoder::{Decoder, Heads, dense_width};
use crate::{Family, Result, Source, folders, rope, windows};

pub(crate) const FAMILY: Family =
    Family::new("qwen3", build).with_folders(&folders::qwen::QWEN3).with_harmless_keys(&[]);

fn build<'g>(s: Scope<'g>, source: &Source<'_>) -> Result<Value<'g>> {
    let cfg = Decoder::read_with_windows(source)?;
    let ffn_width = dense_width(source)?;
    let heads = Heads::read(source, &cfg)?;
    let rope = rope::Settings::of(source)?.whole_rope(s, heads.width, Pairing::Halves)?;
    let extents = windows::extents(source, cfg.layers, false)?;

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
    let q = rope.apply(rms_norm(heads.project(s, "attn_q", x, heads.queries), s.weight("attn_q_norm"), cfg.eps));
    let k = rope.apply(rms_norm(heads.project(s, "attn_k", x, heads.keys), s.weight("attn_k_norm"), cfg.eps));
    let v = heads.project(s, "attn_v", x, heads.keys);
    s.linear("attn_output", attend(q, append_within(s, extent, k, v)).flatten(), cfg.width)
}
