//! Qwen3.8 Flash Next: Qwen3.5's layers and experts around a gated residual of four streams, with block-sparse
//! attention and hashed n-gram embeddings.

use tensorweld_extend::spaced_conv;
use tensorweld_extend::{Attention, BuildResult, EXPERT_NAMES, Extent, Family, Key, LAYER_NAMES, Layers, MtpOutput};
use tensorweld_extend::{
    NGrams, NameTable, Rope, Scope, Source, Transform, Value, append, append_keys, append_latents,
};
use tensorweld_extend::{bail, choose_keys, ensure, group_rms_norm, mean_pool, mtp_head_with, select_rows, silu};

use crate::layers::gated_delta_net::GatedDeltaNet;
use crate::layers::hyper_connections::{STREAMS, check_stream_count, expand_to_streams, mean_of_streams};
use crate::layers::indexer::Indexer;
use crate::layers::projections::project_all;
use crate::qwen35::{self, LayerType, SparseMoe, gated_attention};

pub(crate) const FAMILY: Family = Family::new("qwen4exp", build)
    .with_safetensors(&["qwen4_exp", "qwen4_exp_text"], &[LAYER_NAMES, qwen35::NAMES, EXPERT_NAMES, NAMES])
    .with_config_defaults(CONFIG_DEFAULTS)
    .with_transforms(transforms)
    .with_reorderings(GatedDeltaNet::tiled_heads)
    .with_strict_checks(&["ple.layer_multipliers"]);

fn build<'g>(s: Scope<'g>, source: &Source<'_>) -> BuildResult<Value<'g>> {
    let config = Config::read(source)?;
    let base = &config.base;
    let decoder = &base.decoder;
    let decoder_layer = |s, rope: &Rope<'g>, layer: usize, streams| {
        let block_size = config.compress_ratios[layer];
        if block_size == 0 {
            source.ignore(&format!("blk.{layer}.indexer."));
        }
        // The MTP head's layer is always full attention.
        let is_linear = layer < decoder.layers && base.layer_types[layer] == LayerType::LinearAttention;
        let streams = gated_residual(s, &config, "hc_attn", streams, |x| {
            if is_linear {
                base.linear_attention.apply(s, x, if config.has_sigmoid_output_gate { Value::sigmoid } else { silu })
            } else {
                attention(s, &config, rope, block_size, x)
            }
        });
        gated_residual(s, &config, "hc_ffn", streams, |x| config.moe.apply(s, x))
    };

    // The lookup comes first so that a GPU, which leaves it to the CPU, need not stop for it.
    let ngram_embedding = config.ple.as_ref().map(|ple| (ple, embed_ngrams(s, ple)));
    let rope = base.rope(s, source)?;
    let mut streams = expand_to_streams(decoder.embedding(s));
    for (layer, s) in decoder.blocks(s).enumerate() {
        if let Some((ple, embedding)) = ngram_embedding.filter(|(ple, _)| ple.layer == layer) {
            streams = add_ngrams(s, &config, ple, embedding, streams);
        }
        streams = s.tap(decoder_layer(s, &rope, layer, streams));
    }
    let logits = decoder.head(s, merge_streams(s, &config, "output_hc", select_rows(streams)));

    if source.uses_mtp_head()? {
        let norm = |s, name: &str, x| stream_norm(s, &config, name, x);
        let layer =
            |s: Scope<'g>, streams| Ok(decoder_layer(s, &base.rope(s.root(), source)?, decoder.layers, streams));
        let finish =
            |nextn, hidden| MtpOutput { hidden, lm_head_input: merge_streams(nextn, &config, "hc_head", hidden) };
        mtp_head_with(s, decoder, streams, norm, layer, finish)?;
    }
    Ok(logits)
}

