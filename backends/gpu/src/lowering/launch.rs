//! A launch as lowering leaves it: a kernel, a grid, and operands that the executor later binds to buffers.

use tensorweld_driver::Grid;
use tensorweld_graph::NodeId;

use crate::weights::BufferRange;

/// A buffer that is bound to a kernel. The batch table, which comes first in every kernel, is not listed.
#[derive(Debug, Clone)]
pub(crate) enum Operand {
    /// An input of the graph, a constant, or a step's result.
    Value(NodeId),
    /// A weight, or a part of one, in the store.
    Stored(BufferRange),
    /// A KV cache or a recurrent state, which binds one buffer for each of its banks.
    State(NodeId),
    /// The whole scratch buffer.
    Scratch,
    /// The scratch from this byte on.
    ScratchFrom(usize),
    /// [`MAX_COUNTERS`](crate::definition::MAX_COUNTERS) words that are zero when a launch starts, and again when it
    /// ends.
    Counters,
}

/// One launch of a kernel.
#[derive(Debug, Clone)]
pub(crate) struct Launch {
    /// The kernel's index in the registry.
    pub kernel: usize,
    pub operands: Vec<Operand>,
    pub grid: Grid,
}

/// The size of the scratch buffer, whose contents last for one fused step.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Scratch {
    pub bytes: usize,
    /// The bytes that are needed besides, for each page of the longest sequence.
    pub page_bytes: usize,
}
