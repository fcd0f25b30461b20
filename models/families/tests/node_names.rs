//! The node names by which users capture values and read dumps.

use std::path::Path;

use tensorweld_families::BUILT_IN;
use tensorweld_formats::Checkpoint;
use tensorweld_models::{Families, Model};

fn build(fixture: &str) -> Model {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/models").join(fixture);
    Families::new(BUILT_IN).build(&Checkpoint::open(&path).unwrap()).unwrap()
}

#[test]
fn every_layer_of_every_family_has_a_node_named_out() {
    let fixtures = [
        "llama-f16",
        "qwen3-yarn",
        "qwen35-fused",
        "qwen35moe",
        "qwen4exp",
        "glm-dsa",
        "glm5next",
        "deepseek4",
        "nemotron_h_moe",
        "gemma4",
    ];
    for fixture in fixtures {
        let Model { graph, layers, .. } = build(&format!("{fixture}.gguf"));
        let outputs = graph.ids().map(|id| &graph[id]).filter(|node| node.name.ends_with(".out"));
        let found = Vec::from_iter(outputs.map(|node| (node.name.clone(), node.layer)));
        let expected = Vec::from_iter((0..layers).map(|layer| (format!("blk.{layer}.out"), Some(layer))));
        assert_eq!(found, expected, "{fixture}");
    }
}

#[test]
fn composite_ops_name_their_nodes_for_what_they_do() {
    for (fixture, name) in [
        ("llama-f16.gguf", "blk.0.attn_q.linear"),
        ("llama-f16.gguf", "blk.0.attn_q.rope.mul"),
        ("llama-f16.gguf", "blk.0.attn_norm.rsqrt"),
        ("deepseek4.gguf", "blk.0.hc_attn.sinkhorn"),
        ("gemma4.gguf", "blk.0.router.top_k"),
        ("gemma4.gguf", "blk.0.ffn_down_exps.combine.sum"),
        ("gemma4.gguf", "output.softcap.sigmoid"),
    ] {
        let graph = build(fixture).graph;
        assert!(graph.ids().any(|id| graph[id].name == name), "{fixture} has no {name}");
    }
}
