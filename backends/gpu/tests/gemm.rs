//! The GEMM and the GEMV, on every adapter at hand that has tensor cores.

use tensorweld_codegen::{Bucket, LoadSettings, Rounding, fuse};
use tensorweld_driver::{Adapter, Card, Target, testing};
use tensorweld_formats::Format;
use tensorweld_gpu::{Compiled, Precision, Settings};
use tensorweld_ops::{Layers, Routing, silu};
use tensorweld_reference::testing::{
    Check, ROTATED, Tensors, VOCABULARY, random_blocks, random_tokens, rows, run_sequences, suite, swiglu_experts,
};

/// An activation, a scale, an offset and a weight are each rounded to 11 bits.
const HALF_TOLERANCE: f32 = 4.0 / 2048.0;

/// How a check is run.
#[derive(Clone, Copy)]
struct Setup {
    /// The tokens of the sequence, which the largest batch holds whole.
    tokens: usize,
    /// A number of multiprocessors to use in place of the card's own, to reach other tilings.
    multiprocessors: Option<usize>,
    precision: Precision,
}

const SHORT: Setup = Setup { tokens: 11, multiprocessors: None, precision: Precision::Half };

fn cards() -> impl Iterator<Item = (Adapter, Card)> {
    let adapters = testing::adapters_with("tensor cores", |adapter| adapter.target.card.is_some());
    adapters.into_iter().filter_map(|adapter| adapter.target.card.map(|card| (adapter, card)))
}

/// Runs a sequence in one batch, and then its first tokens in batches of other sizes, which must give the same bits.
/// Returns the results, and a description of every launch.
fn run(adapter: &Adapter, target: Target, check: &Check, setup: Setup) -> (Vec<f32>, String) {
    let card =
        target.card.map(|card| Card { multiprocessors: setup.multiprocessors.unwrap_or(card.multiprocessors), ..card });
    let Setup { tokens, precision, .. } = setup;
    let settings = Settings {
        target: Target { card, ..target },
        batch: tokens,
        context: tokens,
        sequences: 1,
        cache: check.cache,
        precision,
    };
    let compiled = Compiled::new(fuse(check.case.lowered(Rounding::Int8)), settings).unwrap();
    let sizes = [1, 9, 33, tokens].map(|tokens| Bucket { tokens, outputs: 1 });
    let launches = sizes.map(|bucket| compiled.launches(bucket).concat().join("\n")).join("\n");
    let loaded = compiled.load(adapter.open().unwrap(), &check.case.checkpoint, LoadSettings::DEFAULT);
    let mut gpu = loaded.unwrap_or_else(|fault| panic!("{}: {fault}", check.name));

    let sequence = random_tokens(1, tokens);
    let whole = run_sequences(&mut gpu, std::slice::from_ref(&sequence), &[tokens]).remove(0);
    let in_small_batches = run_sequences(&mut gpu, &[sequence[..tokens.min(45)].to_vec()], &[1, 9, 1, 33]).remove(0);
    let is_same = in_small_batches.iter().zip(&whole).all(|(a, b)| a.to_bits() == b.to_bits());
    assert!(is_same, "{}: bits differ between batches of\n{launches}", check.name);
    (whole, launches)
}

/// Asserts that each check is as accurate as its arithmetic allows, and batch-invariant. Returns all their launches.
fn assert_pass_on(adapter: &Adapter, target: Target, checks: Vec<Check>, setup: Setup) -> String {
    let assert_pass = |check: Check| {
        let (got, launches) = run(adapter, target, &check, setup);
        let rounding = if launches.contains("by int8") { Rounding::Int8 } else { Rounding::None };
        let tolerance = if launches.contains("by f16") { check.tolerance.max(HALF_TOLERANCE) } else { check.tolerance };
        let check = Check { rounding, tolerance, tokens: setup.tokens, ..check };
        check.accuracy(&got, &check.expected()).unwrap_or_else(|fault| panic!("{fault}, with\n{launches}"));
        launches
    };
    Vec::from_iter(checks.into_iter().map(assert_pass)).join("\n")
}

fn assert_pass(checks: impl Fn() -> Vec<Check>, setup: Setup) {
    for (adapter, _) in cards() {
        assert_pass_on(&adapter, adapter.target, checks(), setup);
    }
}

