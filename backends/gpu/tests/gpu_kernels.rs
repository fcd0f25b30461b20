//! Every portable kernel, on every adapter at hand, against the reference.

use tensorweld_codegen::{KvCacheType, Rounding, fuse};
use tensorweld_driver::{Language, Target, testing};
use tensorweld_formats::Format;
use tensorweld_gpu::{Compiled, Precision, Settings};
use tensorweld_reference::testing::{Check, SCHEDULES, Tensors, VOCABULARY, rows, suite};

/// Asserts that each check is accurate, and that its bits depend on neither the batch size nor the other sequences.
/// `limit` may restrict each device's target.
fn assert_pass_within(checks: Vec<Check>, limit: impl Fn(Target) -> Target) {
    for adapter in testing::adapters() {
        for check in &checks {
            let settings = Settings {
                target: limit(adapter.target),
                batch: 512,
                context: 640,
                sequences: 1,
                cache: check.cache,
                precision: Precision::Single,
            };
            let compiled = Compiled::new(fuse(check.case.lowered(check.rounding)), settings).unwrap();
            let loaded = compiled.load(
                adapter.open().unwrap(),
                &check.case.checkpoint,
                tensorweld_codegen::LoadSettings::DEFAULT,
            );
            let mut gpu = loaded.unwrap_or_else(|fault| panic!("{}: {fault}", check.name));
            let got = check.results(&mut gpu);
            let exact = |_| SCHEDULES.iter().try_for_each(|chunks| check.exactness(&mut gpu, chunks, &got));
            let outcome =
                check.accuracy(&got, &check.expected()).and_then(exact).and_then(|()| check.rollback(&mut gpu, &got));
            outcome.unwrap_or_else(|fault| panic!("{fault} on {}", adapter.name));
        }
    }
}

fn assert_pass(checks: Vec<Check>) {
    assert_pass_within(checks, |target| target);
}

#[test]
fn lookups_match_in_every_format() {
    assert_pass(suite::lookups());
}

#[test]
fn matmuls_match_in_every_format() {
    // Float activations meet the weights that lookups give, so one format of each kind of scale is enough for them.
    let kinds = [Format::PQ2_0, Format::Q2_K, Format::IQ3_XXS, Format::FP8];
    let wanted = |check: &Check| {
        let is_own_kind = |format: Format| format.is_float() || format.band_rows() > 1 || kinds.contains(&format);
        check.rounding == Rounding::Int8 || check.formats().all(is_own_kind)
    };
    assert_pass(suite::matmuls().into_iter().filter(wanted).collect());
}

#[test]
fn the_largest_codes_and_activations_do_not_saturate() {
    // Sums have 32 bits whatever the format, so the widest codes are the only risk.
    assert_pass(
        suite::extremes().into_iter().filter(|check| check.formats().any(|format| format == Format::Q8_0)).collect(),
    );
}

#[test]
fn epilogues_combine_matmuls_of_mixed_formats() {
    assert_pass(suite::epilogues());
}

#[test]
fn rotations_match_at_every_block_size() {
    assert_pass(suite::rotations());
}

#[test]
fn random_row_programs_and_epilogues_match() {
    assert_pass(suite::random_programs(0..12));
}

#[test]
fn attention_matches_across_pages() {
    assert_pass(suite::attention().into_iter().filter(|check| check.cache != KvCacheType::F32).collect());
}

#[test]
#[ignore = "a software adapter is slow, and every family's parity test in float mode has such a cache"]
fn attention_matches_with_a_single_precision_cache() {
    assert_pass(suite::attention().into_iter().filter(|check| check.cache == KvCacheType::F32).collect());
}

#[test]
fn routers_break_ties_by_index() {
    assert_pass(suite::routers());
}

#[test]
fn stacks_of_matrices_match() {
    assert_pass(suite::stacks());
}

#[test]
fn sparse_attention_matches_over_the_same_choice() {
    assert_pass(suite::sparse_attention());
}

#[test]
fn the_convolution_matches() {
    assert_pass(suite::convolutions());
}

#[test]
fn windows_match_round_their_rings() {
    assert_pass(suite::windows());
}

#[test]
fn attention_to_whole_batches_matches() {
    assert_pass(suite::whole_batches());
}

#[test]
fn blocks_are_pooled_chosen_and_attended_to() {
    assert_pass(suite::blocks());
}

#[test]
fn bounds_and_balances_match() {
    assert_pass(suite::bounds_and_balances());
}

#[test]
fn lora_updates_follow_each_sequences_adapter() {
    assert_pass(suite::lora_updates());
}

#[test]
fn every_form_of_the_scan_matches() {
    assert_pass(suite::scans());
}

#[test]
fn a_device_without_shuffles_and_with_little_shared_memory_passes() {
    let checks = [suite::attention().remove(0), suite::scans().remove(1), suite::rotations().pop().unwrap()];
    assert_pass_within(checks.into(), |target| Target { plane: 1, shared_bytes: 20 << 10, ..target });
}

#[test]
fn sines_stay_accurate_at_the_angles_of_the_longest_context() {
    let angles: Vec<f32> =
        (0..VOCABULARY * 40).map(|index| (-1.0f32).powi(index as i32) * 1.004f32.powi(index as i32)).collect();
    let tensors = Tensors::new(0).raw("x", &[VOCABULARY, 40], Format::F32, bytemuck::cast_slice(&angles));
    let case = tensors.build(|s| rows(s, "x").sin().concat(rows(s, "x").cos()).concat((rows(s, "x") / 4e6).sin()));
    assert_pass(vec![Check::new("sines".to_owned(), case, 200, 3e-7)]);
}

/// The source is the key of every cache of compiled kernels, so it must not vary.
#[test]
fn a_kernel_has_the_same_source_every_time() {
    for (check, language) in suite::epilogues().iter().zip([Language::Cuda, Language::Msl, Language::Wgsl]) {
        let settings = Settings {
            target: Target::typical(language),
            batch: 512,
            context: 320,
            sequences: 1,
            cache: check.cache,
            precision: Precision::Single,
        };
        let sources =
            || Compiled::new(fuse(check.case.lowered(check.rounding)), settings).unwrap().sources(None).unwrap();
        assert!(sources() == sources(), "{} varies in {language:?}", check.name);
    }
}
