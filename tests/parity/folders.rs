//! What published folders have that changes no logit, added to copies of the fixtures.

use std::fs;

use libtest_mimic::Trial;
use tempfile::TempDir;
use tensorweld::Device;
use tensorweld_formats::testing::{Safetensors, StoredTensor};

use crate::fixture::{Fixture, case, float_mode, folder};

pub fn cases() -> Vec<Trial> {
    let tests: [(&str, fn()); 4] = [
        ("bias_for_images", deepseek_v4_may_have_a_routing_bias_for_images),
        ("activation_scale", an_fp8_layer_may_have_a_scale_for_its_activations),
        ("infinity", a_config_may_hold_infinity),
        ("yarn_without_original_length", yarn_without_an_original_length_takes_the_models_own),
    ];
    tests.map(|(name, test)| case(format!("folders::{name}"), test)).into()
}

/// Writes a copy of a fixture's folder, with edits of its `config.json` and of its tensors.
pub fn edited(name: &str, edit_config: impl FnOnce(String) -> String, edit: impl FnOnce(&mut Safetensors)) -> TempDir {
    let scratch = TempDir::new().unwrap();
    let config = fs::read_to_string(folder(name).join("config.json")).unwrap();
    fs::write(scratch.path().join("config.json"), edit_config(config)).unwrap();
    let mut weights = Safetensors::load(folder(name).join("model.safetensors"));
    edit(&mut weights);
    fs::write(scratch.path().join("model.safetensors"), weights.to_bytes()).unwrap();
    scratch
}

fn assert_matches(name: &str, copy: &TempDir) {
    Fixture { model: copy.path().to_owned(), ..Fixture::new(name) }.assert_matches(&float_mode(Device::Cpu));
}

fn floats(name: &str, values: &[f32]) -> StoredTensor {
    let data = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    StoredTensor { name: name.to_owned(), dtype: "F32".to_owned(), shape: vec![values.len() as u64], data }
}

fn deepseek_v4_may_have_a_routing_bias_for_images() {
    let biases = [0, 1].map(|layer| floats(&format!("layers.{layer}.ffn.gate.bias_vl"), &[9.0, 0.0, -9.0]));
    let copy = edited("folders/deepseek_v4", |config| config, |weights| weights.tensors.extend(biases));
    assert_matches("folders/deepseek_v4", &copy);
}

fn an_fp8_layer_may_have_a_scale_for_its_activations() {
    let scale = floats("layers.0.attn.wq_a.activation_scale", &[7.0]);
    let copy = edited("folders/deepseek_v4", |config| config, |weights| weights.tensors.push(scale));
    assert_matches("folders/deepseek_v4", &copy);
}

fn a_config_may_hold_infinity() {
    let with_limits = |config: String| config.replacen('{', r#"{"limits": [-Infinity, Infinity],"#, 1);
    assert_matches("published/qwen2", &edited("published/qwen2", with_limits, |_| {}));
}

/// transformers then takes `max_position_embeddings`, so the fixture's original length is moved there. Only the
/// positions within that length can be run.
fn yarn_without_an_original_length_takes_the_models_own() {
    const ORIGINAL_LENGTH: usize = 32;
    let moved = |config: String| {
        let mut config: serde_json::Value = serde_json::from_str(&config).unwrap();
        let length = config["rope_parameters"].as_object_mut().unwrap().remove("original_max_position_embeddings");
        assert_eq!(length, Some(ORIGINAL_LENGTH.into()));
        config["max_position_embeddings"] = ORIGINAL_LENGTH.into();
        config.to_string()
    };
    let copy = edited("published/qwen2", moved, |_| {});
    let mut stated = Fixture::new("published/qwen2");
    stated.tokens.truncate(ORIGINAL_LENGTH);
    let implied = Fixture { model: copy.path().to_owned(), ..stated.clone() };
    assert_eq!(implied.logits(&float_mode(Device::Cpu)), stated.logits(&float_mode(Device::Cpu)));
}
