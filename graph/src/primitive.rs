//! Row primitives and their type rules. A primitive computes each token's row from that token's rows alone.

use serde::{Deserialize, Serialize};

use crate::{DType, Result, Rows, Shape, Type, arity, ensure};

/// A function of one number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unary {
    /// `−x`
    Neg,
    /// `eˣ`
    Exp,
    /// `√x`
    Sqrt,
    /// `1 / √x`
    Rsqrt,
    /// `1 / (1 + e⁻ˣ)`
    Sigmoid,
    /// `ln(1 + eˣ)`, without overflow.
    Softplus,
    /// The sine of radians.
    Sin,
    /// The cosine of radians.
    Cos,
}

/// A function of two numbers, applied with broadcasting.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Binary {
    /// `a + b`
    Add,
    /// `a − b`
    Sub,
    /// `a · b`
    Mul,
    /// `a / b`
    Div,
    /// `max(a, b)`
    Max,
    /// `min(a, b)`
    Min,
}

/// A way of reducing one axis to a single element.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reduction {
    /// The sum. The order of its additions depends only on the shape.
    Sum,
    /// The largest element.
    Max,
}

/// An op on rows of floats. An `axis` counts the static axes, from the outermost.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "each variant's text names its fields")]
pub enum Primitive {
    /// Applies a function to each element.
    Unary(Unary),
    /// Applies a function to each pair of elements of two operands, with broadcasting.
    Binary(Binary),
    /// Reduces `axis`, which is kept with a length of one.
    Reduce { reduction: Reduction, axis: usize },
    /// Gives the same elements another shape.
    Reshape(Shape),
    /// Takes `length` entries of `axis`, from `start`.
    Slice { axis: usize, start: usize, length: usize },
    /// Concatenates the operands along `axis`.
    Concat { axis: usize },
    /// Exchanges the first two axes.
    Transpose,
    /// Exchanges elements `2i` and `2i + 1`.
    PairSwap,
    /// Takes the elements of the first operand at the indices in the second. An index past the end gives the last
    /// element.
    Gather,
    /// The normalised Sylvester-Walsh-Hadamard transform of each run of `block` elements.
    Hadamard { block: usize },
    /// Sinkhorn-Knopp normalisation, which scales a `[4, 4]` matrix until its rows and columns each add up to about
    /// one. Each of the `rounds` divides the rows by their sums and then the columns, but the first round divides only
    /// the columns. The second operand is an epsilon that is added to every sum.
    Sinkhorn { rounds: usize },
    /// Quantises each run of `group` elements symmetrically: to integers in −127..=127, times one scale.
    Quantise { group: usize },
}

