//! The static op graph of a model, and its builder.
//!
//! A graph has two kinds of computing node. A [`Primitive`] sees only one token's row, so it can be fused with its
//! neighbours. An [`Anchor`], such as a matmul or attention, has its own access pattern or state and is never
//! decomposed. Every value has the shape `[rows, up to three static axes]`, and only the number of rows varies from one
//! forward pass to the next.

mod batch;
mod builder;
mod call;
mod entry;
mod error;
mod graph;
mod json;
mod kernel;
mod leaf;
mod op;
mod primitive;
mod state;
mod types;

pub use batch::{Batch, MAX_DRAFT_TOKENS, PAGE_TOKENS, SAMPLED_TOKEN_BIT, Segment};
pub use builder::{Builder, LinearEnds, LinearLayers, Scope, Transform, Value, Weights};
pub use call::{Call, Matrix, Operand, RowStore, StateRef};
pub use entry::{DRAFT_ENTRY, EntryId, MAIN_ENTRY};
pub use error::{Error, Result};
pub use graph::{Graph, NodeId};
pub use json::{AnchorDecoders, GRAPH_VERSION};
pub use kernel::{CpuKernel, GpuKernel, Threads};
pub use leaf::{Constant, Input, Shard, Weight};
pub use op::{Anchor, Cost, Node, Op, Workload};
pub use primitive::{Binary, Primitive, Reduction, Unary};
pub use state::{Extent, MIN_RING_BATCH, State, StateKind};
pub use types::{DType, Rows, Shape, Type, arity};
