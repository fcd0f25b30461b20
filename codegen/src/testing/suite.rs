//! The cases that every backend's kernels must pass, in groups. Sizes are awkward on purpose.

use tensorweld_formats::Format;
use tensorweld_graph::{Reduction, Value};
use tensorweld_ops::{AttendLatents, Route, append_keys, append_latents, attend_latents, choose_keys, gated_experts};
use tensorweld_ops::{
    HeadOrder, Layers, append, attend, attend_from, causal_conv, delta_rule, l2_norm, linear, rms_norm, silu, softmax,
};

use super::{Check, ROTATED, Tensors, VOCABULARY, rows, set_scales};
use crate::{CacheType, Rounding};

/// Every group.
pub fn all() -> impl Iterator<Item = Check> {
    let groups = [
        lookups,
        products,
        extremes,
        epilogues,
        rotations,
        attention,
        convolutions,
        scans,
        routers,
        stacks,
        sparse_attention,
    ];
    groups.into_iter().flat_map(|group| group()).chain(random_programs(0..12))
}

fn awkward_width(format: Format) -> usize {
    if format.is_float() { 301 } else { 3 * format.block_weights().max(128) }
}

/// An embedding table in each format.
pub fn lookups() -> Vec<Check> {
    let check = |format: Format| {
        let width = awkward_width(format);
        let case = Tensors::new(1).random("table", &[VOCABULARY, width], format).build(|s| rows(s, "table"));
        Check::new(format!("lookup in {format}"), case, 53, 0.0)
    };
    Format::ALL.map(check).into()
}

/// A product in each format, with each kind of activations. It is neither a whole number of tiles nor of chunks.
pub fn products() -> Vec<Check> {
    let kinds = [("w", Rounding::Int8), (ROTATED, Rounding::Int8), ("w", Rounding::None)];
    let of_format = |format: Format| {
        let (outputs, inputs) = (83, awkward_width(format));
        // A rotation changes a product only by allowing larger groups.
        let differs = move |&(name, rounding): &(&str, Rounding)| {
            rounding == Rounding::None || !format.is_float() && (name != ROTATED || format.coarse_group() > 32)
        };
        kinds.into_iter().filter(differs).map(move |(name, rounding)| {
            let tensors = Tensors::new(1).rows_off_ties("x", inputs).random(name, &[outputs, inputs], format);
            let case = tensors.build(|s| s.linear(name, rows(s, "x"), outputs));
            Check { rounding, ..Check::new(format!("{name} in {format}, {rounding:?}"), case, 53, 2e-6) }
        })
    };
    Format::ALL.into_iter().flat_map(of_format).collect()
}

/// The largest codes against the largest activations, which must not saturate.
pub fn extremes() -> Vec<Check> {
    let check = |format: Format| {
        let width = format.block_weights().max(128);
        let table: Vec<f32> =
            (0..VOCABULARY * width).map(|at| if (at / width).is_multiple_of(2) { 1.0 } else { -1.0 }).collect();
        let row = |codes: u8| {
            let mut block = vec![codes; format.block_bytes()];
            set_scales(format, &mut block, || 1.0);
            block.repeat(width / format.block_weights())
        };
        let case = Tensors::new(1)
            .raw("x", &[VOCABULARY, width], Format::F32, bytemuck::cast_slice(&table))
            .raw(ROTATED, &[32, width], format, &[0x00, 0x7F, 0x80, 0xFF].map(row).concat().repeat(8))
            .build(|s| s.linear(ROTATED, rows(s, "x"), 32));
        Check { rounding: Rounding::Int8, ..Check::new(format!("extremes of {format}"), case, 9, 1e-6) }
    };
    Format::ALL.into_iter().filter(|format| !format.is_float()).map(check).collect()
}

/// Products of mixed formats under one epilogue, over several blocks of rows, and rows long enough to be split.
pub fn epilogues() -> Vec<Check> {
    let check = |(inputs, outputs, gate, up, tokens): (usize, usize, Format, Format, usize)| {
        let tensors = Tensors::new(2).rows_off_ties("x", inputs).rows("residual", outputs);
        let tensors = tensors.random("gate", &[outputs, inputs], gate).random("up", &[outputs, inputs], up);
        let case = tensors.random("gain", &[outputs], Format::F32).build(|s| {
            let (x, residual) = (rows(s, "x"), rows(s, "residual"));
            residual + silu(s.linear("gate", x, outputs)) * s.linear("up", x, outputs) * s.weight("gain") / 3.0
        });
        let name = format!("gated {gate} and {up}, {outputs} by {inputs}");
        Check { rounding: Rounding::Int8, ..Check::new(name, case, tokens, 2e-6) }
    };
    let shapes = [
        (128, 70, Format::PQ2_0, Format::BF16, 300),
        (67 * 128, 20, Format::PTQ1_0, Format::F16, 19),
        (1120, 270, Format::Q4_0, Format::Q8_0, 19),
    ];
    shapes.map(check).into()
}

