//! The fused steps that a GPU merges into one launch, and the row programs and scans whose kernels depend on the batch
//! size.

use std::collections::HashSet;

use tensorweld_codegen::{Bucket, Executor, KvCacheType, LoadSettings, Observation, Rounding, fuse};
use tensorweld_driver::{Card, Language, Target, testing};
use tensorweld_formats::Format;
use tensorweld_gpu::{Compiled, Precision, Settings};
use tensorweld_graph::{Batch, DType, Reduction, Scope, Value};
use tensorweld_ops::{HeadOrder, Layers, Pairing, Rope, Routing, append, append_over, attend, causal_conv};
use tensorweld_ops::{l2_norm, rms_norm, scan, silu, unit_rms};
use tensorweld_reference::testing::{Case, Check, Tensors, random_tokens, rows, swiglu_experts};

/// An activation and a weight are each rounded to 11 bits, in two matmuls.
const HALF_TOLERANCE: f32 = 4.0 / 2048.0;
const TOKENS: usize = 40;
const PREFILL: Bucket = Bucket { tokens: TOKENS, outputs: 1 };

fn compile(check: &Check, target: Target, precision: Precision) -> Compiled {
    let settings = Settings { target, batch: TOKENS, context: 128, sequences: 1, cache: check.cache, precision };
    Compiled::new(fuse(check.case.lowered(check.rounding)), settings).unwrap()
}

/// What a forward pass of this size launches, apart from the lookups that stand for a case's inputs.
fn launches(compiled: &Compiled, bucket: Bucket) -> Vec<String> {
    compiled.launches(bucket).concat().into_iter().filter(|launch| !launch.starts_with("embed")).collect()
}

/// Asserts that each launch on a typical device contains its entry of `expected`.
#[track_caller]
fn assert_launches(check: &Check, language: Language, bucket: Bucket, expected: &[&str]) {
    let got = launches(&compile(check, Target::typical(language), Precision::Half), bucket);
    let matches = got.len() == expected.len() && got.iter().zip(expected).all(|(got, part)| got.contains(part));
    assert!(matches, "{} launches {got:#?}", check.name);
}

/// Asserts that a check is accurate, and has the same bits in one prefill, at one row, in a small batch, and after
/// rejected draft tokens.
fn assert_passes_within(check: &Check, precision: Precision, limit: impl Fn(Target) -> Target) {
    for adapter in testing::adapters() {
        let compiled = compile(check, limit(adapter.target), precision);
        let mut gpu = compiled.load(adapter.open().unwrap(), &check.case.checkpoint, LoadSettings::DEFAULT).unwrap();
        let got = check.results(&mut gpu);
        let outcome = check.accuracy(&got, &check.expected());
        let outcome = outcome.and_then(|_| check.exactness(&mut gpu, &[1, 1, 16, 1, 2, 1], &got));
        outcome
            .and_then(|()| check.rollback(&mut gpu, &got))
            .unwrap_or_else(|fault| panic!("{fault} on {}", adapter.name));
    }
}

fn assert_passes(check: &Check) {
    assert_passes_within(check, Precision::Single, |target| target);
}

fn check(name: &str, case: Case, tolerance: f32) -> Check {
    Check::new(name.to_owned(), case, TOKENS, tolerance)
}

/// Attention as Bonsai 2 27B has it: norms by head, RoPE on a part of each, and then a gate and a Hadamard transform.
fn gated_attention(cache: KvCacheType) -> Check {
    let tensors = Tensors::new(1).rows("q", 10 * 256).rows("k", 2 * 128).rows("v", 2 * 128);
    let case = tensors.random("gain", &[128], Format::F32).build(|s| {
        let [q, k, v] = ["q", "k", "v"].map(|name| rows(s, name));
        let rope = Rope::new(s, s.constant(&Rope::frequencies(32, 1e4)), |_| 0, Pairing::Halves);
        let [queries, gate] = q.reshape(&[10, 256]).split([128; 2]);
        let [queries, keys] = [queries, k.reshape(&[2, 128])].map(|x| rope.apply(rms_norm(x, s.weight("gain"), 1e-6)));
        (attend(queries, append(s, keys, v.reshape(&[2, 128]))) * gate.sigmoid()).flatten().hadamard(256)
    });
    Check { cache, ..check("gated attention", case, 1e-5) }
}

