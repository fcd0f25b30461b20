//! Copies experts from the host to slots on the device.

use std::ops::Range;

use tensorweld_codegen::Result;
use tensorweld_codegen::offload::{HostExperts, OffloadedStep};
use tensorweld_driver::{Binding, BufferId, Driver, HostCopy, SharedMemory, UploadId};

use crate::device_error;
use crate::kernels::matmul::offloaded::NO_SLOT;

/// One expert of one stack, and the slot that is to take it. A buffer's slots are each as large as the expert.
#[derive(Clone, Copy)]
pub(super) struct ExpertCopy {
    pub stack: usize,
    pub expert: usize,
    pub buffer: BufferId,
    pub slot: usize,
}

/// The experts in system memory or in the file, with the CPU's kernels.
pub(super) struct HostWeights {
    pub experts: Box<dyn HostExperts>,
    memory: SharedMemory,
}

impl HostWeights {
    pub fn new(experts: Box<dyn HostExperts>) -> Self {
        Self { memory: experts.memory(), experts }
    }

    /// Starts to copy experts of the offloaded step at `index`, after all earlier work. Those in memory go beside later
    /// work if the driver can do that, and neighbours go as one. Those in the file are repacked and written now.
    pub fn upload(
        &mut self,
        driver: &mut dyn Driver,
        index: usize,
        step: &OffloadedStep,
        experts: impl IntoIterator<Item = ExpertCopy>,
    ) -> Result<Option<UploadId>> {
        let mut copies = Vec::<HostCopy>::new();
        for ExpertCopy { stack, expert, buffer, slot } in experts {
            let offset = slot * step.stacks[stack].expert_bytes;
            match (step.stacks[stack].place(expert), copies.last_mut()) {
                (Some(from), Some(last))
                    if (last.to, last.from.end, last.offset + last.from.len()) == (buffer, from.start, offset) =>
                {
                    last.from.end = from.end;
                }
                (Some(from), _) => copies.push(HostCopy { from, to: buffer, offset }),
                (None, _) => {
                    driver.write(buffer, offset, self.experts.repack(index, stack, expert)?).map_err(device_error)?
                }
            }
        }
        if copies.is_empty() { Ok(None) } else { driver.start_upload(&self.memory, &copies).map_err(device_error) }
    }
}

/// Makes later work wait for an upload, if one is under way.
pub(super) fn await_upload(driver: &mut dyn Driver, upload: &mut Option<UploadId>) -> Result<()> {
    upload.take().map_or(Ok(()), |upload| driver.await_upload(upload).map_err(device_error))
}

pub(super) fn allocate(driver: &mut dyn Driver, bytes: usize, purpose: &str) -> Result<Binding> {
    let bytes = bytes.next_multiple_of(16);
    Ok(Binding { buffer: driver.allocate(bytes, purpose).map_err(device_error)?, bytes: 0..bytes })
}

/// Makes the table of slots by which kernels find these experts, of so many, one after another.
pub(super) fn slot_table(driver: &mut dyn Driver, placed: Range<usize>, experts: usize) -> Result<Binding> {
    let slot = |expert: usize| if placed.contains(&expert) { (expert - placed.start) as u32 } else { NO_SLOT };
    let table = allocate(driver, 4 * experts, "the slots of experts")?;
    driver
        .write(table.buffer, 0, bytemuck::cast_slice(&Vec::from_iter((0..experts).map(slot))))
        .map_err(device_error)?;
    Ok(table)
}
