//! GLM-5, 5.2 and 5.3: latent attention over the tokens that an indexer chooses, and a mixture of experts.

use tensorweld_graph::{Error, Scope, Value, ensure};
use tensorweld_ops::{AttendLatents, Layers, Pairing, Rope, Route};
use tensorweld_ops::{append_keys, append_latents, attend_latents, choose_keys, gated_experts, gated_mlp, layer_norm};
use tensorweld_ops::{linear, rms_norm, select_rows, shared_expert, softmax};

use crate::decoder::Decoder;
use crate::draft_block::draft_block;
use crate::{Family, Result, Source, rope};

pub(crate) const FAMILY: Family = Family { name: "glm-dsa", model_types: &[], layer_names: &[], build };

/// For the norms inside attention. The file's epsilon is for those on the residual.
const INNER_EPS: f32 = 1e-6;

fn build<'g>(s: Scope<'g>, source: &Source<'_>) -> Result<Value<'g>> {
    let cfg = Config::read(source)?;
    let rope_in = |s| rope::read(s, source, cfg.rope_width, Pairing::Adjacent, |_| 0);
    let (decoder, rope) = (&cfg.decoder, rope_in(s)?);

    let (mut x, mut chosen) = (decoder.embedding(s), None);
    for (layer, s) in decoder.blocks(s).enumerate() {
        let (h, query) = attention_inputs(s, &cfg, x);
        if cfg.indexes[layer] {
            chosen = Some(indexer(s.child("indexer"), &cfg, &rope, h, query));
        } else {
            source.ignore(&format!("blk.{layer}.indexer."));
        }
        x = add_feed_forward(s, &cfg, layer, x + latent_attention(s, &cfg, &rope, h, query, chosen));
    }
    let logits = decoder.head(s, cfg.norm(s, "output_norm", select_rows(x)));

    if source.uses_draft_block()? {
        let layer = |root, s, x| {
            let (h, query) = attention_inputs(s, &cfg, x);
            Ok(add_feed_forward(
                s,
                &cfg,
                decoder.layers,
                x + latent_attention(s, &cfg, &rope_in(root)?, h, query, None),
            ))
        };
        draft_block(s, decoder, cfg.norm(s, "output_norm", x), |s, name, x| cfg.norm(s, name, x), layer)?;
    }
    Ok(logits)
}

/// The normalised residual, and the low-rank query that attention and the indexer share.
fn attention_inputs<'g>(s: Scope<'g>, cfg: &Config, x: Value<'g>) -> (Value<'g>, Value<'g>) {
    let h = cfg.norm(s, "attn_norm", x);
    (h, rms_norm(s.linear("attn_q_a", h, cfg.query_rank), s.weight("attn_q_a_norm"), INNER_EPS))
}

fn add_feed_forward<'g>(s: Scope<'g>, cfg: &Config, layer: usize, x: Value<'g>) -> Value<'g> {
    let h = cfg.norm(s, "ffn_norm", x);
    if layer < cfg.dense_layers {
        return x + gated_mlp(s, h, cfg.ffn_width);
    }
    let routed = x + gated_experts(s, h, route(s, cfg, h), cfg.expert_width);
    if cfg.shared_experts > 0 { routed + shared_expert(s, h, cfg.shared_experts * cfg.expert_width) } else { routed }
}

/// Keys and values are never expanded: `attn_k_b` moves each query into the latent space, and `attn_v_b` back out.
///
/// Only the draft block has no choice of keys. It attends to all that it has, which begin at the second token.
fn latent_attention<'g>(
    s: Scope<'g>,
    cfg: &Config,
    rope: &Rope<'g>,
    x: Value<'g>,
    query: Value<'g>,
    chosen: Option<Value<'g>>,
) -> Value<'g> {
    let &Config { heads, head_width, rope_width, latent_width, value_width, .. } = cfg;
    let plain_width = head_width - rope_width;
    let queries = s.linear("attn_q_b", query, heads * head_width).reshape(&[heads, head_width]);
    let [plain, turning] = queries.split([plain_width, rope_width]);
    let absorbed = linear(plain, s.weight("attn_k_b").expect_shape(&[heads, latent_width, plain_width]));

    let [latent, key] = s.linear("attn_kv_a_mqa", x, latent_width + rope_width).split([latent_width, rope_width]);
    let history = append_latents(s, rms_norm(latent, s.weight("attn_kv_a_norm"), INNER_EPS).concat(rope.apply(key)));

    let scale = (head_width as f32).sqrt().recip();
    let settings = AttendLatents { scale, value_width: latent_width, skips_first: chosen.is_none() };
    let mixed = attend_latents(absorbed.concat(rope.apply(turning)), history, chosen, settings);
    let values = linear(mixed, s.weight("attn_v_b").expect_shape(&[heads, value_width, latent_width]));
    s.linear("attn_output", values.flatten(), cfg.decoder.width)
}

