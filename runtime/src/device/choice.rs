//! Turns the name of a device into what runs a model, and finds the best GPU for `auto`.

use tensorweld_cpu as cpu;
use tensorweld_driver::{Adapter, Api, Kind, Target};

use super::{Device, Machine};

/// What runs a model, or a part of one.
#[derive(Debug, Clone)]
pub(crate) enum Backend {
    Reference,
    Cpu,
    Gpu(Box<Adapter>),
    /// Stands in for a GPU that cannot be used, for this reason, in what needs only the model's headers.
    Typical(Api, String),
}

impl Backend {
    /// `Auto` needs a model to decide, and is the CPU here.
    pub fn named(device: Device, machine: &Machine) -> Self {
        let (api, index) = match device {
            Device::Auto | Device::Cpu => return Self::Cpu,
            Device::Reference => return Self::Reference,
            Device::Cuda(index) => (Api::Cuda, index),
            Device::Wgpu(index) => (Api::Wgpu, index),
        };
        match usable(machine, api, index) {
            Ok(adapter) => Self::Gpu(Box::new(adapter.clone())),
            Err(why) => Self::Typical(api, format!("cannot use {device}: {why}")),
        }
    }

    /// What a GPU's kernels may assume.
    pub fn target(&self) -> Option<Target> {
        match self {
            Self::Reference | Self::Cpu => None,
            Self::Gpu(adapter) => Some(adapter.target),
            &Self::Typical(api, _) => Some(Adapter::imaginary(api, Kind::Discrete, "").target),
        }
    }

    /// Whether long steps pay, if they fit. A small integrated GPU gains nothing, and might trip its watchdog.
    pub fn suits_long_steps(&self) -> bool {
        match self {
            Self::Reference | Self::Cpu => false,
            Self::Typical(..) => true,
            Self::Gpu(adapter) => match adapter.kind {
                Kind::Discrete => true,
                Kind::Integrated => adapter.target.matrix.is_some(),
                _ => false,
            },
        }
    }

    /// What the user should know about a device that they named.
    pub fn warning(&self) -> Option<&str> {
        match self {
            Self::Gpu(adapter) if adapter.kind == Kind::Software => {
                Some("this is software that imitates a GPU, and is much slower than --device cpu")
            }
            Self::Typical(_, why) => Some(why),
            _ => None,
        }
    }

    /// Its name, with what it is.
    pub fn label(&self, device: Device, settings: cpu::Settings) -> String {
        match (self, settings) {
            (Self::Gpu(adapter), _) => label(adapter),
            (Self::Typical(..), _) => format!("{device} (a typical GPU)"),
            (Self::Reference, _) => "reference".to_owned(),
            (Self::Cpu, cpu::Settings { isa, threads: 1, .. }) => format!("cpu ({isa}, 1 thread)"),
            (Self::Cpu, cpu::Settings { isa, threads, .. }) => format!("cpu ({isa}, {threads} threads)"),
        }
    }
}

/// Such as `cuda:0 (NVIDIA H100, CUDA 13.0, sm_90)`.
fn label(adapter: &Adapter) -> String {
    format!("{} ({}, {})", Device::of(adapter), adapter.name, adapter.interface)
}

fn usable(machine: &Machine, api: Api, index: usize) -> Result<&Adapter, String> {
    let adapters = machine.adapters(api)?;
    let Some(adapter) = adapters.get(index) else {
        let others: Vec<String> = adapters.iter().map(label).collect();
        return Err(format!("there is no such device; choose from {}, or run with --device cpu", others.join(", ")));
    };
    adapter.unusable.as_ref().map_or(Ok(adapter), |why| Err(format!("{}: {why}", adapter.name)))
}

/// The first real GPU that `judge` accepts, or else the CPU, with the reasons. CUDA's come before wgpu's, and cards
/// before integrated ones. A rejection continues a sentence that begins with the GPU's name.
pub(crate) fn automatic(
    machine: &Machine,
    mut judge: impl FnMut(Device) -> Result<String, String>,
) -> (Device, String) {
    let cuda = machine.adapters(Api::Cuda);
    let cuda_works = cuda.is_ok_and(|cards| cards.iter().any(|card| card.unusable.is_none()));
    let all = [Api::Cuda, Api::Wgpu].into_iter().flat_map(|api| machine.adapters(api).unwrap_or_default());

    let mut passed_over = Vec::new();
    for adapter in all.filter(|adapter| adapter.kind != Kind::Software) {
        let name = label(adapter);
        if adapter.api == Api::Wgpu && adapter.vendor == Adapter::NVIDIA {
            // CUDA has already judged this card, from better figures, or was told to keep off it.
            if cuda_works {
                continue;
            } else if cuda.is_err() && machine.restricts_cuda {
                passed_over.push(format!("{name} may be hidden by CUDA_VISIBLE_DEVICES"));
                continue;
            }
            passed_over.extend(cuda.err().map(|why| format!("CUDA cannot be used: {why}")));
        }
        if let Some(why) = &adapter.unusable {
            passed_over.push(format!("{name} cannot be used: {why}"));
            continue;
        }
        match judge(Device::of(adapter)) {
            Ok(reason) => {
                passed_over.insert(0, reason);
                return (Device::of(adapter), passed_over.join("; "));
            }
            Err(why) => passed_over.push(format!("{name} {why}")),
        }
    }
    (Device::Cpu, if passed_over.is_empty() { "no GPU was found".to_owned() } else { passed_over.join("; ") })
}
