//! Weight matrices in tiles: the routines for each format, and the repacking at load.

use bytemuck::{Pod, cast_slice};
use half::{bf16, f16};
use tensorweld_formats::Format;
use tensorweld_graph::DType;

use super::base_three::BaseThree;
use super::codecs::{Block, Divisible, EightBit, Fine, FourBit, Group, OneBit, Packed, TwoBit64, TwoBit128};
use super::integer::{self, Activations};
use super::{affine, fp8, trellis};
use crate::simd::{LANES, Lanes, Simd};
use crate::tile::{self, Element, NARROW, PANELS, TileRow};
use tensorweld_reference::host::TILE;

/// Bytes of a float tile that many rows pass over while it stays in L1.
const FLOAT_CHUNK_BYTES: usize = 16 << 10;

/// Activations, from the first row that a task wants.
pub(super) struct Operand<'a> {
    pub words: &'a [f32],
    /// For floats, the words from one row to the next. For int8, the rows from one group to the next.
    pub stride: usize,
}

impl Operand<'_> {
    pub fn floats(&self) -> (&[f32], usize) {
        (self.words, self.stride)
    }

    pub fn int8(&self) -> Activations<'_> {
        Activations { words: cast_slice(self.words), rows: self.stride, first: 0 }
    }
}

/// Adds the product of a packed tile and an operand to one result row per wanted row, given scratch memory.
pub(super) type Multiply<S> = fn(S, &[u8], &Operand<'_>, &mut [TileRow], &mut [f32]);

/// Fills a tile from up to [`TILE`] rows of the file, each as long as a `TILE`th of it. With fewer, it must start zeroed.
type Repack<S> = fn(S, &[u8], &mut [u8]);

/// The routines for one weight format.
#[derive(Clone, Copy)]
pub(super) struct Routines<S> {
    pub multiply: Multiply<S>,
    pub repack: Repack<S>,
}

impl<S: Simd> Routines<S> {
    /// `None` unless the activations are floats, or int8 in groups of 32 or of the weight's own size.
    pub fn of(format: Format, outputs: usize, activations: DType) -> Option<Self> {
        match format {
            Format::F32 => Self::float::<f32>(outputs, activations),
            Format::F16 => Self::float::<f16>(outputs, activations),
            Format::BF16 => Self::float::<bf16>(outputs, activations),
            Format::I32 => None,
            Format::Q8_0 => Self::quantised::<EightBit>(activations),
            Format::Q4_0 => Self::quantised::<FourBit>(activations),
            Format::PQ2_0 | Format::Q2_0Legacy => Self::divisible::<TwoBit128>(activations),
            Format::Q2_0 => Self::divisible::<TwoBit64>(activations),
            Format::PTQ1_0 => Self::divisible::<BaseThree>(activations),
            Format::Q1_0 => Self::divisible::<OneBit>(activations),
            Format::Q4_1 => affine::routines::<S, affine::Q4One>(activations),
            Format::Q5_0 => affine::routines::<S, affine::Q5Zero>(activations),
            Format::Q5_1 => affine::routines::<S, affine::Q5One>(activations),
            Format::Q2_K => affine::routines::<S, affine::Q2K>(activations),
            Format::Q3_K => affine::routines::<S, affine::Q3K>(activations),
            Format::Q4_K => affine::routines::<S, affine::Q4K>(activations),
            Format::Q5_K => affine::routines::<S, affine::Q5K>(activations),
            Format::Q6_K => affine::routines::<S, affine::Q6K>(activations),
            Format::TQ1_0 => affine::routines::<S, affine::Tq1>(activations),
            Format::TQ2_0 => affine::routines::<S, affine::Tq2>(activations),
            Format::MXFP4 => affine::routines::<S, affine::Mxfp4>(activations),
            Format::NVFP4 => affine::routines::<S, affine::Nvfp4>(activations),
            Format::IQ1_S => affine::routines::<S, affine::Iq1S>(activations),
            Format::IQ1_M => affine::routines::<S, affine::Iq1M>(activations),
            Format::IQ2_XXS => affine::routines::<S, affine::Iq2Xxs>(activations),
            Format::IQ2_XS => affine::routines::<S, affine::Iq2Xs>(activations),
            Format::IQ2_S => affine::routines::<S, affine::Iq2S>(activations),
            Format::IQ3_XXS => affine::routines::<S, affine::Iq3Xxs>(activations),
            Format::IQ3_S => affine::routines::<S, affine::Iq3S>(activations),
            Format::IQ4_NL => affine::routines::<S, affine::Iq4Nl>(activations),
            Format::IQ4_XS => affine::routines::<S, affine::Iq4Xs>(activations),
            Format::FP8 => fp8::routines::<S, 4, 128>(activations),
            Format::FP8_32 => fp8::routines::<S, 4, 32>(activations),
            Format::MXFP8 => fp8::routines::<S, 1, 32>(activations),
            Format::Affine(format) => affine::mlx::routines::<S>(format, activations),
            Format::Trellis(format) => trellis::routines(format, activations),
        }
    }

    fn float<E: Element>(outputs: usize, activations: DType) -> Option<Self> {
        (activations == DType::F32).then_some(if outputs <= NARROW * LANES {
            Self {
                multiply: |s, w, x, y, _| multiply_float(s, w, x, y, tile::multiply_narrow::<S, E>),
                repack: repack_float::<S, E, { NARROW * LANES }>,
            }
        } else {
            Self {
                multiply: |s, w, x, y, _| multiply_float(s, w, x, y, tile::multiply::<S, E>),
                repack: repack_float::<S, E, TILE>,
            }
        })
    }

    fn quantised<B: Packed>(activations: DType) -> Option<Self> {
        let multiply: Multiply<S> = match activations {
            DType::Int8 { group } if group == 4 * B::Group::QUADS => multiply_int8::<S, B>,
            DType::F32 => |s, tile, x, y, scratch| {
                let (x, stride) = x.floats();
                integer::multiply_floats::<S, B>(s, cast_slice(tile), x, stride, y, scratch);
            },
            _ => return None,
        };
        Some(Self { multiply, repack: repack_quantised::<S, B> })
    }

    fn divisible<B: Divisible>(activations: DType) -> Option<Self> {
        match activations {
            DType::Int8 { group: 32 } => {
                Some(Self { multiply: multiply_int8::<S, Fine<B>>, repack: repack_quantised::<S, B> })
            }
            _ => Self::quantised::<B>(activations),
        }
    }
}

fn multiply_int8<S: Simd, B: Block + Pod>(s: S, tile: &[u8], x: &Operand<'_>, y: &mut [TileRow], scratch: &mut [f32]) {
    integer::multiply::<S, B>(s, cast_slice(tile), x.int8(), y, scratch);
}

/// As [`tile::multiply`].
type MultiplyChunk<S, E, const STORED: usize> = fn(S, &[[Lanes<E>; STORED]], &[f32], usize, &mut [TileRow]);

/// Passes a tile that stores this many panels to `multiply`, a chunk at a time.
fn multiply_float<S: Simd, E: Element, const STORED: usize>(
    s: S,
    tile: &[u8],
    x: &Operand<'_>,
    y: &mut [TileRow],
    multiply: MultiplyChunk<S, E, STORED>,
) {
    let ((x, stride), tile) = (x.floats(), cast_slice(&tile[..tile.len() / PANELS * STORED]));
    let chunk = if y.len() == 1 { tile.len() } else { FLOAT_CHUNK_BYTES / size_of::<[Lanes<E>; STORED]>() };
    for (at, w) in tile.chunks(chunk).enumerate() {
        multiply(s, w, &x[at * chunk..], stride, y);
    }
}

/// Asks for the `nth` run of `bytes` after a tile's rows. A repack reads its rows side by side, which are more streams
/// than the hardware's own prefetcher follows.
#[inline(always)]
pub(super) fn prefetch_next_tile<S: Simd>(s: S, rows: &[u8], nth: usize, bytes: usize) {
    for line in 0..bytes.div_ceil(64) {
        s.prefetch(rows.as_ptr_range().end.wrapping_add(nth * bytes + 64 * line));
    }
}

/// With fewer `ROWS` than a tile has, only its start is filled.
fn repack_float<S: Simd, E: Element, const ROWS: usize>(s: S, file: &[u8], tile: &mut [u8]) {
    // A cache line of each row at a time, so that reads and writes both stay in L1.
    const RUN: usize = 32;
    let (row_bytes, size) = (tile.len() / TILE, size_of::<E>());
    let columns = bytemuck::cast_slice_mut::<u8, [E; ROWS]>(&mut tile[..ROWS * row_bytes]);
    for (run, columns) in columns.chunks_mut(RUN).enumerate() {
        for (row, bytes) in file.chunks_exact(row_bytes).take(ROWS).enumerate() {
            prefetch_next_tile(s, file, run * TILE + row, RUN * size);
            for (column, element) in columns.iter_mut().zip(bytes[run * RUN * size..].chunks_exact(size)) {
                column[row] = bytemuck::pod_read_unaligned(element);
            }
        }
    }
}

fn repack_quantised<S: Simd, B: Packed>(s: S, file: &[u8], tile: &mut [u8]) {
    s.enter(
        #[inline(always)]
        move || {
            let (row_bytes, block_bytes) = (tile.len() / TILE, size_of::<B>() / TILE);
            // Scattered stores to memory that is not in cache are slow, so each block is put together on the stack.
            let mut block = B::zeroed();
            for (group, packed) in bytemuck::cast_slice_mut::<u8, B>(tile).iter_mut().enumerate() {
                for (row, bytes) in file.chunks_exact(row_bytes).enumerate() {
                    prefetch_next_tile(s, file, group * TILE + row, block_bytes);
                    block.insert::<S>(row, &bytes[group * block_bytes..][..block_bytes]);
                }
                block.arrange();
                *packed = block;
            }
        },
    );
}
