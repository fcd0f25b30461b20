//! Times the CPU kernels at the shapes of Bonsai 2 27B and GLM-5.2, as whole forward passes on two threads.
//!
//! One row reports bytes of weights or state a second; more rows report multiply-accumulates or elements. Set
//! `TENSORWELD_INSTRUCTION_SET` to time another instruction set than the best.

use std::time::Duration;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use tensorweld_codegen::sampling::{Noise, SamplingParams};
use tensorweld_codegen::{Executor, KvCacheType, Rounding};
use tensorweld_cpu::testing::{OnCpu, instruction_sets};
use tensorweld_formats::Format;
use tensorweld_graph::Extent;
use tensorweld_graph::{Batch, Input, PAGE_TOKENS};
use tensorweld_ops::{Attend, append_keys, append_latents, choose_keys};
use tensorweld_ops::{HeadOrder, Layers, append, attend, causal_conv, l2_norm, rms_norm, scan, silu};
use tensorweld_reference::Sampler;
use tensorweld_reference::testing::{Case, ROTATED, Tensors, random_tokens, rows, suite};

const THREADS: usize = 2;
const HIDDEN_SIZE: usize = 5120;
const INTERMEDIATE_SIZE: usize = 17408;
/// More weights than any cache holds, so that one row reads them from memory.
const STREAMED_BYTES: usize = 400 << 20;

/// Times batches of each number of rows, at this depth in the sequence.
fn time(criterion: &mut Criterion, name: &str, depth: usize, batches: &[(usize, Throughput)], case: impl Fn() -> Case) {
    let isa = instruction_sets().pop().expect("every CPU has one");
    let pages: Vec<u32> = (0..(depth + 512).div_ceil(PAGE_TOKENS) as u32).collect();
    let batch_at = |position: usize, count: usize| {
        let mut batch = Batch::default();
        batch.push(0, position, &random_tokens(1, count), &pages, 0);
        batch
    };
    let mut group = criterion.benchmark_group(name);
    let mut loaded = None;
    for (count, throughput) in batches {
        group.throughput(throughput.clone()).bench_function(format!("{count} rows"), |bencher| {
            let cpu = loaded.get_or_insert_with(|| {
                let mut cpu = case().cpu(Rounding::Int8, KvCacheType::F16, isa, THREADS);
                cpu.reserve(1, pages.len()).unwrap();
                for position in (0..depth).step_by(512) {
                    cpu.run(&batch_at(position, 512)).unwrap();
                }
                cpu
            });
            let batch = batch_at(depth, *count);
            bencher.iter(|| cpu.run(&batch).unwrap());
        });
    }
}

fn matmuls(criterion: &mut Criterion) {
    for format in suite::formats().filter(|&format| format != Format::Q2_0Legacy) {
        matmul(criterion, &format!("matmul/{format}"), "w", format);
        if format.coarse_group() > 32 {
            matmul(criterion, &format!("matmul/{format}, own groups"), ROTATED, format);
        }
    }
}

fn matmul(criterion: &mut Criterion, title: &str, weight: &str, format: Format) {
    let outputs = STREAMED_BYTES / format.row_bytes(HIDDEN_SIZE);
    let case = |outputs: usize| {
        let tensors = Tensors::new(1).rows("x", HIDDEN_SIZE).random(weight, &[outputs, HIDDEN_SIZE], format);
        tensors.build(|s| s.linear(weight, rows(s, "x"), outputs))
    };
    let bytes = Throughput::BytesDecimal((outputs * format.row_bytes(HIDDEN_SIZE)) as u64);
    let macs = |rows: usize, outputs: usize| (rows, Throughput::Elements((rows * outputs * HIDDEN_SIZE) as u64));
    time(criterion, title, 0, &[(1, bytes), macs(4, outputs), macs(8, outputs), macs(16, outputs)], || case(outputs));
    time(criterion, title, 0, &[macs(128, INTERMEDIATE_SIZE), macs(512, INTERMEDIATE_SIZE)], || {
        case(INTERMEDIATE_SIZE)
    });
}

fn attention(criterion: &mut Criterion) {
    const DEPTH: usize = 4096;
    let cached = Throughput::BytesDecimal(DEPTH as u64 * 4 * 512 * 2);
    let macs = Throughput::Elements(128 * DEPTH as u64 * 24 * 512);
    time(criterion, "attention", DEPTH, &[(1, cached), (128, macs)], || {
        Tensors::new(1).rows("q", 24 * 256).rows("kv", 4 * 256).build(|s| {
            let kv = rows(s, "kv").reshape(&[4, 256]);
            attend(rows(s, "q").reshape(&[24, 256]), append(s, kv, kv))
        })
    });
}

