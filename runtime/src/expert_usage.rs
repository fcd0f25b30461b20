//! Where the work of offloaded experts has been done.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;
use tensorweld_codegen::offload::ExpertCounters;

/// What has become of the experts that GPUs have [offloaded](crate::LoadOptions::cpu_experts), since the load. Of
/// several ranks, it counts rank 0. A *product* is that of one token with one expert, in one step of matmuls.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ExpertUsage {
    /// The products that a GPU computed from its expert cache, in forward passes that did not stream.
    pub hits: u64,
    /// The products that the CPU computed.
    pub misses: u64,
    /// The bytes of experts that have taken the place of others in an expert cache.
    pub admitted_bytes: u64,
    /// The bytes of experts that were streamed.
    pub streamed_bytes: u64,
    /// Whether a GPU gave other bits than the CPU at load, and so leaves all its offloaded experts to the CPU.
    pub cpu_only: bool,
}

impl ExpertUsage {
    /// Adds up the counters of all GPUs, if there are any.
    pub(crate) fn of(counters: &[Arc<ExpertCounters>]) -> Option<Self> {
        let add = |sum: Self, own: &Arc<ExpertCounters>| Self {
            hits: sum.hits + own.hits.load(Relaxed),
            misses: sum.misses + own.misses.load(Relaxed),
            admitted_bytes: sum.admitted_bytes + own.admitted_bytes.load(Relaxed),
            streamed_bytes: sum.streamed_bytes + own.streamed_bytes.load(Relaxed),
            cpu_only: sum.cpu_only || own.is_cpu_only.load(Relaxed),
        };
        (!counters.is_empty()).then(|| counters.iter().fold(Self::default(), add))
    }
}
