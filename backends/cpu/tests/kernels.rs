//! Every CPU kernel, on every instruction set that this machine has, against the reference.

use tensorweld_codegen::{KvCacheType, Rounding, fuse};
use tensorweld_cpu::testing::{OnCpu, instruction_sets};
use tensorweld_cpu::{Compiled, Isa, Settings};
use tensorweld_formats::Format;
use tensorweld_graph::{Anchor, Call, StateKind, Type, Value};
use tensorweld_ops::{Routing, expert_linear, linear};
use tensorweld_reference::testing::{
    BATCH, Check, SCHEDULES, Tensors, VOCABULARY, random_tokens, rows, run_sequences, suite,
};

/// Asserts that each check is accurate, and that its bits depend on neither the schedule, a batch mate nor the number
/// of threads.
fn assert_passes(checks: Vec<Check>) {
    for check in checks {
        let want = check.expected();
        for isa in instruction_sets() {
            let cpu = |threads| check.case.cpu(check.rounding, check.cache, isa, threads);
            let got = check.results(&mut cpu(2));
            check.accuracy(&got, &want).unwrap_or_else(|fault| panic!("{fault} on {isa}"));
            check.rollback(&mut cpu(2), &got).unwrap_or_else(|fault| panic!("{fault} on {isa}"));
            for (chunks, threads) in SCHEDULES.into_iter().zip([2, 1, 3]) {
                check.exactness(&mut cpu(threads), chunks, &got).unwrap_or_else(|fault| panic!("{fault} on {isa}"));
            }
        }
    }
}

#[test]
fn lookups_match_in_every_format() {
    assert_passes(suite::lookups());
}

#[test]
fn matmuls_match_in_every_format() {
    assert_passes(suite::matmuls_in(Format::all()));
}

#[test]
fn the_largest_codes_and_activations_do_not_saturate() {
    assert_passes(suite::extremes());
}

#[test]
fn epilogues_combine_matmuls_of_mixed_formats() {
    assert_passes(suite::epilogues());
}

#[test]
fn rotations_match_at_every_block_size() {
    assert_passes(suite::rotations());
}

#[test]
fn random_row_programs_and_epilogues_match() {
    assert_passes(suite::random_programs(0..60));
}

#[test]
fn attention_matches_across_pages() {
    assert_passes(suite::attention());
}

#[test]
fn routers_break_ties_by_index() {
    assert_passes(suite::routers());
}

#[test]
fn heads_and_experts_meet_their_own_matrices() {
    assert_passes(suite::stacks());
}

/// Five experts of 70 outputs, whose input is shared or one for each chosen expert. Every token chooses the second, and
/// its rows fill more than one job.
fn experts(formats: [Format; 2]) -> Check {
    let tensors = Tensors::new(14).rows_off_ties("x", 512).rows_off_ties("each", 2 * 256).rows("scores", 5);
    let case = tensors.random("a", &[5, 70, 512], formats[0]).random("b", &[5, 70, 256], formats[1]).build(|s| {
        let chosen = Routing::top(rows(s, "scores"), Some(s.constant(&[0.0, 9.0, 0.0, 0.0, 0.0])), 2).chosen;
        let each = expert_linear(rows(s, "each").reshape(&[2, 256]), s.weight("b"), chosen);
        expert_linear(rows(s, "x"), s.weight("a"), chosen) + each
    });
    Check { rounding: Rounding::Int8, ..Check::new(format!("experts in {formats:?}"), case, 270, 2e-6) }
}

#[test]
fn an_expert_takes_more_rows_than_fit_a_job() {
    assert_passes(vec![experts([Format::IQ2_XXS, Format::IQ3_XXS])]);
}

