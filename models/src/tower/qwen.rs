//! The tower of Qwen3.5, Qwen3.8, Bonsai 2 and Flash Next.

use tensorweld_graph::{Scope, Value, ensure};
use tensorweld_images::Fit;
use tensorweld_ops::{Layers, exact_gelu, gelu, join_rows, layer_norm};

use super::{Attention, BLOCK_NAMES, Config, Kind};
use crate::{Result, Source};

pub(super) const KIND: Kind = Kind {
    name: "qwen3vl_merger",
    architectures: &["qwen35", "qwen35moe", "qwen4exp", "qwen3_5", "qwen3_5_moe", "qwen4_exp"],
    names: &[BLOCK_NAMES, OWN_NAMES],
    fit: Fit::Stretch,
    tokens: [64, 16_384],
    colours: [[0.5; 3]; 2],
    eps: 1e-6,
    defaults: r#"{"vision_config": {
        "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16,
        "spatial_merge_size": 2, "out_hidden_size": 3584
    }}"#,
    has_grid: true,
    build,
};

const OWN_NAMES: &[(&str, &str)] = &[
    ("v.position_embd", "pos_embed"),
    ("ffn_up", "mlp.linear_fc1"),
    ("ffn_down", "mlp.linear_fc2"),
    ("v.post_ln", "merger.norm"),
    ("mm.0", "merger.linear_fc1"),
    ("mm.2", "merger.linear_fc2"),
];

fn build<'g>(s: Scope<'g>, source: &Source<'_>, cfg: &Config, mut x: Value<'g>) -> Result<Value<'g>> {
    let flags: Vec<bool> = source.get(("vision.is_deepstack_layers", &[]))?.unwrap_or_default();
    let listed: Vec<usize> = source.get(("", &["vision_config.deepstack_visual_indexes"]))?.unwrap_or_default();
    ensure!(!flags.contains(&true) && listed.is_empty(), "it has deepstack layers, as Qwen3-VL's do");
    source.require_if_present(("", &["vision_config.hidden_act"]), "gelu_pytorch_tanh")?;
    source.require_if_present(("use_gelu", &[]), true)?;
    source.require_if_present(("use_silu", &[]), false)?;
    let ffn_width = source.size(("vision.feed_forward_length", &["vision_config.intermediate_size"]))?;
    let norm = |s: Scope<'g>, name: &str, x| layer_norm(x, s.weight(name), s.child(name).tensor("bias"), cfg.eps);

    let mut attention = Attention::new(s, cfg);
    for s in cfg.blocks(s) {
        x = x + attention.apply(s, norm(s, "ln1", x), |_, x| x);
        x = x + s.linear("ffn_down", gelu(s.linear("ffn_up", norm(s, "ln2", x), ffn_width)), cfg.width);
    }
    let windows = join_rows(norm(s, "v.post_ln", x), cfg.patching.window()).flatten();
    Ok(s.linear("mm.2", exact_gelu(s.linear("mm.0", windows, windows.shape().width())), cfg.output_width))
}
