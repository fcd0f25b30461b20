//! Decides which device runs a model, and keeps the reason.

use std::fmt;

use tensorweld_devices::{Adapter, Api, Kind, Target};

use super::{Device, Machine, api_word};
use crate::units::bytes;
use crate::{Error, Result};

/// What `auto` leaves on a GPU for its driver's context, the compiled kernels and staging.
const HEADROOM: u64 = 500_000_000;

/// What runs a model.
#[derive(Debug)]
pub(crate) enum Backend {
    Reference,
    Cpu,
    Gpu(Box<Adapter>),
    /// Stands in for a GPU that is not here, in what needs only the model's headers.
    Typical(Api),
}

/// A backend, and why it was taken.
#[derive(Debug)]
pub(crate) struct Placement {
    pub backend: Backend,
    /// Only where it is more than the user's word.
    pub reason: Option<String>,
}

/// The memory that a model must find on a GPU.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Demand {
    pub bytes: u64,
    /// The tokens whose cache that includes.
    pub context: usize,
}

impl Placement {
    /// Where to load a model. `demand` fails for a GPU that cannot run it.
    pub fn for_loading(device: Device, machine: &Machine, demand: impl Fn(Target) -> Result<Demand>) -> Result<Self> {
        let placement = Self::for_inspection(device, machine, &demand);
        match (&placement.backend, device) {
            (Backend::Typical(_), _) => Err(Error::Device(placement.reason.unwrap_or_default())),
            (Backend::Gpu(adapter), Device::Cuda(_) | Device::Wgpu(_)) => {
                let fit = Fit { adapter, demand: demand(adapter.target)?, headroom: 0 };
                if fit.holds() {
                    return Ok(placement);
                }
                Err(Error::Device(format!(
                    "{} has too little memory: {fit}; lower --context or --batch, take a smaller quantisation of the \
                     model, close other programs that use the GPU, or run with --device cpu",
                    label(adapter),
                )))
            }
            _ => Ok(placement),
        }
    }

    /// As [`for_loading`](Self::for_loading), but a named GPU need not be large enough, nor even there.
    pub fn for_inspection(device: Device, machine: &Machine, demand: impl Fn(Target) -> Result<Demand>) -> Self {
        let (api, index) = match device {
            Device::Auto => return automatic(machine, demand),
            Device::Cpu => return Self { backend: Backend::Cpu, reason: None },
            Device::Reference => return Self { backend: Backend::Reference, reason: None },
            Device::Cuda(index) => (Api::Cuda, index),
            Device::Wgpu(index) => (Api::Wgpu, index),
        };
        match named(machine, api, index) {
            Ok(adapter) => {
                let slow = "this is software that imitates a GPU, and is much slower than --device cpu";
                let reason = (adapter.kind == Kind::Software).then(|| slow.to_owned());
                Self { backend: Backend::Gpu(Box::new(adapter.clone())), reason }
            }
            Err(why) => Self { backend: Backend::Typical(api), reason: Some(format!("cannot use {device}: {why}")) },
        }
    }
}

impl Backend {
    /// What a GPU's kernels may assume, and the name of that GPU.
    pub fn gpu(&self) -> Option<(Target, String)> {
        match self {
            Self::Reference | Self::Cpu => None,
            Self::Gpu(adapter) => Some((adapter.target, label(adapter))),
            &Self::Typical(api) => {
                Some((Adapter::imaginary(api, Kind::Discrete, "").target, format!("{} (a typical GPU)", api_word(api))))
            }
        }
    }
}

/// Such as `cuda:0 (NVIDIA H100, CUDA 13.0, sm_90)`.
fn label(adapter: &Adapter) -> String {
    format!("{} ({}, {})", Device::of(adapter), adapter.name, adapter.interface)
}

fn named(machine: &Machine, api: Api, index: usize) -> std::result::Result<&Adapter, String> {
    let adapters = machine.adapters(api)?;
    let Some(adapter) = adapters.get(index) else {
        let others: Vec<String> = adapters.iter().map(label).collect();
        return Err(format!("there is no such device; choose from {}, or run with --device cpu", others.join(", ")));
    };
    adapter.unusable.as_ref().map_or(Ok(adapter), |why| Err(format!("{}: {why}", adapter.name)))
}

/// Takes the first real GPU that can run the model: CUDA's before wgpu's, and cards before integrated ones.
fn automatic(machine: &Machine, demand: impl Fn(Target) -> Result<Demand>) -> Placement {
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
        match demand(adapter.target).map(|demand| Fit { adapter, demand, headroom: HEADROOM }) {
            Ok(fit) if fit.holds() => {
                passed_over.insert(0, fit.to_string());
                let reason = Some(passed_over.join("; "));
                return Placement { backend: Backend::Gpu(Box::new(adapter.clone())), reason };
            }
            Ok(fit) => passed_over.push(format!("{name} has too little memory: {fit}")),
            Err(why) => passed_over.push(format!("{name} cannot run this model: {why}")),
        }
    }
    let reason = if passed_over.is_empty() { "no GPU was found".to_owned() } else { passed_over.join("; ") };
    Placement { backend: Backend::Cpu, reason: Some(reason) }
}

/// A model's demand beside a GPU's memory.
///
/// An integrated GPU's memory is part of the host's, so the host's is never added to it. Nor is the file added to the
/// demand: its pages are released as the weights are copied.
struct Fit<'a> {
    adapter: &'a Adapter,
    demand: Demand,
    headroom: u64,
}

impl Fit<'_> {
    fn needed(&self) -> u64 {
        self.demand.bytes.saturating_add(self.headroom)
    }

    /// Where a GPU does not tell its memory, loading finds out.
    fn holds(&self) -> bool {
        self.adapter.free_bytes.or(self.adapter.total_bytes).is_none_or(|room| self.needed() <= room)
    }
}

impl fmt::Display for Fit<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the model needs {} with {} tokens of context, and ", bytes(self.needed()), self.demand.context)?;
        match (self.adapter.free_bytes, self.adapter.total_bytes) {
            (Some(free), _) => write!(f, "the GPU has {} free", bytes(free))?,
            (None, Some(total)) => write!(f, "the GPU has {}", bytes(total))?,
            (None, None) => return f.write_str("the GPU does not tell its memory"),
        }
        if self.adapter.kind == Kind::Integrated { f.write_str(", shared with the CPU") } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests;
