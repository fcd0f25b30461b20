//! A model's place on a machine: which devices hold which layers, and how long a context their memory leaves.

use std::sync::Arc;

use tensorweld_codegen::PipelineSchedule;
use tensorweld_codegen::offload::{ExpertCounters, Offload};

use super::Settings;
use super::budget::Budget;
use crate::device::ResolvedDevice;
use crate::distributed::DeviceAssignment;
use crate::kv_cache::{CacheLimits, Capacity};
use crate::units::bytes;

/// All that is decided about a model's devices and memory before any weight is read.
pub(crate) struct Placement {
    /// The devices in the order of their layers. The CPU may follow, for ops without a GPU kernel.
    pub assignments: Vec<DeviceAssignment>,
    /// The CPU, if it has no steps of its own but holds the experts that GPUs have offloaded.
    pub expert_host: Option<DeviceAssignment>,
    pub schedule: PipelineSchedule,
    /// The settings, with the context cut to what fits.
    pub settings: Settings,
    pub budget: Budget,
    /// The slots and pages that the budget has room for.
    pub capacity: Capacity,
    /// The number of requests that are to run at once.
    pub parallel: usize,
    pub cache_limits: CacheLimits,
    pub has_experts: bool,
    /// Why these devices, where that is more than the user's word.
    pub reason: Option<String>,
    /// A note on what cut the context, if anything did.
    pub context_note: Option<String>,
    /// If the model does not fit: the sizes, and the options that would help.
    pub refusal: Option<String>,
}

impl Placement {
    /// Every device that takes part, in the order of the budget.
    pub fn devices(&self) -> impl Iterator<Item = &DeviceAssignment> {
        self.assignments.iter().chain(&self.expert_host)
    }

    /// The counters of each GPU that offloads experts.
    pub fn expert_counters(&self) -> Vec<Arc<ExpertCounters>> {
        self.assignments
            .iter()
            .flat_map(|assignment| &assignment.offload)
            .map(|offload| offload.counters.clone())
            .collect()
    }

    /// The devices, in words.
    pub fn label(&self) -> String {
        self.devices().map(|assignment| assignment.label.as_str()).collect::<Vec<_>>().join(" + ")
    }

    /// The device that has the head.
    pub fn head(&self) -> &DeviceAssignment {
        self.assignments
            .iter()
            .find(|assignment| assignment.has_head)
            .expect("the last range of layers ends with the head")
    }

    /// Says which hardware computes which layers, in words that depend neither on the threads nor on a GPU's number.
    pub fn arithmetic(&self) -> String {
        let describe = |assignment: &DeviceAssignment| match &assignment.resolved {
            ResolvedDevice::Gpu(gpu) => {
                // Metal's compiler comes with the operating system.
                let system =
                    sysinfo::System::os_version().filter(|_| cfg!(target_vendor = "apple")).unwrap_or_default();
                format!("{}, {}, {}{system}: {}", gpu.name, gpu.interface, gpu.compiler(), assignment.describe_work())
            }
            _ => format!("{}, {}: {}", assignment.device, self.settings.cpu.arithmetic(), assignment.describe_work()),
        };
        self.devices().map(describe).collect::<Vec<_>>().join("; ")
    }

    /// All that was decided for the user, as lines for the start-up log.
    pub fn notes(&self) -> Vec<String> {
        let mut notes = Vec::from_iter(self.reason.iter().map(|why| format!("running on {}: {why}", self.label())));
        for assignment in self.devices() {
            if self.devices().count() > 1 {
                let weights = bytes(assignment.memory.weights as u64);
                notes.push(format!("{} has {}: {weights} of weights", assignment.device, assignment.describe_work()));
            }
            if let Some(Offload { cache_bytes, stream_bytes, .. }) = assignment.offload {
                let [cache, stream] = [cache_bytes, stream_bytes].map(|size| bytes(size as u64));
                notes.push(format!(
                    "{} has an expert cache of {cache}, and {stream} for streaming experts",
                    assignment.device
                ));
            }
            if assignment.mapped_bytes > 0 {
                let experts = bytes(assignment.mapped_bytes);
                notes.push(format!("{experts} of experts do not fit in memory, and are read from the file as needed"));
            }
        }
        notes.extend(self.context_note.clone());
        notes
    }
}
