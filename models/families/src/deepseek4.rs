//! DeepSeek-V4: attention to a short sliding window and to compressed blocks of earlier tokens, and a mixture of
//! experts, between hyper-connections.

use tensorweld_extend::{
    Activation, Attention, BuildResult, Decoder, Extent, Family, Layers, MTP_NAMES, Moe, MtpOutput,
};
use tensorweld_extend::{NameTable, Pairing, Rope, RopeFrequencies, RopeSettings, Scope, Scoring, Source, Value};
use tensorweld_extend::{append_keys, append_latents, bail, check_rotary_dim, choose_keys, ensure, linear, merge};
use tensorweld_extend::{mtp_final_norm, mtp_head_with, pool, select_rows, unit_rms};

use crate::layers::hyper_connections::{HYPER_CONNECTION_NAMES, HyperConnections, expand_to_streams};
use crate::layers::indexer::Indexer;

pub(crate) const FAMILY: Family = Family::new("deepseek4", build)
    .with_safetensors(&["deepseek_v4"], &[NAMES, MLX_NAMES, MTP_NAMES, HYPER_CONNECTION_NAMES, PEFT_NAMES])
    .with_config_defaults(CONFIG_DEFAULTS)
    .with_strict_checks(&[]);

/// The compression ratio of the layers whose indexer chooses among the compressed rows. Each of their rows also covers
/// the block before its own.
const SPARSE_RATIO: usize = 4;
/// The compression ratio of the layers that attend to all compressed rows.
const HEAVY_RATIO: usize = 128;

/// The model's two RoPEs, in one entry point.
struct Ropes<'g> {
    /// For layers that have only the sliding window.
    main: Rope<'g>,
    /// For everything in a layer that has a compressor, its window included.
    compress: Rope<'g>,
}

fn build<'g>(s: Scope<'g>, source: &Source<'_>) -> BuildResult<Value<'g>> {
    let config = Config::read(source)?;
    let Config { decoder, hyper_connections, moe, .. } = &config;
    let norm = |s, name: &str, x| decoder.norm(s, name, x);
    let build_ropes = |s| Ropes {
        main: config.main_rope.build(s, Pairing::Adjacent, |_| 0),
        compress: config.compress_rope.build(s, Pairing::Adjacent, |_| 0),
    };
    let decoder_layer = |s, ropes: &Ropes<'g>, layer: usize, streams| {
        let ratio = config.compress_ratios[layer];
        let rope = if ratio > 0 { &ropes.compress } else { &ropes.main };
        source.ignore(&format!("blk.{layer}.exp_probs_b_vl.bias"));
        let attend = |x| attention(s, &config, rope, ratio, norm(s, "attn_norm", x));
        let streams = hyper_connections.around(s, "hc_attn", streams, attend);
        hyper_connections.around(s, "hc_ffn", streams, |x| moe.apply(s, layer, norm(s, "ffn_norm", x), None))
    };

    let ropes = build_ropes(s);
    let mut streams = expand_to_streams(decoder.embedding(s));
    for (layer, s) in decoder.blocks(s).enumerate() {
        streams = s.tap(decoder_layer(s, &ropes, layer, streams));
    }
    let logits = decoder.head(s, norm(s, "output_norm", hyper_connections.merge(s, select_rows(streams))));

    if source.uses_mtp_head()? {
        let layer = |s: Scope<'g>, streams| Ok(decoder_layer(s, &build_ropes(s.root()), decoder.layers, streams));
        let finish = |nextn: Scope<'g>, hidden| {
            let merged =
                hyper_connections.merge(if nextn.has("output_hc_fn.weight") { nextn } else { nextn.root() }, hidden);
            MtpOutput { hidden, lm_head_input: mtp_final_norm(nextn, decoder, merged) }
        };
        mtp_head_with(s, decoder, streams, norm, layer, finish)?;
    }
    Ok(logits)
}

