//! How a model is to be run.

use crate::Device;

/// Declares an enum that parses from, and displays as, the given words.
macro_rules! choices {
    ($(#[$doc:meta])* $name:ident, $what:literal { $($(#[$variant_doc:meta])* $variant:ident = $word:literal,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$variant_doc])* $variant,)*
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Error;

            fn from_str(text: &str) -> $crate::Result<Self> {
                match text.trim().to_ascii_lowercase().as_str() {
                    $($word => Ok(Self::$variant),)*
                    _ => {
                        let words = [$($word),*].join(", ");
                        Err($crate::Error::InvalidOption(format!("{} {text:?} is not supported; choose from {words}", $what)))
                    }
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $word,)*
                })
            }
        }
    };
}
pub(crate) use choices;

choices! {
    /// The element type of the key-value cache.
    #[derive(Default)]
    KvDtype, "cache type" {
        /// Half precision.
        #[default]
        F16 = "f16",
        /// Single precision.
        F32 = "f32",
    }
}

choices! {
    /// Whether activations may be rounded.
    #[derive(Default)]
    Activations, "activation type" {
        /// To int8 in front of quantised weights, which is several times faster.
        #[default]
        Auto = "auto",
        /// Never.
        F32 = "f32",
    }
}

choices! {
    /// A set of CPU kernels, slowest first.
    InstructionSet, "instruction set" {
        /// Plain Rust, for any CPU.
        Portable = "portable",
        /// NEON with the dot-product extension.
        Neon = "neon",
        /// AVX2, FMA and F16C.
        Avx2 = "avx2",
        /// AVX2 with AVX-VNNI.
        AvxVnni = "avx-vnni",
        /// AVX-512 with VNNI.
        Avx512 = "avx512",
    }
}

/// How to load a model. Neither `threads` nor `batch` changes a result.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct LoadOptions {
    /// Where it runs. Several devices take consecutive layers in this order, and the last takes the head. None is the
    /// same as [`Device::Auto`].
    pub devices: Vec<Device>,
    /// Each device's share of the layers, as counts or in any other unit. By default they share the model's bytes in
    /// proportion to their memory.
    pub split: Vec<f64>,
    /// How many layers on GPUs leave their routed experts to the CPU, from the first that has any.
    pub cpu_experts: usize,
    /// The bytes that a device may use: one figure for all, or one for each. The default is what it has free, within any
    /// container's limit. [`info`](crate::ModelFile::info) takes them as the devices' sizes, whatever this machine has.
    pub memory_limits: Vec<u64>,
    /// CPU threads, at most 1,024. The default is one for each physical core that the process may use.
    pub threads: Option<usize>,
    /// The most tokens in a prompt and its reply, which must fit in memory. The default is the model's own limit, cut to
    /// what fits. Memory for the cache is taken as tokens arrive.
    pub context: Option<usize>,
    /// The most tokens in one step, at most 16,384. The default is 512. A GPU may take fewer.
    pub batch: Option<usize>,
    /// The element type of the key-value cache.
    pub kv_dtype: KvDtype,
    /// Whether activations may be rounded.
    pub activations: Activations,
    /// The highest instruction set to use. The default is the best that the CPU has.
    pub instruction_set: Option<InstructionSet>,
}