#[test]
fn an_append_ends_a_program_and_the_combine_begins_one() {
    let check = gated_attention(KvCacheType::F32);
    let merged = ["staged in shared memory 0, ends with an append", "split", "begins with attention's combine"];
    assert_launches(&check, Language::Cuda, Bucket::DECODE, &merged);
    assert_launches(&check, Language::Wgsl, Bucket::DECODE, &merged);
    assert_launches(
        &gated_attention(KvCacheType::Int8),
        Language::Cuda,
        Bucket::DECODE,
        &["row_program", "append", "split", "row_program"],
    );
    assert_passes(&check);
}

#[test]
fn a_combine_is_not_repeated_by_every_cube_of_a_norm() {
    let case = Tensors::new(2).rows("x", 16 * 128).build(|s| {
        let x = rows(s, "x").reshape(&[16, 128]);
        unit_rms(attend(x, append(s, x, x)).flatten(), 1e-6)
    });
    let check = check("a norm behind attention", case, 1e-5);
    assert_launches(&check, Language::Wgsl, Bucket::DECODE, &["append", "split", "attention_combine", "row_program"]);
}

#[test]
fn an_append_waits_for_those_who_read_the_cache_before_it() {
    let case = Tensors::new(3).rows("x", 2 * 32).build(|s| {
        let x = rows(s, "x").reshape(&[2, 32]);
        let first = x * 2.0;
        let second = x.sigmoid();
        let history = append(s, first + second, second);
        attend(attend(x, history), append_over(s, history, second, first))
    });
    let expected = ["ends with an append", "split", "attention_combine", "append_", "split", "attention_combine"];
    assert_launches(&check("two appends", case, 1e-5), Language::Wgsl, Bucket::DECODE, &expected);
}

/// The gated delta net as Bonsai 2 27B has it, with the value heads regrouped in front of the Hadamard transform.
fn delta_net() -> Check {
    let channels = 2 * 2 * 32 + 6 * 192;
    let tensors = Tensors::new(4).rows("x", channels).rows("gate", 6 * 192).rows("decay", 6).rows("beta", 6);
    let case = tensors.random("taps", &[channels, 4], Format::F32).random("gain", &[192], Format::F32).build(|s| {
        let [x, gate, decay, beta] = ["x", "gate", "decay", "beta"].map(|name| rows(s, name));
        let [q, k, v] = silu(causal_conv(x, s.weight("taps"))).split([64, 64, 6 * 192]);
        let [q, k] = [q, k].map(|x| l2_norm(x.reshape(&[2, 32]), 1e-6));
        let y = scan(s, [q, k, v.reshape(&[6, 192])], (decay + 1.5).sigmoid(), Some(beta.sigmoid()), HeadOrder::Tiled);
        let gated = rms_norm(y, s.weight("gain"), 1e-6) * silu(gate.reshape(&[6, 192]));
        gated.reshape(&[3, 2, 192]).transpose().flatten().hadamard(128)
    });
    check("delta net", case, 1e-5)
}

#[test]
fn a_convolution_begins_a_program_and_one_ends_the_scan() {
    let check = delta_net();
    let conv = "begins with a convolution";
    assert_launches(&check, Language::Cuda, Bucket::DECODE, &[conv, "run a row program of 2 row tiles"]);
    assert_launches(&check, Language::Wgsl, Bucket::DECODE, &[conv, "scan", "row_program"]);
    assert_launches(&check, Language::Cuda, PREFILL, &[conv, "conv_history", "scan_prefill", "row_program"]);
    assert_passes(&check);
}

