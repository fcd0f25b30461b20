//! Matmuls with the formats that unpack to `weight = code · scale − offset`, with a scale and an offset for each 16 or
//! 32 inputs: the K-quants, the I-quants, the TQ and FP4 formats, Q4_1, Q5_0, Q5_1 and MLX's.
//!
//! A repacked block has exactly the bytes that a tile's 64 rows spend on one block in the file. It is a list of fields
//! of one, two or four bytes, each stored for all rows before the next. A format is one [`codec::Codec`], which lists
//! those fields and unpacks them into vectors of codes. All formats share the loops in [`multiply`].

mod arithmetic;
mod codec;
mod fp4;
pub(super) mod grouped;
mod i_quants;
mod k_quants;
mod linear;
mod multiply;
mod paired;
mod panel;
mod program;
mod repack;
mod signs;
mod ternary;

pub(super) use fp4::*;
pub(super) use i_quants::*;
pub(super) use k_quants::*;
pub(super) use linear::*;
pub(super) use multiply::{SCRATCH_WORDS, routines};
pub(super) use ternary::*;
