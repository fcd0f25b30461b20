//! The open trait of ops that have their own access pattern or state, and what their references receive.

use std::any::Any;
use std::fmt::Debug;
use std::iter::Sum;

use crate::{CpuKernel, Error, GpuKernel, Node, Result, Segment, Type, Weight};

/// An op that is never decomposed. A type rule and a reference are enough: without a kernel for its
/// device, it runs its reference on the CPU.
///
/// An anchor takes at most one state operand. One whose result is state passes that operand on, updated.
pub trait Anchor: Any + Debug + Send + Sync {
    /// The name in dumps and registries.
    fn name(&self) -> &'static str;

    /// Its settings, as stored in dumps.
    fn attributes(&self) -> serde_json::Value {
        serde_json::Value::Null
    }

    /// The type of the result, or what is wrong with the operands.
    fn infer(&self, inputs: &[Type]) -> Result<Type>;

    /// Whether this operand is a weight that it reads as stored, through [`Call::matrix`].
    fn reads_packed(&self, _operand: usize) -> bool {
        false
    }

    /// The work in one step, given operands that passed [`Anchor::infer`].
    fn cost(&self, _inputs: &[&Node], _work: Workload) -> Cost {
        Cost::default()
    }

    /// Computes one segment, as plainly as possible.
    fn reference(&self, call: Call<'_, '_>);

    /// What the CPU runs in place of the reference.
    fn cpu_kernel(&self) -> Option<&dyn CpuKernel> {
        None
    }

    /// What a GPU runs for operands of these types.
    fn gpu_kernel(&self, _inputs: &[Type]) -> Option<GpuKernel> {
        None
    }
}

/// Exactly `N` operands.
pub fn arity<T: Copy, const N: usize>(inputs: &[T]) -> Result<[T; N]> {
    inputs.try_into().map_err(|_| Error(format!("expected {N} operands, found {}", inputs.len())))
}

/// The size of a one-sequence step, for costing.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Workload {
    /// Rows of the op's result.
    pub rows: u64,
    /// Bytes of paged state's element type.
    pub cache_element_bytes: u64,
    /// Tokens that each row attends to.
    pub context: u64,
}

impl Workload {
    /// From its fields, in their order.
    pub fn new(rows: u64, cache_element_bytes: u64, context: u64) -> Self {
        Self { rows, cache_element_bytes, context }
    }
}

/// The work of an op.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Cost {
    /// Multiply-accumulates.
    pub macs: u64,
    /// Bytes of weights and state moved. Activations stay in cache and are not counted.
    pub bytes: u64,
}

impl Sum for Cost {
    fn sum<I: Iterator<Item = Self>>(costs: I) -> Self {
        costs.fold(Self::default(), |a, b| Self { macs: a.macs + b.macs, bytes: a.bytes + b.bytes })
    }
}

/// A weight in its file layout.
#[derive(Debug, Clone, Copy)]
pub struct Matrix<'a> {
    /// What it is.
    pub weight: &'a Weight,
    /// Its rows, one after another.
    pub bytes: &'a [u8],
}

impl Matrix<'_> {
    /// Decodes as many whole rows as fill `out`, starting at row `first`. For EXL3, both are multiples of 16.
    pub fn decode_rows(&self, first: usize, out: &mut [f32]) {
        let (format, width) = (self.weight.format, self.weight.shape.last());
        let bands = self.bytes[first * format.row_bytes(width)..].chunks(format.band_rows() * format.row_bytes(width));
        out.chunks_mut(format.band_rows() * width).zip(bands).for_each(|(out, band)| format.decode(band, out));
    }
}

/// One operand of a reference.
#[derive(Debug, Clone, Copy)]
pub enum Operand<'a> {
    /// The segment's rows, or the one shared row, as 32-bit words.
    Words(&'a [f32]),
    /// A weight as stored.
    Packed(Matrix<'a>),
    /// The place of [`Call::state`].
    State,
}

/// One sequence's paged or recent rows, by position. In a cache of blocks, only a block's last position has a row.
pub trait RowStore {
    /// Reads the row of a position that is still kept.
    fn read(&self, position: usize, row: &mut [f32]);
    /// Writes the row of a position.
    fn write(&mut self, position: usize, row: &[f32]);
}

/// One sequence's share of an anchor's state operand.
pub enum StateRef<'a> {
    /// The anchor has no state.
    None,
    /// Paged or recent state.
    Rows(&'a mut dyn RowStore),
    /// Recurrent state.
    Value(&'a mut [f32]),
}

/// One segment of one step, as a reference sees it. The accessors panic if an operand is not what the type rule let in.
#[non_exhaustive]
pub struct Call<'a, 's> {
    /// Which tokens these are.
    pub segment: &'a Segment,
    /// The operands' types.
    pub types: &'a [Type],
    /// The operands.
    pub operands: &'a [Operand<'a>],
    /// The sequence's state.
    pub state: StateRef<'s>,
    /// The segment's rows of the result. Empty if the result is state.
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

    /// A float operand, row after row.
    pub fn floats(&self, operand: usize) -> &'a [f32] {
        let Operand::Words(words) = self.operands[operand] else { panic!("operand {operand} has no rows") };
        words
    }

    /// An index operand, row after row.
    pub fn indices(&self, operand: usize) -> &'a [u32] {
        bytemuck::cast_slice(self.floats(operand))
    }

    /// An operand for which [`Anchor::reads_packed`] holds.
    pub fn matrix(&self, operand: usize) -> Matrix<'a> {
        let Operand::Packed(matrix) = self.operands[operand] else { panic!("operand {operand} is not packed") };
        matrix
    }
}

impl<'a> StateRef<'a> {
    /// Paged or recent state.
    pub fn rows(self) -> &'a mut dyn RowStore {
        let Self::Rows(rows) = self else { panic!("the state is neither paged nor recent") };
        rows
    }

    /// Recurrent state.
    pub fn value(self) -> &'a mut [f32] {
        let Self::Value(value) = self else { panic!("the state is not recurrent") };
        value
    }
}
