//! Expands [`LaneCode`] into a kernel. A unit is one lane.

use cubecl::prelude::*;
use tensorweld_codegen::offload::{LaneCode, LaneOp};

use super::floats::StrictFloats;
use crate::intrinsics::{dot_bytes, unpack_half};

/// What lane code reads.
#[derive(CubeType, Clone)]
pub(super) struct Lane {
    pub weights: Slice<u32>,
    pub tables: Slice<u32>,
    /// The unit's output within its tile.
    pub index: usize,
    pub floats: StrictFloats,
}

#[cube]
impl Lane {
    /// Runs code on the block that starts at this word of the weights.
    pub fn run(&self, block: usize, arguments: &Sequence<u32>, #[comptime] code: LaneCode) -> Sequence<u32> {
        let mut values = Sequence::<u32>::new();
        #[unroll]
        for index in 0..comptime![code.instructions.len()] {
            let instruction = comptime![code.instructions[index]];
            let op = comptime![instruction.op];
            if comptime![instruction.operands[0].is_none()] {
                values.push(self.leaf(arguments, op));
            } else {
                let a = comptime![instruction.operands[0].unwrap()];
                let b = comptime![instruction.operands[1].unwrap_or(a)];
                let c = comptime![instruction.operands[2].unwrap_or(a)];
                values.push(self.apply(block, values[a], values[b], values[c], op));
            }
        }
        let mut results = Sequence::<u32>::new();
        #[unroll]
        for index in 0..comptime![code.results.len()] {
            results.push(values[comptime![code.results[index]]]);
        }
        results
    }

    /// An operation without operands.
    fn leaf(&self, arguments: &Sequence<u32>, #[comptime] op: LaneOp) -> u32 {
        let number = comptime![immediate(op)];
        if comptime![matches!(op, LaneOp::Constant(_))] {
            // It must be a variable, since cubecl cannot reinterpret a literal.
            let mut word = 0u32;
            word |= comptime![number as u32];
            word
        } else if comptime![matches!(op, LaneOp::Argument(_))] {
            arguments[number]
        } else {
            self.tables[self.index + number]
        }
    }

    fn apply(&self, block: usize, a: u32, b: u32, c: u32, #[comptime] op: LaneOp) -> u32 {
        if comptime![matches!(op, LaneOp::Table(_))] {
            self.tables[a as usize + comptime![immediate(op)]]
        } else if comptime![matches!(op, LaneOp::Load(_))] {
            self.weights[block + a as usize + comptime![immediate(op)]]
        } else if comptime![op == LaneOp::And] {
            a & b
        } else if comptime![op == LaneOp::Or] {
            a | b
        } else if comptime![op == LaneOp::Xor] {
            a ^ b
        } else if comptime![op == LaneOp::Add] {
            a + b
        } else if comptime![op == LaneOp::Mul] {
            a * b
        } else if comptime![op == LaneOp::ShiftLeft] {
            a << b
        } else if comptime![op == LaneOp::ShiftRight] {
            a >> b
        } else if comptime![op == LaneOp::ShiftRightSigned] {
            u32::reinterpret(i32::reinterpret(a) >> i32::reinterpret(b))
        } else if comptime![op == LaneOp::Dot] {
            dot_bytes(a, b, c)
        } else if comptime![op == LaneOp::Convert] {
            u32::reinterpret(i32::reinterpret(a) as f32)
        } else if comptime![op == LaneOp::WidenHalf] {
            u32::reinterpret(unpack_half(a, 0u32))
        } else {
            u32::reinterpret(self.apply_to_floats(f32::reinterpret(a), f32::reinterpret(b), f32::reinterpret(c), op))
        }
    }

    fn apply_to_floats(&self, a: f32, b: f32, c: f32, #[comptime] op: LaneOp) -> f32 {
        if comptime![op == LaneOp::FloatMin] {
            a.min(b)
        } else if comptime![op == LaneOp::FloatAdd] {
            self.floats.plus(a, b)
        } else if comptime![op == LaneOp::FloatSub] {
            self.floats.minus(a, b)
        } else if comptime![op == LaneOp::FloatMul] {
            self.floats.times(a, b)
        } else {
            self.floats.mul_add(a, b, c)
        }
    }
}

/// The number that an operation carries.
fn immediate(op: LaneOp) -> usize {
    match op {
        LaneOp::Constant(word) => word as usize,
        LaneOp::Argument(index) | LaneOp::PerLane(index) | LaneOp::Table(index) | LaneOp::Load(index) => index,
        _ => unreachable!("{op:?} carries no number"),
    }
}
