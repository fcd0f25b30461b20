//! Nemotron 3 Nano and 3.5 Lightning: each layer is one of Mamba-2, a mixture of experts, and attention without RoPE.

use tensorweld_graph::{Scope, Value, ensure};
use tensorweld_ops::{Activation, HeadOrder, Layers, append, attend, causal_conv, group_rms_norm, scan};
use tensorweld_ops::{select_rows, silu, stacked_linears};

use crate::decoder::{Decoder, Heads};
use crate::draft_block::draft_block;
use crate::mixture::Mixture;
use crate::{Family, Result, Source, folders};

pub(crate) const FAMILY: Family =
    Family::new("nemotron_h_moe", build).with_folders(&folders::nemotron_h::FOLDER).with_harmless_keys(&["rope.*"]);

fn build<'g>(s: Scope<'g>, source: &Source<'_>) -> Result<Value<'g>> {
    source.refuse_variant("moe_latent_size", "latent experts")?;
    source.require_if_present(("expert_gating_func", &[]), 2u32)?;
    let (decoder, mamba) = (Decoder::read(source)?, Mamba::read(source)?);
    let mixture = Mixture::read(source, Activation::SquaredRelu)?;
    let (ffn_widths, kv_heads) = (source.sizes("feed_forward_length")?, source.sizes("attention.head_count_kv")?);
    let queries = source.size(("attention.head_count", &[]))?;
    let width = source.size_or(("attention.key_length", &[]), decoder.width / queries)?;
    let heads = |layer: usize| Heads { queries, keys: kv_heads[layer], width };

    let mut x = decoder.embedding(s);
    for (layer, s) in decoder.blocks(s).enumerate() {
        let h = decoder.norm(s, "attn_norm", x);
        x = match (ffn_widths[layer], kv_heads[layer]) {
            (0, 0) => x + mamba.apply(s, &decoder, h),
            (0, _) => x + attention(s, heads(layer), h),
            _ => mixture.apply(s, layer, h, Some(x)),
        };
        s.tap(x);
    }
    let logits = decoder.head(s, decoder.norm(s, "output_norm", select_rows(x)));

    if source.uses_draft_block()? {
        let layer = |_, s, x| {
            let x = x + attention(s, heads(decoder.layers), decoder.norm(s, "attn_norm", x));
            Ok(mixture.apply(s, decoder.layers, decoder.norm(s, "post_attention_norm", x), Some(x)))
        };
        draft_block(s, &decoder, decoder.norm(s, "output_norm", x), |s, name, x| decoder.norm(s, name, x), layer)?;
    }
    Ok(logits)
}

fn attention<'g>(s: Scope<'g>, heads: Heads, x: Value<'g>) -> Value<'g> {
    let q = heads.project(s, "attn_q", x, heads.queries);
    let [k, v] = ["attn_k", "attn_v"].map(|name| heads.project(s, name, x, heads.keys));
    s.linear("attn_output", attend(q, append(s, k, v)).flatten(), x.shape().last())
}

struct Mamba {
    heads: usize,
    /// Of all heads together.
    width: usize,
    /// Of heads that share their B and C.
    groups: usize,
    state_width: usize,
    taps: usize,
}

impl Mamba {
    fn read(source: &Source<'_>) -> Result<Self> {
        let size = |key: &str| source.size((&format!("ssm.{key}"), &[]));
        let (heads, width, groups) = (size("time_step_rank")?, size("inner_size")?, size("group_count")?);
        let is_even = width.is_multiple_of(heads) && heads.is_multiple_of(groups);
        ensure!(is_even, "an ssm.inner_size of {width} cannot be {heads} heads in {groups} groups");
        Ok(Self { heads, width, groups, state_width: size("state_size")?, taps: size("conv_kernel")? })
    }

    /// To the scan, C is the query, B the key, and the signal times its time step the value.
    fn apply<'g>(&self, s: Scope<'g>, decoder: &Decoder, x: Value<'g>) -> Value<'g> {
        let Self { heads, width, groups, state_width, taps } = *self;
        let (keys, channels) = (groups * state_width, width + 2 * groups * state_width);
        let parts = [("ssm_in_gate", width), ("ssm_in_signal", channels), ("ssm_in_step", heads)];
        let [gate, signal, step] = stacked_linears(s, "ssm_in", parts, x);

        let mut filtered = causal_conv(signal, s.weight("ssm_conv1d").reshape(&[channels, taps]));
        if s.has("ssm_conv1d.bias") {
            filtered = filtered + s.tensor("ssm_conv1d.bias").expect_shape(&[channels]);
        }
        let [signal, b, c] = silu(filtered).split([width, keys, keys]);
        let (signal, [b, c]) =
            (signal.reshape(&[heads, width / heads]), [b, c].map(|x| x.reshape(&[groups, state_width])));

        let step = (step + s.tensor("ssm_dt.bias").expect_shape(&[heads])).softplus();
        let decay = (step * decoder.decay_rates(s).reshape(&[heads])).exp();
        let y = scan(s, [c, b, signal * step.reshape(&[heads, 1])], decay, None, HeadOrder::Grouped);
        let y = (y + signal * s.tensor("ssm_d").reshape(&[heads, 1])).flatten() * silu(gate);
        let y = group_rms_norm(y.reshape(&[groups, width / groups]), s.weight("ssm_norm"), decoder.eps);
        s.linear("ssm_out", y.flatten(), x.shape().last())
    }
}
