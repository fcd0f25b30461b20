//! Models that are split over several devices.

use tensorweld_codegen::{Executor, Pipeline, Role, place};
use tensorweld_driver::testing;

use super::*;

/// The logits after a prompt that is read in chunks that ask for nothing, and after two more tokens.
fn read(mut engine: Engine, length: usize) -> Vec<f32> {
    let (mut sequence, tokens) = (Sequence::default(), text(1, length + 2));
    for chunk in tokens[..length].chunks(7) {
        assert_eq!(engine.extend(&mut sequence, chunk, None).unwrap(), None);
    }
    let mut logits = feed(&mut engine, &mut sequence, &tokens[length..][..1], Logits::Last).unwrap().to_vec();
    logits.push(
        engine.extend(&mut sequence, &tokens[length + 1..], Some(SamplingParams::GREEDY)).unwrap().unwrap() as f32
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
            assert_eq!(read(split, 150), read(load(name), 150), "{name} on {count} devices");
        }
    }
}

#[test]
fn experts_on_a_device_of_their_own_change_no_bit() {
    for name in [SPARSE, "qwen35moe.gguf"] {
        let checkpoint = Checkpoint::open(&path(name)).unwrap();
        let blueprint = Blueprint::new(&checkpoint, &on_cpu()).unwrap();
        let mut placement = Placement::for_loading(&blueprint, &on_cpu(), &Machine::this()).unwrap();
        placement.settings.cpu.mapped_experts = true;
        let device_of = |role: Role| if role.is_routed { 2 } else { role.stage.min(2) / 2 };
        let (placed, settings) = (place(&blueprint.fused().unwrap(), 3, device_of).unwrap(), placement.settings);
        let member = |part| -> Box<dyn Executor> {
            Box::new(
                settings
                    .for_cpu(part, &checkpoint)
                    .unwrap()
                    .load(&checkpoint, &|_, _| std::ops::ControlFlow::Continue(()))
                    .unwrap(),
            )
        };
        let pipeline = Pipeline::new(placed.parts.into_iter().map(member).collect(), placed.route, 16).unwrap();
        assert_eq!(
            read(Engine::new(&blueprint.model, Box::new(pipeline), settings, placement.capacity), 150),
            read(load(name), 150),
            "{name}"
        );
    }
}

#[test]
fn a_gpu_shares_a_model_with_itself_and_with_the_cpu() {
    for adapter in testing::adapters() {
        let gpu = Device::of(&adapter);
        let run = |options: LoadOptions| read(load_with(&path(SPARSE), &options).unwrap(), 40);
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
    let mut engine = load_with(&path(SPARSE), &options).unwrap();
    let ([mut first, mut second], context) = ([(); 2].map(|()| Sequence::default()), engine.context);
    engine.reserve(&mut first, context).unwrap();
    assert!(matches!(engine.reserve(&mut second, 1), Err(Error::Resources(why)) if why.contains("memory budget")));
    engine.close(first);
    engine.reserve(&mut second, context).unwrap();
}
