//! The vision tower of Qwen3-VL, Qwen3.5, Qwen3.8, Bonsai 2 and Qwen3.8 Flash Next: a ViT with LayerNorm and GELU, and an
//! MLP that merges patches.
//!
//! Qwen3-VL also has DeepStack: further mergers take the output of some layers, and their features follow each token's
//! embedding. The language model adds those to the outputs of its first layers.

use tensorweld_graph::{Scope, Value};
use tensorweld_images::{Filter, Fit};
use tensorweld_ops::{Layers, exact_gelu, gelu, join_rows};

use super::config::{Config, INTERMEDIATE_SIZE, require_gelu};
use super::layers::{AxialAttention, COMMON_NAMES, Patches, TowerKind, VISUAL_PREFIXES};
use super::positions::PositionKind;
use super::processor::{ProcessorDefaults, SYMMETRIC_NORMALISATION};
use crate::layers::biased_norm;
use crate::{NameTable, Result, Source};

/// The architectures whose layers take DeepStack's features.
pub(super) const DEEPSTACK_ARCHITECTURES: [&str; 4] = ["qwen3vl", "qwen3vlmoe", "qwen3_vl", "qwen3_vl_moe"];
/// The layers that transformers gives a merger, if Qwen3-VL's `config.json` names none.
const DEFAULT_DEEPSTACK_LAYERS: [usize; 3] = [8, 16, 24];

pub(super) const KIND: TowerKind = TowerKind {
    name: "qwen3vl_merger",
    architectures: &[
        "qwen35",
        "qwen35moe",
        "qwen4exp",
        "qwen3_5",
        "qwen3_5_moe",
        "qwen4_exp",
        "prism_hadamard_qwen35",
        "qwen3vl",
        "qwen3vlmoe",
        "qwen3_vl",
        "qwen3_vl_moe",
    ],
    prefixes: VISUAL_PREFIXES,
    layer_prefixes: &["blocks."],
    names: &[COMMON_NAMES, NAMES],
    transposed: None,
    config_defaults: r#"{"vision_config": {
        "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16,
        "spatial_merge_size": 2, "out_hidden_size": 3584
    }}"#,
    positions: Some(PositionKind::Grid),
    has_mrope: true,
    takes_padding_token: false,
    read_config,
    build,
};

const PROCESSOR: ProcessorDefaults = ProcessorDefaults {
    fit: Fit::Stretch,
    filter: Filter::Bicubic,
    min_tokens: 64,
    max_tokens: 16_384,
    normalisation: SYMMETRIC_NORMALISATION,
};

const NAMES: NameTable = &[
    ("v.position_embd", "pos_embed"),
    ("ffn_up", "mlp.linear_fc1"),
    ("ffn_down", "mlp.linear_fc2"),
    ("v.post_ln", "merger.norm"),
    ("mm.0", "merger.linear_fc1"),
    ("mm.2", "merger.linear_fc2"),
    ("v.deepstack", "deepstack_merger_list"),
];

fn read_config(source: &Source<'_>) -> Result<Config> {
    let deepstack_visual_indexes = if source.is_gguf() {
        let has_merger: Vec<bool> = source.get(("vision.is_deepstack_layers", &[]))?.unwrap_or_default();
        (0..has_merger.len()).filter(|&layer| has_merger[layer]).collect()
    } else {
        let has_deepstack = DEEPSTACK_ARCHITECTURES.contains(&source.checkpoint.architecture());
        let default = if has_deepstack { DEFAULT_DEEPSTACK_LAYERS.into() } else { Vec::new() };
        source.get(("", &["vision_config.deepstack_visual_indexes"]))?.unwrap_or(default)
    };
    Ok(Config { deepstack_visual_indexes, ..Config::read_with_frames(source, 1e-6, &PROCESSOR)? })
}

fn build<'g>(s: Scope<'g>, source: &Source<'_>, config: &Config, patches: Patches<'g>) -> Result<Value<'g>> {
    require_gelu(source, "hidden_act")?;
    let intermediate_size = source.size(INTERMEDIATE_SIZE)?;
    let norm = |s: Scope<'g>, name: &str, x| biased_norm(s, name, x, config.eps);
    let join_windows = |x| join_rows(x, config.patching.window()).flatten();
    let merge = |s: Scope<'g>, [first, second]: [&str; 2], windows: Value<'g>| {
        s.linear(second, exact_gelu(s.linear(first, windows, windows.shape().width())), config.out_hidden_size)
    };

    let mut x = patches.embed_frames(s, config);
    let mut attention = AxialAttention::read(s, source, config)?;
    let mut deepstack_features = Vec::new();
    for (layer, s) in config.blocks(s).enumerate() {
        x = x + attention.apply(s, norm(s, "ln1", x), |_, x| x);
        let activated = gelu(s.linear("ffn_up", norm(s, "ln2", x), intermediate_size));
        x = s.tap(x + s.linear("ffn_down", activated, config.hidden_size));
        if let Some(nth) = config.deepstack_visual_indexes.iter().position(|&index| index == layer) {
            // GGUF numbers a merger by its layer. Unlike the last merger, it normalises a whole window together.
            let (number, names) =
                if source.is_gguf() { (layer, ["fc1", "fc2"]) } else { (nth, ["linear_fc1", "linear_fc2"]) };
            let s = s.root().child(&format!("v.deepstack.{number}"));
            deepstack_features.push(merge(s, names, norm(s, "norm", join_windows(x.within(s)))));
        }
    }
    let embeddings = merge(s, ["mm.0", "mm.2"], join_windows(norm(s, "v.post_ln", x)));
    Ok(deepstack_features.into_iter().fold(embeddings, Value::concat))
}