/// One softmax over the sliding window, the compressed rows and each head's attention sink. A `ratio` of zero means
/// that there are no compressed rows.
///
/// One vector is both a token's key and its value, so RoPE is undone on the result.
fn attention<'g>(s: Scope<'g>, config: &Config, rope: &Rope<'g>, ratio: usize, x: Value<'g>) -> Value<'g> {
    let &Config { ref decoder, ref indexer, num_attention_heads: heads, head_dim, o_groups, o_lora_rank, .. } = config;
    let low_rank_query = decoder.norm(s, "attn_q_a_norm", s.linear("attn_q_a", x, config.q_lora_rank));
    let queries = s.linear("attn_q_b", low_rank_query, heads * head_dim).reshape(&[heads, head_dim]);
    let queries = rope.apply_to_tail(unit_rms(queries, decoder.eps));
    let latent = rope.apply_to_tail(decoder.norm(s, "attn_kv_a_norm", s.linear("attn_kv", x, head_dim)));

    let attention = Attention::for_head_dim(head_dim).latent(head_dim).partial();
    let mut partials = vec![attention.over(queries, append_latents(s, Extent::Window(config.sliding_window), latent))];
    if ratio > 0 {
        let compressed = |name, dim| compress(s, name, decoder, &rope.at_start_of(ratio), ratio, dim, x);
        let chosen = (ratio == SPARSE_RATIO).then(|| {
            let s = s.child("indexer");
            let key_cache =
                append_keys(s, Extent::Blocks(ratio), compressed("indexer_compressor", indexer.index_head_dim));
            let index_queries = indexer.queries(s, low_rank_query);
            let head_weights = indexer.head_weights(s, x);
            choose_keys(rope.apply_to_tail(index_queries), head_weights, key_cache, indexer.index_topk)
        });
        let rows = compressed("attn_compressor", head_dim);
        let compressed_cache = append_latents(s.child("compressed"), Extent::Blocks(ratio), rows);
        partials.push(attention.over_chosen(queries, compressed_cache, chosen));
    }
    let attended = rope.reversed().apply_to_tail(merge(&partials, s.weight("attn_sinks").expect_shape(&[heads])));

    // The output projection has low rank, and its first half is block-diagonal over groups of heads.
    let group_dim = heads * head_dim / o_groups;
    let grouped = attended.reshape(&[o_groups, group_dim]);
    let low_rank = linear(grouped, s.stack("attn_output_a", [o_groups, o_lora_rank, group_dim]));
    s.linear("attn_output_b", low_rank.flatten(), decoder.width)
}

/// The compressor `name`. The last token of each block of `ratio` tokens gets a row of `[dim]`: a softmax-weighted mean
/// over the block, normalised and rotated.
fn compress<'g>(
    s: Scope<'g>,
    name: &str,
    decoder: &Decoder,
    rope: &Rope<'g>,
    ratio: usize,
    dim: usize,
    x: Value<'g>,
) -> Value<'g> {
    let blocks_per_row = if ratio == SPARSE_RATIO { 2 } else { 1 };
    let project = |part| s.linear(&format!("{name}_{part}"), x, blocks_per_row * dim).reshape(&[blocks_per_row, dim]);
    let values = project("kv");
    let scores = project("gate");
    let position_bias = s.weight(&format!("{name}_ape")).reshape(&[ratio, blocks_per_row, dim]);
    let pooled = pool(s.child(name), values, scores, position_bias);
    rope.apply_to_tail(decoder.norm(s, &format!("{name}_norm"), pooled))
}

struct Config {
    decoder: Decoder,
    hyper_connections: HyperConnections,
    moe: Moe,
    indexer: Indexer,
    num_attention_heads: usize,
    head_dim: usize,
    q_lora_rank: usize,
    /// The number of groups of heads, each of which has its own output matrix of rank `o_lora_rank`.
    o_groups: usize,
    o_lora_rank: usize,
    sliding_window: usize,
    /// For each layer and then the MTP head, the number of tokens in a compressed block, or zero.
    compress_ratios: Vec<usize>,
    main_rope: RopeFrequencies,
    compress_rope: RopeFrequencies,
}

const CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 4096, "moe_intermediate_size": 2048, "num_hidden_layers": 43, "num_attention_heads": 64,
    "head_dim": 512, "q_lora_rank": 1024, "num_experts_per_tok": 6, "n_routed_experts": 256,
    "n_shared_experts": 1, "routed_scaling_factor": 1.5, "max_position_embeddings": 1048576,
    "compress_rope_theta": 160000.0, "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-06, "swiglu_limit": 10.0,
    "sliding_window": 128, "o_groups": 8, "o_lora_rank": 1024, "index_n_heads": 64, "index_head_dim": 128,
    "index_topk": 512, "rms_norm_eps": 1e-06
}"#;

impl Config {
    fn read(source: &Source<'_>) -> BuildResult<Self> {
        // transformers always normalises the routing weights.
        source.require_if_present(("", &["norm_topk_prob"]), true)?;
        let decoder = Decoder::read(source)?;
        let indexer = Indexer::read(source)?;
        let head_dim = source.size(("attention.key_length", &["head_dim"]))?;
        source.require_if_present(("attention.head_count_kv", &["num_key_value_heads"]), 1usize)?;
        source.require_if_present(("attention.value_length", &[]), head_dim)?;
        let compress_ratios = read_compress_ratios(source, decoder.layers)?;

        let rotary_dim = read_rotary_dim(source, head_dim)?;
        // llama.cpp takes every layer to be a sliding-window layer.
        source.require_if_present(("rope.dimension_count_swa", &[]), rotary_dim)?;
        check_rotary_dim(rotary_dim, head_dim.min(indexer.index_head_dim))?;
        let (main_rope, compress_rope) = read_ropes(source, rotary_dim)?;
        Ok(Self {
            hyper_connections: HyperConnections::read(source, decoder.eps)?,
            moe: Moe::read(source, Activation::Silu, Scoring::SqrtSoftplus)?,
            num_attention_heads: source.size(("attention.head_count", &["num_attention_heads"]))?,
            head_dim,
            q_lora_rank: source.size(("attention.q_lora_rank", &["q_lora_rank"]))?,
            sliding_window: source.size(("attention.sliding_window", &["sliding_window"]))?,
            o_groups: source.size(("attention.output_group_count", &["o_groups"]))?,
            o_lora_rank: source.size(("attention.output_lora_rank", &["o_lora_rank"]))?,
            compress_ratios,
            main_rope,
            compress_rope,
            indexer,
            decoder,
        })
    }
}

fn read_compress_ratios(source: &Source<'_>, layers: usize) -> BuildResult<Vec<usize>> {
    let ratios = if source.is_gguf() {
        source.sizes_per_layer(("attention.compress_ratios", &[]))?
    } else {
        // A compressor's position bias has a row for each token of a block.
        let ratio =
            |layer| source.tensor_shape(layer, "attn_compressor_ape.weight").map_or(0, |shape| shape.padded()[1]);
        let ratios = Vec::from_iter((0..=layers).map(ratio));
        check_config_agrees(source, &ratios[..layers])?;
        ratios
    };
    if let Some(other) = ratios.iter().find(|ratio| ![0, SPARSE_RATIO, HEAVY_RATIO].contains(ratio)) {
        bail!("attention.compress_ratios holds {other}; only 0, 4 and 128 are supported");
    }
    Ok(ratios)
}

