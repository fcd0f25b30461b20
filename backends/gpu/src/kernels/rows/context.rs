//! What a cube of a row program has at hand while its code is expanded.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use cubecl::prelude::*;

use super::io::{Reader, Writer};
use super::schedule::Schedule;
use crate::definition::{Definition, Index};
use crate::kernels::batch_table::{BatchTable, BatchTableExpand};
use crate::kernels::subwarp::SubWarps;

/// A row program with its buffers.
pub(super) struct ProgramBuffers {
    pub schedule: Arc<Schedule>,
    /// The reader of each input.
    pub readers: Vec<Reader>,
    /// The writer of each result.
    pub writers: Vec<Writer>,
    /// Whether prefetched loads must be [pinned](crate::intrinsics::pin) in place.
    pub pins_loads: bool,
}

/// What a cube needs in order to compute the values of its row.
#[derive(CubeType)]
#[allow(dead_code, reason = "some fields are read only from its expansion")]
pub(super) struct RowContext {
    pub table: BatchTable,
    pub row: usize,
    /// The staged values, in shared memory or in scratch.
    pub staged: SliceMut<f32>,
    pub subwarps: SubWarps,
    #[cube(comptime)]
    pub program: Rc<ProgramBuffers>,
    /// In a pass that stages a value, the values that are staged already.
    #[cube(comptime)]
    pub ready: BTreeSet<usize>,
}

impl RowContext {
    pub fn assemble(
        definition: &mut Definition,
        table: BatchTableExpand,
        row: Index,
        staged: SliceExpand<f32, ReadWrite>,
        program: Rc<ProgramBuffers>,
    ) -> RowContextExpand {
        let plane = definition.target.plane;
        let subwarps = SubWarps::__expand_new(definition.scope(), plane);
        RowContextExpand { table, row, staged, subwarps, program, ready: BTreeSet::new() }
    }
}