#[test]
fn every_format_matches_at_one_row_and_at_several() {
    let is_default = |check: &Check| check.rounding == Rounding::Int8 || !check.formats().any(Format::takes_int8);
    assert_pass(|| suite::matmuls().into_iter().filter(is_default).collect(), SHORT);
}

#[test]
fn the_largest_codes_and_activations_do_not_saturate() {
    let is_wanted = |format: Format| matches!(format, Format::Q8_0 | Format::Q6_K | Format::PQ2_0);
    assert_pass(|| suite::extremes().into_iter().filter(|check| check.formats().any(is_wanted)).collect(), SHORT);
}

#[test]
fn epilogues_combine_matmuls_of_mixed_formats() {
    assert_pass(suite::epilogues, SHORT);
}

#[test]
fn stacks_of_matrices_match() {
    assert_pass(suite::stacks, Setup { tokens: 50, ..SHORT });
}

/// A gated pair of matmuls and a second result, all from a row program that quantises.
fn layer(format: Format, inputs: usize, outputs: usize) -> Check {
    let [gate, up, other] = ["gate", "up", "other"].map(|name| format!("{ROTATED}_{name}"));
    let tensors = Tensors::new(2).rows_off_ties("x", inputs).random(&other, &[40, inputs], format);
    let case = tensors.random(&gate, &[outputs, inputs], format).random(&up, &[outputs, inputs], format).build(|s| {
        let x = -rows(s, "x");
        (silu(s.linear(&gate, x, outputs)) * s.linear(&up, x, outputs)).concat(s.linear(&other, x, 40))
    });
    Check::new(format!("a layer in {format}, {outputs} by {inputs}"), case, 0, 2e-6)
}

#[test]
fn output_tiles_of_every_kind_give_the_same_bits() {
    for (adapter, _) in cards() {
        let run = |check, multiprocessors, tokens| {
            assert_pass_on(
                &adapter,
                adapter.target,
                vec![check],
                Setup { tokens, multiprocessors: Some(multiprocessors), ..SHORT },
            )
        };
        let launches = [
            run(layer(Format::PQ2_0, 1024, 200), 1, 350),
            run(layer(Format::Q4_K, 1536, 130), 3, 250),
            run(layer(Format::Q6_K, 4096, 70), 40, 70),
        ];
        for kind in ["serial split-K", "parallel split-K", "in 1 splits", "in 4 splits"] {
            assert!(launches.concat().contains(kind), "no launch has {kind}:\n{}", launches.join("\n"));
        }
    }
}

#[test]
fn matrices_that_are_cut_over_several_buffers_match() {
    let experts = || {
        let tensors =
            Tensors::new(3).rows("x", 256).rows("scores", 11).random("ffn_down_exps", &[11, 256, 128], Format::F16);
        let tensors = ["gate", "up"]
            .iter()
            .fold(tensors, |all, name| all.random(&format!("ffn_{name}_exps"), &[11, 128, 256], Format::F16));
        let case = tensors.build(|s| swiglu_experts(s, Routing::top(rows(s, "scores"), None, 2), rows(s, "x"), 128));
        Check::new("cut experts".to_owned(), case, 0, 0.0)
    };
    for (adapter, _) in cards() {
        let target = Target { buffer_bytes: 600 << 10, ..adapter.target };
        assert_pass_on(&adapter, target, vec![experts(), layer(Format::F16, 1024, 400)], SHORT);
    }
}

