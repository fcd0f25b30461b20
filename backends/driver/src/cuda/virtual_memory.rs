//! Buffers that grow where they are, by CUDA's virtual memory management: a range of addresses is reserved once, and
//! memory is mapped into it as needed. Everything here needs the context to be current.
#![allow(unsafe_code)]

use std::ptr;

use cudarc::driver::sys::{
    CUdevice, CUdeviceptr, CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationGranularity_flags,
    CUmemAllocationHandleType, CUmemAllocationProp, CUmemAllocationProp_st__bindgen_ty_1 as AllocationFlags,
    CUmemAllocationType, CUmemLocation, CUmemLocationType, CUresult,
};

use super::api::{self, Owned, check, error};
use super::stream::Stream;
use crate::Result;

/// A range of device addresses whose front has memory. It may be dropped only when the stream is idle.
pub(super) struct AddressRange {
    device: CUdevice,
    start: CUdeviceptr,
    reserved_bytes: usize,
    /// Memory is mapped in multiples of this many bytes.
    granularity: usize,
    /// The size of each mapping, in order of address.
    mappings: Vec<usize>,
}

impl AddressRange {
    /// Reserves addresses for at least `bytes`, or gives `None` if the device has too few left.
    pub fn reserve(device: CUdevice, bytes: usize) -> Option<Self> {
        let smallest = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        let mut granularity = 0;
        // SAFETY: It reads the properties, and writes one size.
        let result = unsafe { api::cuMemGetAllocationGranularity(&mut granularity, &properties(device), smallest) };
        let reserved_bytes =
            bytes.checked_next_multiple_of(granularity).filter(|_| result == CUresult::CUDA_SUCCESS)?;
        let mut start = 0;
        // SAFETY: It writes one address.
        let result = unsafe { api::cuMemAddressReserve(&mut start, reserved_bytes, 0, 0, 0) };
        let range = || Self { device, start, reserved_bytes, granularity, mappings: Vec::new() };
        (result == CUresult::CUDA_SUCCESS).then(range)
    }

    pub fn start(&self) -> CUdeviceptr {
        self.start
    }

    /// Whether the range has addresses for this many bytes.
    pub fn can_hold(&self, bytes: usize) -> bool {
        bytes <= self.reserved_bytes
    }

    /// Maps zeroed memory behind what is there, until the first `bytes` have some. The range must be able to hold them.
    pub fn map_up_to(&mut self, bytes: usize, stream: &Stream, purpose: &str) -> Result<()> {
        let mapped: usize = self.mappings.iter().sum();
        let added = bytes.next_multiple_of(self.granularity).saturating_sub(mapped);
        if added == 0 {
            return Ok(());
        }
        let properties = properties(self.device);
        // SAFETY: The second function releases what the first creates. Mapped memory lives on until it is unmapped.
        let memory = unsafe { Owned::new(|memory| api::cuMemCreate(memory, added, &properties, 0), api::cuMemRelease) };
        let memory = memory.map_err(|failure| error(failure, purpose, added))?;

        let address = self.start + mapped as u64;
        // SAFETY: These addresses are reserved, and have no memory yet.
        check(unsafe { api::cuMemMap(address, added, 0, memory.get(), 0) }, purpose)?;
        let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = CUmemAccessDesc { location: properties.location, flags };
        // SAFETY: It reads the one description.
        let result = unsafe { api::cuMemSetAccess(address, added, &access, 1) };
        if result != CUresult::CUDA_SUCCESS {
            // SAFETY: This undoes the mapping, which nothing has used.
            _ = unsafe { api::cuMemUnmap(address, added) };
            return Err(error(result, purpose, added));
        }
        self.mappings.push(added);
        stream.zero(address, added, purpose)
    }
}

impl Drop for AddressRange {
    fn drop(&mut self) {
        let mut address = self.start;
        for &bytes in &self.mappings {
            // SAFETY: This is one whole mapping. A failure shows again in the next call.
            _ = unsafe { api::cuMemUnmap(address, bytes) };
            address += bytes as u64;
        }
        // SAFETY: This is the whole reservation, and nothing is mapped into it.
        _ = unsafe { api::cuMemAddressFree(self.start, self.reserved_bytes) };
    }
}

/// The properties of ordinary memory on a device.
fn properties(device: CUdevice) -> CUmemAllocationProp {
    CUmemAllocationProp {
        type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
        location: CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: device },
        win32HandleMetaData: ptr::null_mut(),
        allocFlags: AllocationFlags { compressionType: 0, gpuDirectRDMACapable: 0, usage: 0, reserved: [0; 4] },
    }
}