/// Attends to the tokens of the blocks that the indexer chooses and of the unfinished block or, if `block_size` is
/// zero, to all tokens.
fn attention<'g>(s: Scope<'g>, config: &Config, rope: &Rope<'g>, block_size: usize, x: Value<'g>) -> Value<'g> {
    let attention = Attention::for_head_dim(config.base.heads.width);
    gated_attention(s, &config.base, rope, x, |q, k, v| {
        let Some(indexer) = config.indexer.filter(|_| block_size > 0) else {
            return attention.over(q, append(s, k, v));
        };
        let chosen = choose_blocks(s.child("indexer"), config, indexer, rope, block_size, x);
        // Only a latent cache can be read sparsely, so each head's value and key are stored as one latent.
        let kv_cache = append_latents(s, Extent::Whole, v.concat(k));
        attention.latent(v.shape().last()).choosing_blocks_of(block_size).over_chosen(q, kv_cache, Some(chosen))
    })
}

/// The indexer. A block's key is the mean of its tokens' keys, rotated to the block's first position.
fn choose_blocks<'g>(
    s: Scope<'g>,
    config: &Config,
    Indexer { index_n_heads: heads, index_head_dim: head_dim, index_topk }: Indexer,
    rope: &Rope<'g>,
    block_size: usize,
    x: Value<'g>,
) -> Value<'g> {
    let decoder = &config.base.decoder;
    let [queries, key] = project_all(s, "qk_proj", [("q_proj", heads * head_dim), ("k_proj", head_dim)], x);
    let block_key = decoder.norm(s, "k_norm", mean_pool(s, key, block_size));
    let block_rope =
        if config.sees_images { rope.remembered_at_start_of(s, block_size) } else { rope.at_start_of(block_size) };
    let key_cache = append_keys(s, Extent::Blocks(block_size), block_rope.apply(block_key));
    let queries = decoder.norm(s, "q_norm", queries.reshape(&[heads, head_dim]));
    // The heads weigh equally, and `choose_keys` needs their weights as a value with a row for each token.
    let head_weights = queries.slice(0..1).flatten() * 0.0 + 1.0;
    choose_keys(rope.apply(queries), head_weights, key_cache, index_topk / block_size)
}

/// Passes `streams`, which is `[STREAMS, hidden_size]`, through a sublayer. `name` is the prefix of the gates' weights.
fn gated_residual<'g>(
    s: Scope<'g>,
    config: &Config,
    name: &str,
    streams: Value<'g>,
    sublayer: impl FnOnce(Value<'g>) -> Value<'g>,
) -> Value<'g> {
    let [norm, fused, down, inject] = ["norm", "down_inject", "down", "inject"].map(|part| format!("{name}_{part}"));
    let normed = stream_norm(s, config, &norm, streams);
    let [low_rank, inject] = project_all(s, &fused, [(&down, config.hc_lowrank), (&inject, STREAMS)], normed.flatten());
    let write_gates = (inject / STREAMS as f32).sigmoid() * 2.0;
    let y = sublayer(gated_mean(s, name, normed, low_rank));
    streams + y.within(s.child(name)) * write_gates.reshape(&[STREAMS, 1])
}

/// Merges the streams into one `[hidden_size]`, after the last layer. No further norm follows.
fn merge_streams<'g>(s: Scope<'g>, config: &Config, name: &str, streams: Value<'g>) -> Value<'g> {
    let normed = stream_norm(s, config, &format!("{name}_norm"), streams);
    gated_mean(s, name, normed, s.linear(&format!("{name}_down"), normed.flatten(), config.hc_lowrank))
}

/// The mean of the normalised streams, each element gated by an up-projection of `low_rank`.
fn gated_mean<'g>(s: Scope<'g>, name: &str, normed: Value<'g>, low_rank: Value<'g>) -> Value<'g> {
    let shape = normed.shape();
    let gates = s.linear(&format!("{name}_up"), silu(low_rank / STREAMS as f32), shape.width()).sigmoid();
    mean_of_streams(normed * gates.reshape(shape.axes()))
}

/// RMSNorm of each stream on its own.
fn stream_norm<'g>(s: Scope<'g>, config: &Config, name: &str, x: Value<'g>) -> Value<'g> {
    group_rms_norm(x, s.weight(name), config.base.decoder.eps)
}

