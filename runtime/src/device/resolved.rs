//! Turns the name of a device into what this machine has under that name.

use tensorweld_cpu::CpuBackend;
use tensorweld_driver::{Adapter, AdapterKind, Api, Target};

use super::{Device, Machine};

/// The hardware behind a [`Device`].
#[derive(Debug, Clone)]
pub(crate) enum ResolvedDevice {
    Reference,
    Cpu,
    Gpu(Box<Adapter>),
    /// Stands in for a GPU that cannot be used, in commands that need only the model's headers.
    TypicalGpu {
        target: Box<Target>,
        why_unusable: String,
    },
}

impl ResolvedDevice {
    /// Looks a device up. `Auto` needs a model to decide, and is the CPU here.
    pub fn new(device: Device, machine: &Machine) -> Self {
        let (api, index) = match device {
            Device::Auto | Device::Cpu => return Self::Cpu,
            Device::Reference => return Self::Reference,
            Device::Cuda(index) => (Api::Cuda, index),
            Device::Wgpu(index) => (Api::Wgpu, index),
        };
        match usable_adapter(machine, api, index) {
            Ok(adapter) => Self::Gpu(Box::new(adapter.clone())),
            Err(why) => Self::TypicalGpu {
                target: Box::new(Adapter::imaginary(api, AdapterKind::Discrete, "").target),
                why_unusable: format!("cannot use {device}: {why}"),
            },
        }
    }

    /// What kernels may assume of it, if it is a GPU.
    pub fn target(&self) -> Option<Target> {
        match self {
            Self::Reference | Self::Cpu => None,
            Self::Gpu(adapter) => Some(adapter.target),
            Self::TypicalGpu { target, .. } => Some(**target),
        }
    }

    pub fn is_gpu(&self) -> bool {
        self.target().is_some()
    }

    /// Whether large batches pay, if they fit. A small integrated GPU gains nothing, and might trip its watchdog.
    pub fn suits_large_batches(&self) -> bool {
        match self {
            Self::Reference | Self::Cpu => false,
            Self::TypicalGpu { .. } => true,
            Self::Gpu(adapter) => match adapter.kind {
                AdapterKind::Discrete => true,
                AdapterKind::Integrated => adapter.target.matrix.is_some(),
                AdapterKind::Software => false,
            },
        }
    }

    /// What the user should know about a device that they named.
    pub fn warning(&self) -> Option<&str> {
        match self {
            Self::Gpu(adapter) if adapter.kind == AdapterKind::Software => {
                Some("this is software that imitates a GPU, and is much slower than --device cpu")
            }
            Self::TypicalGpu { why_unusable, .. } => Some(why_unusable),
            _ => None,
        }
    }

    /// The name `device` with what it is, such as `cpu (avx2, 8 threads)`.
    pub fn label(&self, device: Device, cpu: CpuBackend) -> String {
        match self {
            Self::Gpu(adapter) => gpu_label(adapter),
            Self::TypicalGpu { .. } => format!("{device} (a typical GPU)"),
            Self::Reference => "reference".to_owned(),
            Self::Cpu if cpu.threads == 1 => format!("cpu ({}, 1 thread)", cpu.isa),
            Self::Cpu => format!("cpu ({}, {} threads)", cpu.isa, cpu.threads),
        }
    }
}

/// A GPU's name with what it is, such as `cuda:0 (NVIDIA H100, CUDA 13.0, sm_90)`.
pub(super) fn gpu_label(adapter: &Adapter) -> String {
    format!("{} ({}, {})", Device::of(adapter), adapter.name, adapter.interface)
}

/// The adapter of this index, or why it cannot be used.
fn usable_adapter(machine: &Machine, api: Api, index: usize) -> Result<&Adapter, String> {
    let adapters = machine.adapters(api)?;
    let Some(adapter) = adapters.get(index) else {
        let others: Vec<String> = adapters.iter().map(gpu_label).collect();
        return Err(format!("there is no such device; choose from {}, or run with --device cpu", others.join(", ")));
    };
    adapter.unusable.as_ref().map_or(Ok(adapter), |why| Err(format!("{}: {why}", adapter.name)))
}
