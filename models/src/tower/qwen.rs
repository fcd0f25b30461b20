//! The vision tower of Qwen3.5, Qwen3.8, Bonsai 2 and Qwen3.8 Flash Next: a ViT with LayerNorm and GELU, and an MLP
//! that merges patches.

use tensorweld_graph::{Scope, Value, ensure};
use tensorweld_images::Fit;
use tensorweld_ops::{Layers, exact_gelu, gelu, join_rows, layer_norm};

use super::config::Config;
use super::layers::{COMMON_NAMES, TowerKind, VisionAttention};
use super::processor::{Normalisation, ProcessorDefaults};
use crate::{NameTable, Result, Source};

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
    names: &[COMMON_NAMES, NAMES],
    processor: ProcessorDefaults {
        fit: Fit::Stretch,
        min_tokens: 64,
        max_tokens: 16_384,
        normalisation: Normalisation { mean: [0.5; 3], std: [0.5; 3] },
    },
    default_eps: 1e-6,
    config_defaults: r#"{"vision_config": {
        "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16,
        "spatial_merge_size": 2, "out_hidden_size": 3584
    }}"#,
    has_position_grid: true,
    build,
};

const NAMES: NameTable = &[
    ("v.position_embd", "pos_embed"),
    ("ffn_up", "mlp.linear_fc1"),
    ("ffn_down", "mlp.linear_fc2"),
    ("v.post_ln", "merger.norm"),
    ("mm.0", "merger.linear_fc1"),
    ("mm.2", "merger.linear_fc2"),
];

fn build<'g>(s: Scope<'g>, source: &Source<'_>, config: &Config, mut x: Value<'g>) -> Result<Value<'g>> {
    let is_deepstack: Vec<bool> = source.get(("vision.is_deepstack_layers", &[]))?.unwrap_or_default();
    let deepstack_layers: Vec<usize> =
        source.get(("", &["vision_config.deepstack_visual_indexes"]))?.unwrap_or_default();
    ensure!(!is_deepstack.contains(&true) && deepstack_layers.is_empty(), "it has deepstack layers, as Qwen3-VL's do");
    source.require_if_present(("", &["vision_config.hidden_act"]), "gelu_pytorch_tanh")?;
    source.require_if_present(("use_gelu", &[]), true)?;
    source.require_if_present(("use_silu", &[]), false)?;
    let intermediate_size = source.size(("vision.feed_forward_length", &["vision_config.intermediate_size"]))?;
    let norm = |s: Scope<'g>, name: &str, x| layer_norm(x, s.weight(name), s.child(name).tensor("bias"), config.eps);

    let mut attention = VisionAttention::new(s, config);
    for s in config.blocks(s) {
        x = x + attention.apply(s, norm(s, "ln1", x), |_, x| x);
        let activated = gelu(s.linear("ffn_up", norm(s, "ln2", x), intermediate_size));
        x = s.tap(x + s.linear("ffn_down", activated, config.hidden_size));
    }
    let windows = join_rows(norm(s, "v.post_ln", x), config.patching.window()).flatten();
    let activated = exact_gelu(s.linear("mm.0", windows, windows.shape().width()));
    Ok(s.linear("mm.2", activated, config.out_hidden_size))
}
