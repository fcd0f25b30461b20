//! DeepSeek-V2 to V3.2, R1, Kimi K2 and GLM-4.7-Flash: multi-head latent attention (MLA) and a mixture of experts. V3.2
//! attends only to the tokens that an indexer chooses, which is DeepSeek sparse attention (DSA).

use tensorweld_extend::{Activation, Attention, BuildResult, Decoder, EXPERT_NAMES, Extent, Family, LAYER_NAMES};
use tensorweld_extend::{
    MLA_NAMES, MTP_NAMES, Mla, Moe, NameTable, Pairing, Rope, RopeFrequencies, RopeSettings, Scope,
};
use tensorweld_extend::{Scoring, Source, Value, append_keys, bail, choose_keys, ensure, mtp_head, select_rows};

use crate::layers::feed_forward::FeedForward;
use crate::layers::indexer::{INDEXER_NAMES, Indexer};

pub(crate) const FAMILY: Family = Family::new("deepseek2", |s, source| build(s, source, &read_v3(source)?))
    .with_safetensors(&["deepseek_v3", "kimi_k2", "kimi_k25"], NAMES)
    .with_config_defaults(V3_CONFIG_DEFAULTS)
    .with_strict_checks(&[]);

/// V2's folders, whose routing and defaults are their own.
pub(crate) const V2_FAMILY: Family = Family::new("deepseek2", |s, source| build(s, source, &read_v2(source)?))
    .with_safetensors(&["deepseek_v2"], NAMES)
    .with_config_defaults(V2_CONFIG_DEFAULTS)
    .with_strict_checks(&[]);

/// GLM-4.7-Flash's folders, whose defaults are their own.
pub(crate) const GLM_FAMILY: Family =
    FAMILY.with_safetensors(&["glm4_moe_lite"], NAMES).with_config_defaults(GLM_CONFIG_DEFAULTS);

pub(crate) const V32_FAMILY: Family = Family::new("deepseek32", |s, source| build(s, source, &read_v32(source)?))
    .with_safetensors(&["deepseek_v32"], NAMES)
    .with_config_defaults(V3_CONFIG_DEFAULTS)
    .with_strict_checks(&[]);

/// The epsilon of the norms inside attention. The file's `rms_norm_eps` is only for those of the residual stream.
pub(crate) const ATTENTION_NORM_EPS: f32 = 1e-6;

pub(crate) fn build<'g>(s: Scope<'g>, source: &Source<'_>, config: &Config) -> BuildResult<Value<'g>> {
    let &Config { ref decoder, mla, attention, ref feed_forward, .. } = config;
    let build_rope = |s, pairing| config.rope.build(s, pairing, |_| 0);
    let add_feed_forward = |s, layer, x| feed_forward.apply(s, layer, decoder.norm(s, "ffn_norm", x), Some(x));

    let rope = build_rope(s, config.rope_pairing);
    let sparse = config.sparse.as_ref().map(|sparse| {
        (sparse, if sparse.rope_pairing == config.rope_pairing { rope } else { build_rope(s, sparse.rope_pairing) })
    });
    let mut x = decoder.embedding(s);
    // A layer without an indexer of its own reuses the last choice.
    let mut chosen = None;
    for (layer, s) in decoder.blocks(s).enumerate() {
        let normed = decoder.norm(s, "attn_norm", x);
        let query = mla.low_rank_query(s, normed);
        match sparse {
            Some((sparse, rope)) if sparse.has_indexer[layer] => {
                chosen = Some(choose_tokens(s.child("indexer"), &sparse.indexer, &rope, normed, query));
            }
            Some(_) => source.ignore(&format!("blk.{layer}.indexer.")),
            None => {}
        }
        // Some GGUF files keep this beside the two matrices that it was split into.
        source.ignore(&format!("blk.{layer}.attn_kv_b.weight"));
        x = x + mla.apply(s, attention, Some(&rope), normed, query, chosen);
        x = s.tap(add_feed_forward(s, layer, x));
    }
    let logits = decoder.head(s, decoder.norm(s, "output_norm", select_rows(x)));

    if source.uses_mtp_head()? {
        // The MTP head uses no indexer, and attends to all tokens from the second on.
        mtp_head(s, decoder, decoder.norm(s, "output_norm", x), |s, x| {
            let normed = decoder.norm(s, "attn_norm", x);
            let rope = build_rope(s.root(), config.rope_pairing);
            let query = mla.low_rank_query(s, normed);
            let x = x + mla.apply(s, attention.skipping_first_token(), Some(&rope), normed, query, None);
            Ok(add_feed_forward(s, decoder.layers, x))
        })?;
    }
    Ok(logits)
}

/// The indices of the earlier tokens that each token attends to.
fn choose_tokens<'g>(
    s: Scope<'g>,
    indexer: &Indexer,
    rope: &Rope<'g>,
    x: Value<'g>,
    low_rank_query: Value<'g>,
) -> Value<'g> {
    // The Hadamard transform changes no score. It spreads outliers, which would otherwise round badly in the cache.
    let rotate = |x| rope.apply(x).hadamard(1 << indexer.index_head_dim.trailing_zeros());
    let key = indexer.key(s, x, ATTENTION_NORM_EPS);
    let queries = indexer.queries(s, low_rank_query);
    let head_weights = indexer.head_weights(s, x);
    choose_keys(rotate(queries), head_weights, append_keys(s, Extent::Whole, rotate(key)), indexer.index_topk)
}

