//! The leaves of a graph: inputs, weights and constants.

use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tensorweld_formats::{Blocks, Bytes, Checkpoint, Format, Rotation};

use crate::{Error, Result, Shape, ensure};

/// A value that the runtime supplies with each forward pass.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Input {
    /// `u32[tokens, 1]`: token ids.
    Tokens,
    /// `f32[tokens, 3]`: the time, row and column coordinates of multimodal RoPE (M-RoPE). For text, each of them is
    /// the token's position.
    Coordinates,
    /// `u32[tokens, 1]`: each token's position in its sequence, to look up a learnt position embedding with.
    Positions,
    /// `f32[tokens, width]`: what comes with a token besides its id, such as the embedding of a part of an image. The rows
    /// of plain text are zero.
    Vectors(usize),
}

impl Input {
    /// The name of this input's node in the main entry point.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tokens => "tokens",
            Self::Coordinates => "coordinates",
            Self::Positions => "positions",
            Self::Vectors(_) => "vectors",
        }
    }
}

/// A tensor in the model's file, or a range of its rows.
///
/// A model sees the plain matrix or vector. The storage format and the rotation are dealt with by the compiler.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Weight {
    /// The tensor's name in the file.
    pub tensor: String,
    /// The row of the tensor at which this weight starts.
    pub first_row: usize,
    /// The weight's axes, which are `[outputs, inputs]` for a matrix.
    pub shape: Shape,
    /// The format in which the file stores it.
    pub format: Format,
    /// The Hadamard rotation of the basis in which it is stored, if it has one.
    pub rotation: Option<Rotation>,
    /// Which rows it has of a larger weight, if it is one rank's share of that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shard: Option<Shard>,
}

/// Some outputs of a matrix or of every matrix in a stack, or some matrices of a stack.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shard {
    /// The axes of the weight that it is cut from.
    pub whole: Shape,
    /// The axis that is cut, which is not the last.
    pub axis: usize,
    /// The entries of that axis, in ascending order.
    pub runs: Vec<Range<usize>>,
}

impl Weight {
    /// The weight that has only some entries of one axis of this whole one.
    pub fn sharded(&self, axis: usize, runs: &[Range<usize>]) -> Result<Self> {
        let shape = self.shape.with_axis(axis, runs.iter().map(Range::len).sum())?;
        Ok(Self { shape, shard: Some(Shard { whole: self.shape, axis, runs: runs.to_vec() }), ..self.clone() })
    }

    /// The axes of the weight before it was sharded. Whatever decides the order of a sum must go by these.
    pub fn whole_shape(&self) -> Shape {
        self.shard.as_ref().map_or(self.shape, |shard| shard.whole)
    }

    /// The number of bytes that the weight takes in its file.
    pub fn byte_len(&self) -> usize {
        self.format.row_bytes(self.shape.width())
    }

    /// The weight's quantisation blocks as one run of bytes. This is a copy if the file keeps codes and scales apart.
    pub fn bytes(&self, checkpoint: &Checkpoint) -> Result<Bytes> {
        Ok(self.blocks(checkpoint)?.to_bytes())
    }

    /// The weight's quantisation blocks, which are mapped but not yet read.
    pub fn blocks(&self, checkpoint: &Checkpoint) -> Result<Blocks> {
        let name = &self.tensor;
        let tensor = checkpoint.tensor(name).ok_or_else(|| Error(format!("tensor {name} is missing")))?;
        let blocks = checkpoint.blocks(tensor);
        let start = self.first_row * self.format.row_bytes(self.shape.last());
        let end = start + self.format.row_bytes(self.whole_shape().width());
        ensure!(tensor.format == self.format && end <= blocks.byte_len(), "tensor {name} does not match the graph");
        let blocks = blocks.slice(start..end);
        let Some(Shard { whole, axis, runs }) = &self.shard else { return Ok(blocks) };
        let [_, length, stride] = whole.around(*axis);
        let bytes = |entries: usize| self.format.row_bytes(entries * stride);
        Ok(blocks.strided(bytes(length), runs.iter().map(|run| bytes(run.start)..bytes(run.end)).collect()))
    }
}

/// A tensor of floats that is fixed when the graph is built. Two constants are equal if their bits are.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Constant {
    /// The tensor's axes.
    pub shape: Shape,
    /// The values, with the last axis varying fastest.
    pub values: Arc<[f32]>,
}

impl Constant {
    /// A constant with one axis.
    pub fn vector(values: &[f32]) -> Result<Self> {
        Ok(Self { shape: Shape::new(&[values.len()])?, values: values.into() })
    }

    fn identity(&self) -> (Shape, &[u32]) {
        (self.shape, bytemuck::cast_slice(&self.values))
    }
}

impl PartialEq for Constant {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Constant {}

impl Hash for Constant {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.identity().hash(hasher);
    }
}
