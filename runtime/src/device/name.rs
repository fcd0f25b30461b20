//! The names by which users ask for devices.

use std::fmt;
use std::str::FromStr;

use serde::{Serialize, Serializer};
use tensorweld_driver::{Adapter, Api};

use crate::{Error, Result};

/// Where a model runs. It parses from, and displays as, `auto`, `cpu`, `cuda[:N]`, `wgpu[:N]` or `reference`.
///
/// Only `Auto` ever takes another device: a named one that is missing or too small is an error.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum Device {
    /// The best GPU that the model fits on, or else the CPU. It never takes software that imitates a GPU.
    #[default]
    Auto,
    /// Vectorised kernels on the CPU.
    Cpu,
    /// An NVIDIA GPU through CUDA, by its number in [`devices`](crate::devices).
    Cuda(usize),
    /// A GPU through Metal, Vulkan or DirectX 12, by its number in [`devices`](crate::devices).
    Wgpu(usize),
    /// The reference backend, which runs each op's plain definition, slowly and with float activations, for checking.
    Reference,
}

impl Device {
    pub(crate) fn of(adapter: &Adapter) -> Self {
        match adapter.api {
            Api::Cuda => Self::Cuda(adapter.index),
            Api::Wgpu => Self::Wgpu(adapter.index),
        }
    }
}

/// The word for an API in the names of devices.
pub(super) fn api_word(api: Api) -> &'static str {
    match api {
        Api::Cuda => "cuda",
        Api::Wgpu => "wgpu",
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let word = text.trim().to_ascii_lowercase();
        let (api, index) = word.split_once(':').unwrap_or((&word, "0"));
        match (word.as_str(), api, index.parse()) {
            ("auto", ..) => Ok(Self::Auto),
            ("cpu", ..) => Ok(Self::Cpu),
            ("reference", ..) => Ok(Self::Reference),
            (_, "cuda", Ok(index)) => Ok(Self::Cuda(index)),
            (_, "wgpu", Ok(index)) => Ok(Self::Wgpu(index)),
            _ => {
                let hint = match api {
                    "metal" | "mps" | "vulkan" | "dx12" => "wgpu reaches Metal, Vulkan and DirectX 12; ",
                    _ => "",
                };
                Err(Error::InvalidOption(format!(
                    "device {text:?} is not supported; {hint}choose from auto, cpu, cuda[:N], wgpu[:N], reference"
                )))
            }
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.pad("auto"),
            Self::Cpu => f.pad("cpu"),
            Self::Cuda(index) => f.pad(&format!("cuda:{index}")),
            Self::Wgpu(index) => f.pad(&format!("wgpu:{index}")),
            Self::Reference => f.pad("reference"),
        }
    }
}

impl Serialize for Device {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_parse_in_any_case_and_number_from_zero() {
        for (text, device, shown) in [
            ("auto", Device::Auto, "auto"),
            (" CPU ", Device::Cpu, "cpu"),
            ("cuda", Device::Cuda(0), "cuda:0"),
            ("Cuda:12", Device::Cuda(12), "cuda:12"),
            ("wgpu", Device::Wgpu(0), "wgpu:0"),
            ("wgpu:1", Device::Wgpu(1), "wgpu:1"),
            ("reference", Device::Reference, "reference"),
        ] {
            assert_eq!((text.parse::<Device>().unwrap(), device.to_string().as_str()), (device, shown));
        }
    }

    #[test]
    fn other_names_are_refused_with_the_choices() {
        for (text, hint) in [
            ("", ""),
            ("cpu:0", ""),
            ("cuda:", ""),
            ("cuda:-1", ""),
            ("wgpu:99999999999999999999", ""),
            ("metal", "wgpu reaches Metal"),
        ] {
            let message = text.parse::<Device>().unwrap_err().to_string();
            assert!(message.contains(hint) && message.contains("cuda[:N], wgpu[:N]"), "{message}");
        }
    }
}
