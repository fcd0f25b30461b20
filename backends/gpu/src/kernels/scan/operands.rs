//! A scan's operands, and the form in which a team takes a token's.

use cubecl::prelude::*;
use tensorweld_driver::Access;
use tensorweld_ops::{HeadOrder, ScanShape};

use super::{Stored, TEAM};
use crate::definition::{Definition, Quad};
use crate::kernels::quads::{quad, quad_of_run, view};

/// The key head that serves a value head.
#[cube]
pub(super) fn key_head(head: usize, #[comptime] shape: ScanShape) -> usize {
    if comptime![shape.order == HeadOrder::Tiled] {
        head % shape.key_heads
    } else {
        head / comptime![shape.heads / shape.key_heads]
    }
}

/// The `nth` of the columns that share the key head `group`.
#[cube]
pub(super) fn column_of_group(group: usize, nth: usize, #[comptime] shape: ScanShape) -> usize {
    if comptime![shape.order == HeadOrder::Tiled] {
        (nth / shape.value_width * shape.key_heads + group) * shape.value_width + nth % shape.value_width
    } else {
        group * comptime![shape.group_columns()] + nth
    }
}

/// An operand that is shaped like the keys.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Keyed {
    Query,
    Key,
    /// Only a scan that decays each row apart has these.
    Decays,
}

/// The buffers of the anchor's operands.
#[derive(CubeType)]
pub(super) struct Operands {
    /// In the order of [`Keyed`].
    keyed: Sequence<Array<Quad<f32>>>,
    v: Array<f32>,
    head_decays: Array<f32>,
    beta: Array<f32>,
    #[cube(comptime)]
    shape: ScanShape,
}

impl Operands {
    pub fn declare(definition: &mut Definition, shape: ScanShape) -> OperandsExpand {
        let mut keyed = definition.sequence(0..2, |definition, _| definition.buffer(Access::Read));
        let v = definition.buffer(Access::Read);
        // An operand that this form lacks is never read, so any buffer can stand for it.
        let head_decays = if shape.decays_by_row {
            let decays = definition.buffer(Access::Read);
            keyed.__expand_push_method(definition.scope(), decays);
            v.clone()
        } else {
            definition.buffer(Access::Read)
        };
        let beta = if shape.has_beta { definition.buffer(Access::Read) } else { v.clone() };
        OperandsExpand { keyed, v, head_decays, beta, shape }
    }
}

#[cube]
impl Operands {
    /// The `nth` quad of a token's query, key or decays for the key head `group`. The padding is zero.
    pub fn quad(&self, #[comptime] operand: Keyed, row: usize, group: usize, nth: usize) -> Quad<f32> {
        let shape = comptime![self.shape];
        let buffer = view::<f32>(&self.keyed[comptime![operand as usize]]);
        let padded_quads = comptime![shape.unit_quads() * TEAM];
        quad_of_run::<f32>(&buffer, row * shape.key_heads + group, nth, shape.key_width, padded_quads)
    }

    /// A token's *gates* for one column: `beta · v`, `−beta · decay`, and the head's decay. The column's correction is the
    /// first, plus the second times the dot product of the key and the state before that decay.
    pub fn gates(&self, row: usize, column: usize) -> Quad<f32> {
        let shape = comptime![self.shape];
        let head = row * shape.heads + column / shape.value_width;
        let value = self.v[row * comptime![shape.columns()] + column];
        let decay = if comptime![shape.decays_by_row] { 1.0f32.runtime() } else { self.head_decays[head] };
        let beta = if comptime![shape.has_beta] { self.beta[head] } else { 1.0f32.runtime() };
        quad::<f32>(beta * value, -beta * decay, decay, 0.0f32)
    }
}

/// What a unit needs of a token.
#[derive(CubeType)]
pub(super) struct Token {
    pub query: Array<Quad<f32>>,
    pub key: Array<Quad<f32>>,
    /// If each row has its own.
    pub decays: Array<Quad<f32>>,
    /// For each of the team's columns: see [`Operands::gates`].
    pub gates: Array<Quad<f32>>,
}

#[cube]
impl Token {
    /// Registers for a team of `abreast` columns.
    pub fn blank(#[comptime] abreast: usize, #[comptime] shape: ScanShape) -> Token {
        let quads = comptime![shape.unit_quads()];
        Token {
            query: Array::new(quads),
            key: Array::new(quads),
            decays: Array::new(quads),
            gates: Array::new(abreast),
        }
    }
}
