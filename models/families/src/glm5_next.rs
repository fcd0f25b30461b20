//! GLM-5.3-Flash: Kimi delta attention (KDA), with sparse latent attention in every few layers, between
//! hyper-connections. Its indexer chooses pools of tokens, and it has no RoPE.

use tensorweld_extend::{
    Attention, BuildResult, Decoder, EXPERT_NAMES, Extent, Family, HeadOrder, LAYER_NAMES, Layers,
};
use tensorweld_extend::{MLA_NAMES, MTP_NAMES, Mla, NameTable, Scope, Source, Value, append_keys, causal_conv};
use tensorweld_extend::{choose_keys, ensure, l2_norm, mtp_head, pool, scan, select_rows, silu};

use crate::deepseek2::ATTENTION_NORM_EPS;
use crate::glm_dsa::read_indexer_types;
use crate::layers::feed_forward::FeedForward;
use crate::layers::gated_delta_net::L2_NORM_EPS;
use crate::layers::hyper_connections::{HYPER_CONNECTION_NAMES, HyperConnections, expand_to_streams, mean_of_streams};
use crate::layers::indexer::{INDEXER_NAMES, Indexer};
use crate::layers::projections::project_all;
use crate::layers::state_space::decay_transforms;

pub(crate) const FAMILY: Family = Family::new("glm5-next", build)
    .with_safetensors(
        &["glm5_next", "glm5_next_text"],
        &[LAYER_NAMES, MLA_NAMES, INDEXER_NAMES, EXPERT_NAMES, MTP_NAMES, HYPER_CONNECTION_NAMES, NAMES, MLX_NAMES],
    )
    .with_config_defaults(CONFIG_DEFAULTS)
    .with_transforms(decay_transforms)
    .with_adapters_of(&["glm5next"])
    .with_strict_checks(&["rope.*"]);

/// The same architecture, as some GGUF files spell it.
pub(crate) const UNHYPHENATED_FAMILY: Family = Family::new("glm5next", build)
    .with_safetensors(&[], FAMILY.layer_names)
    .with_adapters_of(&[FAMILY.name])
    .with_strict_checks(&["rope.*"]);

fn build<'g>(s: Scope<'g>, source: &Source<'_>) -> BuildResult<Value<'g>> {
    let config = Config::read(source)?;
    let Config { decoder, hyper_connections, feed_forward, .. } = &config;

    let mut streams = expand_to_streams(decoder.embedding(s));
    let mut chosen = None;
    for (layer, s) in decoder.blocks(s).enumerate() {
        streams = hyper_connections.around(s, "hc_attn", streams, |x| {
            let x = decoder.norm(s, "attn_norm", x);
            if config.is_linear_attention[layer] {
                return delta_attention(s, &config, x);
            }
            // A layer without an indexer of its own reuses the last choice.
            if config.has_indexer.get(layer) == Some(&false) && chosen.is_some() {
                source.ignore(&format!("blk.{layer}.indexer"));
            } else {
                chosen = None;
            }
            sparse_attention(s, &config, x, &mut chosen)
        });
        let mlp = |x| feed_forward.apply(s, layer, decoder.norm(s, "ffn_norm", x), None);
        streams = s.tap(hyper_connections.around(s, "hc_ffn", streams, mlp));
    }
    let logits = decoder.head(s, decoder.norm(s, "output_norm", select_rows(mean_of_streams(streams))));

    if source.uses_mtp_head()? {
        // The MTP head has a plain residual stream.
        mtp_head(s, decoder, decoder.norm(s, "output_norm", mean_of_streams(streams)), |s, x| {
            let x = x + sparse_attention(s, &config, decoder.norm(s, "attn_norm", x), &mut None);
            Ok(feed_forward.apply(s, decoder.layers, decoder.norm(s, "ffn_norm", x), Some(x)))
        })?;
    }
    Ok(logits)
}

