//! Experts that a GPU has offloaded give the same logits wherever they are multiplied.

use tensorweld_codegen::offload::{Offload, OffloadedStep};
use tensorweld_codegen::{Fused, LoadSettings};
use tensorweld_cpu::CpuBackend;
use tensorweld_driver::{Adapter, testing};
use tensorweld_graph::Rows;

use super::*;
use crate::load::{load_executor, offloaded_bytes};
use crate::{ExpertStreaming, ExpertUsage, SplitMode};

/// The tokens of each forward pass: a long one, a small batch, several of one token, and a long one again.
const BATCHES: [usize; 9] = [24, 5, 1, 1, 1, 1, 1, 1, 20];

/// What a run gave, and where its experts were multiplied.
struct Outcome {
    bits: Vec<u32>,
    usage: ExpertUsage,
    /// The bytes of all offloaded experts.
    expert_bytes: u64,
    /// The same without the last layer's, which only the output rows reach, and which are never streamed.
    streamable_bytes: u64,
}

fn offloading(adapter: &Adapter, expert_cache: u64, stream_experts: ExpertStreaming) -> LoadOptions {
    LoadOptions {
        devices: vec![Device::of(adapter)],
        cpu_experts: usize::MAX,
        expert_cache: Some(expert_cache),
        stream_experts,
        batch: Some(24),
        context: Some(64),
        no_drafts: true,
        ..LoadOptions::default()
    }
}

/// Runs [`BATCHES`], once `adjust` has changed what the planner gave each GPU.
fn run_adjusted(
    name: &str,
    options: &LoadOptions,
    adjust: impl Fn(&mut Offload, &Fused, &Checkpoint, CpuBackend),
) -> Outcome {
    let checkpoint = Checkpoint::open(&path(name)).unwrap();
    let spec = ModelSpec::new(&checkpoint, options).unwrap();
    let mut placement = Placement::for_loading(&spec, options, &Machine::this()).unwrap();
    for assignment in &mut placement.assignments {
        assignment
            .offload
            .iter_mut()
            .for_each(|offload| adjust(offload, &assignment.fused, &spec.checkpoint, placement.settings.cpu));
    }
    let (executor, _) = load_executor(&spec, &mut placement, LoadSettings::DEFAULT).unwrap();
    let mut runner = ModelRunner::new(&spec.model, executor, placement.settings.compile_options(), placement.capacity);

    let offloads = placement.assignments.iter().flat_map(|assignment| &assignment.offload);
    let streamable = placement.assignments.iter().flat_map(|own| {
        let steps = own.offload.iter().flat_map(|offload| offload.host.steps());
        steps.filter(|step| own.fused.steps[step.index].rows == Rows::Tokens).map(OffloadedStep::bytes)
    });
    Outcome {
        bits: logit_bits(&mut runner),
        usage: ExpertUsage::of(&placement.expert_counters()).unwrap(),
        expert_bytes: offloads.map(offloaded_bytes).sum::<usize>() as u64,
        streamable_bytes: streamable.sum::<usize>() as u64,
    }
}

fn logit_bits(runner: &mut ModelRunner) -> Vec<u32> {
    let mut bits = Vec::new();
    let mut sequence = Sequence::default();
    for (seed, length) in (0..).zip(BATCHES) {
        let tokens =
            Vec::from_iter(random_tokens(seed, length).into_iter().map(|token| token % runner.vocabulary as u32));
        let logits = forward_one(runner, &mut sequence, &tokens, LogitsFor::All).unwrap();
        assert!(logits.iter().all(|logit| logit.is_finite()));
        bits.extend(logits.iter().map(|logit| logit.to_bits()));
    }
    bits
}

fn run(name: &str, options: &LoadOptions) -> Outcome {
    run_adjusted(name, options, |_, _, _, _| {})
}

/// Asserts that a run has the bits of `want`, and returns where its experts were multiplied.
#[track_caller]
fn same_bits(want: &Outcome, got: Outcome) -> ExpertUsage {
    assert!(got.bits == want.bits, "the logits differ with {:?}", got.usage);
    got.usage
}

/// Half of the experts in the cache, and streaming through a ring that holds only a few of the others. Some experts
/// stay in the file.
fn assert_same_bits_everywhere_at_once(name: &str, adapter: &Adapter, on_cpu: &Outcome) {
    let options = offloading(adapter, on_cpu.expert_bytes / 2, ExpertStreaming::Always);
    let mixed = run_adjusted(name, &options, |offload, fused, checkpoint, cpu| {
        let cpu = CpuBackend { resident_expert_bytes: offloaded_bytes(offload) * 3 / 5, ..cpu };
        offload.host = cpu.host_experts(fused, checkpoint).unwrap();
        let stacks = offload.host.steps().iter().flat_map(|step| &step.stacks);
        let largest = stacks.map(|stack| stack.expert_bytes).fold(0, usize::max);
        offload.stream_bytes = (offload.stream_bytes / 4).max(2 * largest);
    });
    let mixed = same_bits(on_cpu, mixed);
    assert!(mixed.hits > 0 && mixed.misses > 0, "{name}: {mixed:?}");
    // Two forward passes each stream what is not cached.
    let bytes = on_cpu.streamable_bytes;
    assert!((bytes..bytes * 3 / 2).contains(&mixed.streamed_bytes), "{name}: {mixed:?}");
}

