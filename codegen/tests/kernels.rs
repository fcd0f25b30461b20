//! Every CPU kernel, on every instruction set that this machine has, against the reference.

use tensorweld_codegen::cpu::Isa;
use tensorweld_codegen::testing::{Case, ROTATED, Tensors, VOCABULARY, random_text, rows, run_texts};
use tensorweld_codegen::{CacheType, Rounding};
use tensorweld_formats::Format;
use tensorweld_graph::{Anchor, Call, Reduction, StateKind, Type, Value};
use tensorweld_ops::{HeadOrder, Layers, append, attend, causal_conv, delta_rule, l2_norm, linear, silu};

/// Tokens per text and step, and threads. Together they reach every register tile and both ways of unpacking.
const SCHEDULES: [(&[usize], usize); 3] = [(&[1], 2), (&[2, 3, 4, 5, 6, 7, 11, 13], 1), (&[64, 33], 3)];

fn bits(rows: &[f32]) -> Vec<u32> {
    rows.iter().map(|x| x.to_bits()).collect()
}

/// Checks that the CPU is within `tolerance` of the reference, relative to the largest result, and that its bits depend
/// neither on the schedule nor on a batch mate.
#[track_caller]
fn check(what: &str, case: &Case, rounding: Rounding, cache: CacheType, tokens: usize, tolerance: f32) {
    let (text, mate) = (random_text(1, tokens), random_text(2, tokens * 2 / 3));
    let alone = std::slice::from_ref(&text);
    let want = run_texts(&mut case.reference(rounding, cache), alone, &[tokens]).remove(0);
    let largest = want.iter().fold(0.0f32, |largest, x| largest.max(x.abs()));
    assert!(largest > 0.0 && want.iter().all(|x| x.is_finite()), "{what}: the case proves nothing");

    for isa in Isa::available() {
        let got = run_texts(&mut case.cpu(rounding, cache, isa, 2), alone, &[tokens]).remove(0);
        assert_eq!(got.len(), want.len(), "{what} on {isa}");
        for (at, (got, want)) in got.iter().zip(&want).enumerate() {
            assert!((got - want).abs() <= tolerance * largest, "{what} on {isa}: element {at} is {got}, not {want}");
        }
        for (chunks, threads) in SCHEDULES {
            let mut cpu = case.cpu(rounding, cache, isa, threads);
            // The second run also finds the first one's state in its slot and pages.
            let packed = run_texts(&mut cpu, &[mate.clone(), text.clone()], chunks).remove(1);
            assert!(bits(&packed) == bits(&got), "{what} on {isa}: bits differ beside a mate, in steps of {chunks:?}");
            let chunked = run_texts(&mut cpu, alone, chunks).remove(0);
            assert!(bits(&chunked) == bits(&got), "{what} on {isa}: bits differ in steps of {chunks:?}");
        }
    }
}

#[test]
fn products_match_in_every_format() {
    for format in Format::ALL {
        // Neither a whole number of tiles nor of chunks.
        let (outputs, inputs) = (83, if format.is_float() { 301 } else { 384 });
        for (name, rounding) in [("w", Rounding::Int8), (ROTATED, Rounding::Int8), ("w", Rounding::None)] {
            let tensors = Tensors::new(1).rows("x", inputs).random(name, &[outputs, inputs], format);
            let case = tensors.build(|s| s.linear(name, rows(s, "x"), outputs));
            check(&format!("{name} in {format}, {rounding:?}"), &case, rounding, CacheType::F32, 53, 2e-6);
        }
    }
}

#[test]
fn the_largest_codes_and_activations_do_not_saturate() {
    let table: Vec<f32> = (0..VOCABULARY * 128).map(|at| if at / 128 % 2 == 0 { 1.0 } else { -1.0 }).collect();
    for format in Format::ALL.into_iter().filter(|format| !format.is_float()) {
        let scale_at = if format == Format::PTQ1_0 { 26 } else { 0 };
        let row = |codes: u8| {
            let mut block = vec![codes; format.block_bytes()];
            block[scale_at..scale_at + 2].copy_from_slice(&half::f16::ONE.to_le_bytes());
            block.repeat(128 / format.block_weights())
        };
        let case = Tensors::new(1)
            .raw("x", &[VOCABULARY, 128], Format::F32, bytemuck::cast_slice(&table))
            .raw(ROTATED, &[32, 128], format, &[0x00, 0x7F, 0x80, 0xFF].map(row).concat().repeat(8))
            .build(|s| s.linear(ROTATED, rows(s, "x"), 32));
        check(&format.to_string(), &case, Rounding::Int8, CacheType::F32, 9, 1e-6);
    }
}

