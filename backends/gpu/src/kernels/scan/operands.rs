//! A scan's operands, and the form in which a sub-warp takes a token's.

use cubecl::prelude::*;
use tensorweld_driver::Access;
use tensorweld_ops::{HeadOrder, ScanShape};

use super::layout::{SUBWARP, ScanLayout};
use crate::definition::{Definition, Quad};
use crate::kernels::quads::{quad, quad_of_run, view};

/// The key head that serves a value head.
#[cube]
pub(super) fn key_head_of(head: usize, #[comptime] shape: ScanShape) -> usize {
    if comptime![shape.order == HeadOrder::Tiled] {
        head % shape.key_heads
    } else {
        head / comptime![shape.heads / shape.key_heads]
    }
}

/// The `nth` of the columns that share a key head.
#[cube]
pub(super) fn column_of_key_head(key_head: usize, nth: usize, #[comptime] shape: ScanShape) -> usize {
    if comptime![shape.order == HeadOrder::Tiled] {
        (nth / shape.value_width * shape.key_heads + key_head) * shape.value_width + nth % shape.value_width
    } else {
        key_head * comptime![shape.columns_per_key_head()] + nth
    }
}

/// An operand that is shaped like the keys.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum KeyShaped {
    Query,
    Key,
    /// The decays, which only a scan that decays each row of the state apart has in this shape.
    Decays,
}

/// The buffers of the anchor's operands.
#[derive(CubeType)]
pub(super) struct Operands {
    /// The query, the key and any decays, in the order of [`KeyShaped`].
    key_shaped: Sequence<Array<Quad<f32>>>,
    values: Array<f32>,
    head_decays: Array<f32>,
    beta: Array<f32>,
    #[cube(comptime)]
    shape: ScanShape,
}

impl Operands {
    pub fn declare(definition: &mut Definition, shape: ScanShape) -> OperandsExpand {
        let mut key_shaped = definition.sequence(0..2, |definition, _| definition.buffer(Access::Read));
        let values = definition.buffer(Access::Read);
        // An operand that this form lacks is never read, so any buffer can stand for it.
        let head_decays = if shape.decays_by_row {
            let decays = definition.buffer(Access::Read);
            key_shaped.__expand_push_method(definition.scope(), decays);
            values.clone()
        } else {
            definition.buffer(Access::Read)
        };
        let beta = if shape.has_beta { definition.buffer(Access::Read) } else { values.clone() };
        OperandsExpand { key_shaped, values, head_decays, beta, shape }
    }
}

#[cube]
impl Operands {
    /// The `nth` quad of a token's query, key or decays for a key head. The padding is zero.
    pub fn quad(&self, #[comptime] operand: KeyShaped, row: usize, key_head: usize, nth: usize) -> Quad<f32> {
        let shape = comptime![self.shape];
        let buffer = view::<f32>(&self.key_shaped[comptime![operand as usize]]);
        let padded_quads = comptime![shape.unit_quads() * SUBWARP];
        quad_of_run::<f32>(&buffer, row * shape.key_heads + key_head, nth, shape.key_width, padded_quads)
    }

    /// A token's *gates* for one column: `beta · v`, `−beta · decay`, and the head's decay. The column's delta is the
    /// first, plus the second times the dot product of the key and the state before that decay.
    pub fn gates(&self, row: usize, column: usize) -> Quad<f32> {
        let shape = comptime![self.shape];
        let head = row * shape.heads + column / shape.value_width;
        let value = self.values[row * comptime![shape.columns()] + column];
        let decay = if comptime![shape.decays_by_row] { 1.0f32.runtime() } else { self.head_decays[head] };
        let beta = if comptime![shape.has_beta] { self.beta[head] } else { 1.0f32.runtime() };
        quad::<f32>(beta * value, -beta * decay, decay, 0.0f32)
    }
}

/// A unit's share of a token's operands, in registers.
#[derive(CubeType)]
pub(super) struct TokenOperands {
    pub query: Array<Quad<f32>>,
    pub key: Array<Quad<f32>>,
    /// The decays, if each row of the state has its own.
    pub decays: Array<Quad<f32>>,
    /// The [gates](Operands::gates) of each of the sub-warp's columns.
    pub gates: Array<Quad<f32>>,
}

#[cube]
impl TokenOperands {
    /// Registers for a sub-warp that holds this many columns.
    pub fn uninitialised(#[comptime] columns_per_subwarp: usize, #[comptime] shape: ScanShape) -> TokenOperands {
        let quads = comptime![shape.unit_quads()];
        TokenOperands {
            query: Array::new(quads),
            key: Array::new(quads),
            decays: Array::new(quads),
            gates: Array::new(columns_per_subwarp),
        }
    }
}
