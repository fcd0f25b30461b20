//! The formats that unpack to `weight = code · scale − offset`, with a scale and an offset for each 16 or 32 inputs.
//!
//! A repacked block has the bytes that a tile's rows spend on one block in the file. It is a list of fields of one, two
//! or four bytes, each stored for all rows before the next. A format lists them in the order in which they are used.

mod columns;
mod fp4;
mod i_quants;
mod k_quants;
mod linear;
pub(super) mod mlx;
mod multiply;
mod paired;
mod panel;
mod signs;
mod ternary;

use bytemuck::cast_slice;
use columns::{Fields, Rows};
use multiply::Unpacker;
use panel::Panel;
use tensorweld_formats::Format;
use tensorweld_graph::DType;
pub(super) use {fp4::*, i_quants::*, k_quants::*, linear::*, multiply::SCRATCH_WORDS, ternary::*};

use super::codecs::unrolled;
use super::matrix::{Multiply, Routines};
use crate::simd::Simd;

/// The inputs that are unpacked at a time, and that share a scale of int8 activations.
const GROUP: usize = 32;
/// A quad is a vector with the codes of four consecutive inputs in each lane.
const QUADS: usize = GROUP / 4;

/// The scale and the offset of each lane.
type Scale<S> = [<S as Simd>::Floats; 2];

/// All that a format supplies.
pub(super) trait Codec: 'static {
    const FORMAT: Format;
    /// The largest code. Above 127, codes are signed, and come from [`Simd::wide_codes`].
    const LARGEST: u8;
    /// Whether each half of a group has its own scale.
    const HALVED: bool = false;
    const BYTES: usize = Self::FORMAT.block_bytes();
    const GROUPS: usize = Self::FORMAT.block_weights() / GROUP;

    /// Turns a block of the file into fields.
    fn repack(file: &Rows, fields: &mut Fields<'_>);

    /// Passes the quads of one of the block's groups to `sink`, in order, and returns the scale of each half.
    fn unpack<S: Simd>(panel: Panel<'_, S>, group: usize, sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2];
}

/// `[$body; 2]`, with `$half` counting. Unlike `array::from_fn`, it is certain to be inlined.
macro_rules! halves {
    ($half:ident => $body:expr) => {
        [
            {
                let $half: usize = 0;
                $body
            },
            {
                let $half: usize = 1;
                $body
            },
        ]
    };
}
use halves;

/// `None` unless the activations are floats, or int8 in groups of 32.
pub(super) fn routines<S: Simd, C: Codec>(activations: DType) -> Option<Routines<S>> {
    let multiply: Multiply<S> = match activations {
        DType::Int8 { group: GROUP } => |s, tile, x, y, scratch| match y {
            [y] if const { S::REGISTERS >= 8 } => multiply::one_row::<S, C>(s, cast_slice(tile), x.int8(), y),
            _ => Unpacker::of::<C>(s).multiply(cast_slice(tile), x.int8(), y, scratch),
        },
        DType::F32 => |s, tile, x, y, scratch| {
            Unpacker::of::<C>(s).multiply_floats(cast_slice(tile), x.floats(), y, scratch);
        },
        _ => return None,
    };
    Some(Routines { multiply, repack: |s, file, tile| columns::repack(s, C::FORMAT, C::repack, file, tile) })
}