#[test]
fn epilogues_combine_products_of_mixed_formats_over_several_blocks_of_rows() {
    let tensors = Tensors::new(2).rows("x", 128).rows("residual", 70).random("gain", &[70], Format::F32);
    let case = tensors.random("gate", &[70, 128], Format::PQ2_0).random("up", &[70, 128], Format::BF16).build(|s| {
        let (x, residual) = (rows(s, "x"), rows(s, "residual"));
        residual + silu(s.linear("gate", x, 70)) * s.linear("up", x, 70) * s.weight("gain") / 3.0
    });
    check("gated unit", &case, Rounding::Int8, CacheType::F32, 300, 2e-6);
}

#[test]
fn a_row_is_rotated_and_quantised_strip_by_strip() {
    let tensors = Tensors::new(3).rows("x", 3072).random("signs", &[3072], Format::F32);
    let case = tensors
        .random("w", &[16, 3072], Format::Q2_0)
        .build(|s| linear((rows(s, "x") * s.weight("signs")).hadamard(1024), s.weight("w")));
    let compiled = case.compiled(Rounding::Int8, CacheType::F32, Isa::Portable, 1);
    assert!(compiled.kernels().any(|kernel| kernel.contains("strips per row 3")));
    // A rounding difference in the transform can move a value to the next code.
    check("strips", &case, Rounding::Int8, CacheType::F32, 5, 2e-3);
    check("strips", &case, Rounding::None, CacheType::F32, 5, 4e-6);
}

#[test]
fn hadamard_matches_at_every_block_size() {
    for block in (0..=11).map(|power| 1 << power) {
        let case = Tensors::new(4).rows("x", 3 * block).build(|s| rows(s, "x").hadamard(block));
        check(&format!("block {block}"), &case, Rounding::None, CacheType::F32, 3, 1e-6);
    }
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
        for isa in Isa::available() {
            let mut cpu = case.cpu(Rounding::None, CacheType::F32, isa, 1);
            for (&x, &y) in sweep.iter().zip(&run_texts(&mut cpu, std::slice::from_ref(&every_row), &[VOCABULARY])[0]) {
                assert!((f64::from(y) / exact(x.into()) - 1.0).abs() < 6e-7, "{name}({x}) is {y} on {isa}");
            }
        }
    }
}

/// Applies one random primitive, or a few, to values in `pool`, all of which have 120 elements.
fn random_op<'g>(random: &mut fastrand::Rng, pool: &[Value<'g>]) -> Value<'g> {
    const SHAPES: [&[usize]; 6] = [&[120], &[3, 40], &[60, 2], &[2, 3, 20], &[5, 4, 6], &[30, 1, 4]];
    let [x, y] = [(); 2].map(|()| pool[random.usize(..pool.len())]);
    let (shape, last) = (x.shape(), x.shape().last());
    let axis = random.usize(..shape.rank());
    match random.u8(..10) {
        0 => x.reshape(SHAPES[random.usize(..SHAPES.len())]),
        1 if shape.rank() > 1 => x.transpose(),
        2 => x - x.reduce(Reduction::Max, axis),
        3 => (x.reduce(Reduction::Sum, axis) / shape.axes()[axis] as f32).sin() + x,
        4 if last > 1 => {
            let cut = random.usize(1..last);
            x.slice(cut..last).concat(-x.slice(0..cut))
        }
        5 if last.is_multiple_of(2) => x.pair_swap(),
        6 if last.is_multiple_of(4) => x.hadamard(4),
        7 => x.cos() + y.reshape(shape.axes()),
        8 => x / (y.reshape(shape.axes()).slice(0..1).softplus() + 1.0),
        _ => x * (x * x + 1.0).rsqrt(),
    }
}

