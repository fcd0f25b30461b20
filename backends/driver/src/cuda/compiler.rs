//! Chooses the NVRTC and the architecture for a device, and compiles with them through the cache on disk.

use std::path::PathBuf;
use std::sync::{LazyLock, OnceLock};

use super::api::{Version, unavailable};
use super::installs;
use super::nvrtc::{Nvrtc, OutputFormat};
use crate::cache::CacheEntry;
use crate::{Error, Language, Result, Source};

/// Turns off FMA contraction. Results are batch-invariant only if every fused multiply-add is one that a kernel asks
/// for.
const NO_CONTRACTION: &str = "--fmad=false";
const HOPPER: Version = Version { major: 9, minor: 0 };
/// The oldest compute capability that NVRTC 13 compiles for.
const TURING: Version = Version { major: 7, minor: 5 };

/// A library that may be NVRTC. It is large, so it is loaded only if no earlier candidate suits.
struct Install {
    path: PathBuf,
    loaded: OnceLock<std::result::Result<Nvrtc, String>>,
}

static INSTALLS: LazyLock<Vec<Install>> = LazyLock::new(|| {
    installs::candidates().into_iter().map(|path| Install { path, loaded: OnceLock::new() }).collect()
});

/// An NVRTC, with the options for one device.
#[derive(Debug, Clone)]
pub(super) struct Compiler {
    nvrtc: &'static Nvrtc,
    /// The `--gpu-architecture` option.
    architecture: String,
    format: OutputFormat,
}

impl Compiler {
    /// Finds the first NVRTC that makes machine code for this driver and card, or else the first that makes PTX.
    pub fn find(driver: Version, capability: Version) -> Result<Self> {
        let mut fallback = None;
        let mut unsuitable = Vec::new();
        for Install { path, loaded } in INSTALLS.iter() {
            let compiler = match loaded.get_or_init(|| Nvrtc::load(path)) {
                // A name that the loader does not know is not worth a mention.
                Err(_) if !path.is_absolute() => continue,
                Err(cause) => Err(format!("cannot be loaded ({cause})")),
                Ok(nvrtc) => Self::new(nvrtc, driver, capability),
            };
            match compiler {
                Ok(compiler) if compiler.format == OutputFormat::Cubin => return Ok(compiler),
                Ok(compiler) => _ = fallback.get_or_insert(compiler),
                Err(why) => unsuitable.push(format!("{} {why}", path.display())),
            }
        }
        fallback.ok_or_else(|| no_compiler_error(driver, capability, &unsuitable))
    }

    fn new(nvrtc: &'static Nvrtc, driver: Version, capability: Version) -> std::result::Result<Self, String> {
        let (architecture, format) = architecture(nvrtc.version, &nvrtc.capabilities, driver, capability)?;
        let compiler = Self { nvrtc, architecture: format!("--gpu-architecture={architecture}"), format };
        // An install without its built-in headers loads, and then compiles nothing.
        let trial = nvrtc.compile("empty", "", &compiler.options(), format);
        trial.map_err(|log| format!("does not work ({})", log.split_whitespace().collect::<Vec<_>>().join(" ")))?;
        Ok(compiler)
    }

    /// Compiles a kernel, or takes it from the cache, and returns the image that the driver loads as a module.
    pub fn image(&self, source: &Source) -> Result<Vec<u8>> {
        let failed = |log| Error::Compilation { kernel: source.name.clone(), log };
        if source.language != Language::Cuda {
            return Err(failed(format!("CUDA does not take {:?} source", source.language)));
        }
        let options = self.options();
        let entry = CacheEntry::new("cuda", &[&self.nvrtc.version.to_string(), &options.join(" "), &source.text]);
        if let Some(image) = entry.load() {
            return Ok(image);
        }
        let image = self.nvrtc.compile(&source.name, &source.text, &options, self.format).map_err(failed)?;
        entry.store(&image);
        Ok(image)
    }

    /// NVRTC's version and options, which together decide what a source compiles to.
    pub fn identity(&self) -> String {
        format!("{} {}", self.nvrtc.version, self.options().join(" "))
    }

    fn options(&self) -> [&str; 2] {
        [&self.architecture, NO_CONTRACTION]
    }
}

/// The architecture that an NVRTC should compile for, or the reason why it cannot serve this driver and card.
///
/// A driver loads machine code from any NVRTC up to its own major version, but PTX only up to its own minor version.
fn architecture(
    nvrtc: Version,
    supported: &[Version],
    driver: Version,
    card: Version,
) -> std::result::Result<(String, OutputFormat), String> {
    let nearest = supported.iter().filter(|&&capability| capability <= card).max();
    let Some(&nearest @ Version { major, minor }) = nearest else {
        return Err(format!("is version {nvrtc}, which has dropped compute capability {card}"));
    };
    match nearest == card {
        true if nvrtc.major <= driver.major => {
            Ok((format!("sm_{major}{minor}{}", if card == HOPPER { "a" } else { "" }), OutputFormat::Cubin))
        }
        false if nvrtc <= driver => Ok((format!("compute_{major}{minor}"), OutputFormat::Ptx)),
        _ => Err(format!("is version {nvrtc}, which is newer than the driver's CUDA {driver}")),
    }
}

/// The error for a card that no NVRTC can serve. It names the package to install.
fn no_compiler_error(driver: Version, capability: Version, unsuitable: &[String]) -> Error {
    let why = match unsuitable {
        [] => "NVRTC, which compiles kernels for CUDA, is not installed".to_owned(),
        _ => format!("no NVRTC can compile its kernels: {}", unsuitable.join(", and ")),
    };
    let (major, package) = match driver.major >= 13 && capability >= TURING {
        true => (13, "\"nvidia-cuda-nvrtc==13.*\""),
        false => (12, "nvidia-cuda-nvrtc-cu12"),
    };
    let variable = installs::VARIABLE;
    let remedy =
        format!("install it with `pip install {package}` or a CUDA {major} toolkit, set {variable} to its folder");
    unavailable(why, &remedy)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Versions are written as ten times their value.
    fn choose(nvrtc: i32, driver: i32, card: i32) -> String {
        let version = |number| Version { major: number / 10, minor: number % 10 };
        let supported: &[i32] = if nvrtc < 130 { &[61, 70, 75, 80, 86, 89, 90] } else { &[75, 80, 86, 89, 90, 120] };
        let supported: Vec<_> = supported.iter().copied().map(version).collect();
        let choice = architecture(version(nvrtc), &supported, version(driver), version(card));
        choice.map_or_else(|why| why, |(name, format)| format!("{name} {format:?}"))
    }

    #[test]
    fn a_known_card_gets_its_own_machine_code() {
        assert_eq!(choose(130, 130, 90), "sm_90a Cubin");
        assert_eq!(choose(130, 131, 120), "sm_120 Cubin");
        assert_eq!(choose(124, 130, 61), "sm_61 Cubin");
        assert_eq!(choose(126, 122, 89), "sm_89 Cubin");
    }

    #[test]
    fn a_card_newer_than_nvrtc_gets_portable_ptx() {
        assert_eq!(choose(124, 128, 120), "compute_90 Ptx");
    }

    #[test]
    fn code_that_the_driver_or_card_would_refuse_is_never_made() {
        assert!(choose(130, 128, 90).contains("newer than the driver's CUDA 12.8"));
        assert!(choose(126, 124, 87).contains("newer than the driver's CUDA 12.4"));
        assert!(choose(130, 130, 70).contains("dropped compute capability 7.0"));
    }
}
