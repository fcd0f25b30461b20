//! Adapters that cannot be applied, and what is said of them.

use std::fs;
use std::path::Path;

use libtest_mimic::Trial;
use serde_json::json;
use tempfile::TempDir;
use tensorweld::{Device, GenerateOptions, ModelFile, Prompt};
use tensorweld_formats::Format;
use tensorweld_formats::testing::Gguf;

use super::peft::{Expected, Peft};
use super::with_lora;
use crate::fixture::{case, default_mode, folder};

const BASE: &str = "published/mistral";
const VALUES: &str = "model.layers.0.self_attn.v_proj";

pub fn cases() -> Vec<Trial> {
    let tests: [(&str, fn()); 4] = [
        ("peft", peft_options_and_tensors_are_refused_by_name),
        ("gguf", gguf_keys_and_tensors_are_refused_by_name),
        ("unused", what_never_runs_is_passed_over),
        ("names", names_must_be_known_and_distinct),
    ];
    tests.map(|(name, test)| case(format!("adapters::refusals::{name}"), test)).into()
}

/// Why a model does not load with an adapter, which is empty if it does.
fn refusal(base: &str, adapter: &Path) -> String {
    let options = with_lora(&default_mode(Device::Cpu), &[adapter.to_owned()]);
    ModelFile::open(folder(base)).unwrap().load(&options).err().map(|error| error.to_string()).unwrap_or_default()
}

#[track_caller]
fn assert_refused(base: &str, adapter: &Path, cause: &str) {
    let message = refusal(base, adapter);
    assert!(message.contains(cause) && message.contains(adapter.to_str().unwrap()), "{cause}: {message:?}");
}

fn peft_options_and_tensors_are_refused_by_name() {
    let scratch = TempDir::new().unwrap();
    let good = || Expected::of(BASE).adapter();
    let options = json!({
        "peft_type": "IA3", "use_dora": true, "lora_bias": true, "bias": "all", "modules_to_save": ["lm_head"],
        "trainable_token_indices": [3], "layer_replication": [[0, 1]], "alora_invocation_tokens": [5],
        "use_qalora": true, "init_lora_weights": "pissa", "from_a_later_peft": 2, "alpha_pattern": {"(": 1},
    });
    for (option, value) in options.as_object().unwrap() {
        assert_refused(BASE, &good().with(option, value.clone()).write(scratch.path(), "bad"), option);
    }

    let mut infinite = good();
    infinite.tensors.values_mut().next().unwrap().1[0] = f32::INFINITY;
    let of_other_ranks = good().with_module(VALUES, 32, 32).with_tensor(&format!("{VALUES}.lora_B.weight"), [32, 3]);
    for (adapter, cause) in [
        (Peft::new(), "no LoRA tensors"),
        (infinite, "not finite"),
        (of_other_ranks, "not the two matrices of one rank"),
        (good().with_tensor("model.norm.weight", [1, 32]), "model.norm.weight` is no LoRA matrix"),
        (good().with_tensor(&format!("{VALUES}.lora_A.weight"), [2, 32]), "v_proj` has no LoRA matrix B"),
        (good().with_tensor("lm_head.base_layer.weight", [302, 32]), "weight of lm_head by one of [302, 32]"),
        (good().with_module(VALUES, 33, 32), "is for a matrix of [33, 32], but blk.0.attn_v is"),
        (good().with_module("model.layers.0.self_attn.q_proj", 6, 32), "is for a matrix of [6, 32]"),
        (
            good().with_module("model.layers.2.mlp.up_proj", 64, 32),
            "layers.2.mlp.up_proj.lora_A.weight is for no linear",
        ),
    ] {
        assert_refused(BASE, &adapter.write(scratch.path(), "bad"), cause);
    }

    let huge =
        Peft::new().with_tensor("lm_head.lora_A.weight", [4097, 32]).with_tensor("lm_head.lora_B.weight", [300, 4097]);
    assert!(refusal(BASE, &huge.write(scratch.path(), "huge")).contains("rank of 4097 for output"));
    let old = Expected::of("published/qwen3_moe").adapter().with("peft_version", "0.17.1");
    assert_refused("published/qwen3_moe", &old.write(scratch.path(), "old"), "square experts");
    let pickled = good().write(scratch.path(), "pickled");
    fs::rename(pickled.join("adapter_model.safetensors"), pickled.join("adapter_model.bin")).unwrap();
    assert_refused(BASE, &pickled, "adapter_model.safetensors is missing");
    let as_model = ModelFile::open(good().write(scratch.path(), "good")).err().unwrap();
    assert!(as_model.to_string().contains("pass it as --lora"), "{as_model}");
}

fn gguf_keys_and_tensors_are_refused_by_name() {
    let scratch = TempDir::new().unwrap();
    let path = scratch.path().join("bad.gguf");
    let good = || Gguf::load(folder("adapters/mistral.gguf"));
    for (adapter, cause) in [
        (good().set("general.architecture", "qwen3"), "an adapter for \"qwen3\" models"),
        (good().set("adapter.type", "control_vector"), "adapter.type is `control_vector`"),
        (good().set("adapter.alora.invocation_tokens", 5u32), "adapter.alora.invocation_tokens"),
        (good().remove("general.type"), "this is no LoRA adapter"),
        (good().zeros("output_norm.weight", &[32], Format::F32), "output_norm.weight` is no LoRA matrix"),
        (good().remove_tensor("blk.1.attn_q.weight.lora_a"), "attn_q` has no LoRA matrix A"),
    ] {
        adapter.write(&path);
        assert_refused(BASE, &path, cause);
    }
    let as_model = ModelFile::open(folder("adapters/mistral.gguf")).unwrap().load(&default_mode(Device::Cpu));
    assert!(as_model.err().unwrap().to_string().contains("pass it as --lora"));
}

fn what_never_runs_is_passed_over() {
    let scratch = TempDir::new().unwrap();
    let with_copy = Expected::of(BASE).adapter().with_tensor("lm_head.base_layer.weight", [300, 32]);
    assert_eq!(refusal(BASE, &with_copy.write(scratch.path(), "copy")), "");
    let for_tower = Peft::new().with_module("model.visual.blocks.0.attn.proj", 16, 16).write(scratch.path(), "tower");
    assert_eq!(refusal("published/qwen3_vl.gguf", &for_tower), "");
    assert_refused("multimodal/qwen3_vl", &for_tower, "vision tower");
}

fn names_must_be_known_and_distinct() {
    let scratch = TempDir::new().unwrap();
    let base = "models/llama-q4_0.gguf";
    let adapter = Expected::of(base).adapter();
    let file = ModelFile::open(folder(base)).unwrap();
    let mut options = default_mode(Device::Cpu);
    options.adapters = vec![adapter.write(scratch.path(), "v1.5").join("adapter_model.safetensors")];
    let model = file.clone().load(&options).unwrap();
    assert_eq!(model.adapters(), ["v1.5"]);
    let mut asking = GenerateOptions::default();
    asking.adapter = Some("v2".into());
    let unknown = model.generate(Prompt::Raw("a"), &asking).err().unwrap().to_string();
    assert!(unknown.contains("no adapter named \"v2\"") && unknown.contains("v1.5"), "{unknown}");

    options.adapters.push(adapter.write(&scratch.path().join("other"), "v1.5"));
    assert!(file.load(&options).err().unwrap().to_string().contains("two adapters are named v1.5"));
}