/// The embedding of the n-grams that end at each token.
fn embed_ngrams<'g>(s: Scope<'g>, ple: &NGramConfig) -> Value<'g> {
    let table = s.weight(&ple.table_name);
    let embedding = ple.hashes.clone().embed(s.token_ids(), table);
    if table.scope().has("scale") { embedding * table.scope().tensor("scale").expect_shape(&[1]) } else { embedding }
}

/// Adds to each stream the n-grams' value, gated by how well their key matches the stream, and a convolution of that.
fn add_ngrams<'g>(
    s: Scope<'g>,
    config: &Config,
    ple: &NGramConfig,
    embedding: Value<'g>,
    streams: Value<'g>,
) -> Value<'g> {
    let shape = streams.shape();
    let hidden_size = config.base.decoder.width;
    let norm = |name, x| stream_norm(s, config, name, x);
    let key = s.linear("ple_key", embedding, shape.width()).reshape(shape.axes());
    let products = norm("ple_norm_key", key) * norm("ple_norm_query", streams);
    let score = products.within(s.child("ple_gate")).sum() / (hidden_size as f32).sqrt();
    let sign = (score * 1e30).at_most(1.0).at_least(-1.0);
    let gate = ((score * sign).at_least(1e-6).sqrt() * sign).sigmoid();
    let gated = gate * s.linear("ple_value", embedding, hidden_size);

    let taps = s.weight("ple_conv1d").reshape(&[shape.width(), ple.conv_kernel_size]);
    let convolved = spaced_conv(norm("ple_norm_conv", gated).flatten(), taps, ple.ngram_size);
    streams + (gated + silu(convolved).reshape(shape.axes()))
}

struct Config {
    base: qwen35::Config,
    moe: SparseMoe,
    /// The rank of the gates through which a sublayer reads the streams.
    hc_lowrank: usize,
    /// For each layer, the number of tokens in a block that its indexer scores, or zero for dense attention.
    compress_ratios: Vec<usize>,
    indexer: Option<Indexer>,
    /// Whether the DeltaNet's output gate is a sigmoid. Otherwise it is SiLU.
    has_sigmoid_output_gate: bool,
    ple: Option<NGramConfig>,
    sees_images: bool,
}

/// The settings of the n-gram embedding, which transformers calls a per-layer embedding (PLE).
struct NGramConfig {
    /// The layer in front of which it is added to the streams.
    layer: usize,
    /// The length of the longest n-gram.
    ngram_size: usize,
    conv_kernel_size: usize,
    hashes: NGrams,
    /// The name of the embedding table, from the outermost scope.
    table_name: String,
}

const CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_attention_heads": 16,
    "max_position_embeddings": 32768, "rms_norm_eps": 1e-06, "head_dim": 256, "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
    "linear_num_value_heads": 32, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    "num_experts": 512, "num_experts_per_tok": 10, "hc_count": 4, "hc_lowrank": 320, "ple_conv_kernel_size": 4,
    "ngram_size": 3, "heads_per_ngram": 8
}"#;

impl Config {
    fn read(source: &Source<'_>) -> BuildResult<Self> {
        source.require_if_present(("", &["indexer_kv_heads"]), 1usize)?;
        let base = qwen35::Config::read(source)?;
        let layers = base.decoder.layers;
        // GGUF has no key for this gate, and llama.cpp always uses a sigmoid.
        let has_sigmoid_output_gate = source.is_gguf() || source.get(("", &["output_gate_type"]))? == Some("sigmoid");
        if !has_sigmoid_output_gate {
            source.require_silu("output_gate_type")?;
        }
        let compress_ratios = source.per_layer(("attention.compress_ratios", &["indexer_compress_ratio"]))?;
        let compress_ratios = compress_ratios.unwrap_or(vec![0; layers + 1]);
        let indexer = read_indexer(source, &compress_ratios)?;
        check_stream_count(source, ("hyper_connection.count", &["hc_count"]))?;
        Ok(Self {
            hc_lowrank: source.size(("hyper_connection.low_rank", &["hc_lowrank"]))?,
            moe: SparseMoe::read(source, ("expert_weights_norm", &["norm_topk_prob"]))?,
            ple: NGramConfig::read(source, layers)?,
            sees_images: source.sees_images(),
            base,
            compress_ratios,
            indexer,
            has_sigmoid_output_gate,
        })
    }
}

