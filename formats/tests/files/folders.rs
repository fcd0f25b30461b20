//! Finding a model in a folder, and the safetensors container.

use serde_json::json;
use tensorweld_formats::testing::Gguf;
use tensorweld_formats::{Checkpoint, Container, Format, Result};

use crate::{assert_refused, fixture, folder};

const CONFIG: (&str, &[u8]) = ("config.json", br#"{"model_type": "llama"}"#);
const INDEX: &str = "model.safetensors.index.json";

/// A safetensors file of tensors that each take 8 bytes, given by name, type and number of elements.
pub fn safetensors(tensors: &[(&str, &str, usize)]) -> Vec<u8> {
    let mut header = json!({});
    for (index, (name, dtype, elements)) in tensors.iter().enumerate() {
        header[name] = json!({"dtype": dtype, "shape": [elements], "data_offsets": [8 * index, 8 * index + 8]});
    }
    let header = header.to_string();
    let data = (0..8 * tensors.len() as u8).collect::<Vec<_>>();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}

pub fn open(files: &[(&str, &[u8])]) -> Result<Checkpoint> {
    Checkpoint::open(folder(files).path())
}

pub fn open_weights(bytes: &[u8]) -> Result<Checkpoint> {
    open(&[CONFIG, ("model.safetensors", bytes)])
}

pub fn open_config(config: &str) -> Result<Checkpoint> {
    open(&[("config.json", config.as_bytes()), ("model.safetensors", &safetensors(&[("a", "F32", 2)]))])
}

fn open_sharded(weight_map: serde_json::Value) -> Result<Checkpoint> {
    let index = json!({"weight_map": weight_map}).to_string();
    let shard = safetensors(&[("a", "F32", 2), ("c", "F32", 2)]);
    open(&[CONFIG, (INDEX, index.as_bytes()), ("1.safetensors", &shard), ("2.safetensors", &shard)])
}

#[test]
fn a_sharded_folder_opens_from_the_folder_or_from_any_shard() {
    let folder = fixture("models/qwen3-sharded");
    for path in [folder.clone(), folder.join("model-00002-of-00003.safetensors")] {
        let checkpoint = Checkpoint::open(&path).unwrap();
        assert_eq!((checkpoint.path(), checkpoint.container()), (folder.as_path(), Container::Safetensors));
        assert_eq!((checkpoint.architecture(), checkpoint.tensors().count()), ("qwen3", 24));
        let down = checkpoint.tensor("model.layers.1.mlp.down_proj.weight").unwrap();
        assert_eq!((down.shape.as_slice(), down.format), (&[64, 96][..], Format::BF16));
    }
}

#[test]
fn integer_buffers_are_passed_over() {
    let checkpoint = open_weights(&safetensors(&[("position_ids", "I64", 1), ("norm.weight", "F16", 4)])).unwrap();
    let [tensor] = checkpoint.tensors().collect::<Vec<_>>()[..] else { panic!("expected one tensor") };
    assert_eq!((tensor.name.as_str(), tensor.format), ("norm.weight", Format::F16));
    assert_eq!(*checkpoint.bytes(tensor), [8, 9, 10, 11, 12, 13, 14, 15]);
}

#[test]
fn the_config_is_flattened_with_dots() {
    let text = json!({"rope": {"theta": 10000, "factors": [1, 2.5]}, "window": null, "layers": [{"kind": "full"}]});
    let checkpoint = open_config(&json!({"model_type": "x", "text": text, "stops": []}).to_string()).unwrap();
    let config = checkpoint.metadata();
    let keys = ["model_type", "stops", "text.layers.0.kind", "text.rope.factors", "text.rope.theta"];
    assert_eq!(config.keys().collect::<Vec<_>>(), keys);
    assert_eq!(config.require::<f32>("text.rope.theta").unwrap(), 1e4);
    assert_eq!(config.require::<Vec<f64>>("text.rope.factors").unwrap(), [1.0, 2.5]);
    assert_eq!(config.require::<Vec<&str>>("stops").unwrap(), [""; 0]);
}

#[test]
fn a_missing_or_unusable_config_is_named() {
    assert_refused(open(&[("model.safetensors", &safetensors(&[]))]), "config.json is missing");
    assert_refused(open_config("[]"), "config.json: expected a JSON object");
    assert_refused(open_config("{}"), "config.json: the key `model_type` is missing");
    assert_refused(open_config(&"{\"a\":".repeat(10_000)), "config.json: not valid JSON");
}

#[test]
fn a_safetensors_file_cut_off_anywhere_says_so() {
    let bytes = safetensors(&[("a", "F32", 2)]);
    for length in 1..bytes.len() {
        assert_refused(open_weights(&bytes[..length]), "model.safetensors: the file is cut off");
    }
}

#[test]
fn damaged_safetensors_files_are_named() {
    assert_refused(open_weights(b""), "the file is empty");
    assert_refused(open_weights(b"version https://git-lfs.github.com/spec/v1\n"), "a Git LFS pointer");
    assert_refused(open_weights(&[0xff; 16]), "not a safetensors file: its header claims 18446744073709551615 bytes");
    assert_refused(open_weights(&safetensors(&[("a", "F32", 3)])), "the safetensors header is not valid");
    assert_refused(open_weights(&safetensors(&[("a", "F32", usize::MAX)])), "the safetensors header is not valid");
}

#[test]
fn shards_must_match_their_index() {
    assert_refused(open_sharded(json!({"a": "1.safetensors", "b": "3.safetensors"})), "the shard `3.safetensors`");
    assert_refused(open_sharded(json!({"b": "1.safetensors"})), "`b` is not in its shard `1.safetensors`");
    assert_refused(open_sharded(json!({"a": "1.safetensors", "c": "2.safetensors"})), "the tensor `a` appears twice");
    assert_refused(open_sharded(json!({"a": "../1.safetensors"})), "a shard should be a file in the same folder");
    let lone_shard = open(&[CONFIG, ("model-00001-of-00002.safetensors", &safetensors(&[]))]);
    assert_refused(lone_shard, "model.safetensors.index.json is missing");
}

#[test]
fn a_folder_with_one_gguf_model_opens_it() {
    let model = Gguf::new("llama").to_bytes();
    let projector = Gguf::new("clip").to_bytes();
    let checkpoint = open(&[("a-mmproj-F16.gguf", &projector), ("b.gguf", &model), CONFIG]).unwrap();
    assert!(checkpoint.path().ends_with("b.gguf"));
    assert_eq!(checkpoint.architecture(), "llama");
}

#[test]
fn a_folder_without_exactly_one_model_says_what_it_holds() {
    let model = Gguf::new("llama").to_bytes();
    assert_refused(open(&[CONFIG]), "expected a .gguf model or .safetensors weights in this folder");
    assert_refused(open(&[("a.gguf", &model), ("b.gguf", &model)]), "holds 2 models; name one of them: a.gguf, b.gguf");
    assert_refused(Checkpoint::open(&fixture("absent.gguf")), "cannot read");
}

#[test]
fn pythons_infinity_is_a_number_only_outside_strings() {
    let checkpoint = open_config(r#"{"model_type": "a \" Infinity\\", "limits": [-Infinity,Infinity]}"#).unwrap();
    assert_eq!(checkpoint.architecture(), r#"a " Infinity\"#);
    assert_eq!(checkpoint.metadata().require::<Vec<f64>>("limits").unwrap(), [-1e308, 1e308]);
}

#[test]
fn empty_tensors_are_passed_over_whatever_their_other_axes() {
    let empty = json!({"dtype": "F32", "shape": [1u64 << 63, 0], "data_offsets": [0, 0]});
    let header = json!({"t.shard_0.weight": empty, "t.shard_1.weight": empty}).to_string();
    let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
    assert_eq!(open_weights(&file).unwrap().tensors().count(), 0);
}
