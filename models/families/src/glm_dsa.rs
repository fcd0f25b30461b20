//! GLM-5, 5.2 and 5.3: multi-head latent attention (MLA) over the tokens that an indexer chooses, which is DeepSeek
//! sparse attention (DSA), and a mixture of experts.

use tensorweld_extend::{Activation, Attention, BuildResult, Decoder, EXPERT_NAMES, Extent, Family, LAYER_NAMES};
use tensorweld_extend::{
    MLA_NAMES, MTP_NAMES, Mla, Moe, NameTable, Pairing, Rope, RopeFrequencies, RopeSettings, Scope,
};
use tensorweld_extend::{Scoring, Source, Value, append_keys, choose_keys, ensure, mlp, mtp_head, select_rows};

use crate::layers::indexer::Indexer;

pub(crate) const FAMILY: Family = Family::new("glm-dsa", build)
    .with_safetensors(&["glm_moe_dsa"], &[LAYER_NAMES, MLA_NAMES, NAMES, EXPERT_NAMES, MTP_NAMES])
    .with_config_defaults(CONFIG_DEFAULTS)
    .with_strict_checks(&[]);

/// The epsilon of the norms inside attention. The file's `rms_norm_eps` is only for those of the residual stream.
pub(crate) const ATTENTION_NORM_EPS: f32 = 1e-6;

