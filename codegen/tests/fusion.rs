//! What the passes make of real model files, and the promises of the memory plan.

use std::path::PathBuf;

use tensorweld_codegen::{Bucket, Fused, Plan, Rounding, Step, Work, fuse, lower};
use tensorweld_formats::Checkpoint;
use tensorweld_graph::{DType, Graph, Op, Rows};
use tensorweld_models::Families;
use tensorweld_ops::anchor_decoders;

fn open(name: &str) -> (Graph, Checkpoint) {
    let path = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/models").join(name);
    let checkpoint = Checkpoint::open(&path).unwrap();
    (Families::new(tensorweld_families::BUILT_IN).build(&checkpoint).unwrap().graph, checkpoint)
}

fn fused(name: &str) -> Fused {
    let (graph, checkpoint) = open(name);
    fuse(lower(&graph, checkpoint.hadamard(), Rounding::Int8).unwrap())
}

fn ops(fused: &Fused, step: &Step) -> String {
    step.nodes.iter().map(|&id| fused.graph[id].op.name()).collect::<Vec<_>>().join(" ")
}

fn step_named(fused: &Fused, name: &str) -> usize {
    fused.steps.iter().position(|step| step.name == name).unwrap()
}

#[test]
fn the_last_layer_goes_on_from_its_attention_with_only_the_output_rows() {
    for name in ["llama-f16.gguf", "bonsai2-pq2_0.gguf", "qwen35moe.gguf"] {
        let fused = fused(name);
        let last_layer = fused.steps.iter().filter_map(|step| step.layer(&fused.graph)).max();
        let last_with_state =
            fused.steps.iter().rposition(|step| fused.graph.state_of(step.nodes[0]).is_some()).unwrap();
        let (before, after) = fused.steps.split_at(last_with_state);
        let matmuls =
            |steps: &[Step]| Vec::from_iter(steps.iter().filter(|step| matches!(step.work, Work::Matmuls(_))).cloned());
        assert!(matmuls(before).iter().all(|step| step.rows == Rows::Tokens), "{name}");
        assert!(matmuls(after).iter().all(|step| step.rows == Rows::Outputs), "{name}");
        assert!(matmuls(after).iter().filter(|step| step.layer(&fused.graph) == last_layer).count() >= 3, "{name}");
    }
}

#[test]
fn a_rotated_gated_mlp_is_four_steps() {
    let fused = fused("bonsai2-pq2_0.gguf");
    let gate = step_named(&fused, "blk.1.ffn_gate.linear");
    let steps: Vec<String> = fused.steps[gate - 1..gate + 3].iter().map(|step| ops(&fused, step)).collect();
    let want = [
        "mul sum div add rsqrt mul mul mul hadamard quantise",
        "linear sigmoid mul linear mul mul",
        "hadamard quantise",
        "linear add",
    ];
    assert_eq!(steps, want);
}

#[test]
fn matmuls_of_one_input_share_a_step_and_a_rotation() {
    let fused = fused("bonsai2-pq2_0.gguf");
    let at = step_named(&fused, "blk.0.attn_qkv.linear");
    let Work::Matmuls(groups) = &fused.steps[at].work else { panic!("not a step of matmuls") };
    // The two ternary matrices read the rotated bytes, and beta and alpha the plain floats.
    assert_eq!(groups.iter().map(|group| group.matmuls[0].input).collect::<Vec<_>>(), [0, 0, 1, 1]);
    assert_eq!(ops(&fused, &fused.steps[at - 1]).matches("hadamard quantise").count(), 1);
}

#[test]
fn only_rotated_matmuls_away_from_state_take_their_formats_own_groups() {
    let groups = |name: &str| -> Vec<usize> {
        let graph = fused(name).graph;
        let group = |id| if let DType::Int8 { group } = graph[id].ty.dtype { Some(group) } else { None };
        graph.ids().filter_map(group).collect()
    };
    // Into and out of each mixer, into and out of each MLP, and the head.
    assert_eq!(groups("bonsai2-pq2_0.gguf"), [&[32, 32, 128, 128].repeat(3)[..], &[128]].concat());
    assert_eq!(groups("qwen3-q1_0.gguf"), [32; 9]);
}

#[test]
fn a_llama_layer_is_eleven_steps_and_only_requested_rows_reach_the_head() {
    let fused = fused("llama-q8_0.gguf");
    assert_eq!(step_named(&fused, "blk.1.attn_q.linear") - step_named(&fused, "blk.0.attn_q.linear"), 11);
    assert_eq!(fused.steps[step_named(&fused, "output.linear")].rows, Rows::Outputs);
}

#[test]
fn every_value_is_written_once_and_keeps_its_place_until_its_last_reader() {
    for name in ["bonsai2-ptq1_0.gguf", "qwen35-safetensors", "llama-biases", "llama-rotated.gguf"] {
        let fused = fused(name);
        let mut computed: Vec<_> = fused.steps.iter().flat_map(|step| step.nodes.clone()).collect();
        computed.sort();
        let varies = |id: &_| fused.graph[*id].ty.rows != Rows::Shared && !matches!(fused.graph[*id].op, Op::Input(..));
        assert_eq!(computed, fused.graph.ids().filter(varies).collect::<Vec<_>>(), "{name}");

        for bucket in Bucket::up_to(20) {
            let plan = Plan::new(&fused, bucket);
            let mut owner = vec![None; plan.words];
            let mut total = 0;
            for step in &fused.steps {
                for &id in &step.writes {
                    total += plan.place(id).unwrap().len();
                    owner[plan.place(id).unwrap()].fill(Some(id));
                }
                for &id in step.reads.iter().chain(&step.writes).filter(|id| varies(id)) {
                    assert!(owner[plan.place(id).unwrap()].iter().all(|&by| by == Some(id)), "{name}: {}", step.name);
                }
            }
            assert!(plan.words < total / 2, "{name}: the arena is hardly reused");
        }
    }
}

#[test]
fn a_graph_loads_back_from_its_json() {
    let (graph, _) = open("bonsai2-tied.gguf");
    let json = serde_json::to_string(&graph).unwrap();
    let loaded = Graph::from_json(&json, &anchor_decoders()).unwrap();
    assert_eq!(serde_json::to_string(&loaded).unwrap(), json);

    let refusal = |json: &str| Graph::from_json(json, &anchor_decoders()).unwrap_err().to_string();
    assert!(refusal(&json.replacen("\"version\":1", "\"version\":9", 1)).contains("version 9"));
    assert!(refusal(&json.replace("\"op\":\"attend\"", "\"op\":\"ponder\"")).contains("ponder is not registered"));
    assert!(refusal(&json.replacen("\"inputs\":[]", "\"inputs\":[7]", 1)).contains("before it is defined"));
}
