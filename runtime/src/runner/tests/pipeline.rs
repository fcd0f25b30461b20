//! Models that are split over several devices.

use tensorweld_codegen::{LoadSettings, Pipeline, Role, place};
use tensorweld_driver::testing;

use super::*;
use crate::device::ResolvedDevice;

/// The logits after a prompt that is prefilled in chunks that ask for nothing, and after two more tokens.
fn prefill_and_decode(mut runner: ModelRunner, length: usize) -> Vec<f32> {
    let mut sequence = Sequence::default();
    let tokens = random_tokens(1, length + 2);
    for chunk in tokens[..length].chunks(7) {
        assert_eq!(runner.extend(&mut sequence, chunk, None).unwrap(), None);
    }
    let mut logits = forward_one(&mut runner, &mut sequence, &tokens[length..][..1], LogitsFor::Last).unwrap().to_vec();
    logits.push(
        runner.extend(&mut sequence, &tokens[length + 1..], Some(SamplingParams::GREEDY)).unwrap().unwrap() as f32
    );
    logits
}

fn on(devices: &[Device]) -> LoadOptions {
    LoadOptions { devices: devices.to_vec(), batch: Some(16), context: Some(256), ..LoadOptions::default() }
}

#[test]
fn splitting_layers_changes_no_bit() {
    for name in [DENSE, RECURRENT, SPARSE] {
        for count in [2, 3] {
            let split = load_with(&path(name), &on(&vec![Device::Cpu; count])).unwrap();
            assert_eq!(
                prefill_and_decode(split, 150),
                prefill_and_decode(load(name), 150),
                "{name} on {count} devices"
            );
        }
    }
}

#[test]
fn experts_on_a_device_of_their_own_change_no_bit() {
    for name in [SPARSE, "qwen35moe.gguf"] {
        let checkpoint = Checkpoint::open(&path(name)).unwrap();
        let spec = ModelSpec::new(&checkpoint, &on_cpu()).unwrap();
        let mut placement = Placement::for_loading(&spec, &on_cpu(), &Machine::this()).unwrap();
        placement.settings.cpu.resident_expert_bytes = 0;
        let device_of = |_: &_, role: Role| if role.is_routed { 2 } else { role.layer.min(2) / 2 };
        let placed = place(&spec.fused().unwrap(), 3, device_of).unwrap();
        let settings = placement.settings;
        let load_part = |part| {
            let compiled = settings.compile(&ResolvedDevice::Cpu, part, &checkpoint).unwrap();
            compiled.load(&checkpoint, LoadSettings::DEFAULT).unwrap()
        };
        let pipeline = Pipeline::new(placed.parts.into_iter().map(load_part).collect(), placed.schedule, 16).unwrap();
        assert_eq!(
            prefill_and_decode(
                ModelRunner::new(&spec.model, Box::new(pipeline), settings.compile_options(), placement.capacity),
                150
            ),
            prefill_and_decode(load(name), 150),
            "{name}"
        );
    }
}

#[test]
fn a_gpu_shares_a_model_with_itself_and_with_the_cpu() {
    for adapter in testing::adapters() {
        let gpu = Device::of(&adapter);
        let run = |options: LoadOptions| prefill_and_decode(load_with(&path(SPARSE), &options).unwrap(), 40);
        let alone = run(on(&[gpu]));
        assert_eq!(run(on(&[gpu, gpu])), alone);

        let told = LoadOptions { split: vec![1.0, 1.0], ..on(&[Device::Cpu, gpu]) };
        for mixed in [told, LoadOptions { cpu_experts: usize::MAX, ..on(&[gpu]) }] {
            let error = run(mixed).iter().zip(&alone).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
            assert!(error < 0.05, "{error} on {gpu}");
        }
    }
}

#[test]
fn sequences_together_stay_within_the_memory_limit() {
    let options = LoadOptions { memory_limits: vec![6_000_000], context: None, ..on(&[Device::Cpu]) };
    let mut runner = load_with(&path(SPARSE), &options).unwrap();
    let [mut first, mut second] = [(); 2].map(|()| Sequence::default());
    let context = runner.context;
    runner.reserve(&mut first, context).unwrap();
    assert!(matches!(runner.reserve(&mut second, 1), Err(Error::Resources(why)) if why.contains("memory budget")));
    runner.free(first);
    runner.reserve(&mut second, context).unwrap();
}