/// Attention cannot run without its indexer, so its own time is the difference between the two.
fn sparse_attention(criterion: &mut Criterion) {
    let batches = [1, 64].map(|rows| (rows, Throughput::Elements(rows as u64)));
    for (name, attends) in [("indexer", false), ("indexer and attention", true)] {
        for depth in [2048, 16384] {
            time(criterion, &format!("{name} at depth {depth}"), depth, &batches, || {
                let tensors = Tensors::new(1).rows("u", 32 * 128).rows("g", 32).rows("k", 128);
                tensors.rows("q", 64 * 576).rows("c", 576).build(|s| {
                    // A key that depends on its position, so that the choice is spread over the whole cache.
                    let keys = append_keys(
                        s.child("indexer"),
                        Extent::Whole,
                        (rows(s, "k") * s.input(Input::Coordinates).sum()).sin(),
                    );
                    let chosen = choose_keys(rows(s, "u").reshape(&[32, 128]), rows(s, "g"), keys, 2048);
                    if !attends {
                        return rows(s, "k").gather(chosen);
                    }
                    let queries = rows(s, "q").reshape(&[64, 576]);
                    let history = append_latents(s, Extent::Whole, rows(s, "c"));
                    Attend { value_width: Some(512), ..Attend::for_width(256) }.over(queries, history, Some(chosen))
                })
            });
        }
    }
}

fn delta_net(criterion: &mut Criterion) {
    let memory = 48 * 128 * 128;
    let batches = [(1, Throughput::BytesDecimal(8 * memory)), (128, Throughput::Elements(128 * 4 * memory))];
    time(criterion, "convolution and delta rule", 512, &batches, || {
        Tensors::new(1).rows("x", 10240).rows("gates", 48).random("taps", &[10240, 4], Format::F32).build(|s| {
            let [q, k, v] = silu(causal_conv(rows(s, "x"), s.weight("taps"))).split([2048, 2048, 6144]);
            let [q, k] = [q, k].map(|x| l2_norm(x.reshape(&[16, 128]), 1e-6));
            let gates = rows(s, "gates").sigmoid();
            scan(s, [q, k, v.reshape(&[48, 128])], gates, Some(gates), HeadOrder::Tiled)
        })
    });
}

fn row_programs(criterion: &mut Criterion) {
    let batches = [1, 128].map(|rows| (rows, Throughput::Elements((rows * HIDDEN_SIZE) as u64)));
    time(criterion, "norm, rotate and quantise", 0, &batches, || {
        let tensors = Tensors::new(1).rows("x", HIDDEN_SIZE).random("gain", &[HIDDEN_SIZE], Format::F32);
        tensors.random("w", &[64, HIDDEN_SIZE], Format::PQ2_0).build(|s| {
            let x = rms_norm(rows(s, "x"), s.weight("gain"), 1e-6) * s.weight("gain");
            s.linear("w", x.hadamard(1024), 64)
        })
    });
}

/// Even logits are the hardest: no block can be passed over.
fn sampling(criterion: &mut Criterion) {
    let mut random = fastrand::Rng::with_seed(0);
    let mut sampler = Sampler::default();
    let plain = SamplingParams::GREEDY;
    let plain = SamplingParams { temperature: 1.0, ..plain };
    let mut group = criterion.benchmark_group("sampling");
    for spread in [1.0, 3.0] {
        let normal = |_| spread * ((0..12).map(|_| random.f32()).sum::<f32>() - 6.0);
        let logits = Vec::from_iter((0..248_320).map(normal));
        for (name, draw) in [
            ("greedy", SamplingParams::GREEDY),
            ("no filter", plain),
            ("min-p 0.05", SamplingParams { min_p: 0.05, ..plain }),
            ("top-p 0.9", SamplingParams { top_p: 0.9, ..plain }),
            ("top-k 20 and top-p 0.95", SamplingParams { top_k: 20, top_p: 0.95, ..plain }),
        ] {
            group.bench_function(format!("{name}, spread {spread}"), |bencher| {
                bencher
                    .iter(|| sampler.sample(&logits, &SamplingParams { noise: Noise::new(random.u64(..), 0), ..draw }));
            });
        }
    }
}

criterion_group! {
    name = kernels;
    config = Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(500)).measurement_time(Duration::from_secs(2));
    targets = matmuls, attention, sparse_attention, delta_net, row_programs, sampling
}
criterion_main!(kernels);
