//! Handles on nodes, with the primitives as methods and operators.

use std::ops::{self, Range};

use crate::{Binary, NodeId, Op, Primitive, Reduction, Result, Scope, Shape, State, Unary};

/// A value in a graph under construction. Unless a method names an axis, it works on the last one.
#[derive(Clone, Copy)]
pub struct Value<'g> {
    pub(crate) scope: Scope<'g>,
    pub(crate) id: NodeId,
}

impl<'g> Value<'g> {
    /// The scope that names what is computed from this value.
    pub fn scope(self) -> Scope<'g> {
        self.scope
    }

    /// The same value, with what is computed from it named under `scope`.
    pub fn within(self, scope: Scope<'g>) -> Self {
        Self { scope, ..self }
    }

    /// The shape of a row. Once the builder has failed, every value is a scalar.
    pub fn shape(self) -> Shape {
        self.scope.builder.graph.borrow().as_ref().map_or(Shape::SCALAR, |graph| graph[self.id].ty.shape)
    }

    /// The declaration behind a handle on state.
    #[doc(hidden)]
    pub fn declaration(self) -> Option<State> {
        self.scope.builder.graph.borrow().as_ref().ok()?.state(self.id)
    }

    /// This value, after checking that its rows have exactly these axes.
    pub fn expect_shape(self, axes: &[usize]) -> Self {
        self.check_shape("", axes)
    }

    /// As [`expect_shape`](Self::expect_shape), naming the op that needs them.
    pub fn operand_of(self, op: &str, axes: &[usize]) -> Self {
        self.check_shape(&format!(" for {op}"), axes)
    }

    fn check_shape(self, purpose: &str, axes: &[usize]) -> Self {
        let name = self.scope.builder.graph.borrow().as_ref().map(|graph| graph[self.id].name.clone()).ok();
        if let Some(name) = name.filter(|_| self.shape().axes() != axes) {
            self.scope.fail(format!("{name} has shape {}; expected {axes:?}{purpose}", self.shape()));
        }
        self
    }

    /// `eˣ`
    pub fn exp(self) -> Self {
        self.unary(Unary::Exp)
    }

    /// `√x`
    pub fn sqrt(self) -> Self {
        self.unary(Unary::Sqrt)
    }

    /// `1 / √x`
    pub fn rsqrt(self) -> Self {
        self.unary(Unary::Rsqrt)
    }

    /// `1 / (1 + e⁻ˣ)`
    pub fn sigmoid(self) -> Self {
        self.unary(Unary::Sigmoid)
    }

    /// `ln(1 + eˣ)`
    pub fn softplus(self) -> Self {
        self.unary(Unary::Softplus)
    }

    /// The sine.
    pub fn sin(self) -> Self {
        self.unary(Unary::Sin)
    }

    /// The cosine.
    pub fn cos(self) -> Self {
        self.unary(Unary::Cos)
    }

    /// The larger of each element and the one of `other`.
    pub fn maximum(self, other: Self) -> Self {
        Self::row(Ok(Primitive::Binary(Binary::Max)), &[self, other])
    }

    /// Each element, raised to `least` if it is below that.
    pub fn at_least(self, least: f32) -> Self {
        self.maximum(self.scope.constant(&[least]))
    }

    /// Each element, lowered to `most` if it is above that.
    pub fn at_most(self, most: f32) -> Self {
        Self::row(Ok(Primitive::Binary(Binary::Min)), &[self, self.scope.constant(&[most])])
    }

    /// Folds an axis, which stays with length one.
    pub fn reduce(self, reduction: Reduction, axis: usize) -> Self {
        self.apply(Primitive::Reduce { reduction, axis })
    }

    /// The sum.
    pub fn sum(self) -> Self {
        self.reduce(Reduction::Sum, self.last_axis())
    }

    /// The maximum.
    pub fn max(self) -> Self {
        self.reduce(Reduction::Max, self.last_axis())
    }

    /// The mean.
    pub fn mean(self) -> Self {
        self.sum() / self.shape().last() as f32
    }

    /// The same elements under other axes.
    pub fn reshape(self, axes: &[usize]) -> Self {
        if self.shape().axes() == axes {
            return self;
        }
        Self::row(Shape::new(axes).map(Primitive::Reshape), &[self])
    }

    /// The same elements on one axis.
    pub fn flatten(self) -> Self {
        self.reshape(&[self.shape().width()])
    }

    /// A range of elements.
    pub fn slice(self, range: Range<usize>) -> Self {
        if range == (0..self.shape().last()) {
            return self;
        }
        self.apply(Primitive::Slice { axis: self.last_axis(), start: range.start, length: range.len() })
    }

    /// Consecutive parts with these lengths, which must add up to the whole.
    pub fn split<const N: usize>(self, lengths: [usize; N]) -> [Self; N] {
        let mut axes = self.shape().axes().to_vec();
        axes[self.last_axis()] = lengths.iter().sum();
        let (whole, mut end) = (self.operand_of("split", &axes), 0);
        lengths.map(|length| {
            end += length;
            whole.slice(end - length..end)
        })
    }

    /// This value followed by another.
    pub fn concat(self, other: Self) -> Self {
        Self::row(Ok(Primitive::Concat { axis: self.last_axis() }), &[self, other])
    }

    /// Exchanges the first two axes.
    pub fn transpose(self) -> Self {
        self.apply(Primitive::Transpose)
    }

    /// Exchanges elements `2i` and `2i + 1`.
    pub fn pair_swap(self) -> Self {
        self.apply(Primitive::PairSwap)
    }

    /// The elements at `indices`, counting through the whole row.
    pub fn gather(self, indices: Self) -> Self {
        Self::row(Ok(Primitive::Gather), &[self, indices])
    }

    /// The normalised Hadamard transform of each run of `block` elements.
    pub fn hadamard(self, block: usize) -> Self {
        self.apply(Primitive::Hadamard { block })
    }

    /// Sinkhorn's balancing of a `[4, 4]` matrix, with `margin` added to every sum that divides.
    pub fn sinkhorn(self, rounds: usize, margin: f32) -> Self {
        Self::row(Ok(Primitive::Sinkhorn { rounds }), &[self, self.scope.constant(&[margin])])
    }

    fn last_axis(self) -> usize {
        self.shape().rank() - 1
    }

    fn unary(self, unary: Unary) -> Self {
        self.apply(Primitive::Unary(unary))
    }

    fn apply(self, primitive: Primitive) -> Self {
        Self::row(Ok(primitive), &[self])
    }

    /// The result is named under the newest of its operands' scopes, so a residual sum belongs to the current layer.
    fn row(primitive: Result<Primitive>, inputs: &[Self]) -> Self {
        let newest = inputs.iter().map(|input| input.scope.path).max().unwrap_or_default();
        let name = primitive.as_ref().map_or("", Primitive::name);
        Scope { path: newest, ..inputs[0].scope }.node(name, primitive.map(Op::Row), inputs)
    }
}

impl ops::Neg for Value<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(Unary::Neg)
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        impl ops::$operator for Value<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                Self::row(Ok(Primitive::Binary(Binary::$operator)), &[self, other])
            }
        }

        impl ops::$operator<f32> for Value<'_> {
            type Output = Self;

            fn $method(self, other: f32) -> Self {
                ops::$operator::$method(self, self.scope.constant(&[other]))
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);
