//! What the families of matmul kernels share in tracing themselves as a [`TileProgram`], for a GPU to follow.

use std::ops::Range;

use tensorweld_codegen::offload::{InputLayout, LaneCode, LaneOp, TileProgram};

use crate::simd::tracer::{Tracer, Value, constant, emit, take_tables, trace};
use crate::simd::{Portable, Simd};

/// The tracer for code that is the same for every instruction set.
pub(super) type AnyTracer = Tracer<Portable, false>;

/// The arguments of a program's fold.
pub(super) struct Fold {
    pub sum: Value,
    /// The words that the group's unpack gave.
    pub weights: Vec<Value>,
    /// The words of the group's entry of activations.
    pub input: Vec<Value>,
}

/// The words of an int8 entry that follow its codes.
pub(super) struct Int8Trailer {
    pub scale: Value,
    pub negated_sum: Value,
    /// The sum of the first 16 codes, as an integer.
    pub first_half_sum: Value,
    pub integer_sum: Value,
}

impl Fold {
    pub fn trailer(&self) -> Int8Trailer {
        let &[scale, negated_sum, first_half_sum, integer_sum] = self.input.last_chunk().expect("the input is int8");
        Int8Trailer { scale, negated_sum, first_half_sum, integer_sum }
    }

    /// The exact dot product of these quads of codes with the same quads of activations. Codes that `are_unsigned` may
    /// exceed 127, and must be the whole group's.
    pub fn dot(&self, quads: Range<usize>, are_unsigned: bool) -> Value {
        let s = AnyTracer::new();
        // An unsigned code is 128 more than the signed byte that flipping its top bit gives.
        let bias = if are_unsigned { s.shift_left(self.trailer().integer_sum, 7) } else { constant(0) };
        let signed = |codes| if are_unsigned { s.xor(codes, constant(0x8080_8080)) } else { codes };
        quads.fold(bias, |sum, quad| s.dot_narrow(sum, signed(self.weights[quad]), self.input[quad]))
    }

    /// `sum` plus the products of the first `inputs` weights and activations, in ascending order with one FMA each.
    pub fn add_floats(&self, sum: Value, inputs: usize) -> Value {
        (0..inputs).fold(sum, |sum, at| AnyTracer::new().mul_add(self.weights[at], self.input[at], sum))
    }
}

/// Completes a program whose groups have been traced as `unpack`. Its name is left for the caller.
pub(super) fn assemble(
    input: InputLayout,
    block_bytes: usize,
    unpack: Vec<LaneCode>,
    fold: &dyn Fn(&Fold) -> Value,
) -> TileProgram {
    let fold = trace(|| {
        let mut arguments = (0..).map(|index| emit(LaneOp::Argument(index), &[]));
        let sum = arguments.next().expect("the range has no end");
        let weights = arguments.by_ref().take(unpack[0].results.len()).collect();
        vec![fold(&Fold { sum, weights, input: arguments.take(input.entry_words()).collect() })]
    });
    TileProgram { name: String::new(), input, block_words: block_bytes / 4, unpack, fold, tables: take_tables() }
}

/// Completes a program whose groups unpack to float weights, which are summed in ascending order.
pub(super) fn assemble_floats(block_bytes: usize, unpack: Vec<LaneCode>) -> TileProgram {
    let group = unpack[0].results.len();
    assemble(InputLayout::Floats(group), block_bytes, unpack, &|fold| fold.add_floats(fold.sum, group))
}
