//! Reports of how far a load has got.

use std::ops::ControlFlow;

/// How far loading has got. A GPU's kernels come before the weights; the CPU has none to compile.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum LoadProgress {
    /// Kernels are being compiled, or read from the cache on disk.
    Kernels {
        /// The number of kernels that are ready.
        done: u64,
        /// The number of kernels in all.
        total: u64,
    },
    /// Weights are being read.
    Weights {
        /// The bytes that are in place.
        done: u64,
        /// The bytes in all.
        total: u64,
    },
}

/// Hears of a load's progress, from any thread. It may break to cancel the load.
pub(crate) type ProgressListener<'a> = &'a (dyn Fn(LoadProgress) -> ControlFlow<()> + Sync);
