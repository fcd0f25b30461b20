//! What the fixtures in `multimodal` show beyond their logits: that batches keep the bits, that the tolerance would
//! notice a missing part, and that other forms of their files load.

use std::fs;

use libtest_mimic::Trial;
use serde_json::{Value, json};
use tempfile::TempDir;
use tensorweld::Device;
use tensorweld_formats::testing::Gguf;

use crate::fixture::{FLOAT_TOLERANCE, Fixture, case, default_mode, float_mode, same_bits, with_batch};

pub fn cases(fixtures: &[Fixture]) -> Vec<Trial> {
    let tests: [(&str, fn()); 4] = [
        ("deepstack_matters", the_logits_are_wrong_without_deepstack),
        ("bidirectional_attention_matters", the_logits_are_wrong_with_causal_images),
        ("padding_token_matters", the_logits_are_wrong_with_another_token_under_an_image),
        ("swapped_mlp_names", gemma_3_may_have_the_names_of_its_mlp_swapped),
    ];
    let mut cases = Vec::from(tests.map(|(name, test)| case(format!("images::{name}"), test)));
    let is_converted = |fixture: &&Fixture| fixture.name.starts_with("multimodal/") && fixture.name.ends_with(".gguf");
    for fixture in fixtures.iter().filter(is_converted).cloned() {
        cases.push(case(format!("images::batches::{}", fixture.name), move || batches_keep_the_bits(&fixture)));
    }
    cases
}

/// Some of the batches are smaller than an image, and others end inside one.
fn batches_keep_the_bits(fixture: &Fixture) {
    let options = default_mode(Device::Cpu);
    let logits = fixture.logits(&options);
    for batch in [1, 20, 100] {
        assert!(same_bits(&fixture.logits(&with_batch(&options, batch)), &logits), "bits differ with batch {batch}");
    }
}

/// Requires logits far from the expected ones, from a copy of a folder with `value` at `pointer` in its `config.json`.
fn assert_setting_matters(name: &str, pointer: &str, value: Value) {
    let original = Fixture::multimodal(name).unwrap();
    let scratch = TempDir::new().unwrap();
    for entry in fs::read_dir(&original.model).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), scratch.path().join(entry.file_name())).unwrap();
    }
    let path = scratch.path().join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    *config.pointer_mut(pointer).unwrap() = value;
    fs::write(path, config.to_string()).unwrap();

    let edited = Fixture { model: scratch.path().into(), projector: Some(scratch.path().into()), ..original };
    let error = edited.errors(&edited.logits(&float_mode(Device::Cpu))).max;
    assert!(error > 20.0 * FLOAT_TOLERANCE, "{pointer} changes the logits by only {error}");
}

fn the_logits_are_wrong_without_deepstack() {
    assert_setting_matters("multimodal/qwen3_vl", "/vision_config/deepstack_visual_indexes", json!([]));
}

fn the_logits_are_wrong_with_causal_images() {
    assert_setting_matters("multimodal/gemma4", "/text_config/use_bidirectional_attention", Value::Null);
}

fn the_logits_are_wrong_with_another_token_under_an_image() {
    assert_setting_matters("multimodal/gemma4-e2b", "/text_config/pad_token_id", json!(0));
}

fn gemma_3_may_have_the_names_of_its_mlp_swapped() {
    let original = Fixture::multimodal("multimodal/gemma3.gguf").unwrap();
    let mut file = Gguf::load(original.projector.as_ref().unwrap());
    for tensor in &mut file.tensors {
        let [from, to] = if tensor.name.contains("ffn_up") { ["ffn_up", "ffn_down"] } else { ["ffn_down", "ffn_up"] };
        tensor.name = tensor.name.replace(from, to);
    }
    let scratch = TempDir::new().unwrap();
    let projector = scratch.path().join("mmproj.gguf");
    file.write(&projector);
    Fixture { projector: Some(projector), ..original }.assert_matches(&float_mode(Device::Cpu));
}
