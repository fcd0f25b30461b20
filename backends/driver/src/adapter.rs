//! A GPU that has been found, but not yet opened.

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

use crate::{CacheEntry, Driver, Error, Language, Result, Source, Target};

/// An API through which GPUs are reached.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Api {
    /// NVIDIA's driver, with NVRTC as the compiler.
    Cuda,
    /// Metal, Vulkan or DirectX 12.
    Wgpu,
}

/// The kind of a device. Better kinds sort first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum AdapterKind {
    /// A GPU with memory of its own.
    Discrete,
    /// A GPU whose memory is the host's, as in a Mac.
    Integrated,
    /// A program that imitates a GPU.
    Software,
}

/// One physical device, as one API shows it.
#[derive(Debug, Clone)]
pub struct Adapter {
    /// The API through which the device is reached.
    pub api: Api,
    /// The device's index in the list that [`adapters`](crate::adapters) returns.
    pub index: usize,
    /// The device's marketing name.
    pub name: String,
    /// The API in detail, such as `CUDA 13.0, sm_90`, `Vulkan`, `Metal` or `DX12`.
    pub interface: String,
    /// Whether the device is discrete, integrated or software.
    pub kind: AdapterKind,
    /// The PCI id of the device's vendor, or 0 if it is unknown.
    pub vendor: u32,
    /// The memory that the device can use, if known. Its [`Driver`] allocates no more than this.
    pub total_bytes: Option<u64>,
    /// The memory that was free when the device was listed, if known.
    pub free_bytes: Option<u64>,
    /// What kernels for this device may assume.
    pub target: Target,
    /// Why the device cannot be opened, with the remedy. `None` for a usable device.
    pub unusable: Option<String>,
    /// `None` for an imaginary device, and for one that has no compiler.
    pub(crate) handle: Option<Arc<dyn DeviceHandle>>,
}

/// An API's own handle to a device, from which a driver is opened.
pub(crate) trait DeviceHandle: Any + Debug + Send + Sync {
    /// See [`Adapter::compiler`].
    fn compiler(&self) -> String;

    /// Opens the device, which `adapter` describes.
    fn open(&self, adapter: &Adapter) -> Result<Box<dyn Driver>>;
}

impl Adapter {
    /// NVIDIA's PCI id.
    pub const NVIDIA: u32 = 0x10de;
    /// Apple's PCI id.
    pub const APPLE: u32 = 0x106b;

    /// A typical device that does not exist, for testing the choice among devices. It cannot be opened.
    pub fn imaginary(api: Api, kind: AdapterKind, name: &str) -> Self {
        let (interface, vendor, language) = match api {
            Api::Cuda => ("CUDA 13.0, sm_90", Self::NVIDIA, Language::Cuda),
            Api::Wgpu => ("Vulkan", 0, Language::Wgsl),
        };
        Self {
            api,
            index: 0,
            name: name.to_owned(),
            interface: interface.to_owned(),
            kind,
            vendor,
            total_bytes: None,
            free_bytes: None,
            target: Target::typical(language),
            unusable: None,
            handle: None,
        }
    }

    /// The name and version of the compiler that turns kernels into machine code. It is empty for Metal, whose compiler
    /// comes with the system.
    pub fn compiler(&self) -> String {
        self.handle.as_ref().map_or_else(String::new, |handle| handle.compiler())
    }

    /// The cache entry for the outcome of a self-check of these kernels, on this kind of device with this driver and
    /// compiler.
    pub fn self_check_entry(&self, sources: &[Source]) -> CacheEntry {
        let compiler = self.compiler();
        let mut key = vec![self.name.as_str(), &self.interface, &compiler];
        key.extend(sources.iter().map(|source| source.text.as_str()));
        CacheEntry::new("verdicts", &key)
    }

    /// Opens the device. Each driver has its own queue, buffers and kernels.
    pub fn open(&self) -> Result<Box<dyn Driver>> {
        if let Some(reason) = &self.unusable {
            return Err(Error::Unavailable(format!("{} cannot be used: {reason}", self.name)));
        }
        match &self.handle {
            Some(handle) => handle.open(self),
            None => Err(Error::Unavailable(format!("{} does not exist; use --device cpu", self.name))),
        }
    }
}
