//! What a node is: an input, a weight, a constant, state, a primitive or an anchor.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tensorweld_formats::{Blocks, Bytes, Checkpoint, Format, Rotation};

use crate::{Anchor, DType, EntryId, Error, Primitive, Result, Rows, Shape, State, Type, arity, ensure};

/// A value that the runtime supplies with each step.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Input {
    /// `u32[tokens, 1]`: token ids.
    Tokens,
    /// `f32[tokens, 3]`: RoPE's time, row and column. For text, each equals the token's position.
    Coordinates,
    /// `f32[tokens, width]`: what arrives in place of an id, such as a part of an image. It is zero for text.
    Vectors(usize),
}

impl Input {
    /// The name of its node in the main entry point.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tokens => "tokens",
            Self::Coordinates => "coordinates",
            Self::Vectors(_) => "vectors",
        }
    }
}

/// Consecutive rows of a tensor in the model's file, or all of it.
///
/// Its storage format and rotation are its own affair: to a model, it is the plain matrix or vector.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Weight {
    /// The tensor's name in the file.
    pub tensor: String,
    /// The tensor's row at which this weight starts.
    pub first_row: usize,
    /// `[outputs, inputs]` for a matrix.
    pub shape: Shape,
    /// How it is stored.
    pub format: Format,
    /// The basis of its inputs, if not the ordinary one.
    pub rotation: Option<Rotation>,
}

impl Weight {
    /// Its size in the file.
    pub fn byte_len(&self) -> usize {
        self.format.row_bytes(self.shape.width())
    }

    /// Its blocks in one piece, which is a copy if the file keeps codes and scales apart.
    pub fn bytes(&self, checkpoint: &Checkpoint) -> Result<Bytes> {
        Ok(self.blocks(checkpoint)?.to_bytes())
    }

    /// Its blocks, mapped but not yet read.
    pub fn blocks(&self, checkpoint: &Checkpoint) -> Result<Blocks> {
        let name = &self.tensor;
        let tensor = checkpoint.tensor(name).ok_or_else(|| Error(format!("tensor {name} is missing")))?;
        let (all, start) = (checkpoint.blocks(tensor), self.first_row * self.format.row_bytes(self.shape.last()));
        let range = start..start + self.byte_len();
        ensure!(tensor.format == self.format && range.end <= all.byte_len(), "tensor {name} does not match the graph");
        Ok(all.slice(range))
    }
}

/// Floats fixed when the graph is built.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Constant {
    /// Their shape.
    pub shape: Shape,
    /// The values, last axis fastest.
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

/// What a node computes.
#[derive(Debug, Clone)]
pub enum Op {
    /// An input of an entry point.
    Input(Input, EntryId),
    /// A tensor of the file.
    Weight(Weight),
    /// Literal floats.
    Constant(Constant),
    /// A state declaration.
    State(State),
    /// A row primitive.
    Row(Primitive),
    /// An anchor.
    Anchor(Arc<dyn Anchor>),
}

impl Op {
    /// The name in dumps.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Input(..) => "input",
            Self::Weight(_) => "weight",
            Self::Constant(_) => "constant",
            Self::State(_) => "state",
            Self::Row(primitive) => primitive.name(),
            Self::Anchor(anchor) => anchor.name(),
        }
    }

    /// The anchor, if this is one of type `A`.
    pub fn anchor<A: Anchor>(&self) -> Option<&A> {
        let Self::Anchor(anchor) = self else { return None };
        (anchor.as_ref() as &dyn std::any::Any).downcast_ref()
    }

    /// The weight, if this is one.
    pub fn weight(&self) -> Option<&Weight> {
        if let Self::Weight(weight) = self { Some(weight) } else { None }
    }

    /// The primitive, if this is one.
    pub fn primitive(&self) -> Option<Primitive> {
        if let Self::Row(primitive) = self { Some(*primitive) } else { None }
    }

    pub(crate) fn infer(&self, inputs: &[Type]) -> Result<Type> {
        let leaf = |rows, shape, dtype| arity(inputs).map(|[]| Type { rows, shape, dtype });
        match self {
            Self::Input(Input::Tokens, _) => leaf(Rows::Tokens, Shape::SCALAR, DType::U32),
            Self::Input(Input::Coordinates, _) => leaf(Rows::Tokens, Shape::new(&[3])?, DType::F32),
            Self::Input(Input::Vectors(width), _) => leaf(Rows::Tokens, Shape::new(&[*width])?, DType::F32),
            Self::Weight(weight) => leaf(Rows::Shared, weight.shape, DType::F32),
            Self::Constant(Constant { shape, values }) => {
                ensure!(values.len() == shape.width(), "{} values do not fill {shape}", values.len());
                leaf(Rows::Shared, *shape, DType::F32)
            }
            Self::State(state) => state.check().and_then(|()| leaf(Rows::Shared, state.shape, DType::State)),
            Self::Row(primitive) => primitive.infer(inputs),
            Self::Anchor(anchor) => anchor.infer(inputs),
        }
    }
}