/// The positions that this layer attends to, and those after it that have no indexer.
fn indexer<'g>(s: Scope<'g>, cfg: &Config, rope: &Rope<'g>, x: Value<'g>, query: Value<'g>) -> Value<'g> {
    let (heads, width) = (cfg.index_heads, cfg.index_width);
    // The rotation changes no score. It spreads outliers, which would otherwise round badly in the cache.
    let turn = |x: Value<'g>| rope.apply(x).hadamard(1 << width.trailing_zeros());
    let key = layer_norm(s.linear("attn_k", x, width), s.weight("k_norm"), s.tensor("k_norm.bias"), INNER_EPS);
    let queries = s.linear("attn_q_b", query, heads * width).reshape(&[heads, width]);
    let weights = s.linear("proj", x, heads) * ((heads * width) as f32).sqrt().recip();
    choose_keys(turn(queries), weights, append_keys(s, turn(key)), cfg.top_k)
}

fn route<'g>(s: Scope<'g>, cfg: &Config, x: Value<'g>) -> Route<'g> {
    let logits = s.linear("ffn_gate_inp", x, cfg.experts);
    let bias = s.has("exp_probs_b.bias").then(|| s.tensor("exp_probs_b.bias").expect_shape(&[cfg.experts]));
    let route = Route::top(if cfg.softmax_gating { softmax(logits) } else { logits.sigmoid() }, bias, cfg.experts_used);
    if cfg.normalises_weights { route.normalised() } else { route }.scaled(cfg.weight_scale)
}

struct Config {
    decoder: Decoder,
    heads: usize,
    /// Of a query before `attn_k_b`. Its last `rope_width` elements turn.
    head_width: usize,
    rope_width: usize,
    value_width: usize,
    query_rank: usize,
    latent_width: usize,
    /// For each layer, whether it has an indexer. The others reuse the last choice.
    indexes: Vec<bool>,
    index_heads: usize,
    index_width: usize,
    top_k: usize,
    dense_layers: usize,
    ffn_width: usize,
    experts: usize,
    experts_used: usize,
    expert_width: usize,
    shared_experts: usize,
    softmax_gating: bool,
    normalises_weights: bool,
    weight_scale: f32,
}

impl Config {
    fn norm<'g>(&self, s: Scope<'g>, name: &str, x: Value<'g>) -> Value<'g> {
        rms_norm(x, s.weight(name), self.decoder.eps)
    }

    fn read(source: &Source<'_>) -> Result<Self> {
        let size = |key: &str| source.size((key, &[]));
        let (decoder, head_width, rope_width) =
            (Decoder::read(source)?, size("attention.key_length_mla")?, size("rope.dimension_count")?);
        let index_width = size("attention.indexer.key_length")?;
        let fits = rope_width < head_width && rope_width <= index_width;
        ensure!(fits, "RoPE cannot turn {rope_width} values in heads of {head_width} and {index_width}");
        source.require_if_present(("attention.head_count_kv", &[]), 1usize)?;
        let groups = source.get(("expert_group_count", &[]))?.unwrap_or(1usize);
        ensure!(groups <= 1, "expert_group_count is {groups}; routing by groups of experts is not supported");
        // A scaled RoPE would also change attention's scale here.
        source.require_if_present(("rope.scaling.type", &[]), "none")?;
        Ok(Self {
            heads: size("attention.head_count")?,
            head_width,
            rope_width,
            value_width: size("attention.value_length_mla")?,
            query_rank: size("attention.q_lora_rank")?,
            latent_width: size("attention.kv_lora_rank")?,
            indexes: indexing_layers(source, decoder.layers)?,
            index_heads: size("attention.indexer.head_count")?,
            index_width,
            top_k: size("attention.indexer.top_k")?,
            dense_layers: source.get(("leading_dense_block_count", &[]))?.unwrap_or(0),
            ffn_width: size("feed_forward_length")?,
            experts: size("expert_count")?,
            experts_used: size("expert_used_count")?,
            expert_width: size("expert_feed_forward_length")?,
            shared_experts: source.get::<u32>(("expert_shared_count", &[]))?.unwrap_or(0) as usize,
            softmax_gating: match source.get(("expert_gating_func", &[]))? {
                Some(1u32) => true,
                None | Some(0 | 2) => false,
                Some(other) => return Err(Error(format!("expert_gating_func is {other}; expected 1 or 2")).into()),
            },
            normalises_weights: source.get(("expert_weights_norm", &[]))?.unwrap_or(false),
            weight_scale: source.get(("expert_weights_scale", &[]))?.filter(|&scale| scale != 0.0).unwrap_or(1.0),
            decoder,
        })
    }
}

/// Files may hold an indexer for every layer whichever are used, so the tensors say nothing about this.
fn indexing_layers(source: &Source<'_>, layers: usize) -> Result<Vec<bool>> {
    // Sharing came with GLM-5.2 and its context of a million tokens.
    let shares = source.context_length()? >= 1 << 20;
    let usual = || (0..layers).map(|layer| !shares || layer < 3 || layer % 4 == 2).collect();
    let flags: Vec<bool> = source.get(("attention.indexer.types", &[]))?.unwrap_or_else(usual);
    ensure!(flags.len() >= layers, "attention.indexer.types covers {} of the {layers} layers", flags.len());
    ensure!(flags[0], "attention.indexer.types gives the first layer no indexer, so it has no choice to reuse");
    Ok(flags)
}