#[test]
fn experts_stay_mapped_one_by_one_and_give_the_same_bits() {
    for formats in [[Format::IQ2_XXS, Format::Q6_K], [Format::F16, Format::Q8_0], [Format::FP8, Format::MXFP4]] {
        let Check { case, rounding, cache, .. } = &experts(formats);
        let run = |resident_expert_bytes| {
            let settings = Settings {
                isa: Isa::best(None),
                threads: 2,
                batch: 64,
                cache: *cache,
                rounds_to_bf16: false,
                resident_expert_bytes,
            };
            let compiled = Compiled::new(fuse(case.lowered(*rounding)), &case.checkpoint, settings).unwrap();
            let bytes = compiled.memory().weights;
            let mut cpu = compiled.load(&case.checkpoint, tensorweld_codegen::NO_PROGRESS).unwrap();
            (bytes, run_sequences(&mut cpu, &[random_tokens(1, 60)], &[1, 2, 57]))
        };
        let (all_bytes, packed) = run(usize::MAX);
        assert_eq!(run(0), (0, packed.clone()));
        let (bytes, mixed) = run(all_bytes / 2);
        assert!(all_bytes / 3 < bytes && bytes <= all_bytes / 2 && mixed == packed, "{bytes} of {all_bytes} bytes");
    }
}

#[test]
fn bf16_dot_products_round_only_the_activations() {
    let isas = Vec::from_iter(instruction_sets().into_iter().filter(|isa| isa.has_bf16_dot()));
    if isas.is_empty() {
        return eprintln!("skipped: this CPU has no BF16 dot product");
    }
    let load = |check: &Check, isa, threads| {
        let settings = Settings {
            isa,
            threads,
            batch: BATCH,
            cache: check.cache,
            rounds_to_bf16: true,
            resident_expert_bytes: 40_000,
        };
        let compiled =
            Compiled::new(fuse(check.case.lowered(check.rounding)), &check.case.checkpoint, settings).unwrap();
        assert!(compiled.kernels().any(|kernel| kernel.contains("× bf16")), "{}", check.name);
        compiled.load(&check.case.checkpoint, tensorweld_codegen::NO_PROGRESS).unwrap()
    };
    for format in [Format::BF16, Format::FP8, Format::FP8_32, Format::MXFP8] {
        // BF16 holds these activations exactly. A matrix in another format still reads them as floats.
        let tensors = Tensors::new(3).random("x", &[VOCABULARY, 384], Format::BF16).random("w", &[83, 384], format);
        let case = tensors.random("narrow", &[20, 384], format).random("f16", &[83, 384], Format::F16).build(|s| {
            let [wide, narrow, other] = ["w", "narrow", "f16"].map(|name| linear(rows(s, "x"), s.weight(name)));
            (wide + other).concat(narrow)
        });
        let exact = Check::new(format!("{format} with exact activations"), case, 100, 2e-6);
        let rounded = Check { tolerance: 3e-3, ..experts([format; 2]) };
        for (check, &isa) in [&exact, &rounded].into_iter().flat_map(|check| isas.iter().map(move |isa| (check, isa))) {
            let got = check.results(&mut load(check, isa, 2));
            check.accuracy(&got, &check.expected()).unwrap();
            for (chunks, threads) in SCHEDULES.into_iter().zip([2, 1, 3]) {
                check.exactness(&mut load(check, isa, threads), chunks, &got).unwrap();
            }
        }
    }
}

#[test]
fn sparse_attention_matches_over_the_same_choice() {
    assert_passes(suite::sparse_attention());
}

#[test]
fn the_convolution_matches() {
    assert_passes(suite::convolutions());
}

#[test]
fn windows_match_round_their_rings() {
    assert_passes(suite::windows());
}

#[test]
fn attention_to_whole_batches_matches() {
    assert_passes(suite::whole_batches());
}

#[test]
fn blocks_are_pooled_chosen_and_attended_to() {
    assert_passes(suite::blocks());
}

#[test]
fn bounds_and_balances_match() {
    assert_passes(suite::bounds_and_balances());
}

#[test]
fn lora_updates_follow_each_sequences_adapter() {
    assert_passes(suite::lora_updates());
}

#[test]
fn every_form_of_the_scan_matches() {
    assert_passes(suite::scans());
}