/// Refuses a `config.json` that disagrees with the tensors, whose `ratios` are given, on which layers have a
/// compressor.
fn check_config_agrees(source: &Source<'_>, ratios: &[usize]) -> BuildResult<()> {
    let layer_types = source.get::<Vec<&str>>(("", &["layer_types"]))?;
    let field = if layer_types.is_some() { "layer_types" } else { "compress_ratios" };
    let has_compressor: Vec<bool> = match layer_types {
        Some(layer_types) => layer_types.iter().map(|&layer_type| layer_type != "sliding_attention").collect(),
        None => source.get::<Vec<usize>>(("", &[field]))?.iter().flatten().map(|&ratio| ratio > 0).collect(),
    };
    for (layer, (&ratio, has_compressor)) in ratios.iter().zip(has_compressor).enumerate() {
        let agrees = has_compressor == (ratio > 0);
        ensure!(agrees, "{field} and the tensors disagree on whether layer {layer} has a compressor");
    }
    Ok(())
}

fn read_rotary_dim(source: &Source<'_>, head_dim: usize) -> BuildResult<usize> {
    if source.is_gguf() {
        return source.size(("rope.dimension_count", &[]));
    }
    match source.get::<f64>(("", &["rope_parameters.main.partial_rotary_factor", "partial_rotary_factor"]))? {
        Some(fraction) => Ok((head_dim as f64 * fraction) as usize),
        None => source.size_or(("", &["qk_rope_head_dim"]), head_dim / 8),
    }
}

/// The frequencies of the layers without a compressor, and of those with one. A file that gives only one scaling
/// applies it to the latter.
fn read_ropes(source: &Source<'_>, rotary_dim: usize) -> BuildResult<(RopeFrequencies, RopeFrequencies)> {
    let compress_theta_fields = ["rope_parameters.compress.rope_theta", "compress_rope_theta"];
    let compress_theta = source.positive(("attention.compress_rope_freq_base", &compress_theta_fields), None)?;
    if source.has_object("rope_parameters.main") && !source.has_object("rope_scaling") {
        let main = RopeSettings::for_layer_type(source, "main");
        let compress = RopeSettings::for_layer_type(source, "compress");
        let main = main.frequencies_with_theta(rotary_dim, main.theta()?)?;
        return Ok((main, compress.frequencies_with_theta(rotary_dim, compress_theta)?));
    }
    let settings = RopeSettings::read(source)?;
    let theta = source.positive(("rope.freq_base", &["rope_theta"]), Some(10_000.0))?;
    // YaRN's default attention factor does not apply here. transformers honours a stated one, and llama.cpp none.
    let attention_factor = settings.get("", "attention_factor")?.unwrap_or(1.0);
    let compress = settings.frequencies_with_theta(rotary_dim, compress_theta)?.with_attention_factor(attention_factor);
    Ok((RopeFrequencies::unscaled(rotary_dim, theta), compress))
}

