//! Other forms in which the fixtures' models are published, made by rearranging their tensors, and what a loaded model's
//! context decides.

use libtest_mimic::Trial;
use tempfile::TempDir;
use tensorweld::Device;
use tensorweld_formats::testing::{Gguf, Safetensors};
use tensorweld_formats::{Checkpoint, Format};
use tensorweld_models::Families;

use crate::fixture::{Fixture, case, float_mode, folder, read_floats};

pub fn cases() -> Vec<Trial> {
    let tests: [(&str, fn()); 5] = [
        ("fused_qkv", llama_may_have_its_queries_keys_and_values_in_one_matrix),
        ("expanded_mla", deepseek_may_have_only_the_matrix_that_expands_its_latents),
        ("packed_delta_net", qwen3_next_may_keep_its_projections_packed_by_key_head),
        ("short_longrope", longrope_takes_its_short_table_within_the_trained_length),
        ("gemma3_27b", the_27b_of_gemma_3_scales_its_scores_by_its_width_over_its_heads),
    ];
    tests.map(|(name, test)| case(format!("variants::{name}"), test)).into()
}

/// Requires the logits of the fixture `name` from an edit of its GGUF file.
fn assert_edit_matches(name: &str, edit: impl FnOnce(Gguf) -> Gguf) {
    let scratch = TempDir::new().unwrap();
    let fixture = Fixture { model: scratch.path().join("model.gguf"), ..Fixture::new(name) };
    edit(Gguf::load(folder(name))).write(&fixture.model);
    fixture.assert_matches(&float_mode(Device::Cpu));
}

/// Gives a GGUF file, under `gguf_name`, a BF16 matrix of the folder that it was converted from.
fn with_original(file: Gguf, gguf_name: &str, original: &str, name: &str) -> Gguf {
    let tensors = Safetensors::load(folder(original).join("model.safetensors")).tensors;
    let tensor = tensors.iter().find(|tensor| tensor.name == name).unwrap();
    file.tensor(gguf_name, &[tensor.shape[0] as usize, tensor.shape[1] as usize], Format::BF16, &tensor.data)
}

fn llama_may_have_its_queries_keys_and_values_in_one_matrix() {
    assert_edit_matches("models/llama-f16.gguf", |mut file| {
        let is_part = |name: &str| ["q", "k", "v"].iter().any(|part| name == format!("blk.1.attn_{part}.weight"));
        let mut parts = Vec::from_iter(file.tensors.extract_if(.., |tensor| is_part(&tensor.name)));
        parts.sort_by_key(|part| (!part.name.contains("attn_q"), part.name.clone()));
        let shape = [parts.iter().map(|part| part.shape[0] as usize).sum(), parts[0].shape[1] as usize];
        let data = Vec::from_iter(parts.into_iter().flat_map(|part| part.data));
        file.tensor("blk.1.attn_qkv.weight", &shape, Format::F16, &data)
    });
}

fn deepseek_may_have_only_the_matrix_that_expands_its_latents() {
    assert_edit_matches("published/deepseek_v3.gguf", |mut file| {
        file.tensors.retain(|tensor| !tensor.name.contains("attn_k_b") && !tensor.name.contains("attn_v_b"));
        for layer in 0..2 {
            let name = format!("model.layers.{layer}.self_attn.kv_b_proj.weight");
            file = with_original(file, &format!("blk.{layer}.attn_kv_b.weight"), "published/deepseek_v3", &name);
        }
        file.remove("deepseek2.attention.key_length_mla")
            .remove("deepseek2.attention.value_length_mla")
            .set("deepseek2.attention.head_count_kv", 4)
            .set("deepseek2.attention.key_length", 48)
            .set("deepseek2.attention.value_length", 16)
    });
}

fn qwen3_next_may_keep_its_projections_packed_by_key_head() {
    assert_edit_matches("published/qwen3_next.gguf", |file| {
        let file = file.remove_tensor("blk.0.attn_qkv.weight").remove_tensor("blk.0.attn_gate.weight");
        let name = "model.layers.0.linear_attn.in_proj_qkvz.weight";
        with_original(file, "blk.0.ssm_in.weight", "published/qwen3_next", name)
    });
}

fn longrope_takes_its_short_table_within_the_trained_length() {
    const TRAINED_LENGTH: usize = 32;
    for name in ["published/phi3", "published/phi3.gguf"] {
        let mut fixture = Fixture { expected: read_floats(folder("published/phi3.short.npy")), ..Fixture::new(name) };
        fixture.tokens.truncate(TRAINED_LENGTH);
        let mut options = float_mode(Device::Cpu);
        options.context = Some(TRAINED_LENGTH);
        fixture.assert_matches(&options);
    }
}

fn the_27b_of_gemma_3_scales_its_scores_by_its_width_over_its_heads() {
    let mut file = Gguf::load(folder("published/gemma3.gguf")).set("gemma3.block_count", 62);
    let first_layer = Vec::from_iter(file.tensors.iter().filter(|tensor| tensor.name.starts_with("blk.0.")).cloned());
    for layer in 6..62 {
        file.tensors.extend(first_layer.iter().cloned().map(|mut tensor| {
            tensor.name = tensor.name.replace("blk.0.", &format!("blk.{layer}."));
            tensor
        }));
    }
    let scratch = TempDir::new().unwrap();
    let path = scratch.path().join("model.gguf");
    file.write(&path);
    let graph = Families::new(tensorweld_families::BUILT_IN).build(&Checkpoint::open(&path).unwrap()).unwrap().graph;
    let scales =
        Vec::from_iter(graph.ids().filter_map(|id| Some(graph[id].op.anchor::<tensorweld_ops::Attend>()?.scale)));
    // The fixture's width is 32, and it has 4 heads.
    assert_eq!(scales, [8f32.sqrt().recip(); 62]);
}