/// Reads the indexer's sizes, if any layer has one.
fn read_indexer(source: &Source<'_>, compress_ratios: &[usize]) -> BuildResult<Option<Indexer>> {
    if compress_ratios.iter().all(|&block_size| block_size == 0) {
        return Ok(None);
    }
    let indexer = Indexer {
        index_n_heads: source.size(("attention.indexer.head_count", &["indexer_n_heads"]))?,
        index_head_dim: source.size(("attention.indexer.key_length", &["indexer_head_dim"]))?,
        index_topk: source.size(("attention.indexer.top_k", &["indexer_budget"]))?,
    };
    for &block_size in compress_ratios.iter().filter(|&&block_size| block_size > 0) {
        indexer.blocks_chosen(block_size)?;
    }
    Ok(Some(indexer))
}

impl NGramConfig {
    fn read(source: &Source<'_>, layers: usize) -> BuildResult<Option<Self>> {
        let ids: Vec<usize> = source.get(("ple.layers", &["ple_layer_ids"]))?.unwrap_or_default();
        // transformers counts these layers from 1.
        let first_id = usize::from(!source.is_gguf());
        let layer = match Vec::from_iter(ids.iter().map(|id| id.wrapping_sub(first_id)))[..] {
            [] => return Ok(None),
            [layer] if layer < layers => layer,
            ref other => bail!("ple.layers is {other:?}; expected one of the {layers} layers"),
        };
        // GGUF has the hashes' parameters as settings, and transformers as tensors of the layer.
        let integers = |gguf_key: &str, tensor: &str| -> BuildResult<Vec<i64>> {
            if source.is_gguf() {
                source.require((gguf_key, &[]))
            } else {
                source.tensor_integers(layer, &format!("ple_hashes.{tensor}"))
            }
        };
        let multipliers = integers("ple.layer_multipliers", "layer_multipliers")?;
        let offsets = integers("ple.head_offsets", "ngram_heads_offsets")?;
        let vocab_sizes = integers("ple.head_vocab_sizes", "ngram_heads_vocab_sizes")?;
        let is_negative = offsets.iter().chain(&vocab_sizes).any(|&rows| rows < 0);
        ensure!(!is_negative, "ple.head_offsets and ple.head_vocab_sizes cannot be negative");
        let heads =
            Vec::from_iter(offsets.iter().zip(&vocab_sizes).map(|(&first, &rows)| [first as usize, rows as usize]));

        let ngram_size = source.size(("ple.ngram_size", &["ngram_size"]))?;
        let heads_per_ngram = source.size(("ple.heads_per_ngram", &["heads_per_ngram"]))?;
        let sizes_agree = multipliers.len() == ngram_size && heads.len() == (ngram_size - 1) * heads_per_ngram;
        ensure!(sizes_agree, "the multipliers and the heads under ple do not match its ngram_size of {ngram_size}");

        let owner = if source.is_gguf() { String::new() } else { format!("blk.{layer}.") };
        Ok(Some(Self {
            layer,
            ngram_size,
            conv_kernel_size: source.size(("ple.conv_kernel", &["ple_conv_kernel_size"]))?,
            hashes: NGrams { multipliers, heads, boundary: read_eos_token_id(source)? },
            table_name: format!("{owner}per_layer_token_embd"),
        }))
    }
}

/// The token at which n-grams stop. If `config.json` lists several, the first counts.
fn read_eos_token_id(source: &Source<'_>) -> BuildResult<u32> {
    let key: Key<'_> = ("ple.eos_token_id", &["eos_token_id"]);
    match source.require::<Vec<u32>>(key).as_deref() {
        Ok([first, ..]) if !source.is_gguf() => Ok(*first),
        _ => source.require(key),
    }
}

