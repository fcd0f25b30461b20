//! Shares memory out among routed experts: what the host keeps of them, and what a GPU has for those that it offloads.

use tensorweld_codegen::offload::{Offload, OffloadedStep};
use tensorweld_graph::PAGE_TOKENS;

use super::budget::Budget;
use super::concurrency::{is_card, wanted_slots};
use crate::distributed::DeviceAssignment;
use crate::scheduler::MIN_DEFAULT_PARALLEL;
use crate::{ExpertStreaming, LoadOptions};

/// The share of the host's spare memory that experts take if not all of them fit. The system needs the rest to cache
/// the pages of the others.
pub(super) const RESIDENT_SHARE: f64 = 0.75;
/// Buffers for streaming of this size keep a link busy, though not through a whole layer's attention. It is what a GPU
/// gets that does not tell its memory.
const MODEST_STREAM_BYTES: usize = 512 << 20;

/// The bytes of all of a GPU's offloaded experts.
pub(crate) fn offloaded_bytes(offload: &Offload) -> usize {
    offload.host.steps().iter().map(OffloadedStep::bytes).sum()
}

/// The memory with which streaming is double-buffered: one step's experts arrive while those of the last are multiplied.
fn full_stream_bytes(offload: &Offload) -> usize {
    2 * offload.host.steps().iter().map(OffloadedStep::bytes).fold(0, usize::max)
}

/// Whether every GPU that offloads experts has useful buffers for streaming them.
pub(super) fn have_room_to_stream(assignments: &[DeviceAssignment]) -> bool {
    let mut offloads = assignments.iter().filter_map(|assignment| assignment.offload.as_ref());
    offloads.all(|offload| offload.stream_bytes >= (full_stream_bytes(offload) / 2).min(MODEST_STREAM_BYTES))
}

/// Gives each GPU the expert cache that the options ask for, but no more than all its offloaded experts take.
pub(super) fn take_stated_caches(options: &LoadOptions, assignments: &mut [DeviceAssignment]) {
    let stated = usize::try_from(options.expert_cache.unwrap_or(0)).unwrap_or(usize::MAX);
    for assignment in assignments {
        set_cache(assignment, stated);
    }
}

fn set_cache(assignment: &mut DeviceAssignment, bytes: usize) {
    let Some(offload) = &mut assignment.offload else { return };
    offload.cache_bytes = bytes.min(offloaded_bytes(offload));
    assignment.memory.working += offload.cache_bytes;
}

/// The contexts, in tokens, that memory for experts must leave room for.
#[derive(Clone, Copy)]
pub(super) struct Contexts {
    /// What one sequence gets in any case.
    pub preferred: usize,
    /// The most that a sequence can use.
    pub longest: usize,
}

/// Gives each GPU that offloads experts its buffers for streaming and, on a card, a default expert cache, from what one
/// sequence of the preferred context leaves.
///
/// The buffers take up to half of that. Of the rest, the sequences keep up to half, and the cache takes what remains.
pub(super) fn take_spare_memory(
    options: &LoadOptions,
    contexts: Contexts,
    assignments: &mut [DeviceAssignment],
    budget: &mut Budget,
) {
    for index in 0..assignments.len() {
        let assignment = &mut assignments[index];
        let has_default_cache = options.expert_cache.is_none() && is_card(assignment);
        let Some(offload) = &mut assignment.offload else { continue };
        let spare =
            budget.spare_beside(index, contexts.preferred).map(|bytes| usize::try_from(bytes).unwrap_or(usize::MAX));
        let streams =
            options.stream_experts != ExpertStreaming::Never && offload.cache_bytes < offloaded_bytes(offload);
        if streams {
            offload.stream_bytes = full_stream_bytes(offload).min(spare.map_or(MODEST_STREAM_BYTES, |spare| spare / 2));
            assignment.memory.working += offload.stream_bytes;
        }
        if let Some(spare) = spare.filter(|_| has_default_cache) {
            let spare = spare - offload.stream_bytes;
            let memory = assignment.memory;
            let pages =
                contexts.longest.div_ceil(PAGE_TOKENS).saturating_mul(options.parallel.unwrap_or(MIN_DEFAULT_PARALLEL));
            // Slots get no more than half of what is left for state.
            let slot_bytes = memory.slot.saturating_mul(2 * wanted_slots(options.parallel));
            let wanted_for_state = pages.saturating_mul(memory.page + memory.page_extra).saturating_add(slot_bytes);
            set_cache(assignment, spare - wanted_for_state.min(spare / 2));
        }
        budget.charge(assignments);
    }
}