#[test]
fn a_prefill_scan_has_the_same_bits_however_many_columns_a_subwarp_takes() {
    let one_multiprocessor =
        |target: Target| Target { card: target.card.map(|card| Card { multiprocessors: 1, ..card }), ..target };
    for (value, by_row, order, columns) in
        [(16, false, HeadOrder::Tiled, 3), (64, true, HeadOrder::Grouped, 4), (10, false, HeadOrder::Tiled, 2)]
    {
        let decays: &[usize] = if by_row { &[2, 24] } else { &[6] };
        let tensors = Tensors::new(5).rows("q", 2 * 24).rows("k", 2 * 24).rows("v", 6 * value);
        let case = tensors.rows("decay", decays.iter().product()).rows("beta", 6).build(|s| {
            let [q, k] = ["q", "k"].map(|name| l2_norm(rows(s, name).reshape(&[2, 24]), 1e-6));
            let [decay, beta] = ["decay", "beta"].map(|name| (rows(s, name) + 1.5).sigmoid());
            scan(s, [q, k, rows(s, "v").reshape(&[6, value])], decay.reshape(decays), Some(beta), order)
        });
        let check = check(&format!("{columns} columns together"), case, 2e-6);
        let compiled = compile(&check, one_multiprocessor(Target::typical(Language::Cuda)), Precision::Single);
        let launches = launches(&compiled, PREFILL).concat();
        assert!(launches.contains(&format!("{columns} columns per sub-warp")), "{launches}");
        assert_passes_within(&check, Precision::Single, one_multiprocessor);
    }
}

#[test]
fn top_k_ends_a_program_and_the_experts_are_summed_in_their_own_launch() {
    let tensors = Tensors::new(6).rows("x", 1152).rows("scores", 21).random("bias", &[21], Format::F32);
    let tensors = tensors.random("ffn_gate_exps", &[21, 16, 1152], Format::F16);
    let tensors = tensors.random("ffn_up_exps", &[21, 16, 1152], Format::F16);
    let case = tensors.random("ffn_down_exps", &[21, 1152, 16], Format::F16).build(|s| {
        let x = rows(s, "x");
        let route = Routing::top(rows(s, "scores").sigmoid(), Some(s.weight("bias")), 2).normalised();
        x + swiglu_experts(s, route, x, 16)
    });
    let check = Check { tokens: 20, ..check("experts", case, HALF_TOLERANCE) };
    assert_launches(
        &check,
        Language::Cuda,
        Bucket::DECODE,
        &["ends with top-k", "gemv", "run a row program of 2 row tiles"],
    );
    assert_launches(
        &check,
        Language::Wgsl,
        Bucket::DECODE,
        &["ends with top-k", "portable_gemv", "portable_gemv", "row_program"],
    );
    assert_passes_within(&check, Precision::Half, |target| target);
}

#[test]
fn a_rotation_runs_in_the_launch_of_its_gemv() {
    let tensors = Tensors::new(7).rows("x", 128).random("gate", &[2560, 128], Format::F16);
    let case = tensors.random("up", &[2560, 128], Format::F16).build(|s| {
        let x = rows(s, "x");
        (silu(s.linear("gate", x, 2560)) * s.linear("up", x, 2560)).hadamard(512)
    });
    let check = Check { tokens: 5, ..check("a rotated MLP", case, HALF_TOLERANCE) };
    assert_launches(&check, Language::Cuda, Bucket::DECODE, &["run a row program of 3 row tiles"]);
    // With so few multiprocessors, some cubes store elements of two row tiles.
    let few_multiprocessors =
        |target: Target| Target { card: target.card.map(|card| Card { multiprocessors: 23, ..card }), ..target };
    assert_passes_within(&check, Precision::Half, few_multiprocessors);
}

#[test]
fn a_reshape_takes_no_launch_and_keeps_its_source_alive() {
    let tensors = Tensors::new(8).rows("x", 3 * 32).random("heads", &[3, 32, 32], Format::F32);
    let case = tensors.random("w", &[96, 96], Format::F32).build(|s| {
        let heads = rows(s, "x").reshape(&[3, 32]);
        let once = |x| tensorweld_ops::linear(x, s.weight("heads"));
        let mixed = s.linear("w", once(heads).flatten(), 96).reshape(&[3, 32]);
        (once(once(mixed)) + heads).flatten()
    });
    let check = check("reshapes", case, 2e-6);
    assert_launches(&check, Language::Wgsl, Bucket::DECODE, &["portable_gemv"; 4]);
    let notes = compile(&check, Target::typical(Language::Wgsl), Precision::Single).merges(Bucket::DECODE).concat();
    assert_eq!(notes.iter().filter(|note| note.contains("is an alias of")).count(), 4, "{notes:?}");
    assert_passes(&check);
}