const NAMES: NameTable = &[
    ("output_hc_norm", "hyper_connection_mixer.hc_norm"),
    ("output_hc_down", "hyper_connection_mixer.input_mix_weight_down"),
    ("output_hc_up", "hyper_connection_mixer.input_mix_weight_up"),
    ("hc_attn_norm", "attn_hyper_connection.hc_norm"),
    ("hc_attn_down", "attn_hyper_connection.input_mix_weight_down"),
    ("hc_attn_up", "attn_hyper_connection.input_mix_weight_up"),
    ("hc_attn_inject", "attn_hyper_connection.block_inject_weight"),
    ("hc_ffn_norm", "mlp_hyper_connection.hc_norm"),
    ("hc_ffn_down", "mlp_hyper_connection.input_mix_weight_down"),
    ("hc_ffn_up", "mlp_hyper_connection.input_mix_weight_up"),
    ("hc_ffn_inject", "mlp_hyper_connection.block_inject_weight"),
    ("indexer.qk_proj", "self_attn.indexer.index_qk_proj"),
    ("indexer.q_norm", "self_attn.indexer.q_layernorm"),
    ("indexer.k_norm", "self_attn.indexer.k_layernorm"),
    ("per_layer_token_embd", "ple.ple_embedding.ngram_embedding"),
    ("ple_hashes", "ple.ple_embedding"),
    ("ple_key", "ple.key_proj"),
    ("ple_value", "ple.value_proj"),
    ("ple_conv1d", "ple.conv1d"),
    ("ple_norm_key", "ple.norm_key"),
    ("ple_norm_query", "ple.norm_query"),
    ("ple_norm_conv", "ple.norm_conv"),
    ("nextn.e_proj", "mtp.fc_embedding"),
    ("nextn.h_proj", "mtp.fc_hidden"),
    ("nextn.hc_head_norm", "mtp.hyper_connection_mixer.hc_norm"),
    ("nextn.hc_head_down", "mtp.hyper_connection_mixer.input_mix_weight_down"),
    ("nextn.hc_head_up", "mtp.hyper_connection_mixer.input_mix_weight_up"),
];

/// The norms that scale by `1 + weight` in transformers, which are all but `ssm_norm`.
const ZERO_CENTRED_NORMS: &[&str] = &[
    "attn_q_norm",
    "attn_k_norm",
    "indexer.q_norm",
    "indexer.k_norm",
    "hc_attn_norm",
    "hc_ffn_norm",
    "output_hc_norm",
    "ple_norm_key",
    "ple_norm_query",
    "ple_norm_conv",
    "nextn.enorm",
    "nextn.hnorm",
    "nextn.hc_head_norm",
];

fn transforms(source: &Source<'_>) -> BuildResult<Vec<(&'static str, Transform)>> {
    let is_zero_centred = !source.is_gguf() && (!qwen35::is_from_mlx(source)? || norms_look_zero_centred(source)?);
    qwen35::transforms_with_norms(source, if is_zero_centred { ZERO_CENTRED_NORMS } else { &[] })
}

/// mlx-vlm leaves the norms' weights as transformers has them, but other conversions to MLX add the 1. Only the values
/// tell the two apart: in the published model, the weights of some norms average about zero without it.
fn norms_look_zero_centred(source: &Source<'_>) -> BuildResult<bool> {
    for name in ["hc_attn_norm.weight", "hc_ffn_norm.weight", "attn_q_norm.weight", "indexer.q_norm.weight"] {
        let mut weights = Vec::new();
        for layer in (0..source.layers()?).filter(|&layer| source.layer_has(layer, name)) {
            weights.extend(source.tensor_values(layer, name)?);
        }
        if weights.iter().sum::<f32>() < 0.5 * weights.len() as f32 {
            return Ok(true);
        }
    }
    Ok(false)
}