impl Primitive {
    /// The primitive's name in dumps.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Unary(Unary::Neg) => "neg",
            Self::Unary(Unary::Exp) => "exp",
            Self::Unary(Unary::Sqrt) => "sqrt",
            Self::Unary(Unary::Rsqrt) => "rsqrt",
            Self::Unary(Unary::Sigmoid) => "sigmoid",
            Self::Unary(Unary::Softplus) => "softplus",
            Self::Unary(Unary::Sin) => "sin",
            Self::Unary(Unary::Cos) => "cos",
            Self::Binary(Binary::Add) => "add",
            Self::Binary(Binary::Sub) => "sub",
            Self::Binary(Binary::Mul) => "mul",
            Self::Binary(Binary::Div) => "div",
            Self::Binary(Binary::Max) => "maximum",
            Self::Binary(Binary::Min) => "minimum",
            Self::Reduce { reduction: Reduction::Sum, .. } => "sum",
            Self::Reduce { reduction: Reduction::Max, .. } => "max",
            Self::Reshape(_) => "reshape",
            Self::Slice { .. } => "slice",
            Self::Concat { .. } => "concat",
            Self::Transpose => "transpose",
            Self::PairSwap => "pair_swap",
            Self::Gather => "gather",
            Self::Hadamard { .. } => "hadamard",
            Self::Sinkhorn { .. } => "sinkhorn",
            Self::Quantise { .. } => "quantise",
        }
    }

    /// Whether each output element depends only on the input elements at its own index.
    pub fn is_elementwise(&self) -> bool {
        matches!(self, Self::Unary(_) | Self::Binary(_))
    }

    /// The type of the result, or an error that says what is wrong with the operands.
    pub fn infer(&self, inputs: &[Type]) -> Result<Type> {
        let mut rows = Rows::Shared;
        for (operand, input) in inputs.iter().enumerate() {
            if *self == Self::Gather && operand == 1 {
                ensure!(input.dtype == DType::U32, "expected indices, found {input}");
            } else {
                ensure!(input.dtype == DType::F32, "expected floats, found {input}");
            }
            if input.rows != Rows::Shared {
                ensure!(rows == Rows::Shared || rows == input.rows, "token rows and output rows do not mix");
                rows = input.rows;
            }
        }
        let shapes: Vec<Shape> = inputs.iter().map(|input| input.shape).collect();
        let shape = match *self {
            Self::Binary(_) => arity(&shapes).and_then(|[a, b]| a.broadcast(&b))?,
            Self::Concat { axis } => concatenated(&shapes, axis)?,
            Self::Gather => arity(&shapes).map(|[_, indices]| indices)?,
            Self::Sinkhorn { rounds } => {
                let [matrix, eps] = arity(&shapes)?;
                ensure!(matrix.axes() == [4, 4] && eps.width() == 1, "expected a matrix of [4, 4] and a number");
                ensure!((1..=1024).contains(&rounds), "{rounds} rounds are not 1 to 1024");
                matrix
            }
            _ => arity(&shapes).and_then(|[x]| self.result_shape(x))?,
        };
        let dtype = if let Self::Quantise { group } = *self { DType::Int8 { group } } else { DType::F32 };
        Ok(Type { rows, shape, dtype })
    }

    /// The shape of the result, for a primitive with one operand.
    fn result_shape(&self, x: Shape) -> Result<Shape> {
        let in_runs_of = |run: usize| {
            ensure!(x.last().is_multiple_of(run), "the last axis of {x} is not a multiple of {run}");
            Ok(x)
        };
        match *self {
            Self::Unary(_) | Self::Binary(_) | Self::Concat { .. } | Self::Gather | Self::Sinkhorn { .. } => Ok(x),
            Self::Reduce { axis, .. } => x.with_axis(axis, 1),
            Self::Reshape(shape) => {
                ensure!(shape.width() == x.width(), "expected {} values to make {shape}, found {x}", shape.width());
                Ok(shape)
            }
            Self::Slice { axis, start, length } => {
                let end = start.saturating_add(length);
                ensure!(end <= x.axis(axis)?, "{start}..{end} lies outside axis {axis} of {x}");
                x.with_axis(axis, length)
            }
            Self::Transpose => x.with_axis(0, x.axis(1)?)?.with_axis(1, x.axis(0)?),
            Self::PairSwap => in_runs_of(2),
            Self::Hadamard { block } => {
                ensure!(block.is_power_of_two(), "Hadamard block {block} is not a power of two");
                in_runs_of(block)
            }
            Self::Quantise { group } => {
                ensure!(group.is_multiple_of(16), "quantisation group {group} is not a multiple of 16");
                in_runs_of(group)
            }
        }
    }
}

/// The shape that results from concatenating `shapes` along `axis`.
fn concatenated(shapes: &[Shape], axis: usize) -> Result<Shape> {
    ensure!(!shapes.is_empty(), "there is nothing to concatenate");
    let first = shapes[0];
    let mut length = 0usize;
    for shape in shapes {
        ensure!(shape.with_axis(axis, 1)? == first.with_axis(axis, 1)?, "{first} and {shape} differ off axis {axis}");
        length = length.saturating_add(shape.axis(axis)?);
    }
    first.with_axis(axis, length)
}