#[test]
fn the_scans_cover_the_kernel_and_the_fallback() {
    let falls_back = |check: &Check| {
        let compiled = check.case.compiled(check.rounding, check.cache, Isa::Portable, 1);
        compiled.kernels().any(|kernel| kernel.contains("reference"))
    };
    assert_eq!(suite::scans().iter().map(falls_back).collect::<Vec<_>>(), [false, false, true, false, false]);
}

#[test]
fn a_row_is_rotated_and_quantised_strip_by_strip() {
    let tensors = Tensors::new(3).rows("x", 3072).random("signs", &[3072], Format::F32);
    let case = tensors
        .random("w", &[16, 3072], Format::Q2_0)
        .build(|s| linear((rows(s, "x") * s.weight("signs")).hadamard(1024), s.weight("w")));
    let compiled = case.compiled(Rounding::Int8, KvCacheType::F32, Isa::Portable, 1);
    assert!(compiled.kernels().any(|kernel| kernel.contains("strips per row 3")));
    assert_passes(vec![Check { rounding: Rounding::Int8, ..Check::new("strips".to_owned(), case, 5, 2e-3) }]);
}

#[test]
fn transcendental_functions_are_accurate_across_their_range() {
    let sweep: Vec<f32> = (0..VOCABULARY * 41).map(|at| at as f32 * 0.0437 - 86.0).collect();
    let every_row: Vec<u32> = (0..VOCABULARY as u32).collect();
    type Function = (&'static str, for<'g> fn(Value<'g>) -> Value<'g>, fn(f64) -> f64);
    let functions: [Function; 3] = [
        ("exp", |x| x.exp(), f64::exp),
        ("sigmoid", |x| x.sigmoid(), |x| 1.0 / (1.0 + (-x).exp())),
        ("softplus", |x| x.softplus(), |x| x.exp().ln_1p()),
    ];
    for (name, op, exact) in functions {
        let tensors = Tensors::new(0).raw("x", &[VOCABULARY, 41], Format::F32, bytemuck::cast_slice(&sweep));
        let case = tensors.build(|s| op(rows(s, "x")));
        for isa in instruction_sets() {
            let mut cpu = case.cpu(Rounding::None, KvCacheType::F32, isa, 1);
            for (&x, &y) in
                sweep.iter().zip(&run_sequences(&mut cpu, std::slice::from_ref(&every_row), &[VOCABULARY])[0])
            {
                assert!((f64::from(y) / exact(x.into()) - 1.0).abs() < 6e-7, "{name}({x}) is {y} on {isa}");
            }
        }
    }
}

/// The sum of a sequence's rows so far.
#[derive(Debug)]
struct RunningSum;

impl Anchor for RunningSum {
    fn name(&self) -> &'static str {
        "running_sum"
    }

    fn infer(&self, inputs: &[Type]) -> tensorweld_graph::Result<Type> {
        Ok(inputs[0])
    }

    fn reference(&self, call: Call<'_, '_>) {
        let xs = call.floats(0);
        let total = call.state.value();
        for (at, (x, y)) in xs.iter().zip(call.output).enumerate() {
            total[at % total.len()] += x;
            *y = total[at % total.len()];
        }
    }
}

#[test]
fn an_anchor_with_only_a_reference_runs_on_the_cpu() {
    let case = Tensors::new(9).rows("x", 5).build(|s| {
        let ones = rows(s, "x") * 0.0 + 1.0;
        s.anchor(RunningSum, &[ones, s.state(StateKind::Recurrent, &[5])])
    });
    let mut cpu = case.cpu(Rounding::None, KvCacheType::F32, Isa::best(None), 2);
    let sums = run_sequences(&mut cpu, &[random_tokens(0, 2), random_tokens(1, 3)], &[2]);
    assert_eq!(sums, [[[1.0; 5], [2.0; 5]].concat(), [[1.0; 5], [2.0; 5], [3.0; 5]].concat()]);
}