/// The names in DeepSeek's own folders. Where a tensor has two, the second is how transformers saves it again.
const NAMES: NameTable = &[
    ("token_embd", "embed"),
    ("output_hc_fn.weight", "hc_head_fn"),
    ("output_hc_fn.weight", "hc_head.hc_fn"),
    ("output_hc_base.weight", "hc_head_base"),
    ("output_hc_base.weight", "hc_head.hc_base"),
    ("output_hc_scale.weight", "hc_head_scale"),
    ("output_hc_scale.weight", "hc_head.hc_scale"),
    ("attn_norm", "attn_norm"),
    ("attn_sinks.weight", "attn.attn_sink"),
    ("attn_q_a", "attn.wq_a"),
    ("attn_q_a_norm", "attn.q_norm"),
    ("attn_q_b", "attn.wq_b"),
    ("attn_kv", "attn.wkv"),
    ("attn_kv_a_norm", "attn.kv_norm"),
    ("attn_kv_a_norm", "attn.norm"),
    ("attn_output_a", "attn.wo_a"),
    ("attn_output_b", "attn.wo_b"),
    ("attn_compressor_kv", "attn.compressor.wkv"),
    ("attn_compressor_gate", "attn.compressor.wgate"),
    ("attn_compressor_ape.weight", "attn.compressor.ape"),
    ("attn_compressor_norm", "attn.compressor.norm"),
    ("indexer_compressor_kv", "attn.indexer.compressor.wkv"),
    ("indexer_compressor_gate", "attn.indexer.compressor.wgate"),
    ("indexer_compressor_ape.weight", "attn.indexer.compressor.ape"),
    ("indexer_compressor_norm", "attn.indexer.compressor.norm"),
    ("indexer.attn_q_b", "attn.indexer.wq_b"),
    ("indexer.proj", "attn.indexer.weights_proj"),
    ("ffn_norm", "ffn_norm"),
    ("ffn_gate_inp.weight", "ffn.gate.weight"),
    ("ffn_gate_tid2eid.weight", "ffn.gate.tid2eid"),
    ("exp_probs_b.bias", "ffn.gate.bias"),
    // The routing bias for the tokens of images, which text never uses.
    ("exp_probs_b_vl.bias", "ffn.gate.bias_vl"),
    ("ffn_gate_exps", "ffn.experts.w1"),
    ("ffn_down_exps", "ffn.experts.w2"),
    ("ffn_up_exps", "ffn.experts.w3"),
    ("ffn_gate_shexp", "ffn.shared_experts.w1"),
    ("ffn_down_shexp", "ffn.shared_experts.w2"),
    ("ffn_up_shexp", "ffn.shared_experts.w3"),
    ("nextn.output_hc_fn.weight", "hc_head_fn"),
    ("nextn.output_hc_base.weight", "hc_head_base"),
    ("nextn.output_hc_scale.weight", "hc_head_scale"),
    ("nextn.shared_head_norm", "norm"),
];

/// The names that mlx-vlm changes.
const MLX_NAMES: NameTable = &[
    ("output_hc_fn.weight", "hc_head.fn"),
    ("output_hc_base.weight", "hc_head.base"),
    ("output_hc_scale.weight", "hc_head.scale"),
    ("nextn.output_hc_fn.weight", "hc_head.fn"),
    ("nextn.output_hc_base.weight", "hc_head.base"),
    ("nextn.output_hc_scale.weight", "hc_head.scale"),
    ("exp_probs_b.bias", "ffn.gate.e_score_correction_bias"),
    ("ffn_gate_exps", "ffn.switch_mlp.gate_proj"),
    ("ffn_down_exps", "ffn.switch_mlp.down_proj"),
    ("ffn_up_exps", "ffn.switch_mlp.up_proj"),
    ("ffn_gate_shexp", "ffn.shared_experts.gate_proj"),
    ("ffn_down_shexp", "ffn.shared_experts.down_proj"),
    ("ffn_up_shexp", "ffn.shared_experts.up_proj"),
];

/// The names that transformers gives to the linear layers as it loads a model, and that adapters therefore have.
const PEFT_NAMES: NameTable = &[
    ("attn_q_a", "self_attn.q_a_proj"),
    ("attn_q_b", "self_attn.q_b_proj"),
    ("attn_kv", "self_attn.kv_proj"),
    ("attn_output_a", "self_attn.o_a_proj"),
    ("attn_output_b", "self_attn.o_b_proj"),
    ("attn_compressor_kv", "self_attn.compressor.kv_proj"),
    ("attn_compressor_gate", "self_attn.compressor.gate_proj"),
    ("indexer_compressor_kv", "self_attn.compressor.indexer.kv_proj"),
    ("indexer_compressor_gate", "self_attn.compressor.indexer.gate_proj"),
    ("indexer.attn_q_b", "self_attn.compressor.indexer.q_b_proj"),
    ("indexer.proj", "self_attn.compressor.indexer.scorer.weights_proj"),
    ("ffn_gate_inp", "mlp.gate"),
    ("ffn_gate_up_exps.weight", "mlp.experts.gate_up_proj"),
    ("ffn_down_exps.weight", "mlp.experts.down_proj"),
    ("ffn_gate_shexp", "mlp.shared_experts.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_experts.up_proj"),
    ("ffn_down_shexp", "mlp.shared_experts.down_proj"),
];
