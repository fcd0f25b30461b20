//! LoRA adapters against the weights that PEFT merges them into, and their exactness beside each other.

mod choosing;
mod peft;
mod refusals;

use std::path::PathBuf;

use libtest_mimic::Trial;
use tempfile::TempDir;
use tensorweld::{Device, LoadOptions, SplitMode};
use tensorweld_formats::{Adapter, Checkpoint};
use tensorweld_models::{Extras, Families};
use tensorweld_ops::Lora;

use self::peft::{Expected, Peft};
use crate::fixture::{Fixture, case, default_mode, float_mode, folder, row_errors, same_bits, with_batch};
use crate::gpu::Gpu;

/// The largest relative L2 error against merged weights.
const TOLERANCE: f32 = 2e-4;
/// What the reference runs without `--ignored`: the embedding and the head beside rotated matrices.
const ON_THE_REFERENCE: &str = "models/llama-rotated.gguf";
/// What is split over devices: rotated and recurrent layers, and MLA with experts.
const SPLIT: [&str; 2] = ["models/bonsai2-tied.gguf", "models/glm-dsa.gguf"];

pub fn cases(gpus: &[Gpu]) -> Vec<Trial> {
    let mut cases = Vec::new();
    for expected in Expected::all() {
        let twin = Some(format!("{}.gguf", expected.base)).filter(|twin| folder(twin).exists());
        for base in [expected.base.clone()].into_iter().chain(twin) {
            let hosts = [Device::Reference, Device::Cpu].map(|device| Gpu { device, is_software: false });
            for &Gpu { device, is_software } in hosts.iter().chain(gpus) {
                let kind = if matches!(device, Device::Reference | Device::Cpu) { "" } else { "gpu::" };
                let is_slow = is_software || (device == Device::Reference && base != ON_THE_REFERENCE);
                let name = format!("adapters::merged::{kind}{device}::{base}");
                let expected = expected.clone();
                let base = base.clone();
                let test = move || matches_its_merged_weights(&expected, &base, device);
                cases.push(case(name, test).with_ignored_flag(is_slow));
            }
        }
    }
    for base in SPLIT {
        cases.push(case(format!("adapters::split::{base}"), move || has_the_same_bits_when_split(base, Device::Cpu)));
        for &Gpu { device, is_software } in gpus {
            let test = move || has_the_same_bits_when_split(base, device);
            cases.push(case(format!("adapters::split::gpu::{device}::{base}"), test).with_ignored_flag(is_software));
        }
    }
    cases.push(case("adapters::sum".to_owned(), several_adapters_add_up));
    cases.push(case("adapters::experts_one_by_one".to_owned(), experts_may_be_modules_of_their_own));
    cases.push(case("adapters::companions".to_owned(), updates_lie_outside_a_formats_scales_and_rotations));
    cases.extend(choosing::cases(gpus));
    cases.extend(refusals::cases());
    cases
}

fn with_lora(options: &LoadOptions, lora: &[PathBuf]) -> LoadOptions {
    let mut options = options.clone();
    options.lora = lora.to_vec();
    options
}

#[track_caller]
fn assert_matches(expected: &Expected, base: &str, options: &LoadOptions) {
    let fixture = Fixture::new(base);
    let logits = fixture.logits(options);
    let last_row = &logits[logits.len() - logits.len() / fixture.tokens.len()..];
    let kept = expected.logits.len();
    let error = row_errors(&last_row[..kept], &expected.logits, kept)[0];
    assert!(error <= TOLERANCE, "the error is {error} with {:?}", options.lora);
}

/// The adapter is PEFT's folder, and then llama.cpp's conversion of it if there is one.
fn matches_its_merged_weights(expected: &Expected, base: &str, device: Device) {
    let scratch = TempDir::new().unwrap();
    let (_, name) = expected.base.split_once('/').unwrap();
    let converted = Some(folder(&format!("adapters/{name}.gguf"))).filter(|path| path.exists());
    for adapter in [expected.adapter().write(scratch.path(), "adapter")].into_iter().chain(converted) {
        assert_matches(expected, base, &with_lora(&float_mode(device), &[adapter]));
    }
}

