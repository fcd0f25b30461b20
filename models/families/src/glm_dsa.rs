//! GLM-5, 5.2 and 5.3: DeepSeek-V3.2's decoder, with indexers that several layers may share.

use tensorweld_extend::{BuildResult, EXPERT_NAMES, Family, LAYER_NAMES, MLA_NAMES, MTP_NAMES, Pairing};
use tensorweld_extend::{RopeSettings, Source, ensure};

use crate::deepseek2::{Config, SparseAttention, build};
use crate::layers::feed_forward::FeedForward;
use crate::layers::indexer::{INDEXER_NAMES, Indexer};

pub(crate) const FAMILY: Family = Family::new("glm-dsa", |s, source| build(s, source, &read_config(source)?))
    .with_safetensors(&["glm_moe_dsa"], &[LAYER_NAMES, MLA_NAMES, INDEXER_NAMES, EXPERT_NAMES, MTP_NAMES])
    .with_config_defaults(CONFIG_DEFAULTS)
    .with_strict_checks(&[]);

const CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 6144, "num_hidden_layers": 78, "n_routed_experts": 256, "q_lora_rank": 2048,
    "qk_rope_head_dim": 64, "qk_nope_head_dim": 192, "max_position_embeddings": 202752,
    "intermediate_size": 12288, "moe_intermediate_size": 2048, "num_attention_heads": 64, "n_shared_experts": 1,
    "routed_scaling_factor": 2.5, "kv_lora_rank": 512, "v_head_dim": 256, "num_experts_per_tok": 8,
    "rms_norm_eps": 1e-05, "index_topk": 2048, "index_head_dim": 128, "index_n_heads": 32
}"#;

fn read_config(source: &Source<'_>) -> BuildResult<Config> {
    source.require_if_present(("", &["rope_interleave"]), true)?;
    source.require_if_present(("", &["indexer_rope_interleave"]), true)?;
    source.require_if_present(("attention.head_count_kv", &[]), 1usize)?;
    RopeSettings::read(source)?.require_unscaled()?;
    let sparse = SparseAttention {
        indexer: Indexer::read(source)?,
        rope_pairing: Pairing::Adjacent,
        has_indexer: read_indexer_schedule(source, source.layers()?)?,
    };
    Config::read(source, FeedForward::read_deepseek(source)?, Some(sparse))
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
