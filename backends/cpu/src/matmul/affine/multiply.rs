//! The products of unpacked groups with activations.
//!
//! The integer sum under each scale is exact, and is folded into the result in ascending order by [`fold`]. One row
//! multiplies codes as they are unpacked. More rows share a copy in L1, through loops that know no format.

use bytemuck::{Pod, Zeroable, cast_slice};

use super::super::codecs::panels;
use super::super::integer::Activations;
use super::panel::{Line, Panel};
use super::{Codec, GROUP, QUADS, Scale, unrolled};
use crate::shared::carve;
use crate::simd::Simd;
use crate::tile::{self, Ahead, PANELS, TileRow, even_parts, most_tokens, prefetch_ahead, with_shape};

/// The groups that are unpacked at a time: whole blocks in every format, and two thirds of a small L1 cache.
const CHUNK: usize = 8;

/// The scratch memory that any of the products needs.
pub(in super::super) const SCRATCH_WORDS: usize = (CHUNK * size_of::<Unpacked>() + GROUP * size_of::<TileRow>()) / 4;

/// One token's int8 activations for a group: its quads, its scale, and minus the sum of what they stand for.
type Input = [u32; QUADS + 2];

/// The common tile: one group of inputs, for all outputs.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Unpacked {
    quads: [TileRow<u32>; QUADS],
    /// The scale and the offset of each half. The second pair is unused if the halves share one.
    scales: [[TileRow; 2]; 2],
}

/// How a group's sum is taken.
#[derive(Clone, Copy)]
struct Summing {
    halved: bool,
    /// The quads that [`Simd::dot_narrow`] can add up, or 0 for [`Simd::dot_wide`].
    run: usize,
}

impl Summing {
    const fn of<S: Simd, C: Codec>() -> Self {
        let (fitting, quads) = (128 / C::LARGEST as usize, if C::HALVED { QUADS / 2 } else { QUADS });
        let run = match fitting {
            _ if !S::NARROW_IS_QUICKER || fitting == 0 => 0,
            _ if fitting >= quads => quads,
            _ => 1 << fitting.ilog2(),
        };
        Self { halved: C::HALVED, run }
    }

    /// The vectors in a sum: a narrow part needs a total beside it, unless it takes all the quads under a scale.
    const fn vectors(self) -> usize {
        if self.run == 0 || self.run == QUADS >> self.halved as usize { 1 } else { 2 }
    }

    /// The most tokens that are multiplied at once.
    const fn tokens<S: Simd>(self) -> usize {
        match self.run {
            0 if S::NARROW_IS_QUICKER => 4,
            _ => most_tokens::<S>() / self.vectors(),
        }
    }

    /// Adds quad number `quad` to a sum, which is a narrow part and a total, and settles it.
    #[inline(always)]
    fn add<S: Simd>(self, s: S, [part, total]: &mut [S::Ints; 2], quad: usize, codes: S::Ints, bytes: S::Ints) {
        if self.run == 0 {
            *total = s.settle(s.dot_wide(*total, codes, bytes));
        } else if (quad + 1).is_multiple_of(self.run) {
            let run = s.finish_narrow(s.dot_narrow(*part, codes, bytes));
            (*part, *total) = (s.splat_word(0), s.settle(s.add_words(*total, run)));
        } else {
            *part = s.settle(s.dot_narrow(*part, codes, bytes));
        }
    }

    /// Minus the sum of the activations under each scale.
    #[inline(always)]
    fn minus_sums(self, input: &Input) -> [f32; 2] {
        let [scale, whole] = [f32::from_bits(input[QUADS]), f32::from_bits(input[QUADS + 1])];
        if !self.halved {
            return [whole, 0.0];
        }
        // Each byte is raised by 128 and joins one of four halfwords, which a product then adds up in the highest.
        const EVEN_BYTES: u64 = 0x00FF_00FF_00FF_00FF;
        let pairs = |at: usize| {
            let raised = (u64::from(input[at + 1]) << 32 | u64::from(input[at])) ^ 0x8080_8080_8080_8080;
            (raised & EVEN_BYTES) + (raised >> 8 & EVEN_BYTES)
        };
        let raised = ((pairs(0) + pairs(2)).wrapping_mul(0x0001_0001_0001_0001) >> 48) as i32;
        let first = scale * (GROUP as i32 / 2 * 128 - raised) as f32;
        [first, whole - first]
    }
}

/// Adds to `y` the product of the weights and activations under one scale, given the sum of their codes' products.
#[inline(always)]
fn fold<S: Simd>(s: S, y: S::Floats, sum: S::Ints, weights: Scale<S>, input: &Input, minus_sum: f32) -> S::Floats {
    let y = s.mul_add(s.splat(minus_sum), weights[1], y);
    s.mul_add(s.mul(s.convert(sum), weights[0]), s.splat(f32::from_bits(input[QUADS])), y)
}

