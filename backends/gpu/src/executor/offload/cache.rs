//! The expert cache: slots on the device for some experts of each offloaded step.
//!
//! Each step has slots of its own. A forward pass goes through the layers in a cycle, so in one shared pool each would
//! evict what the next is about to use.

use tensorweld_codegen::Result;
use tensorweld_codegen::offload::OffloadedStep;
use tensorweld_driver::{Binding, Driver, UploadId};

use super::pass::PlacedExperts;
use super::policy::{Admission, Policy};
use super::weights::{ExpertCopy, HostWeights, allocate, await_upload, slot_table};
use crate::device_error;
use crate::kernels::matmul::offloaded::NO_SLOT;

/// Shares `bytes` out among the steps, a slot for each in turn. A stack's slots must fit one buffer of `buffer_bytes`.
pub(super) fn share_slots(steps: &[OffloadedStep], mut bytes: usize, buffer_bytes: usize) -> Vec<usize> {
    let mut shares = vec![0; steps.len()];
    for slots in 1..=steps.iter().map(|step| step.experts).fold(0, usize::max) {
        for (step, share) in steps.iter().zip(&mut shares) {
            let fits_buffers = step.stacks.iter().all(|stack| slots * stack.expert_bytes <= buffer_bytes);
            if slots <= step.experts && fits_buffers && step.expert_bytes() <= bytes {
                bytes -= step.expert_bytes();
                *share = slots;
            }
        }
    }
    shares
}

/// One step's part of the cache.
pub(super) struct StepCache {
    pub policy: Policy,
    /// The slots of each stack. A step without slots has none.
    weights: Vec<Binding>,
    /// Each expert's slot.
    table: Binding,
    /// The last admissions, until something has waited for them.
    upload: Option<UploadId>,
}

impl StepCache {
    /// Allocates so many slots for the offloaded step at `index`, and starts to fill them.
    pub fn new(
        driver: &mut dyn Driver,
        host: &mut HostWeights,
        index: usize,
        step: &OffloadedStep,
        slots: usize,
    ) -> Result<Self> {
        let stacks = step.stacks.iter().filter(|_| slots > 0);
        let weights = stacks.map(|stack| allocate(driver, slots * stack.expert_bytes, "the expert cache"));
        let weights = weights.collect::<Result<Vec<_>>>()?;
        let table = slot_table(driver, 0..slots, step.experts)?;
        let first = (0..slots).map(|slot| Admission { expert: slot, slot });
        let upload = host.upload(driver, index, step, copies(&weights, first))?;
        Ok(Self { policy: Policy::new(slots, step.experts), weights, table, upload })
    }

    /// Whether it has every expert.
    pub fn is_complete(&self) -> bool {
        self.policy.occupants.len() == self.policy.is_cached.len()
    }

    /// The cached experts of each stack, which all work from now on may read.
    pub fn ready(&mut self, driver: &mut dyn Driver) -> Result<Vec<PlacedExperts>> {
        await_upload(driver, &mut self.upload)?;
        let placed = |(stack, weights): (usize, &Binding)| PlacedExperts {
            stack,
            slots: self.table.clone(),
            weights: weights.clone(),
        };
        Ok(self.weights.iter().enumerate().map(placed).collect())
    }

    /// Starts to copy experts into their new slots, after the work that is queued. It must be [ready](Self::ready).
    pub fn start_admitting(
        &mut self,
        driver: &mut dyn Driver,
        host: &mut HostWeights,
        index: usize,
        step: &OffloadedStep,
        admissions: &[Admission],
    ) -> Result<()> {
        for &Admission { expert, slot } in admissions {
            for (expert, slot) in [(self.policy.occupants[slot], NO_SLOT), (expert, slot as u32)] {
                driver.write(self.table.buffer, 4 * expert, &slot.to_le_bytes()).map_err(device_error)?;
            }
            self.policy.admit(Admission { expert, slot });
        }
        self.upload = host.upload(driver, index, step, copies(&self.weights, admissions.iter().copied()))?;
        Ok(())
    }
}

/// The copies that put experts into their slots of each stack.
fn copies(
    weights: &[Binding],
    admissions: impl Iterator<Item = Admission> + Clone,
) -> impl Iterator<Item = ExpertCopy> {
    weights.iter().enumerate().flat_map(move |(stack, &Binding { buffer, .. })| {
        admissions.clone().map(move |Admission { expert, slot }| ExpertCopy { stack, expert, buffer, slot })
    })
}
