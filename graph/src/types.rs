//! The type of a value: which rows it has, and the shape and element type of one row.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Error, Result, ensure};

/// The only dynamic axis of a value.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rows {
    /// A single row that serves every token of every forward pass: a weight, a constant or a function of those.
    Shared,
    /// A row for each token of the batch.
    Tokens,
    /// A row for each token whose output was requested.
    Outputs,
}

/// The element type of a value.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DType {
    /// 32-bit floats. A weight has this type in whatever format it is stored.
    F32,
    /// 32-bit indices, such as token ids or the ids of experts.
    U32,
    /// Quantised activations: signed bytes with a scale for each group. Each backend has its own layout for them.
    Int8 {
        /// The number of consecutive values that share a scale.
        group: usize,
    },
    /// A handle on per-sequence state.
    State,
}

/// The shape of one row: one to three static axes, outermost first.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "Vec<usize>", into = "Vec<usize>")]
pub struct Shape {
    /// The axes, with leading ones added to make three.
    padded: [usize; Shape::MAX_RANK],
    rank: usize,
}

impl Shape {
    /// The maximum number of axes that a row may have.
    pub const MAX_RANK: usize = 3;
    /// The shape of a single number.
    pub const SCALAR: Self = Self { padded: [1; Self::MAX_RANK], rank: 1 };

    /// A shape with these axes, none of them empty.
    pub fn new(axes: &[usize]) -> Result<Self> {
        ensure!((1..=Self::MAX_RANK).contains(&axes.len()), "shape {axes:?} must have one to three axes");
        let width = axes.iter().try_fold(1usize, |width, &axis| width.checked_mul(axis));
        ensure!(width.is_some_and(|width| width > 0), "shape {axes:?} is empty or too large");
        let mut padded = [1; Self::MAX_RANK];
        padded[Self::MAX_RANK - axes.len()..].copy_from_slice(axes);
        Ok(Self { padded, rank: axes.len() })
    }

    /// The axes, outermost first.
    pub fn axes(&self) -> &[usize] {
        &self.padded[Self::MAX_RANK - self.rank..]
    }

    /// The axes, with leading ones added to make three.
    pub fn padded(&self) -> [usize; Self::MAX_RANK] {
        self.padded
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The length of the innermost axis.
    pub fn last(&self) -> usize {
        self.padded[Self::MAX_RANK - 1]
    }

    /// The number of elements.
    pub fn width(&self) -> usize {
        self.padded.iter().product()
    }

    /// The length of one axis.
    pub fn axis(&self, axis: usize) -> Result<usize> {
        self.axes().get(axis).copied().ok_or_else(|| Error(format!("shape {self} has no axis {axis}")))
    }

    /// This shape with one axis resized.
    pub fn with_axis(&self, axis: usize, length: usize) -> Result<Self> {
        self.axis(axis)?;
        let mut axes = self.axes().to_vec();
        axes[axis] = length;
        Self::new(&axes)
    }

    /// The product of the axes before `axis`, the length of `axis`, and the product of the axes after it.
    ///
    /// Panics if the shape has no such axis.
    pub fn around(&self, axis: usize) -> [usize; 3] {
        let axes = self.axes();
        [axes[..axis].iter().product(), axes[axis], axes[axis + 1..].iter().product()]
    }

    /// The shape that both shapes broadcast to, as in NumPy: axes align on the right, and a length of one is repeated.
    pub fn broadcast(&self, other: &Self) -> Result<Self> {
        let pairs = || self.padded.iter().zip(other.padded);
        ensure!(pairs().all(|(&a, b)| a == b || a == 1 || b == 1), "shapes {self} and {other} do not broadcast");
        let padded: Vec<usize> = pairs().map(|(&a, b)| a.max(b)).collect();
        Self::new(&padded[Self::MAX_RANK - self.rank.max(other.rank)..])
    }
}

impl TryFrom<Vec<usize>> for Shape {
    type Error = Error;

    fn try_from(axes: Vec<usize>) -> Result<Self> {
        Self::new(&axes)
    }
}

impl From<Shape> for Vec<usize> {
    fn from(shape: Shape) -> Self {
        shape.axes().to_vec()
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.axes())
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// The type of a value.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Type {
    /// Which rows the value has.
    pub rows: Rows,
    /// The shape of one row.
    pub shape: Shape,
    /// The element type.
    pub dtype: DType,
}

impl Type {
    /// The type of a value with these rows, each of which is floats of this shape.
    pub fn f32(rows: Rows, shape: Shape) -> Self {
        Self { rows, shape, dtype: DType::F32 }
    }

    /// This type with rows of another shape.
    pub fn with_shape(&self, axes: &[usize]) -> Result<Self> {
        Ok(Self { shape: Shape::new(axes)?, ..*self })
    }

    /// Whether a value of this type is a handle on per-sequence state.
    pub fn is_state(&self) -> bool {
        self.dtype == DType::State
    }

    /// The number of elements in a row.
    pub fn width(&self) -> usize {
        self.shape.width()
    }

    /// The axes of a row of floats that must have exactly `N` of them. `what` names the operand in the error.
    pub fn float_axes<const N: usize>(&self, what: &str) -> Result<[usize; N]> {
        let axes = self.shape.axes().try_into().ok().filter(|_| self.dtype == DType::F32);
        axes.ok_or_else(|| Error(format!("{what} must be floats with {N} static axes, not {self}")))
    }
}

/// The operands as an array, or an error if there are not exactly `N` of them.
pub fn arity<T: Copy, const N: usize>(inputs: &[T]) -> Result<[T; N]> {
    inputs.try_into().map_err(|_| Error(format!("expected {N} operands, found {}", inputs.len())))
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::F32 => write!(f, "f32"),
            Self::U32 => write!(f, "u32"),
            Self::Int8 { group } => write!(f, "int8/{group}"),
            Self::State => write!(f, "state"),
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = match self.rows {
            Rows::Shared => "",
            Rows::Tokens => "tokens, ",
            Rows::Outputs => "outputs, ",
        };
        let axes: Vec<String> = self.shape.axes().iter().map(usize::to_string).collect();
        write!(f, "{}[{rows}{}]", self.dtype, axes.join(", "))
    }
}
