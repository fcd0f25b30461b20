//! The static op graph of a model, and its builder.
//!
//! A graph has two kinds of computing node. [`Primitive`]s see one token's row and fuse freely. [`Anchor`]s have their
//! own access pattern or state and are never decomposed. Every value is `[rows, up to three static axes]`.

mod anchor;
mod batch;
mod builder;
mod entry;
mod error;
mod graph;
mod json;
mod kernel;
mod op;
mod primitive;
mod state;
mod types;
mod value;

pub use anchor::{Anchor, Call, Cost, Matrix, Operand, RowStore, StateRef, Workload, arity};
pub use batch::{Batch, MAX_DRAFT_TOKENS, PAGE_TOKENS, Segment};
pub use builder::{Builder, Scope, Weights};
pub use entry::{DRAFT_ENTRY, EntryId, MAIN_ENTRY};
pub use error::{Error, Result};
pub use graph::{Graph, Node, NodeId};
pub use json::{AnchorDecoders, GRAPH_VERSION};
pub use kernel::{CpuKernel, GpuKernel, Threads};
pub use op::{Constant, Input, Op, Weight};
pub use primitive::{Binary, Primitive, Reduction, Unary};
pub use state::{Extent, MIN_RING_BATCH, State, StateKind};
pub use types::{DType, Rows, Shape, Type};
pub use value::Value;