/// Kimi delta attention: the gated delta rule, with a decay for each element of a key.
fn delta_attention<'g>(s: Scope<'g>, config: &Config, x: Value<'g>) -> Value<'g> {
    let heads = config.linear_num_heads;
    let head_dim = config.linear_head_dim;
    let channels = heads * head_dim;
    let convolved = |part: &str, channels: usize| {
        let taps = s.weight(&format!("ssm_conv1d_{part}")).reshape(&[channels, config.linear_conv_kernel_dim]);
        silu(causal_conv(s.linear(&format!("attn_{part}"), x, channels), taps))
    };
    let [q, k, v] = if s.has("ssm_conv1d_qkv.weight") {
        convolved("qkv", 3 * channels).split([channels; 3]).map(|part| part.reshape(&[heads, head_dim]))
    } else {
        ["q", "k", "v"].map(|part| convolved(part, channels).reshape(&[heads, head_dim]))
    };
    let q = l2_norm(q, L2_NORM_EPS) * (head_dim as f32).sqrt().recip();
    let k = l2_norm(k, L2_NORM_EPS);
    let controls = [("ssm_f_a", head_dim), ("ssm_beta", heads), ("ssm_g_a", head_dim)];
    let [low_rank_dt, beta, low_rank_gate] = project_all(s, "ssm_fbg_a", controls, x);

    let dt = (s.linear("ssm_f_b", low_rank_dt, channels) + s.tensor("ssm_dt.bias").expect_shape(&[channels]))
        .reshape(&[heads, head_dim]);
    let a = s.tensor("ssm_a").reshape(&[heads, 1]);
    let log_decay = match config.linear_lower_bound {
        Some(lower_bound) => (dt * -a).sigmoid() * lower_bound,
        None => dt.softplus() * a,
    };
    let decay = log_decay.exp();

    let y = scan(s, [q, k, v], decay, Some(beta.sigmoid()), HeadOrder::Grouped);
    let y = config.decoder.norm(s, "ssm_norm", y).flatten() * s.linear("ssm_g_b", low_rank_gate, channels).sigmoid();
    s.linear("attn_output", y, config.decoder.width)
}

/// Latent attention to the tokens of the `chosen` pools and of the unfinished pool. If `chosen` is `None`, this layer's
/// indexer sets it.
fn sparse_attention<'g>(s: Scope<'g>, config: &Config, x: Value<'g>, chosen: &mut Option<Value<'g>>) -> Value<'g> {
    let query = config.mla.low_rank_query(s, x);
    chosen.get_or_insert_with(|| choose_pools(s, config, x, query));
    let attention = Attention::for_head_dim(config.mla.qk_head_dim()).choosing_blocks_of(config.index_kpool);
    config.mla.apply(s, attention, None, x, query, *chosen)
}

/// The indexer. A pool's key is a softmax-weighted mean of its tokens' keys.
fn choose_pools<'g>(s: Scope<'g>, config: &Config, x: Value<'g>, low_rank_query: Value<'g>) -> Value<'g> {
    let indexer = &config.indexer;
    let head_dim = indexer.index_head_dim;
    let indexer_scope = s.child("indexer");
    let key = indexer.key(indexer_scope, x, config.index_key_eps);
    let scores = s.linear("indexer_compressor_gate", x, head_dim);
    let bias = s.weight("indexer_compressor_ape").reshape(&[config.index_kpool, 1, head_dim]);
    let pooled_key = pool(indexer_scope, key.reshape(&[1, head_dim]), scores.reshape(&[1, head_dim]), bias);
    let queries = indexer.queries(indexer_scope, low_rank_query);
    let head_weights = indexer.head_weights(indexer_scope, x);
    let key_cache = append_keys(indexer_scope, Extent::Blocks(config.index_kpool), pooled_key);
    choose_keys(queries, head_weights, key_cache, config.pools_chosen)
}

struct Config {
    decoder: Decoder,
    hyper_connections: HyperConnections,
    feed_forward: FeedForward,
    /// Whether each layer is delta attention. Otherwise it is sparse attention.
    is_linear_attention: Vec<bool>,
    linear_num_heads: usize,
    linear_head_dim: usize,
    linear_conv_kernel_dim: usize,
    /// The lower bound of the logarithm of a decay, if it has one.
    linear_lower_bound: Option<f32>,
    mla: Mla,
    indexer: Indexer,
    /// Whether each layer runs an indexer of its own. The layers that this list does not reach do.
    has_indexer: Vec<bool>,
    /// The epsilon of the norm of the indexer's key.
    index_key_eps: f32,
    /// The number of tokens in a pool.
    index_kpool: usize,
    pools_chosen: usize,
}

const CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 4096, "num_hidden_layers": 45, "n_routed_experts": 288, "q_lora_rank": 1536,
    "qk_nope_head_dim": 256, "max_position_embeddings": 1048576, "intermediate_size": 12288,
    "moe_intermediate_size": 2048, "num_attention_heads": 64, "n_shared_experts": 1, "routed_scaling_factor": 2.5,
    "kv_lora_rank": 512, "v_head_dim": 256, "num_experts_per_tok": 8, "rms_norm_eps": 1e-05, "index_topk": 2048,
    "index_head_dim": 128, "index_n_heads": 32, "swiglu_limit": 10.0, "linear_head_dim": 128,
    "linear_num_heads": 64, "linear_conv_kernel_dim": 4, "linear_lower_bound": -5.0, "hc_mult": 4,
    "hc_eps": 1e-06, "hc_sinkhorn_iters": 20, "index_kpool": 16
}"#;

