//! What an anchor's reference or CPU kernel receives: one segment's operands, its state and its output.

use crate::{Segment, Type, Weight};

/// A weight with its bytes, in the layout of its file.
#[derive(Debug, Clone, Copy)]
pub struct Matrix<'a> {
    /// The weight's shape and format.
    pub weight: &'a Weight,
    /// The weight's encoded rows, one after another.
    pub bytes: &'a [u8],
}

impl Matrix<'_> {
    /// Decodes as many whole rows as fill `out`, starting at row `first`. For EXL3, both are multiples of 16.
    pub fn decode_rows(&self, first: usize, out: &mut [f32]) {
        let format = self.weight.format;
        let row_len = self.weight.shape.last();
        let row_bytes = format.row_bytes(row_len);
        // A band is the fewest rows that the format can decode on their own.
        let bands = self.bytes[first * row_bytes..].chunks(format.band_rows() * row_bytes);
        for (decoded, band) in out.chunks_mut(format.band_rows() * row_len).zip(bands) {
            format.decode(band, decoded);
        }
    }
}

/// One operand of an anchor, as its reference or its CPU kernel receives it.
#[derive(Debug, Clone, Copy)]
pub enum Operand<'a> {
    /// The segment's rows, or the one shared row, as 32-bit words. Indices are held in the floats' bits.
    Words(&'a [f32]),
    /// A weight in its stored format.
    Packed(Matrix<'a>),
    /// A placeholder for the state operand, which is passed as [`Call::state`].
    State,
}

/// One sequence's paged or recent state, addressed by token position. A cache of blocks has a row only at the last
/// position of each block.
pub trait RowStore {
    /// Reads the row of a position, which must be one that the state still keeps.
    fn read(&self, position: usize, row: &mut [f32]);
    /// Writes the row of a position.
    fn write(&mut self, position: usize, row: &[f32]);
}

/// The part of an anchor's state operand that belongs to one sequence.
pub enum StateRef<'a> {
    /// The anchor has no state.
    None,
    /// Paged or recent state.
    Rows(&'a mut dyn RowStore),
    /// Recurrent state.
    Value(&'a mut [f32]),
}

/// The arguments of an anchor's reference or CPU kernel, for one segment of a forward pass.
///
/// The accessors panic if an operand is of another kind than the one asked for, which the type rule should exclude.
#[non_exhaustive]
pub struct Call<'a, 's> {
    /// The tokens to compute: their sequence, their positions and their rows in the batch.
    pub segment: &'a Segment,
    /// The operands' types.
    pub types: &'a [Type],
    /// The operands' data, in the order of `types`.
    pub operands: &'a [Operand<'a>],
    /// The sequence's part of the state operand.
    pub state: StateRef<'s>,
    /// The segment's rows of the result. The slice is empty if the result is state.
    pub output: &'a mut [f32],
}

impl<'a, 's> Call<'a, 's> {
    #[doc(hidden)]
    pub fn new(
        segment: &'a Segment,
        types: &'a [Type],
        operands: &'a [Operand<'a>],
        state: StateRef<'s>,
        output: &'a mut [f32],
    ) -> Self {
        Self { segment, types, operands, state, output }
    }

    /// The values of a float operand, row after row.
    pub fn floats(&self, operand: usize) -> &'a [f32] {
        let Operand::Words(words) = self.operands[operand] else { panic!("operand {operand} has no rows") };
        words
    }

    /// The values of an index operand, row after row.
    pub fn indices(&self, operand: usize) -> &'a [u32] {
        bytemuck::cast_slice(self.floats(operand))
    }

    /// The stored weight of an operand for which [`Anchor::reads_packed`](crate::Anchor::reads_packed) holds.
    pub fn matrix(&self, operand: usize) -> Matrix<'a> {
        let Operand::Packed(matrix) = self.operands[operand] else { panic!("operand {operand} is not packed") };
        matrix
    }
}

impl<'a> StateRef<'a> {
    /// The sequence's paged or recent state. Panics if the state is of another kind.
    pub fn rows(self) -> &'a mut dyn RowStore {
        let Self::Rows(rows) = self else { panic!("the state is neither paged nor recent") };
        rows
    }

    /// The sequence's recurrent state. Panics if the state is of another kind.
    pub fn value(self) -> &'a mut [f32] {
        let Self::Value(value) = self else { panic!("the state is not recurrent") };
        value
    }
}
