//! Nodes and their ops, with the open [`Anchor`] trait for ops that have their own access pattern or state.

use std::any::Any;
use std::fmt::Debug;
use std::iter::Sum;
use std::sync::Arc;

use crate::{Call, Constant, CpuKernel, DType, EntryId, GpuKernel, Input, Primitive, Result, Rows, Shape, State, Type};
use crate::{Weight, arity, ensure};

/// One op and its result.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Node {
    /// A name that is unique in the graph, made from the names that the model used, such as `blk.0.attn_q.linear`.
    pub name: String,
    /// What the node computes.
    pub op: Op,
    /// The type of the node's result.
    pub ty: Type,
    /// The entry point that computes the node, which is that of the graph inputs that it depends on. A node that
    /// depends on none, such as a weight, is in the main entry point and may be read by all.
    pub entry: EntryId,
    /// The layer of the model that the node belongs to. The embedding and the LM head have none.
    pub layer: Option<usize>,
}

/// What a node computes.
#[derive(Debug, Clone)]
pub enum Op {
    /// An input of an entry point.
    Input(Input, EntryId),
    /// A tensor of the model's file.
    Weight(Weight),
    /// Literal floats.
    Constant(Constant),
    /// A declaration of per-sequence state, such as a KV cache.
    State(State),
    /// A primitive, which computes each row of its result from the same row of its operands.
    Row(Primitive),
    /// An op with its own access pattern or state.
    Anchor(Arc<dyn Anchor>),
}

impl Op {
    /// The op's name in dumps.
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
        (anchor.as_ref() as &dyn Any).downcast_ref()
    }

    /// The weight, if this is one.
    pub fn weight(&self) -> Option<&Weight> {
        if let Self::Weight(weight) = self { Some(weight) } else { None }
    }

    /// The primitive, if this is one.
    pub fn primitive(&self) -> Option<Primitive> {
        if let Self::Row(primitive) = self { Some(*primitive) } else { None }
    }

    /// The type of the result, or an error that says what is wrong with the operands.
    pub(crate) fn infer(&self, inputs: &[Type]) -> Result<Type> {
        let leaf = |rows, shape, dtype| arity(inputs).map(|[]| Type { rows, shape, dtype });
        match self {
            Self::Input(Input::Tokens | Input::Positions, _) => leaf(Rows::Tokens, Shape::SCALAR, DType::U32),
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

/// An op that the compiler never decomposes, because it has its own access pattern or state. A type rule and a
/// reference implementation are enough: on a device for which it has no kernel, its reference runs on the CPU.
///
/// An anchor takes at most one state operand. An anchor whose result is state returns that operand, updated.
pub trait Anchor: Any + Debug + Send + Sync {
    /// The op's name in dumps, profiles and registries.
    fn name(&self) -> &'static str;

    /// The op's settings, as a dump stores them.
    fn attributes(&self) -> serde_json::Value {
        serde_json::Value::Null
    }

    /// The type rule: the type of the result, or an error that says what is wrong with the operands.
    fn infer(&self, inputs: &[Type]) -> Result<Type>;

    /// Whether the operand at this index is a weight that the op reads in its stored format, through [`Call::matrix`].
    fn reads_packed(&self, _operand: usize) -> bool {
        false
    }

    /// The op's work in one forward pass, given operands that passed [`Anchor::infer`].
    fn cost(&self, _inputs: &[&Node], _work: Workload) -> Cost {
        Cost::default()
    }

    /// The reference implementation, which computes one segment as plainly as possible.
    fn reference(&self, call: Call<'_, '_>);

    /// A kernel that the CPU backend runs in place of the reference.
    fn cpu_kernel(&self) -> Option<&dyn CpuKernel> {
        None
    }

    /// A kernel that the GPU backend runs for operands of these types.
    fn gpu_kernel(&self, _inputs: &[Type]) -> Option<GpuKernel> {
        None
    }
}

/// The size of a forward pass over one sequence, for estimating its cost.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Workload {
    /// The number of rows in the op's result.
    pub rows: u64,
    /// The size of one element of the KV cache, in bytes.
    pub cache_element_bytes: u64,
    /// The number of tokens that each row attends to.
    pub context: u64,
}

impl Workload {
    /// A workload of `rows` rows that each attend to `context` tokens.
    pub fn new(rows: u64, cache_element_bytes: u64, context: u64) -> Self {
        Self { rows, cache_element_bytes, context }
    }
}

/// The arithmetic and the memory traffic of an op.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Cost {
    /// The number of multiply-accumulates.
    pub macs: u64,
    /// The bytes of weights and state that are moved. Activations are assumed to stay in cache and are not counted.
    pub bytes: u64,
}

impl Sum for Cost {
    fn sum<I: Iterator<Item = Self>>(costs: I) -> Self {
        costs.fold(Self::default(), |a, b| Self { macs: a.macs + b.macs, bytes: a.bytes + b.bytes })
    }
}
