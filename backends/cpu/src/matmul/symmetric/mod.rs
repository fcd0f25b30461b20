//! Matmuls with the symmetric formats, whose weight is `(code − zero) · d` with one `d` for each block: Q8_0, Q4_0,
//! Q1_0 and Bonsai's ternary formats.
//!
//! [`blocks`] has each format's tile layout, and [`multiply`] has the GEMV and GEMM that they share.

mod base_three;
mod blocks;
mod multiply;
mod program;

pub(super) use base_three::BaseThree;
use blocks::{Block, Divisible, Fine, Group, Packed};
pub(super) use blocks::{EightBit, FourBit, OneBit, TwoBit64, TwoBit128};
use bytemuck::{Pod, cast_slice};
pub(super) use multiply::SCRATCH_WORDS;
use tensorweld_graph::DType;
use tensorweld_reference::host::TILE;

use super::routines::{Multiply, Operand, Routines, prefetch_next_tile};
use crate::simd::Simd;
use crate::tile::TileRow;

/// The routines for a format, or `None` unless the activations are floats, or int8 in groups of the format's block
/// size.
pub(super) fn routines<S: Simd, B: Packed>(activations: DType) -> Option<Routines<S>> {
    let multiply: Multiply<S> = match activations {
        DType::Int8 { group } if group == 4 * B::Group::QUADS => multiply_int8::<S, B>,
        DType::F32 => |s, tile, x, y, scratch| {
            multiply::multiply_floats::<S, B>(s, cast_slice(tile), x.words, x.stride, y, scratch);
        },
        _ => return None,
    };
    Some(Routines::new(multiply, repack::<S, B>, Box::new(move |_| program::trace::<S, B>(activations))))
}

/// The routines for a format with blocks of more than 32 weights, which also takes int8 activations in groups of 32.
pub(super) fn divisible_routines<S: Simd, B: Divisible>(activations: DType) -> Option<Routines<S>> {
    match activations {
        DType::Int8 { group: 32 } => {
            let trace = Box::new(move |_| program::trace::<S, Fine<B>>(activations));
            Some(Routines::new(multiply_int8::<S, Fine<B>>, repack::<S, B>, trace))
        }
        _ => routines::<S, B>(activations),
    }
}

fn multiply_int8<S: Simd, B: Block + Pod>(s: S, tile: &[u8], x: &Operand<'_>, y: &mut [TileRow], scratch: &mut [f32]) {
    multiply::multiply::<S, B>(s, cast_slice(tile), x.int8(), y, scratch);
}

/// Fills a tile from up to [`TILE`] rows of the file, block by block.
fn repack<S: Simd, B: Packed>(s: S, file: &[u8], tile: &mut [u8]) {
    s.enter(
        #[inline(always)]
        move || {
            let row_bytes = tile.len() / TILE;
            let block_bytes = size_of::<B>() / TILE;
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