fn build<'g>(s: Scope<'g>, source: &Source<'_>) -> BuildResult<Value<'g>> {
    let config = Config::read(source)?;
    let Config { decoder, mla, feed_forward, .. } = &config;
    let attention = Attention::for_head_dim(mla.qk_head_dim());
    let build_rope = |s| config.rope.build(s, Pairing::Adjacent, |_| 0);
    let add_feed_forward = |s, layer, x| feed_forward.apply(s, layer, decoder.norm(s, "ffn_norm", x), Some(x));

    let rope = build_rope(s);
    let mut x = decoder.embedding(s);
    // A layer without an indexer of its own reuses the last choice.
    let mut chosen = None;
    for (layer, s) in decoder.blocks(s).enumerate() {
        let normed = decoder.norm(s, "attn_norm", x);
        let query = mla.low_rank_query(s, normed);
        if config.has_indexer[layer] {
            chosen = Some(choose_tokens(s.child("indexer"), &config.indexer, &rope, normed, query));
        } else {
            source.ignore(&format!("blk.{layer}.indexer."));
        }
        x = x + mla.apply(s, attention, Some(&rope), normed, query, chosen);
        x = s.tap(add_feed_forward(s, layer, x));
    }
    let logits = decoder.head(s, decoder.norm(s, "output_norm", select_rows(x)));

    if source.uses_mtp_head()? {
        // The MTP head has no indexer, and attends to all tokens from the second on.
        mtp_head(s, decoder, decoder.norm(s, "output_norm", x), |s, x| {
            let normed = decoder.norm(s, "attn_norm", x);
            let rope = build_rope(s.root());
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

/// The feed-forward networks of all layers: dense in the first few, and mixtures of experts after those.
pub(crate) struct FeedForward {
    first_k_dense_replace: usize,
    intermediate_size: usize,
    moe: Moe,
}

impl FeedForward {
    /// The output of a layer's network, added to `residual` if there is one.
    pub fn apply<'g>(&self, s: Scope<'g>, layer: usize, x: Value<'g>, residual: Option<Value<'g>>) -> Value<'g> {
        if layer >= self.first_k_dense_replace {
            return self.moe.apply(s, layer, x, residual);
        }
        let y = mlp(s, x, self.intermediate_size, self.moe.dense_activation(layer));
        residual.map_or(y, |residual| residual + y)
    }

    pub fn read(source: &Source<'_>) -> BuildResult<Self> {
        Ok(Self {
            // transformers has spelled this setting in several ways, so in a folder the tensors decide.
            first_k_dense_replace: if source.is_gguf() {
                source.get(("leading_dense_block_count", &[]))?.unwrap_or(0)
            } else {
                source.leading_layers_with("ffn_up.weight")?
            },
            intermediate_size: source.size(("feed_forward_length", &["intermediate_size"]))?,
            moe: Moe::read(source, Activation::Silu, Scoring::Sigmoid)?,
        })
    }
}

struct Config {
    decoder: Decoder,
    mla: Mla,
    rope: RopeFrequencies,
    indexer: Indexer,
    /// Whether each layer runs an indexer of its own, as `indexer_types` says.
    has_indexer: Vec<bool>,
    feed_forward: FeedForward,
}

const CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 6144, "num_hidden_layers": 78, "n_routed_experts": 256, "q_lora_rank": 2048,
    "qk_rope_head_dim": 64, "qk_nope_head_dim": 192, "max_position_embeddings": 202752,
    "intermediate_size": 12288, "moe_intermediate_size": 2048, "num_attention_heads": 64, "n_shared_experts": 1,
    "routed_scaling_factor": 2.5, "kv_lora_rank": 512, "v_head_dim": 256, "num_experts_per_tok": 8,
    "rms_norm_eps": 1e-05, "index_topk": 2048, "index_head_dim": 128, "index_n_heads": 32
}"#;

impl Config {
    fn read(source: &Source<'_>) -> BuildResult<Self> {
        source.require_if_present(("", &["rope_interleave"]), true)?;
        source.require_if_present(("", &["indexer_rope_interleave"]), true)?;
        let decoder = Decoder::read(source)?;
        let mla = Mla::read(source, ATTENTION_NORM_EPS)?;
        let indexer = Indexer::read(source)?;
        let feed_forward = FeedForward::read(source)?;
        let has_indexer = read_indexer_schedule(source, decoder.layers)?;
        source.require_if_present(("attention.head_count_kv", &[]), 1usize)?;

        let rope = RopeSettings::read(source)?;
        // In this family, a scaled RoPE would also change the scale of the attention scores.
        rope.require_unscaled()?;
        let rotary_dim = source.size(("rope.dimension_count", &["qk_rope_head_dim"]))?;
        let head_dim = mla.qk_head_dim();
        let fits = rotary_dim < head_dim && rotary_dim <= indexer.index_head_dim;
        ensure!(fits, "RoPE cannot turn {rotary_dim} values in heads of {head_dim} and {}", indexer.index_head_dim);
        Ok(Self { decoder, mla, rope: rope.frequencies(rotary_dim)?, indexer, has_indexer, feed_forward })
    }
}

/// Whether each layer runs its own indexer. A file may hold an indexer's tensors in layers that do not.
fn read_indexer_schedule(source: &Source<'_>, layers: usize) -> BuildResult<Vec<bool>> {
    // A GGUF file need not say. Shared indexers came with GLM-5.2, and so did a context of a million tokens.
    let shares_indexers = source.context_length()? >= 1 << 20;
    let implied = || (0..layers).map(|layer| !shares_indexers || layer < 3 || layer % 4 == 2).collect();
    let has_indexer = read_indexer_types(source)?.unwrap_or_else(implied);
    ensure!(has_indexer.len() >= layers, "attention.indexer.types covers {} of the {layers} layers", has_indexer.len());
    ensure!(has_indexer[0], "attention.indexer.types gives the first layer no indexer, so it has no choice to reuse");
    Ok(has_indexer)
}

/// Whether each layer runs its own indexer, if the file says. `config.json` may give a list of words, a string of
/// letters, or a period.
pub(crate) fn read_indexer_types(source: &Source<'_>) -> BuildResult<Option<Vec<bool>>> {
    if source.is_gguf() {
        return source.get(("attention.indexer.types", &[]));
    }
    let pattern_as_list = source.get::<Vec<&str>>(("", &["index_topk_pattern"])).ok().flatten();
    if let Some(types) = source.get::<Vec<&str>>(("", &["indexer_types"]))?.or(pattern_as_list) {
        return Ok(Some(types.iter().map(|&indexer_type| indexer_type != "shared").collect()));
    }
    if let Some(letters) = source.get::<&str>(("", &["index_topk_pattern"]))? {
        return Ok(Some(letters.chars().map(|letter| letter != 'S').collect()));
    }
    let period = source.size_or(("", &["index_topk_freq"]), 1)?;
    let offset = source.get(("", &["index_skip_topk_offset"]))?.unwrap_or(2);
    Ok(Some((1..=source.layers()?).map(|nth| nth.saturating_sub(offset).is_multiple_of(period)).collect()))
}

pub(crate) const NAMES: NameTable = &[
    ("indexer.attn_k", "self_attn.indexer.wk"),
    ("indexer.attn_q_b", "self_attn.indexer.wq_b"),
    ("indexer.proj", "self_attn.indexer.weights_proj"),
    ("indexer", "self_attn.indexer"),
    ("ffn_gate_shexp", "mlp.shared_experts.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_experts.up_proj"),
    ("ffn_down_shexp", "mlp.shared_experts.down_proj"),
    ("nextn.shared_head_norm", "shared_head.norm"),
];