#[test]
fn logits_have_the_same_bits_with_any_expert_cache_and_with_streaming() {
    for adapter in testing::adapters() {
        let on_cpu = run(SPARSE, &offloading(&adapter, 0, ExpertStreaming::Never));
        let products = on_cpu.usage.misses;
        assert!(products > 0 && on_cpu.usage.hits + on_cpu.usage.streamed_bytes == 0);

        let cached = same_bits(&on_cpu, run(SPARSE, &offloading(&adapter, u64::MAX, ExpertStreaming::Auto)));
        assert_eq!([cached.hits, cached.misses, cached.streamed_bytes], [products, 0, 0]);

        let half =
            same_bits(&on_cpu, run(SPARSE, &offloading(&adapter, on_cpu.expert_bytes / 2, ExpertStreaming::Never)));
        assert!(
            half.hits > 0 && half.misses > 0 && half.hits + half.misses == products && half.admitted_bytes > 0,
            "{half:?}"
        );

        let streamed = same_bits(&on_cpu, run(SPARSE, &offloading(&adapter, 0, ExpertStreaming::Always)));
        // Of three sparse layers, the CPU has the last one's products, and the others' for the 11 tokens of short passes.
        let on_host = products / 3 + products * 2 / 3 * 11 / BATCHES.iter().sum::<usize>() as u64;
        assert_eq!(
            [streamed.hits, streamed.misses, streamed.streamed_bytes],
            [0, on_host, 2 * on_cpu.streamable_bytes]
        );

        assert_same_bits_everywhere_at_once(SPARSE, &adapter, &on_cpu);
    }
}

#[test]
#[ignore = "it compiles every family with experts several times"]
fn offloaded_experts_of_every_family_have_the_same_bits_on_every_gpu() {
    let others = ["qwen35moe-exl3", "../folders/qwen4_exp-fp8", "../published/granitemoe.gguf"];
    for adapter in testing::adapters() {
        for name in OTHERS.into_iter().filter(|name| !name.contains("yarn")).chain(others) {
            let on_cpu = run(name, &offloading(&adapter, 0, ExpertStreaming::Never));
            assert_same_bits_everywhere_at_once(name, &adapter, &on_cpu);
            let twice = LoadOptions {
                devices: vec![Device::of(&adapter); 2],
                ..offloading(&adapter, on_cpu.expert_bytes / 8, ExpertStreaming::Always)
            };
            assert!(same_bits(&on_cpu, run(name, &twice)).streamed_bytes > 0, "{name}");
        }
    }
}

#[test]
#[ignore = "it compiles a model for each rank"]
fn offloaded_experts_of_several_ranks_have_the_bits_of_one_device_on_every_gpu() {
    for adapter in testing::adapters() {
        let on_cpu = run(SPARSE, &offloading(&adapter, 0, ExpertStreaming::Never));
        let options = LoadOptions {
            devices: vec![Device::of(&adapter); 2],
            split_mode: SplitMode::Tensor,
            ..offloading(&adapter, on_cpu.expert_bytes / 4, ExpertStreaming::Always)
        };
        let checkpoint = Checkpoint::open(&path(SPARSE)).unwrap();
        let mut loaded =
            Loaded::new(&checkpoint, &options, &Machine::this(), &|_| std::ops::ControlFlow::Continue(())).unwrap();
        assert!(logit_bits(&mut loaded.runner) == on_cpu.bits);
        let usage = ExpertUsage::of(&loaded.expert_counters).unwrap();
        assert!(usage.hits > 0 && usage.misses > 0 && usage.streamed_bytes > 0, "{usage:?}");
    }
}

/// Without FMA among the build's features, the portable kernels round each product, which no GPU's then match.
#[test]
#[cfg(not(any(target_feature = "fma", target_arch = "aarch64")))]
fn experts_stay_on_the_cpu_if_the_gpu_gives_other_bits() {
    for adapter in testing::adapters() {
        let options = offloading(&adapter, u64::MAX, ExpertStreaming::Always);
        let Outcome { usage, .. } =
            run(SPARSE, &LoadOptions { instruction_set: Some(crate::InstructionSet::Portable), ..options });
        assert!(usage.cpu_only && usage.misses > 0 && usage.hits + usage.streamed_bytes == 0);
    }
}