/// Prefetches one panel's and group's share of the lines further along the tile, in address order.
#[inline(always)]
fn stream<S: Simd, C: Codec>(panel: Panel<'_, S>, group: usize) {
    let share = const { C::BYTES.div_ceil(C::GROUPS * PANELS) };
    let first = (group * PANELS + panel.index) * C::BYTES / (C::GROUPS * PANELS);
    for line in &panel.block[first..][..share] {
        prefetch_ahead(panel.s, line);
    }
}

/// Adds the tile's product with the first row of `x` to `y`.
pub(super) fn one_row<S: Simd, C: Codec>(s: S, tile: &[Line], x: Activations<'_>, y: &mut TileRow) {
    s.enter(
        #[inline(always)]
        move || {
            let (summing, inputs) = (const { Summing::of::<S, C>() }, cast_slice::<u32, Input>(x.words));
            for (at, block) in tile.chunks_exact(C::BYTES).enumerate() {
                for group in 0..C::GROUPS {
                    let input = &inputs[(at * C::GROUPS + group) * x.rows + x.first];
                    let minus_sums = summing.minus_sums(input);
                    for (index, y) in y.iter_mut().enumerate() {
                        let (panel, mut sums) = (Panel { s, block, index }, [[s.splat_word(0); 2]; 2]);
                        stream::<S, C>(panel, group);
                        let scales = C::unpack(
                            panel,
                            group,
                            #[inline(always)]
                            |quad, codes| {
                                let sum = &mut sums[usize::from(C::HALVED && quad >= QUADS / 2)];
                                summing.add(s, sum, quad, codes, s.splat_word(input[quad]));
                            },
                        );
                        let mut result = fold(s, s.load(y), sums[0][1], scales[0], input, minus_sums[0]);
                        if C::HALVED {
                            result = fold(s, result, sums[1][1], scales[1], input, minus_sums[1]);
                        }
                        s.store(result, y);
                    }
                }
            }
        },
    );
}

fn unpack<S: Simd, C: Codec>(s: S, blocks: &[Line], buffer: &mut [Unpacked]) {
    s.enter(
        #[inline(always)]
        move || {
            let blocks = blocks.chunks_exact(C::BYTES);
            for (block, buffer) in blocks.zip(buffer.chunks_exact_mut(C::GROUPS)) {
                for (group, Unpacked { quads, scales }) in buffer.iter_mut().enumerate() {
                    for index in 0..PANELS {
                        let panel = Panel { s, block, index };
                        let halves = C::unpack(
                            panel,
                            group,
                            #[inline(always)]
                            |quad, codes| s.store_words(codes, &mut quads[quad][index]),
                        );
                        for half in 0..=usize::from(C::HALVED) {
                            s.store(halves[half][0], &mut scales[half][0][index]);
                            s.store(halves[half][1], &mut scales[half][1][index]);
                        }
                    }
                }
            }
        },
    );
}

/// A format, as the loops over [`Unpacked`] groups see it.
pub(super) struct Unpacker<S> {
    s: S,
    unpack: fn(S, &[Line], &mut [Unpacked]),
    summing: Summing,
    /// The lines that unpack to [`CHUNK`] groups.
    chunk_lines: usize,
}

impl<S: Simd> Unpacker<S> {
    pub fn of<C: Codec>(s: S) -> Self {
        let (summing, chunk_lines) = const { (Summing::of::<S, C>(), C::FORMAT.row_bytes(CHUNK * GROUP)) };
        Self { s, unpack: unpack::<S, C>, summing, chunk_lines }
    }

    fn unpack<'a>(&self, lines: &[Line], buffer: &'a mut [Unpacked]) -> &'a [Unpacked] {
        (self.unpack)(self.s, lines, buffer);
        &buffer[..lines.len() * CHUNK / self.chunk_lines]
    }

    /// Adds the tile's product with each row of `x` to that row of `y`.
    #[inline(never)]
    pub fn multiply(&self, tile: &[Line], x: Activations<'_>, y: &mut [TileRow], mut scratch: &mut [f32]) {
        let multiply = match (self.summing.halved, self.summing.run) {
            (false, 8) if const { S::NARROW_IS_QUICKER } => multiply_chunk::<S, false, 8>,
            (false, 4) if const { S::NARROW_IS_QUICKER } => multiply_chunk::<S, false, 4>,
            (false, 1..) if const { S::NARROW_IS_QUICKER } => multiply_chunk::<S, false, 1>,
            (true, 4) if const { S::NARROW_IS_QUICKER } => multiply_chunk::<S, true, 4>,
            (true, 2) if const { S::NARROW_IS_QUICKER } => multiply_chunk::<S, true, 2>,
            (true, 1..) if const { S::NARROW_IS_QUICKER } => multiply_chunk::<S, true, 1>,
            (false, _) => multiply_chunk::<S, false, 0>,
            (true, _) => multiply_chunk::<S, true, 0>,
        };
        let (buffer, passes) = (carve(&mut scratch, CHUNK), y.len().div_ceil(self.summing.tokens::<S>()));
        for (chunk, lines) in tile.chunks(self.chunk_lines).enumerate() {
            let (unpacked, inputs) =
                (self.unpack(lines, buffer), &cast_slice(x.words)[chunk * CHUNK * x.rows + x.first..]);
            for (rows, ahead) in even_parts(y.len(), passes).zip(Ahead::shares(lines, passes, CHUNK * PANELS)) {
                multiply(self.s, unpacked, &inputs[rows.start..], x.rows, &mut y[rows], ahead);
            }
        }
    }

    /// The same with float activations, whose rows are `stride` apart: each group is decoded into L1 first.
    #[inline(never)]
    pub fn multiply_floats(
        &self,
        tile: &[Line],
        (x, stride): (&[f32], usize),
        y: &mut [TileRow],
        mut scratch: &mut [f32],
    ) {
        let (buffer, floats) = (carve(&mut scratch, CHUNK), carve(&mut scratch, GROUP));
        for (chunk, lines) in tile.chunks(self.chunk_lines).enumerate() {
            for (group, unpacked) in self.unpack(lines, buffer).iter().enumerate() {
                decode(self.s, unpacked, self.summing.halved, floats);
                tile::multiply::<S, f32>(self.s, floats, &x[(chunk * CHUNK + group) * GROUP..], stride, y);
            }
        }
    }
}