impl Config {
    fn read(source: &Source<'_>) -> BuildResult<Self> {
        let decoder = Decoder::read(source)?;
        let indexer = Indexer::read(source)?;
        let index_kpool = source.size(("attention.indexer.kpool", &["index_kpool"]))?;
        source.refuse_variant(("rope.dimension_count", &["qk_rope_head_dim"]), "RoPE in this family's attention")?;
        source
            .require_if_present(("attention.indexer.kpool_select_tail", &["index_kpool_always_select_tail"]), true)?;
        let linear_num_heads = source.size(("attention.head_count", &["num_attention_heads"]))?;
        source.require_if_present(("", &["linear_attn_config.num_heads", "linear_num_heads"]), linear_num_heads)?;
        Ok(Self {
            is_linear_attention: read_is_linear_attention(source, decoder.layers)?,
            hyper_connections: HyperConnections::read(source, decoder.eps)?,
            feed_forward: FeedForward::read_deepseek(source)?,
            linear_num_heads,
            linear_head_dim: source.size(("kda.head_dim", &["linear_attn_config.head_dim", "linear_head_dim"]))?,
            linear_conv_kernel_dim: source
                .size(("ssm.conv_kernel", &["linear_attn_config.short_conv_kernel_size", "linear_conv_kernel_dim"]))?,
            linear_lower_bound: read_lower_bound(source)?,
            mla: Mla::read(source, decoder.eps)?,
            has_indexer: read_indexer_types(source)?.unwrap_or_default(),
            index_key_eps: source.positive(("attention.layer_norm_epsilon", &[]), Some(ATTENTION_NORM_EPS))?,
            pools_chosen: indexer.blocks_chosen(index_kpool)?,
            indexer,
            index_kpool,
            decoder,
        })
    }
}

/// In GGUF, a delta-attention layer has no KV heads. In a folder, it lacks latent attention's tensors.
fn read_is_linear_attention(source: &Source<'_>, layers: usize) -> BuildResult<Vec<bool>> {
    if !source.is_gguf() {
        return Ok((0..layers).map(|layer| !source.layer_has(layer, "attn_q_b.weight")).collect());
    }
    let kv_heads = source.sizes_per_layer(("attention.head_count_kv", &[]))?;
    ensure!(kv_heads.iter().all(|&heads| heads <= 1), "attention.head_count_kv must be 0 or 1 for each layer");
    Ok(kv_heads.into_iter().map(|heads| heads == 0).collect())
}

/// In `config.json`, a bound of `null` means none, unless `linear_attn_config` asks for a safe gate.
fn read_lower_bound(source: &Source<'_>) -> BuildResult<Option<f32>> {
    const OLDER_FIELD: &str = "linear_attn_config.gate_lower_bound";
    const SAFE_GATE_BOUND: f32 = -5.0;
    let is_null = source.is_null(OLDER_FIELD);
    let bound =
        if is_null { None } else { source.get(("kda.gate_lower_bound", &[OLDER_FIELD, "linear_lower_bound"]))? };
    let has_older_object = is_null || source.has_object("linear_attn_config");
    let safe_gate = source.get(("", &["linear_attn_config.safe_gate"]))?.unwrap_or(has_older_object);
    Ok(bound.or(safe_gate.then_some(SAFE_GATE_BOUND)))
}

const NAMES: NameTable = &[
    ("indexer_compressor_gate.weight", "self_attn.indexer.index_kpool_compress_gate"),
    ("indexer_compressor_ape.weight", "self_attn.indexer.index_kpool_compress_ape"),
    ("ssm_conv1d_q", "self_attn.q_conv1d"),
    ("ssm_conv1d_k", "self_attn.k_conv1d"),
    ("ssm_conv1d_v", "self_attn.v_conv1d"),
    ("ssm_a", "self_attn.A_log"),
    ("ssm_dt.bias", "self_attn.dt_bias"),
    ("ssm_f_a", "self_attn.f_a_proj"),
    ("ssm_f_b", "self_attn.f_b_proj"),
    // transformers renames these two as it loads a model, and so PEFT's adapters have these names.
    ("ssm_f_a", "self_attn.forget_gate.f_a_proj"),
    ("ssm_f_b", "self_attn.forget_gate.f_b_proj"),
    ("ssm_g_a", "self_attn.g_a_proj"),
    ("ssm_g_b", "self_attn.g_b_proj"),
    ("ssm_beta", "self_attn.b_proj"),
    ("ssm_norm", "self_attn.o_norm"),
];

/// The names of the matrices that mlx-vlm fuses.
const MLX_NAMES: NameTable = &[
    ("ssm_conv1d_qkv", "self_attn.qkv_conv.conv"),
    ("ssm_fbg_a", "self_attn.fbg_a_proj"),
    ("attn_qkv_a", "self_attn.qkv_a_proj"),
    ("ffn_up", "mlp.gate_up_proj"),
    ("ffn_up_shexp", "mlp.shared_experts.gate_up_proj"),
];
