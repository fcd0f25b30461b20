//! How many sequences a model runs at once by default, and how many snapshots of recurrent state it keeps.

use tensorweld_driver::AdapterKind;
use tensorweld_graph::PAGE_TOKENS;

use super::budget::{Budget, SlotDemand};
use crate::device::{HostMemory, ResolvedDevice};
use crate::distributed::DeviceAssignment;
use crate::kv_cache::{CacheLimits, Capacity};
use crate::scheduler::MIN_DEFAULT_PARALLEL;

/// The slots for the prefix cache's snapshots that are worth a shorter context.
const SNAPSHOT_SLOTS: usize = 12;
/// The most slots, where snapshots may take all that the budget has for them.
const MAX_SLOTS: usize = 1 << 16;
/// The entries of the prefix cache on a device that does not tell its memory.
const UNBUDGETED_ENTRIES: usize = 48;
const MAX_DEFAULT_PARALLEL: usize = 256;
/// A CPU's matmuls are bound by arithmetic from about this many rows, so further sequences add no speed.
const CPU_PARALLEL: usize = 32;
/// A GPU runs one sequence for about this much of its memory. A sequence's logits and their scratch take a hundredth of
/// it.
const GPU_BYTES_PER_SEQUENCE: u64 = 280_000_000;
/// By default, no more sequences run than the KV cache holds at this length.
const TYPICAL_SEQUENCE_TOKENS: usize = 2048;

/// The most sequences that it pays to decode together on these devices.
pub(super) fn max_default_parallel(devices: &[ResolvedDevice], budget: &Budget) -> usize {
    let of_device = |(index, device): (usize, &ResolvedDevice)| match (device, budget.limit(index)) {
        (ResolvedDevice::Gpu(gpu), _) if gpu.kind == AdapterKind::Software => CPU_PARALLEL,
        (ResolvedDevice::Cpu | ResolvedDevice::Reference, _) | (_, None) => CPU_PARALLEL,
        (_, Some(bytes)) => 1 << (bytes / GPU_BYTES_PER_SEQUENCE).max(1).ilog2().min(MAX_DEFAULT_PARALLEL.ilog2()),
    };
    devices.iter().enumerate().map(of_device).fold(MAX_DEFAULT_PARALLEL, usize::min).max(MIN_DEFAULT_PARALLEL)
}

/// The number of sequences that run at once by default, of at most `max`.
pub(super) fn default_parallel(capacity: Capacity, max: usize) -> usize {
    let by_pages = capacity.pages / (TYPICAL_SEQUENCE_TOKENS / PAGE_TOKENS);
    capacity.slots.saturating_sub(SNAPSHOT_SLOTS).min(by_pages).clamp(MIN_DEFAULT_PARALLEL, max)
}

/// The slots that are worth a shorter context, given the option `parallel`.
pub(super) fn wanted_slots(parallel: Option<usize>) -> usize {
    parallel.unwrap_or(MIN_DEFAULT_PARALLEL) + SNAPSHOT_SLOTS
}

/// The slots for at most `sequences` running requests, and for snapshots if the model `needs_snapshots`.
///
/// A card's memory is better spent on the KV cache, since further snapshots can lie in the host's.
pub(super) fn slot_demand(
    parallel: Option<usize>,
    sequences: usize,
    needs_snapshots: bool,
    assignments: &[DeviceAssignment],
    budget: &Budget,
) -> SlotDemand {
    let is_unbounded = needs_snapshots && !assignments.iter().any(is_card) && has_budget(assignments, budget);
    SlotDemand {
        wanted: wanted_slots(parallel),
        max: if is_unbounded { MAX_SLOTS } else { sequences + SNAPSHOT_SLOTS },
    }
}

/// What bounds the prefix cache besides `capacity`.
pub(super) fn cache_limits(
    assignments: &[DeviceAssignment],
    budget: &Budget,
    capacity: Capacity,
    host: Option<HostMemory>,
) -> CacheLimits {
    CacheLimits {
        host_slots: host_slots(assignments, budget, capacity, host),
        max_entries: (!has_budget(assignments, budget)).then_some(UNBUDGETED_ENTRIES),
    }
}

/// Whether the memory of every device is known.
fn has_budget(assignments: &[DeviceAssignment], budget: &Budget) -> bool {
    (0..assignments.len()).all(|device| budget.limit(device).is_some())
}

/// How many snapshots may lie in the host's memory. They get half of what it has left, if the model is on a card.
fn host_slots(
    assignments: &[DeviceAssignment],
    budget: &Budget,
    capacity: Capacity,
    host: Option<HostMemory>,
) -> usize {
    let Some(host) = host.filter(|_| assignments.iter().any(is_card)) else { return 0 };
    let on_host = (0..assignments.len()).filter(|&index| !is_card(&assignments[index]));
    let left = on_host.filter_map(|index| budget.left_beside(index, capacity)).fold(host.free, u64::min);
    let slot_bytes: usize = assignments.iter().map(|assignment| assignment.memory.slot).sum();
    (left / 2).checked_div(slot_bytes as u64).map_or(0, |slots| slots.min(MAX_SLOTS as u64) as usize)
}

/// Whether a device has memory of its own.
pub(super) fn is_card(assignment: &DeviceAssignment) -> bool {
    match &assignment.resolved {
        ResolvedDevice::Gpu(gpu) => gpu.kind == AdapterKind::Discrete,
        ResolvedDevice::TypicalGpu { .. } => true,
        ResolvedDevice::Cpu | ResolvedDevice::Reference => false,
    }
}
