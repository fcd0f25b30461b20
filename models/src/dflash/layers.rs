//! A DFlash drafter's mathematics.

use tensorweld_graph::{Builder, Scope, Value};
use tensorweld_ops::{Attend, Layers, Pairing, Rope, append_within, earlier_in_step, select_rows, softcap};

use super::config::{Config, Convolution, MAX_BLOCK_SIZE, SCOPE};
use crate::layers::{Decoder, gated_mlp, read_rope};
use crate::target::layer_outputs;
use crate::{DRAFT_LOGITS, Result, Source};

/// What the drafter computes for each mask token of a block.
pub(super) struct DraftOutputs<'g> {
    /// The hidden state after the final norm.
    pub hidden: Value<'g>,
    pub logits: Value<'g>,
}

/// Adds the drafter to a graph that already has its target.
pub(super) fn build<'g>(
    builder: &'g Builder<'g>,
    target: &Decoder,
    source: &Source<'_>,
    config: &Config,
) -> Result<DraftOutputs<'g>> {
    let Config { decoder, heads, .. } = config;
    let build_rope = |s| read_rope(s, source, heads.width, Pairing::Halves, |_| 0);

    // In the main entry point, every layer's keys and values come from the target's hidden states.
    let s = builder.root().child(SCOPE);
    let context = s.linear("fc", layer_outputs(builder, &config.target_layer_ids)?, decoder.width);
    let context = decoder.norm(s, "enc.output_norm", context);
    let rope = build_rope(s)?;
    for (s, attend) in decoder.blocks(s).zip(&config.attention) {
        append_kv(s, config, &rope, attend, context);
    }

    // The draft entry point appends the block's own keys and values, which the next forward pass overwrites.
    let s = s.drafting();
    let rope = build_rope(s)?;
    let mut x = scaled(target.embedding(s.root()), config.input_embedding_scale);
    for (s, attend) in decoder.blocks(s).zip(&config.attention) {
        let attention = |x| {
            let queries = rope.apply(decoder.norm(s, "attn_q_norm", heads.project(s, "attn_q", x, heads.queries)));
            let attended = attend.over(queries, append_kv(s, config, &rope, attend, x), None);
            s.linear("attn_output", attended.flatten(), decoder.width)
        };
        let mlp = |x| gated_mlp(s, x, config.intermediate_size);
        x = x + with_convolutions(s, config, "attn", decoder.norm(s, "attn_norm", x), attention);
        x = x + with_convolutions(s, config, "ffn", decoder.norm(s, "ffn_norm", x), mlp);
    }
    let hidden = decoder.norm(s, "output_norm", select_rows(x));
    let logits = scaled(target.head(s.root(), hidden), config.output_multiplier);
    let logits = config.final_logit_softcapping.map_or(logits, |cap| softcap(logits, cap));
    s.output(DRAFT_LOGITS, logits);
    Ok(DraftOutputs { hidden, logits })
}

/// Appends the keys and values of `x` to a layer's KV cache, and returns the cache.
fn append_kv<'g>(s: Scope<'g>, config: &Config, rope: &Rope<'g>, attend: &Attend, x: Value<'g>) -> Value<'g> {
    let Config { decoder, heads, .. } = config;
    let keys = rope.apply(decoder.norm(s, "attn_k_norm", heads.project(s, "attn_k", x, heads.keys)));
    append_within(s, attend.extent, keys, heads.project(s, "attn_v", x, heads.keys))
}

/// Runs a sublayer. DFlash2 convolves its input and its output along the block, with taps that depend on the input.
fn with_convolutions<'g>(
    s: Scope<'g>,
    config: &Config,
    name: &str,
    x: Value<'g>,
    sublayer: impl FnOnce(Value<'g>) -> Value<'g>,
) -> Value<'g> {
    let Some(Convolution { kernel_size, group_size }) = config.convolution else { return sublayer(x) };
    let hidden_size = config.decoder.width;
    let groups = hidden_size / group_size;
    // Both hold the taps for the input, and then those for the output.
    let base_taps = s.tensor(&format!("{name}_conv_base")).expect_shape(&[2, kernel_size, hidden_size]).flatten();
    let tap_changes = s.linear(&format!("{name}_conv_proj"), x, 2 * kernel_size * groups);
    let convolve = |first_tap: usize, signal: Value<'g>| {
        let term = |lag: usize| {
            let row = |taps: Value<'g>, len: usize| taps.slice((first_tap + lag) * len..(first_tap + lag + 1) * len);
            let base = row(base_taps, hidden_size).reshape(&[groups, group_size]);
            let tap = (base + row(tap_changes, groups).reshape(&[groups, 1])).flatten();
            tap * if lag == 0 { signal } else { earlier_in_step(signal, lag) }
        };
        (1..kernel_size.min(MAX_BLOCK_SIZE)).fold(term(0), |sum, lag| sum + term(lag))
    };
    convolve(kernel_size, sublayer(convolve(0, x)))
}

fn scaled(x: Value<'_>, factor: f32) -> Value<'_> {
    if factor == 1.0 { x } else { x * factor }
}