/// The Hadamard transform at every block size, and then between a norm and a product.
pub fn rotations() -> Vec<Check> {
    let alone = (0..=12).map(|power| 1 << power).map(|block| {
        let case = Tensors::new(4).rows("x", 3 * block).build(|s| rows(s, "x").hadamard(block));
        Check::new(format!("Hadamard of {block}"), case, 3, 1e-6)
    });
    // A rounding difference in the transform can move a value to the next code.
    let fused = [(Rounding::Int8, 2e-3), (Rounding::None, 4e-6)].map(|(rounding, tolerance)| {
        let tensors = Tensors::new(3).rows("x", 9216).random("gain", &[9216], Format::F32);
        let case = tensors.random("w", &[16, 9216], Format::Q2_0).build(|s| {
            linear(rms_norm(rows(s, "x").hadamard(512), s.weight("gain"), 1e-6).hadamard(1024), s.weight("w"))
        });
        Check { rounding, ..Check::new(format!("norm and rotation, {rounding:?}"), case, 5, tolerance) }
    });
    alone.chain(fused).collect()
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

/// Random row programs and epilogues.
pub fn random_programs(seeds: std::ops::Range<u64>) -> Vec<Check> {
    let check = |seed: u64| {
        let tensors = Tensors::new(seed).rows("x", 120).random("w", &[120, 120], Format::F16);
        let case = tensors.random("shared", &[120], Format::F32).build(|s| {
            let (mut random, mut pool) = (fastrand::Rng::with_seed(seed), vec![rows(s, "x"), s.weight("shared")]);
            for _ in 0..24 {
                let value = random_op(&mut random, &pool[pool.len().saturating_sub(4)..]);
                let product = || linear(value.flatten() + pool[0], s.weight("w")) / 8.0;
                pool.push(if random.u8(..5) > 0 { value } else { product() });
            }
            pool.iter().rev().take(6).fold(pool[0], |all, value| all.concat(value.flatten()))
        });
        Check::new(format!("random program {seed}"), case, 4, 1e-4)
    };
    seeds.map(check).collect()
}

/// Attention across pages, and with values beyond half precision, which saturate in the cache.
pub fn attention() -> Vec<Check> {
    let mut checks = Vec::new();
    for [heads, kv_heads, key, value] in
        [[6, 2, 64, 64], [2, 2, 20, 72], [5, 1, 32, 128], [6, 1, 256, 256], [3, 3, 6, 7]]
    {
        let coded = match key {
            20 | 256 => Some(CacheType::Int4),
            64 | 6 => Some(CacheType::Int8),
            _ => None,
        };
        for cache in [CacheType::F16, CacheType::F32].into_iter().chain(coded) {
            let tensors = Tensors::new(5).rows("q", heads * key).rows("k", kv_heads * key).rows("v", kv_heads * value);
            let case = tensors.build(|s| {
                let (keys, values) = (rows(s, "k").reshape(&[kv_heads, key]), rows(s, "v").reshape(&[kv_heads, value]));
                attend_from(rows(s, "q").reshape(&[heads, key]) * 12.0, append(s, keys, values), key == 32)
            });
            checks.push(Check { cache, ..Check::new(format!("{heads} heads of {key}, {cache:?}"), case, 135, 1e-5) });
        }
    }
    let case = Tensors::new(6).rows("x", 16).build(|s| {
        let x = rows(s, "x").reshape(&[1, 16]);
        attend(x, append(s, x, x * 1e6))
    });
    checks.push(Check { cache: CacheType::F16, ..Check::new("huge values in the cache".to_owned(), case, 9, 1e-5) });
    checks
}

/// Routers whose scores have many ties. The second has more experts than a cube has units.
pub fn routers() -> Vec<Check> {
    let check = |[experts, k]: [usize; 2]| {
        let tensors = Tensors::new(10).whole_rows("scores", experts).rows("payload", experts);
        let case = tensors.build(|s| {
            let route = Route::top(softmax(rows(s, "scores")), None, k).normalised();
            rows(s, "payload").gather(route.chosen).concat(route.weights)
        });
        Check::new(format!("top {k} of {experts}"), case, 70, 1e-6)
    };
    [[11, 3], [300, 8], [5, 5]].map(check).into()
}

/// Products with a matrix for each head, and with routed experts.
pub fn stacks() -> Vec<Check> {
    let per_head = [(Format::Q8_0, 192), (Format::F16, 50)].map(|(format, inputs)| {
        let tensors = Tensors::new(11).rows_off_ties("x", 3 * inputs).rows("residual", 3 * 70);
        let case = tensors.random("w", &[3, 70, inputs], format).build(|s| {
            let residual = rows(s, "residual").reshape(&[3, 70]);
            linear(rows(s, "x").reshape(&[3, inputs]), s.weight("w")) * 0.5 + residual
        });
        Check { rounding: Rounding::Int8, ..Check::new(format!("{format} for each head"), case, 70, 2e-6) }
    });
    // The bias sends every token to one expert, and none to another.
    let bias = [0.0, 9.0, 0.0, 0.0, -9.0, 0.0, 0.0];
    let routed =
        [(Format::Q4_0, Format::PQ2_0, 3e-3), (Format::F16, Format::BF16, 2e-6)].map(|(up, down, tolerance)| {
            let tensors = Tensors::new(12).rows_off_ties("x", 160).rows("scores", 7);
            let tensors = ["gate", "up"]
                .iter()
                .fold(tensors, |all, name| all.random(&format!("ffn_{name}_exps"), &[7, 128, 160], up));
            let case = tensors.random("ffn_down_exps", &[7, 160, 128], down).build(|s| {
                gated_experts(s, rows(s, "x"), Route::top(rows(s, "scores"), Some(s.constant(&bias)), 3), 128)
            });
            Check { rounding: Rounding::Int8, ..Check::new(format!("experts in {up} and {down}"), case, 90, tolerance) }
        });
    per_head.into_iter().chain(routed).collect()
}

/// Latent attention over the indexer's choice, and over everything. The indexer's scores are whole numbers, so they are
/// exact in any order, and many tie.
pub fn sparse_attention() -> Vec<Check> {
    let check = |([heads, width, value_width], k, tokens, cache): ([usize; 3], Option<usize>, usize, CacheType)| {
        let tensors = Tensors::new(13).rows("q", heads * width).rows("latent", width);
        // Matrix units take only the second width.
        let key = if heads == 4 { 20 } else { 32 };
        let case = tensors.whole_rows("probe", 9 * key).whole_rows("weights", 9).whole_rows("key", key).build(|s| {
            let (probes, weights) = (rows(s, "probe").reshape(&[9, key]), rows(s, "weights"));
            let chosen = k.map(|k| choose_keys(probes, weights, append_keys(s, rows(s, "key")), k));
            let (queries, history) = (rows(s, "q").reshape(&[heads, width]), append_latents(s, rows(s, "latent")));
            attend_latents(
                queries,
                history,
                chosen,
                AttendLatents { scale: 0.7, value_width, skips_first: k.is_none() },
            )
        });
        Check { cache, ..Check::new(format!("{heads} heads on latents of {width}, top {k:?}"), case, tokens, 1e-5) }
    };
    let shapes = [
        ([4, 160, 128], Some(16), 140, CacheType::F16),
        ([3, 22, 9], Some(150), 290, CacheType::F32),
        ([11, 48, 32], Some(70), 200, CacheType::F16),
        ([66, 72, 64], None, 135, CacheType::F16),
        ([4, 160, 128], None, 135, CacheType::Int4),
    ];
    shapes.map(check).into()
}

/// The causal convolution.
pub fn convolutions() -> Vec<Check> {
    let check = |[channels, taps]: [usize; 2]| {
        let tensors = Tensors::new(7).rows("x", channels).random("taps", &[channels, taps], Format::F32);
        let case = tensors.build(|s| causal_conv(rows(s, "x"), s.weight("taps")));
        Check::new(format!("convolution of {channels} channels"), case, 21, 1e-6)
    };
    [[1100, 4], [7, 2], [48, 6]].map(check).into()
}

/// The delta rule.
pub fn scans() -> Vec<Check> {
    let check = |(order, key, value): (HeadOrder, usize, usize)| {
        let tensors = Tensors::new(8).rows("q", 2 * key).rows("k", 2 * key).rows("v", 6 * value);
        let case = tensors.rows("decay", 6).rows("beta", 6).build(|s| {
            let [q, k] = ["q", "k"].map(|name| l2_norm(rows(s, name).reshape(&[2, key]), 1e-6));
            let [decay, beta] = ["decay", "beta"].map(|name| (rows(s, name) + 1.5).sigmoid());
            delta_rule(s, [q, k, rows(s, "v").reshape(&[6, value])], decay, beta, order)
        });
        Check::new(format!("delta rule, {order:?}, {key} by {value}"), case, 37, 2e-6)
    };
    [(HeadOrder::Tiled, 128, 48), (HeadOrder::Grouped, 12, 16), (HeadOrder::Tiled, 6, 10)].map(check).into()
}