fn has_the_same_bits_when_split(base: &str, device: Device) {
    let scratch = TempDir::new().unwrap();
    let adapter = Expected::of(base).adapter().write(scratch.path(), "adapter");
    let options = with_lora(&with_batch(&default_mode(device), 33), &[adapter]);
    let fixture = Fixture::new(base);
    let whole = fixture.logits(&options);
    assert!(same_bits(&fixture.logits(&with_batch(&options, 1)), &whole), "bits differ token by token");
    for (split_mode, parts) in [(SplitMode::Tensor, 2), (SplitMode::Tensor, 3), (SplitMode::Layer, 2)] {
        let mut options = options.clone();
        options.devices = vec![device; parts];
        options.split_mode = split_mode;
        assert!(same_bits(&fixture.logits(&options), &whole), "bits differ in {parts} parts by {split_mode}");
    }
}

fn several_adapters_add_up() {
    let scratch = TempDir::new().unwrap();
    let expected = Expected::of("models/llama-q4_0.gguf");
    let alpha = expected.adapter().config["lora_alpha"].as_f64().unwrap();
    let share = |name, share: f64| expected.adapter().with("lora_alpha", share * alpha).write(scratch.path(), name);
    let options = with_lora(&float_mode(Device::Cpu), &[share("more", 1.5), share("less", -0.5)]);
    assert_matches(&expected, &expected.base, &options);
}

/// That is how PEFT saves experts with transformers 4.
fn experts_may_be_modules_of_their_own() {
    let scratch = TempDir::new().unwrap();
    let expected = Expected::of("published/qwen3_moe");
    let options = with_lora(&float_mode(Device::Cpu), &[expected.adapter().unstacked().write(scratch.path(), "apart")]);
    for base in ["published/qwen3_moe", "published/qwen3_moe.gguf"] {
        assert_matches(&expected, base, &options);
    }
}

/// GPTQ reorders a matrix's inputs, EXL3 rotates both of its sides, and NVFP4 scales its outputs. An update must read
/// the layer's input before those, and add to its result after them.
fn updates_lie_outside_a_formats_scales_and_rotations() {
    for (base, module, ends) in [
        ("packings/gptq", "mlp.up_proj", ["ffn_norm.mul_3", "ffn_up.linear"]),
        ("models/qwen35moe-exl3", "mlp.shared_expert.up_proj", ["post_attention_norm.mul_3", "ffn_up_shexp.slice"]),
        ("packings/nvfp4.gguf", "self_attn.v_proj", ["attn_norm.mul_3", "attn_v.mul"]),
    ] {
        let checkpoint = Checkpoint::open(&folder(base)).unwrap();
        let families = Families::new(tensorweld_families::BUILT_IN);
        let plain = families.build(&checkpoint).unwrap().graph;
        let named = |name: &str| plain.ids().find(|&id| plain[id].name == format!("blk.0.{name}")).unwrap();
        let [input, result] = ends.map(|name| &plain[named(name)]);

        let scratch = TempDir::new().unwrap();
        let adapter = Peft::new().with_module(&format!("model.layers.0.{module}"), result.ty.width(), input.ty.width());
        let lora = &[Adapter::open(&adapter.write(scratch.path(), "one")).unwrap()];
        let graph = families.build_with(&checkpoint, Extras { lora, ..Extras::default() }).unwrap().graph;
        let update = graph.ids().find(|&id| graph[id].op.anchor::<Lora>().is_some()).unwrap();
        let sum = graph.users(update).next().unwrap();
        assert_eq!([update, sum].map(|id| &graph[graph.inputs(id)[0]].name), [&input.name, &result.name], "{base}");
    }
}
