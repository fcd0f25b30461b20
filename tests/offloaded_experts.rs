//! An offloaded expert in each format gives the same bits on the GPU as on the CPU.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tensorweld_codegen::offload::{ExpertCounters, Offload};
use tensorweld_codegen::{Backend, CompileOptions, LoadSettings, Rounding, fuse};
use tensorweld_cpu::{CpuBackend, Isa};
use tensorweld_driver::{Adapter, testing};
use tensorweld_formats::Format;
use tensorweld_gpu::{GpuBackend, Precision};
use tensorweld_ops::{Routing, expert_linear};
use tensorweld_reference::testing::{Check, ROTATED, Tensors, rows, suite};

const EXPERTS: usize = 5;
const TOKENS: usize = 53;
/// Batches for the GEMV with one row and with several, and for the GEMM.
const BATCHES: &[usize] = &[1, 3, 49];

/// Every token chooses the second expert, whose rows so fill more than one block, and one other.
fn experts(format: Format, weight: &'static str, outputs: usize, rounding: Rounding) -> Check {
    let outputs = outputs.next_multiple_of(format.band_rows());
    let inputs = if format.is_float() { 301 + outputs % 2 * 19 } else { 2 * format.block_weights().max(128) };
    let tensors = Tensors::new(14).rows_off_ties("x", inputs).rows("scores", EXPERTS);
    let case = tensors.random(weight, &[EXPERTS, outputs, inputs], format).build(|s| {
        let chosen = Routing::top(rows(s, "scores"), Some(s.constant(&[0.0, 9.0, 0.0, 0.0, 0.0])), 2).chosen;
        expert_linear(rows(s, "x"), s.weight(weight), chosen)
    });
    Check {
        rounding,
        ..Check::new(format!("{outputs} outputs of {weight} in {format}, {rounding:?}"), case, TOKENS, 2e-6)
    }
}

/// Asserts that the CPU's results are accurate, and that the GPU's own have the same bits.
fn assert_same_bits(adapter: &Adapter, isa: Isa, check: &Check) {
    let context = format!("{} with {isa} on {}", check.name, adapter.name);
    let mut fused = fuse(check.case.lowered(check.rounding));
    fused.offload(|_| true);
    let checkpoint = &check.case.checkpoint;
    let cpu = CpuBackend { isa, threads: 2, rounds_to_bf16: false, resident_expert_bytes: usize::MAX };
    let load = |cache_bytes: usize| {
        let counters = Arc::<ExpertCounters>::default();
        let host = cpu.host_experts(&fused, checkpoint).unwrap();
        let offload = Offload { host, cache_bytes, stream_bytes: 0, always_streams: false, counters: counters.clone() };
        let backend = GpuBackend {
            target: adapter.target,
            adapter: Some(adapter.clone()),
            precision: Precision::Half,
            offload: Some(offload),
        };
        let options = CompileOptions { batch: 2 * TOKENS, context: 128, sequences: 2, kv_cache: check.cache };
        let compiled = backend.compile(fused.clone(), checkpoint, options).unwrap();
        (compiled.load(checkpoint, LoadSettings::DEFAULT).unwrap(), counters)
    };

    let (mut on_cpu, counters) = load(0);
    let want = check.results(&mut *on_cpu);
    check.accuracy(&want, &check.expected()).unwrap_or_else(|fault| panic!("{fault}: {context}"));
    assert_eq!(counters.hits.load(Relaxed), 0, "{context}");

    let (mut on_gpu, counters) = load(usize::MAX);
    check.exactness(&mut *on_gpu, BATCHES, &want).unwrap_or_else(|fault| panic!("{fault}: {context}"));
    assert!(
        counters.hits.load(Relaxed) >= 2 * TOKENS as u64 && counters.misses.load(Relaxed) == 0,
        "{context}: {counters:?}"
    );
}

/// The instruction sets under test that have FMA. With the others, every expert stays on the CPU.
fn instruction_sets() -> Vec<Isa> {
    let has_fma = |&isa: &Isa| isa != Isa::Portable || cfg!(any(target_feature = "fma", target_arch = "aarch64"));
    tensorweld_cpu::testing::instruction_sets().into_iter().filter(has_fma).collect()
}

#[test]
fn a_codebook_and_wide_codes_have_the_bits_of_the_cpu() {
    let Some(&isa) = instruction_sets().last() else { return };
    for adapter in testing::adapters() {
        for format in [Format::IQ2_XS, Format::Q8_0] {
            assert_same_bits(&adapter, isa, &experts(format, "w", 70, Rounding::Int8));
        }
    }
}

#[test]
#[ignore = "it compiles hundreds of kernels"]
fn every_format_has_the_bits_of_the_cpu_with_every_instruction_set() {
    let mut checks = Vec::new();
    for format in suite::formats() {
        checks.push(experts(format, "w", 270, Rounding::None));
        checks.extend(format.is_float().then(|| experts(format, "w", 21, Rounding::None)));
        checks.extend(format.takes_int8().then(|| experts(format, "w", 270, Rounding::Int8)));
        let has_coarse_groups = format.takes_int8() && format.coarse_group() > 32;
        checks.extend(has_coarse_groups.then(|| experts(format, ROTATED, 70, Rounding::Int8)));
    }
    for adapter in testing::adapters() {
        for isa in instruction_sets() {
            checks.iter().for_each(|check| assert_same_bits(&adapter, isa, check));
        }
    }
}