#[test]
fn random_row_programs_and_epilogues_match() {
    for seed in 0..60 {
        let tensors = Tensors::new(seed).rows("x", 120).random("w", &[120, 120], Format::F16);
        let case = tensors.random("shared", &[120], Format::F32).build(|s| {
            let (mut random, mut pool) = (fastrand::Rng::with_seed(seed), vec![rows(s, "x"), s.weight("shared")]);
            for _ in 0..24 {
                let value = random_op(&mut random, &pool[pool.len().saturating_sub(4)..]);
                pool.push(if random.u8(..5) > 0 {
                    value
                } else {
                    linear(value.flatten() + pool[0], s.weight("w")) / 8.0
                });
            }
            pool.iter().rev().take(6).fold(pool[0], |all, value| all.concat(value.flatten()))
        });
        check(&format!("seed {seed}"), &case, Rounding::None, CacheType::F32, 4, 1e-4);
    }
}

#[test]
fn attention_matches_across_pages() {
    // Heads, key heads, key width and value width.
    for [heads, kv_heads, key, value] in [[6, 2, 64, 64], [2, 2, 20, 72], [5, 1, 32, 128]] {
        let case =
            Tensors::new(5).rows("q", heads * key).rows("k", kv_heads * key).rows("v", kv_heads * value).build(|s| {
                let history =
                    append(s, rows(s, "k").reshape(&[kv_heads, key]), rows(s, "v").reshape(&[kv_heads, value]));
                attend(rows(s, "q").reshape(&[heads, key]) * 12.0, history)
            });
        for cache in [CacheType::F16, CacheType::F32] {
            check(&format!("{heads} heads of {key}, {cache:?}"), &case, Rounding::None, cache, 135, 1e-5);
        }
    }
}

#[test]
fn values_beyond_half_precision_saturate_in_the_cache() {
    let case = Tensors::new(6).rows("x", 16).build(|s| {
        let x = rows(s, "x").reshape(&[1, 16]);
        attend(x, append(s, x, x * 1e6))
    });
    check("huge values", &case, Rounding::None, CacheType::F16, 9, 1e-5);
}

#[test]
fn the_convolution_matches() {
    for [channels, taps] in [[1100, 4], [7, 2], [48, 6]] {
        let tensors = Tensors::new(7).rows("x", channels).random("taps", &[channels, taps], Format::F32);
        let case = tensors.build(|s| causal_conv(rows(s, "x"), s.weight("taps")));
        check(&format!("{channels} channels"), &case, Rounding::None, CacheType::F32, 21, 1e-6);
    }
}

#[test]
fn the_delta_rule_matches_with_and_without_its_kernel() {
    for (order, key, value) in [(HeadOrder::Tiled, 32, 48), (HeadOrder::Grouped, 12, 16), (HeadOrder::Tiled, 6, 10)] {
        let tensors = Tensors::new(8).rows("q", 2 * key).rows("k", 2 * key).rows("v", 6 * value);
        let case = tensors.rows("decay", 6).rows("beta", 6).build(|s| {
            let [q, k] = ["q", "k"].map(|name| l2_norm(rows(s, name).reshape(&[2, key]), 1e-6));
            let [decay, beta] = ["decay", "beta"].map(|name| (rows(s, name) + 1.5).sigmoid());
            delta_rule(s, [q, k, rows(s, "v").reshape(&[6, value])], decay, beta, order)
        });
        let compiled = case.compiled(Rounding::None, CacheType::F32, Isa::Portable, 1);
        assert_eq!(compiled.kernels().any(|kernel| kernel.contains("reference")), value == 10);
        check(&format!("{order:?}, {key} by {value}"), &case, Rounding::None, CacheType::F32, 37, 2e-6);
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
        let (xs, total) = (call.floats(0), call.state.value());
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
    let mut cpu = case.cpu(Rounding::None, CacheType::F32, Isa::best(None), 2);
    let sums = run_texts(&mut cpu, &[random_text(0, 2), random_text(1, 3)], &[2]);
    assert_eq!(sums, [[[1.0; 5], [2.0; 5]].concat(), [[1.0; 5], [2.0; 5], [3.0; 5]].concat()]);
}