pub(crate) struct Config {
    decoder: Decoder,
    mla: Mla,
    attention: Attention,
    rope: RopeFrequencies,
    rope_pairing: Pairing,
    sparse: Option<SparseAttention>,
    feed_forward: FeedForward,
}

/// The settings of DeepSeek sparse attention.
pub(crate) struct SparseAttention {
    pub indexer: Indexer,
    /// The pairing of the indexer's RoPE, which need not be that of attention.
    pub rope_pairing: Pairing,
    /// Whether each layer runs an indexer of its own.
    pub has_indexer: Vec<bool>,
}

const V2_CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32,
    "max_position_embeddings": 2048, "rms_norm_eps": 1e-06, "q_lora_rank": 1536, "kv_lora_rank": 512,
    "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "moe_intermediate_size": 1407,
    "n_routed_experts": 64, "n_shared_experts": 2, "routed_scaling_factor": 1.0, "norm_topk_prob": false,
    "topk_method": "greedy"
}"#;

const V3_CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61, "num_attention_heads": 128,
    "rms_norm_eps": 1e-06, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
    "v_head_dim": 128, "moe_intermediate_size": 2048, "n_routed_experts": 256, "num_experts_per_tok": 8,
    "n_shared_experts": 1, "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4, "index_topk": 2048,
    "index_head_dim": 128, "index_n_heads": 64
}"#;

const GLM_CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 2048, "intermediate_size": 10240, "num_hidden_layers": 47, "num_attention_heads": 20,
    "max_position_embeddings": 202752, "rms_norm_eps": 1e-05, "q_lora_rank": 768, "kv_lora_rank": 512,
    "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256, "moe_intermediate_size": 1536,
    "n_routed_experts": 64, "num_experts_per_tok": 4, "n_shared_experts": 1, "routed_scaling_factor": 1.8,
    "topk_group": 1
}"#;

fn read_v2(source: &Source<'_>) -> BuildResult<Config> {
    source.require_if_present(("", &["norm_topk_prob"]), false)?;
    let moe = Moe::read(source, Activation::Silu, Scoring::Softmax)?;
    let moe = match source.require(("", &["topk_method"]))? {
        "greedy" => moe.without_groups(),
        "group_limited_greedy" => moe,
        other => bail!("topk_method is {other:?}; expected greedy or group_limited_greedy"),
    };
    Config::read(source, FeedForward::sparse(source, moe)?, None)
}

/// Also reads V2's GGUF files. They need not name their scoring, but only the sigmoid comes with a routing bias.
fn read_v3(source: &Source<'_>) -> BuildResult<Config> {
    let mut moe = Moe::read(source, Activation::Silu, Scoring::Sigmoid)?;
    let is_unnamed = source.is_gguf() && source.get(("expert_gating_func", &[]))?.unwrap_or(0u32) == 0;
    if is_unnamed && !source.layer_has(source.layers()? - 1, "exp_probs_b.bias") {
        moe = moe.with_scoring(Scoring::Softmax);
    }
    Config::read(source, FeedForward::sparse(source, moe)?, None)
}

fn read_v32(source: &Source<'_>) -> BuildResult<Config> {
    source.require_if_present(("", &["rope_interleave"]), true)?;
    let has_indexer = vec![true; source.layers()?];
    let sparse = SparseAttention { indexer: Indexer::read(source)?, rope_pairing: Pairing::Halves, has_indexer };
    Config::read(source, FeedForward::read_deepseek(source)?, Some(sparse))
}

impl Config {
    pub fn read(source: &Source<'_>, feed_forward: FeedForward, sparse: Option<SparseAttention>) -> BuildResult<Self> {
        let decoder = Decoder::read(source)?;
        let mla = Mla::read(source, ATTENTION_NORM_EPS)?;
        let rotary_dim = source.size(("rope.dimension_count", &["qk_rope_head_dim"]))?;
        let head_dim = mla.qk_head_dim();
        ensure!(rotary_dim < head_dim, "RoPE cannot turn {rotary_dim} values in heads of {head_dim}");
        if let Some(index_head_dim) = sparse.as_ref().map(|sparse| sparse.indexer.index_head_dim) {
            ensure!(rotary_dim <= index_head_dim, "RoPE cannot turn {rotary_dim} values in heads of {index_head_dim}");
        }

        // YaRN's `mscale_all_dim` scales the whole scores, and not just their rotated part. GGUF has a tenth of it, and
        // takes `mscale` to be the same, so that the rotation itself is not scaled.
        let settings = RopeSettings::read(source)?;
        let mut rope = settings.frequencies(rotary_dim)?;
        let mut mscale_all_dim = settings.get("scaling.yarn_log_multiplier", "mscale_all_dim")?.unwrap_or(0.0);
        if source.is_gguf() && mscale_all_dim != 0.0 {
            mscale_all_dim *= 10.0;
            rope = rope.with_attention_factor(settings.attn_factor()?);
        }
        let scale = (head_dim as f32).sqrt().recip() * settings.yarn_mscale(mscale_all_dim)?.powi(2);
        let rope_interleave = source.get(("", &["rope_interleave"]))?.unwrap_or(true);
        let rope_pairing = if rope_interleave { Pairing::Adjacent } else { Pairing::Halves };
        Ok(Self { decoder, mla, attention: Attention::with_scale(scale), rope, rope_pairing, sparse, feed_forward })
    }
}

const NAMES: &[NameTable] = &[LAYER_NAMES, MLA_NAMES, INDEXER_NAMES, EXPERT_NAMES, MTP_NAMES];
