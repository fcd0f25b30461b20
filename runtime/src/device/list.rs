//! The devices of this machine, for people to choose from.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;
use tensorweld_cpu::Isa;
use tensorweld_driver::{Adapter, AdapterKind, Api};

use super::name::api_word;
use super::{Device, Machine, default_threads};

use crate::units::bytes;

/// What [`devices`] found. It serialises as the JSON of `tensorweld devices`, and displays as its text.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Devices {
    /// The CPU, then CUDA's devices, then wgpu's. A GPU appears once for each way to reach it.
    pub devices: Vec<DeviceInfo>,
    /// For `cuda` and `wgpu`, if it shows no device at all: the cause and the remedy.
    pub unavailable: BTreeMap<String, String>,
}

/// One device.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The name by which to ask for the device.
    pub device: Device,
    /// A GPU's product name, or the CPU's number of cores.
    pub name: String,
    /// The way to the GPU, such as `CUDA 13.0, sm_90`, `Vulkan` or `Metal`; for the CPU, its best instruction set.
    pub interface: String,
    /// What kind of device it is.
    pub kind: DeviceKind,
    /// The bytes of memory that the device may use, if it tells.
    pub total_bytes: Option<u64>,
    /// The bytes of its memory that are free, if it tells.
    pub free_bytes: Option<u64>,
    /// Why the device cannot be used, with the remedy.
    pub unusable: Option<String>,
}

/// What a device is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum DeviceKind {
    /// The host's processor.
    Cpu,
    /// A GPU with memory of its own.
    Discrete,
    /// A GPU whose memory is part of the host's, as in a Mac.
    Integrated,
    /// A program that imitates a GPU. It is good for tests, and slower than the CPU.
    Software,
}

/// Lists the CPU and the GPUs. This starts the GPUs' drivers.
pub fn devices() -> Devices {
    Devices::of(&Machine::this())
}

impl Devices {
    fn of(machine: &Machine) -> Self {
        let cores = default_threads();
        let cpu = DeviceInfo {
            device: Device::Cpu,
            name: format!("{cores} {}", if cores == 1 { "core" } else { "cores" }),
            interface: Isa::best(None).to_string(),
            kind: DeviceKind::Cpu,
            total_bytes: machine.memory.map(|memory| memory.total),
            free_bytes: machine.memory.map(|memory| memory.free),
            unusable: None,
        };
        let mut found = Self { devices: vec![cpu], unavailable: BTreeMap::new() };
        for api in [Api::Cuda, Api::Wgpu] {
            match machine.adapters(api) {
                Ok(adapters) => found.devices.extend(adapters.iter().map(DeviceInfo::of)),
                Err(why) => _ = found.unavailable.insert(api_word(api).to_owned(), why.to_owned()),
            }
        }
        found
    }
}

impl DeviceInfo {
    fn of(adapter: &Adapter) -> Self {
        Self {
            device: Device::of(adapter),
            name: adapter.name.clone(),
            interface: adapter.interface.clone(),
            kind: match adapter.kind {
                AdapterKind::Discrete => DeviceKind::Discrete,
                AdapterKind::Integrated => DeviceKind::Integrated,
                AdapterKind::Software => DeviceKind::Software,
            },
            total_bytes: adapter.total_bytes,
            free_bytes: adapter.free_bytes,
            unusable: adapter.unusable.clone(),
        }
    }
}

impl fmt::Display for DeviceInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:8}{}, {}", self.device, self.name, self.interface)?;
        match (self.free_bytes, self.total_bytes) {
            (Some(free), Some(total)) => write!(f, ", {} free of {}", bytes(free), bytes(total))?,
            (_, Some(total)) => write!(f, ", {}", bytes(total))?,
            (_, None) => {}
        }
        match self.kind {
            DeviceKind::Integrated => f.write_str(", sharing the CPU's memory")?,
            DeviceKind::Software => f.write_str(", software, which auto never takes")?,
            DeviceKind::Cpu | DeviceKind::Discrete => {}
        }
        self.unusable.as_ref().map_or(Ok(()), |why| write!(f, "\n{:8}unusable: {why}", ""))
    }
}

impl fmt::Display for Devices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.devices.iter().try_for_each(|device| writeln!(f, "{device}"))?;
        self.unavailable.iter().try_for_each(|(api, why)| writeln!(f, "{api:8}unavailable: {why}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_gpu_shows_its_memory_and_what_keeps_it_from_use() {
        let mut card = Adapter::imaginary(Api::Wgpu, AdapterKind::Discrete, "Card");
        card.total_bytes = Some(8_000_000_000);
        card.unusable = Some("update its driver".to_owned());
        let mut chip = Adapter::imaginary(Api::Wgpu, AdapterKind::Integrated, "Chip");
        chip.total_bytes = Some(11_500_000_000);
        chip.free_bytes = Some(9_000_000_000);
        let devices = Devices::of(&Machine::with(Err("no driver"), Ok(vec![chip, card])));
        let want = [
            "wgpu:0  Chip, Vulkan, 9.00 GB free of 11.5 GB, sharing the CPU's memory",
            "wgpu:1  Card, Vulkan, 8.00 GB",
            "        unusable: update its driver",
            "cuda    unavailable: no driver",
        ];
        assert_eq!(devices.to_string().lines().skip(1).collect::<Vec<_>>(), want);
    }
}