/// Each row and each output has its own power of ten, and its error is measured against its own size.
#[test]
fn values_far_outside_the_range_of_halves_stay_right() {
    const INPUTS: usize = 256;
    const OUTPUTS: usize = 24;
    let size = |nth: usize| 10f32.powi((nth % 5) as i32 * 6 - 12);
    let values = |count: usize| {
        let mut random = fastrand::Rng::with_seed(count as u64);
        Vec::from_iter((0..count * INPUTS).map(|index| (random.f32() - 0.5) * size(index / INPUTS)))
    };
    let stored = |format: Format| -> Vec<u8> {
        let floats = values(OUTPUTS);
        let block = |(nth, block): (usize, &[f32])| {
            let codes = block.iter().map(|x| x.to_bits() as u8 & 0xb7);
            match format {
                Format::MXFP8 => {
                    Vec::from_iter([(size(nth * 32 / INPUTS).to_bits() >> 23) as u8].into_iter().chain(codes))
                }
                _ => Vec::from_iter(
                    block.iter().flat_map(|x| x.to_le_bytes().into_iter().skip(4 - format.block_bytes())),
                ),
            }
        };
        floats.chunks(32).enumerate().flat_map(block).collect()
    };
    for ((adapter, _), format) in
        cards().flat_map(|card| [Format::F32, Format::BF16, Format::MXFP8].map(|format| (card.clone(), format)))
    {
        let tensors =
            Tensors::new(0).raw("x", &[VOCABULARY, INPUTS], Format::F32, bytemuck::cast_slice(&values(VOCABULARY)));
        let case = tensors
            .raw("w", &[OUTPUTS, INPUTS], format, &stored(format))
            .build(|s| s.linear("w", rows(s, "x"), OUTPUTS));
        let check = Check::new(format!("outliers in {format}"), case, SHORT.tokens, HALF_TOLERANCE);
        let sequence = random_tokens(1, SHORT.tokens);
        let unscaled = |results: Vec<f32>| {
            let own_size = |index: usize| size(sequence[index / OUTPUTS] as usize) * size(index % OUTPUTS);
            Vec::from_iter(results.iter().enumerate().map(|(index, result)| result / own_size(index)))
        };
        let (got, _) = run(&adapter, adapter.target, &check, SHORT);
        check.accuracy(&unscaled(got), &unscaled(check.expected())).unwrap();
    }
}

#[test]
fn a_table_that_is_also_a_head_is_looked_up_exactly() {
    for ((adapter, _), format) in
        cards().flat_map(|card| [Format::BF16, Format::Q4_K].map(|format| (card.clone(), format)))
    {
        let case = Tensors::new(4).random("table", &[VOCABULARY, 256], format).build(|s| {
            let x = rows(s, "table");
            x.concat(s.linear("table", x, VOCABULARY) * 0.0)
        });
        let check = Check::new(format!("a tied table in {format}"), case, SHORT.tokens, 0.0);
        check.accuracy(&run(&adapter, adapter.target, &check, SHORT).0, &check.expected()).unwrap();
    }
}

/// The activations are E4M3 floats times a power of two, with 448 in every group, so rounding them loses nothing.
#[test]
fn fp8_activations_meet_fp8_weights() {
    const INPUTS: usize = 384;
    let mut random = fastrand::Rng::with_seed(5);
    let level = |index: usize| {
        if index % 32 == 7 { 448.0 } else { f32::from(random.i8(-15..=15)) * f32::from(1u8 << random.u8(..5)) }
    };
    let table = Vec::from_iter(
        (0..VOCABULARY * INPUTS).map(level).enumerate().map(|(index, x)| x / (1 << (index / 128 % 7)) as f32),
    );
    for adapter in testing::adapters_with("FP8 tensor cores", |adapter| adapter.target.card.is_some_and(Card::has_fp8))
    {
        let check = |format: Format| {
            let tensors = Tensors::new(5).raw("x", &[VOCABULARY, INPUTS], Format::F32, bytemuck::cast_slice(&table));
            // No quantiser writes the two codes that mean NaN.
            let mut weights = random_blocks(&mut fastrand::Rng::with_seed(6), format, 83 * INPUTS, 1.0);
            for byte in &mut weights {
                *byte -= u8::from(*byte & 0x7f == 0x7f);
            }
            let case = tensors.raw("w", &[83, INPUTS], format, &weights).build(|s| s.linear("w", rows(s, "x"), 83));
            // Hopper accumulates FP8 with about 14 bits.
            Check::new(format!("FP8 activations against {format}"), case, 0, 1e-3)
        };
        let setup = Setup { precision: Precision::Fp8, ..SHORT };
        let launches = assert_pass_on(&adapter, adapter.target, [Format::FP8, Format::MXFP8].map(check).into(), setup);
        assert!(launches.contains("FP8 by fp8/128"), "{launches}");
    }
}