/// Each group's inputs are `stride` after the last's.
fn multiply_chunk<S: Simd, const HALVED: bool, const RUN: usize>(
    s: S,
    chunk: &[Unpacked],
    inputs: &[Input],
    stride: usize,
    y: &mut [TileRow],
    ahead: Ahead,
) {
    with_shape!(
        S, y.len(), up to Summing { halved: HALVED, run: RUN }.tokens::<S>(),
        extra 1 + (Summing { halved: HALVED, run: RUN }.vectors() - 1) * T,
        |P, T| multiply_in_registers::<S, HALVED, RUN, P, T>(s, chunk, inputs, stride, y, ahead)
    );
}

#[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
fn multiply_in_registers<S: Simd, const HALVED: bool, const RUN: usize, const P: usize, const T: usize>(
    s: S,
    chunk: &[Unpacked],
    inputs: &[Input],
    stride: usize,
    y: &mut [TileRow],
    mut ahead: Ahead,
) {
    s.enter(
        #[inline(always)]
        move || {
            let (summing, y) = (Summing { halved: HALVED, run: RUN }, &mut y[..T]);
            for (group, Unpacked { quads, scales }) in chunk.iter().enumerate() {
                let (inputs, mut minus_sums) = (&inputs[group * stride..][..T], [[0.0; 2]; T]);
                for line in 0..size_of_val(inputs).div_ceil(64) {
                    s.prefetch(inputs.as_ptr_range().end.cast::<u8>().wrapping_add(64 * line + 32));
                }
                for t in 0..T {
                    minus_sums[t] = summing.minus_sums(&inputs[t]);
                }
                for pass in 0..PANELS / P {
                    ahead.step(s, P);
                    for half in 0..1 + usize::from(HALVED) {
                        let mut sums = [[[s.splat_word(0); 2]; P]; T];
                        unrolled!(step in quads => if !HALVED || step < QUADS / 2 {
                            let quad = half * QUADS / 2 + step;
                            let codes = panels!(s, |p| s.load_words(&quads[quad][pass * P + p]));
                            // A loop would be too large to unroll, and would keep the sums in memory.
                            unrolled!(t in [0 1 2 3 4 5] => if t < T {
                                let bytes = s.splat_word(inputs[t][quad]);
                                for p in 0..P {
                                    summing.add(s, &mut sums[t][p], step, codes[p], bytes);
                                }
                            });
                        });
                        for p in 0..P {
                            let [scale, offset] = &scales[half];
                            let weights = [s.load(&scale[pass * P + p]), s.load(&offset[pass * P + p])];
                            for t in 0..T {
                                let y = &mut y[t][pass * P + p];
                                s.store(fold(s, s.load(y), sums[t][p][1], weights, &inputs[t], minus_sums[t][half]), y);
                            }
                        }
                    }
                }
            }
        },
    );
}

fn decode<S: Simd>(s: S, unpacked: &Unpacked, halved: bool, floats: &mut [TileRow]) {
    s.enter(
        #[inline(always)]
        move || {
            for (input, row) in floats.iter_mut().enumerate() {
                // A dot product with a one in this input's byte picks out its code, whatever the instruction set.
                let (pick, zeros) = (s.splat_word(1 << (8 * (input % 4))), s.splat_word(0));
                let [scale, offset] = &unpacked.scales[usize::from(halved && input >= GROUP / 2)];
                for (panel, weights) in row.iter_mut().enumerate() {
                    let codes = s.convert(s.dot_wide(zeros, s.load_words(&unpacked.quads[input / 4][panel]), pick));
                    s.store(s.sub(s.mul(codes, s.load(&scale[panel])), s.load(&offset[panel])), weights);
                }
            }
        },
    );
}
