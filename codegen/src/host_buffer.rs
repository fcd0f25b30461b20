//! Large zeroed allocations in system memory. All that this crate does differently on one operating system is here.

use bytemuck::Pod;
use memmap2::MmapMut;

use crate::{Error, Result};

/// Page-aligned zeroed memory, which becomes resident only where it is touched.
pub struct Buffer(MmapMut);

impl Buffer {
    /// Allocates `bytes`, rounded up to whole cache lines. `purpose` is for the error, should the system refuse.
    pub fn new(bytes: usize, purpose: &'static str) -> Result<Self> {
        let map = MmapMut::map_anon(bytes.max(1).next_multiple_of(64));
        let map = map.map_err(|cause| Error::Memory { bytes, purpose, cause })?;
        // Streaming gigabytes through small pages is bound by the TLB. A kernel without huge pages refuses the hint.
        #[cfg(target_os = "linux")]
        map.advise(memmap2::Advice::HugePage).ok();
        Ok(Self(map))
    }

    /// The whole buffer, as elements of `T`.
    pub fn view<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(&self.0)
    }

    /// The whole buffer, as elements of `T` that can be written.
    pub fn view_mut<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
