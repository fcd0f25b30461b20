//! The GPUs of this machine, before they are opened.

use crate::{CacheEntry, Driver, Error, Language, Result, Source, Target, unified};

/// A way to reach GPUs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Api {
    /// NVIDIA's driver, with NVRTC as the compiler.
    Cuda,
    /// Metal, Vulkan or DirectX 12.
    Wgpu,
}

/// What a device is. Better kinds sort first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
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
    /// How it is reached.
    pub api: Api,
    /// Its place in the list that [`adapters`] returns.
    pub index: usize,
    /// The product's name.
    pub name: String,
    /// Such as `CUDA 13.0, sm_90`, `Vulkan`, `Metal` or `DX12`.
    pub interface: String,
    /// What it is.
    pub kind: Kind,
    /// Its maker's PCI id, or 0.
    pub vendor: u32,
    /// The memory that it can use. Its driver allocates no more than this.
    pub total_bytes: Option<u64>,
    /// The part of that which was free when it was listed.
    pub free_bytes: Option<u64>,
    /// What its kernels may assume. Its driver reports this.
    pub target: Target,
    /// Why it cannot be opened, with the remedy.
    pub unusable: Option<String>,
    pub(crate) handle: Handle,
}

/// The API's own name for a device.
#[derive(Debug, Clone)]
pub(crate) enum Handle {
    #[cfg(feature = "cuda")]
    Cuda(crate::cuda::Device),
    #[cfg(feature = "wgpu")]
    Wgpu(wgpu::Adapter),
    /// It is imaginary or unusable.
    None,
}

/// The devices of an API: usable ones first, the best of those first, and software last.
///
/// With no driver or no device, the error says how to get one.
pub fn adapters(api: Api) -> Result<Vec<Adapter>> {
    let mut found: Vec<Adapter> = match api {
        #[cfg(feature = "cuda")]
        Api::Cuda => crate::cuda::adapters(),
        #[cfg(feature = "wgpu")]
        Api::Wgpu => crate::portable::adapters(),
        #[cfg(not(all(feature = "cuda", feature = "wgpu")))]
        _ => Err(Error::Unavailable(format!(
            "this build leaves out the `{}` feature",
            format!("{api:?}").to_lowercase()
        ))),
    }?;
    found.sort_by_key(|adapter| (adapter.kind == Kind::Software, adapter.unusable.is_some(), adapter.kind));
    let meminfo = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    for (index, adapter) in found.iter_mut().enumerate() {
        adapter.index = index;
        unified::count_page_cache_as_free(adapter, &meminfo);
    }
    Ok(found)
}

impl Adapter {
    /// NVIDIA's PCI id.
    pub const NVIDIA: u32 = 0x10de;
    /// Apple's PCI id.
    pub const APPLE: u32 = 0x106b;

    /// A typical device that does not exist, for trying out a choice among devices. It cannot be opened.
    pub fn imaginary(api: Api, kind: Kind, name: &str) -> Self {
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
            handle: Handle::None,
        }
    }

    /// The name and the version of what turns its kernels into machine code. Metal's comes with the system, and is empty.
    pub fn compiler(&self) -> String {
        match &self.handle {
            #[cfg(feature = "cuda")]
            Handle::Cuda(device) => device.compiler_identity(),
            #[cfg(feature = "wgpu")]
            Handle::Wgpu(adapter) => [adapter.get_info().driver, adapter.get_info().driver_info].concat(),
            Handle::None => String::new(),
        }
    }

    /// Where the cache keeps what a check of these kernels found on this kind of device, with this driver and compiler.
    pub fn verdict(&self, sources: &[Source]) -> CacheEntry {
        let compiler = self.compiler();
        let texts = sources.iter().map(|source| source.text.as_str());
        CacheEntry::new("verdicts", &Vec::from_iter([&*self.name, &self.interface, &compiler].into_iter().chain(texts)))
    }

    /// Starts a driver, with its own queue, buffers and kernels.
    pub fn open(&self) -> Result<Box<dyn Driver>> {
        if let Some(reason) = &self.unusable {
            return Err(Error::Unavailable(format!("{} cannot be used: {reason}", self.name)));
        }
        match &self.handle {
            #[cfg(feature = "cuda")]
            Handle::Cuda(device) => Ok(Box::new(crate::cuda::CudaDriver::open(self, device)?)),
            #[cfg(feature = "wgpu")]
            Handle::Wgpu(adapter) => Ok(Box::new(crate::portable::WgpuDriver::open(self, adapter)?)),
            Handle::None => Err(Error::Unavailable(format!("{} does not exist; use --device cpu", self.name))),
        }
    }
}
