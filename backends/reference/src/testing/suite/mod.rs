//! The cases that every backend's kernels must pass, in groups. Sizes are awkward on purpose.

mod lora;
mod stateful;

pub use lora::lora_updates;
pub use stateful::{attention, blocks, convolutions, scans, sparse_attention, whole_batches, windows};
use tensorweld_formats::{Affine, Codebook, Format, Offset, Trellis};
use tensorweld_graph::{Input, Reduction, Value};
use tensorweld_ops::{Layers, Routing, embed, gelu, linear, look_up, rms_norm, silu, softmax, top_k};

use super::{Check, ROTATED, Tensors, VOCABULARY, rows, set_scales};
use tensorweld_codegen::Rounding;

/// Every case of every group.
pub fn all() -> impl Iterator<Item = Check> {
    let groups = [
        lookups,
        matmuls,
        extremes,
        epilogues,
        rotations,
        attention,
        convolutions,
        scans,
        routers,
        stacks,
        sparse_attention,
        windows,
        whole_batches,
        blocks,
        bounds_and_balances,
        lora_updates,
    ];
    groups.into_iter().flat_map(|group| group()).chain(random_programs(0..12))
}

/// Every format but MLX's and EXL3's, and enough of those to have each width of codes, each group, each kind of scales
/// and each way of decoding.
pub fn formats() -> impl Iterator<Item = Format> {
    use Format::{BF16, F16, F32};
    let some = [(1, 32, BF16), (2, 64, F16), (3, 128, F32), (4, 64, BF16), (5, 128, F16), (6, 32, F32), (8, 128, BF16)]
        .map(|(bits, group, floats)| Format::Affine(Affine::new(bits, group, floats).expect("MLX has this format")));
    let with_zero_points =
        [(4, 128, F16, Offset::ZeroPoint), (4, 32, BF16, Offset::Symmetric), (8, 128, F16, Offset::Symmetric)].map(
            |(bits, group, floats, offset)| Affine::new(bits, group, floats)?.with_offset(offset).map(Format::Affine),
        );
    let trellises = [Trellis::new(8, Codebook::ThreeInst), Trellis::new(5, Codebook::Mul1)];
    let others = Format::all().filter(|format| !matches!(format, Format::Affine(_) | Format::Trellis(_)));
    others
        .chain(some)
        .chain(with_zero_points.into_iter().flatten())
        .chain(trellises.into_iter().flatten().map(Format::Trellis))
}

fn awkward_width(format: Format) -> usize {
    if format.is_float() { 301 } else { 3 * format.block_weights().max(128) }
}

/// An embedding table in each format that can be one.
pub fn lookups() -> Vec<Check> {
    let check = |format: Format| {
        let width = awkward_width(format);
        let case = Tensors::new(1).random("table", &[VOCABULARY, width], format).build(|s| rows(s, "table"));
        // Their sums are not exact in single precision, so fusing or regrouping them moves the last bit.
        let tolerance = if matches!(format, Format::Affine(_)) { 3e-7 } else { 0.0 };
        Check::new(format!("lookup in {format}"), case, 53, tolerance)
    };
    let tensors = Tensors::new(1).rows("scores", 9).random("table", &[9, 140], Format::F16);
    let several = tensors.build(|s| embed(top_k(rows(s, "scores"), 3), s.weight("table")));
    let tables = formats().filter(|format| format.band_rows() == 1);
    tables.map(check).chain([Check::new("several ids in a row".to_owned(), several, 53, 0.0)]).collect()
}

/// A matmul in each format, with each kind of activations. It is neither a whole number of tiles nor of chunks.
pub fn matmuls() -> Vec<Check> {
    matmuls_in(formats())
}

/// A matmul in each of these formats, with each kind of activations.
pub fn matmuls_in(formats: impl Iterator<Item = Format>) -> Vec<Check> {
    let kinds = [("w", Rounding::Int8), (ROTATED, Rounding::Int8), ("w", Rounding::None)];
    let of_format = |format: Format| {
        let outputs = 83usize.next_multiple_of(format.band_rows());
        let inputs = awkward_width(format);
        // A rotation changes a matmul only by allowing larger groups.
        let differs = move |&(name, rounding): &(&str, Rounding)| {
            rounding == Rounding::None || format.takes_int8() && (name != ROTATED || format.coarse_group() > 32)
        };
        kinds.into_iter().filter(differs).map(move |(name, rounding)| {
            let tensors = Tensors::new(1).rows_off_ties("x", inputs).random(name, &[outputs, inputs], format);
            let case = tensors.build(|s| s.linear(name, rows(s, "x"), outputs));
            Check { rounding, ..Check::new(format!("{name} in {format}, {rounding:?}"), case, 53, 2e-6) }
        })
    };
    formats.flat_map(of_format).collect()
}

