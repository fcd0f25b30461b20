//! How a model is to be run.

use std::path::PathBuf;

use crate::scheduler::Policy;
use crate::{Device, Error, Registry};

const DEFAULT_PARALLEL: usize = 8;
const MAX_PARALLEL: usize = 16_384;
const DEFAULT_QUEUE: usize = 256;
const DEFAULT_DECODE_SHARE: f64 = 0.25;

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
        /// Eight bits and a scale for every 32 values, after a Hadamard rotation.
        Int8 = "int8",
        /// The same with four bits.
        Int4 = "int4",
    }
}

choices! {
    /// Whether activations may be rounded.
    #[derive(Default)]
    Activations, "activation type" {
        /// To int8 in front of quantised weights, or to half precision on a GPU's tensor cores, which is several times
        /// faster.
        #[default]
        Auto = "auto",
        /// Never.
        F32 = "f32",
        /// As `Auto`, and to FP8 in front of FP8 weights, which is faster and less accurate. It needs such weights, and an
        /// NVIDIA card with FP8 tensor cores.
        Fp8 = "fp8",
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
        /// AVX-512 F, BW and VL.
        Avx512 = "avx512",
        /// The same with VNNI.
        Avx512Vnni = "avx512-vnni",
    }
}

/// How to load a model. Only the devices, `kv_dtype`, `activations`, `instruction_set` and the settings for images
/// change a result.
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
    /// The most tokens in one step, at most 16,384. The default is 2,048 on one GPU that has room, and otherwise 512. A
    /// GPU may take fewer.
    pub batch: Option<usize>,
    /// The element type of the key-value cache.
    pub kv_dtype: KvDtype,
    /// Whether activations may be rounded.
    pub activations: Activations,
    /// The highest instruction set to use. The default is the best that the CPU has.
    pub instruction_set: Option<InstructionSet>,
    /// Never guess ahead, and load nothing for that. By default, replies are drafted by copying from their context, and
    /// by the model's own draft block (MTP) if it has one.
    pub no_drafts: bool,
    /// A DFlash drafter for this model, or a smaller model with the same tokenizer, to draft in place of a draft block. It
    /// runs on the device of the head.
    pub drafter: Option<PathBuf>,
    /// A vision projector: a GGUF file, or a folder that has a tower. By default it is the model's own tower, or an
    /// `mmproj` file beside the model.
    pub projector: Option<PathBuf>,
    /// Load no projector.
    pub no_images: bool,
    /// Run the projector on the CPU, and not on the device of the head.
    pub projector_on_cpu: bool,
    /// Images are scaled down to this many tokens. The default is the publisher's limit, but at most 4,096 on a GPU.
    pub image_tokens: Option<usize>,
    /// The most requests that run at once, if memory and the batch allow. The default is 8.
    pub parallel: Option<usize>,
    /// The most requests that wait besides. The default is 256.
    pub queue: Option<usize>,
    /// The share of the time, from 0 to below 1, that replies have to themselves while a prompt is read. The default is
    /// 0.25. They also get a token with each of its chunks.
    pub decode_share: Option<f64>,
    /// A folder for cached prefixes that are evicted, and for all of them when the model is dropped.
    pub spill_dir: Option<PathBuf>,
    /// The most that those may take. The default is 16 GiB.
    pub spill_bytes: Option<u64>,
    /// The model families that can be loaded.
    pub registry: Registry,
}

impl LoadOptions {
    pub(crate) fn queue_length(&self) -> usize {
        self.queue.unwrap_or(DEFAULT_QUEUE)
    }

    pub(crate) fn policy(&self) -> crate::Result<Policy> {
        let parallel = self.parallel.unwrap_or(DEFAULT_PARALLEL);
        let decode_share = self.decode_share.unwrap_or(DEFAULT_DECODE_SHARE);
        if !(1..=MAX_PARALLEL).contains(&parallel) {
            return Err(Error::InvalidOption(format!(
                "parallel sequences must number from 1 to {MAX_PARALLEL}, not {parallel}"
            )));
        } else if !(0.0..1.0).contains(&decode_share) {
            return Err(Error::InvalidOption(format!(
                "the decode share must be at least 0 and below 1, not {decode_share}"
            )));
        }
        Ok(Policy { parallel, decode_share, prefers_whole_batches: false })
    }
}