/// Gemma 4's program between two layers, whose norms each need the one before.
fn chained_norms(s: Scope<'_>, width: usize) -> Value<'_> {
    let [x, experts, scores] = ["x", "experts", "scores"].map(|name| rows(s, name));
    let route = Routing::top(scores.sigmoid(), None, 3).normalised();
    let mixed = (experts.reshape(&[3, width]) * route.weights.reshape(&[3, 1])).reduce(Reduction::Sum, 0).flatten();
    let norm = |x| rms_norm(x, s.weight("gain"), 1e-6);
    norm(x + norm(norm(x) + norm(mixed)))
}

#[test]
fn norms_of_whole_rows_have_the_same_bits_in_one_cube_and_in_several() {
    // The second has too many row tiles to be unrolled, and the third too many to be summed in registers.
    for (width, cubes, staged) in
        [(1412, 2, "shared memory 0"), (9 * 1024, 9, "shared memory 0"), (17 * 1024, 1, "device")]
    {
        let tensors = Tensors::new(9).rows("x", width).rows("experts", 3 * width).rows("scores", 7);
        let case = tensors.random("gain", &[width], Format::F32).build(|s| chained_norms(s, width));
        let check = Check { tokens: 3, ..check(&format!("norms of {width}"), case, 2e-6) };
        let program = |cubes: usize| format!("cubes per row {cubes}, values staged in {staged}");
        assert_launches(&check, Language::Cuda, Bucket::DECODE, &["top-k", &program(cubes)]);
        assert_launches(&check, Language::Cuda, PREFILL, &["top-k", &program(1)]);
        assert_passes(&Check { tokens: 17, ..check });
    }
}

/// Merged steps store some values only when they are observed, and others earlier or later than their own step.
#[test]
fn every_value_of_a_merged_step_can_be_observed() {
    for (check, tokens) in [(delta_net(), 1), (delta_net(), 17), (gated_attention(KvCacheType::F32), 1)] {
        let fused = fuse(check.case.lowered(Rounding::None));
        let written = fused.steps.iter().flat_map(|step| &step.writes).copied();
        let wanted: HashSet<_> = written.filter(|&id| fused.graph[id].ty.dtype == DType::F32).collect();
        let mut batch = Batch::default();
        batch.push(0, 0, &random_tokens(1, tokens), &[0], tokens);
        let observe = |executor: &mut dyn Executor| {
            executor.reserve(1, 1).unwrap();
            executor.observe(&Observation { wanted: wanted.clone(), ..Observation::default() }).unwrap();
            executor.run(&batch).unwrap();
            executor.take_observations(&batch).unwrap().remove(0).values
        };
        let expected = observe(&mut check.case.reference(Rounding::None, check.cache));
        for adapter in testing::adapters() {
            let compiled = compile(&check, adapter.target, Precision::Single);
            let got = observe(
                &mut compiled.load(adapter.open().unwrap(), &check.case.checkpoint, LoadSettings::DEFAULT).unwrap(),
            );
            // The sines of position 0 are all zero.
            for id in wanted.iter().filter(|id| expected[id].iter().any(|&value| value != 0.0)) {
                check
                    .accuracy(&got[id], &expected[id])
                    .unwrap_or_else(|fault| panic!("{}: {fault}", fused.graph[*id].name));
            }
        }
    }
}

/// The last cube to arrive would make every row tile, one after another.
#[test]
fn a_program_whose_tiles_all_need_one_element_is_no_row_epilogue() {
    let case = Tensors::new(10).rows("x", 128).random("w", &[1024, 128], Format::F16).build(|s| {
        let y = s.linear("w", rows(s, "x"), 1024).reshape(&[1, 1024]);
        y * s.constant(&[1.0, 2.0, 3.0]).reshape(&[3, 1])
    });
    assert_launches(
        &check("a broadcast", case, HALF_TOLERANCE),
        Language::Cuda,
        Bucket::DECODE,
        &["gemv", "row_program_"],
    );
}