/// The largest codes against the largest activations, which must not saturate.
pub fn extremes() -> Vec<Check> {
    let check = |format: Format| {
        let width = format.block_weights().max(128);
        let table: Vec<f32> =
            (0..VOCABULARY * width).map(|at| if (at / width).is_multiple_of(2) { 1.0 } else { -1.0 }).collect();
        let row = |codes: u8| {
            let mut block = vec![codes; format.block_bytes()];
            set_scales(format, &mut block, &mut || 1.0);
            block.repeat(width / format.block_weights())
        };
        let case = Tensors::new(1)
            .raw("x", &[VOCABULARY, width], Format::F32, bytemuck::cast_slice(&table))
            .raw(ROTATED, &[32, width], format, &[0x00, 0x7F, 0x80, 0xFF].map(row).concat().repeat(8))
            .build(|s| s.linear(ROTATED, rows(s, "x"), 32));
        Check { rounding: Rounding::Int8, ..Check::new(format!("extremes of {format}"), case, 9, 1e-6) }
    };
    formats().filter(|format| format.takes_int8()).map(check).collect()
}

/// Matmuls of mixed formats under one epilogue, over several blocks of rows, and rows long enough to be split.
pub fn epilogues() -> Vec<Check> {
    let check = |(inputs, outputs, gate, up, tokens): (usize, usize, Format, Format, usize)| {
        let tensors = Tensors::new(2).rows_off_ties("x", inputs).rows("residual", outputs);
        let tensors = tensors.random("gate", &[outputs, inputs], gate).random("up", &[outputs, inputs], up);
        let case = tensors.random("gain", &[outputs], Format::F32).build(|s| {
            let x = rows(s, "x");
            let residual = rows(s, "residual");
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

/// The Hadamard transform at every block size, and then between a norm and a matmul.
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

/// Clamps and roots, in an epilogue and in a row program, and Sinkhorn's balancing.
pub fn bounds_and_balances() -> Vec<Check> {
    let case = Tensors::new(14).rows("x", 16).random("w", &[21, 16], Format::F16).build(|s| {
        let x = rows(s, "x");
        let matrix = (x * 3.0).exp().reshape(&[4, 4]).transpose();
        let bounded = gelu(linear(x, s.weight("w")).at_most(1.0).at_least(-0.5));
        let balanced = matrix.sinkhorn(20, 1e-6).concat(matrix.sinkhorn(1, 0.5)).flatten();
        balanced.concat(bounded).concat(x.maximum(x.pair_swap()).softplus().sqrt())
    });
    vec![Check::new("bounds and balances".to_owned(), case, 19, 2e-6)]
}

/// Applies one random primitive, or a few, to values in `pool`, all of which have 120 elements.
fn random_op<'g>(random: &mut fastrand::Rng, pool: &[Value<'g>]) -> Value<'g> {
    const SHAPES: [&[usize]; 6] = [&[120], &[3, 40], &[60, 2], &[2, 3, 20], &[5, 4, 6], &[30, 1, 4]];
    let [x, y] = [(); 2].map(|()| pool[random.usize(..pool.len())]);
    let shape = x.shape();
    let last = x.shape().last();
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
            let mut random = fastrand::Rng::with_seed(seed);
            let mut pool = vec![rows(s, "x"), s.weight("shared")];
            for _ in 0..24 {
                let value = random_op(&mut random, &pool[pool.len().saturating_sub(4)..]);
                let matmul = || linear(value.flatten() + pool[0], s.weight("w")) / 8.0;
                pool.push(if random.u8(..5) > 0 { value } else { matmul() });
            }
            pool.iter().rev().take(6).fold(pool[0], |all, value| all.concat(value.flatten()))
        });
        Check::new(format!("random program {seed}"), case, 4, 1e-4)
    };
    seeds.map(check).collect()
}

/// Routers whose scores have many ties. The second has more experts than a cube has units.
pub fn routers() -> Vec<Check> {
    let check = |[experts, k]: [usize; 2]| {
        let tensors = Tensors::new(10).whole_rows("scores", experts).rows("payload", experts);
        let case = tensors.build(|s| {
            let route = Routing::top(softmax(rows(s, "scores")), None, k).normalised();
            rows(s, "payload").gather(route.chosen).concat(route.weights)
        });
        Check::new(format!("top {k} of {experts}"), case, 70, 1e-6)
    };
    let table: Vec<i32> = (0..VOCABULARY as i32 * 3).map(|at| at * 7 % 11).collect();
    let tensors = Tensors::new(10).rows("scores", 11);
    let by_table = tensors
        .raw("table", &[VOCABULARY, 3], Format::I32, bytemuck::cast_slice(&table))
        .build(|s| Routing::given(rows(s, "scores"), look_up(s.input(Input::Tokens), s.weight("table"))).weights);
    let by_table = Check::new("experts from a table".to_owned(), by_table, 70, 0.0);
    [[11, 3], [300, 8], [5, 5], [1300, 9]].map(check).into_iter().chain([by_table]).collect()
}

/// Matmuls with a matrix for each head, and with routed experts.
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
                let routing = Routing::top(rows(s, "scores"), Some(s.constant(&bias)), 3);
                super::swiglu_experts(s, routing, rows(s, "x"), 128)
            });
            Check { rounding: Rounding::Int8, ..Check::new(format!("experts in {up} and {down}"), case, 90, tolerance) }
        });
    per_head.into_iter().chain(routed).collect()
}
