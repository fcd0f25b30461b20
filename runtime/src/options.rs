//! How a model is to be run.

use std::path::PathBuf;

use crate::{Cluster, Device, Registry};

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
    /// The element type of the KV cache.
    #[derive(Default)]
    KvDtype, "cache type" {
        /// Half precision.
        #[default]
        F16 = "f16",
        /// Single precision.
        F32 = "f32",
        /// A quantised KV cache, with eight bits and a scale for every 32 values, after a Hadamard rotation.
        Int8 = "int8",
        /// A quantised KV cache, with four bits and a scale for every 32 values, after a Hadamard rotation.
        Int4 = "int4",
    }
}

choices! {
    /// Whether activations may be rounded.
    #[derive(Default)]
    Activations, "activation type" {
        /// Rounds to int8 in front of quantised weights, and to 16 bits where a GPU's tensor cores or a CPU's dot
        /// products take those, which is several times faster.
        #[default]
        Auto = "auto",
        /// Keeps activations in single precision.
        F32 = "f32",
        /// Rounds as `Auto` does, and to FP8 in front of FP8 weights, which is faster and less accurate. It needs such
        /// weights, and an NVIDIA card with FP8 tensor cores.
        Fp8 = "fp8",
    }
}

choices! {
    /// How several devices or machines share a model.
    #[derive(Default)]
    SplitMode, "split mode" {
        /// Pipeline parallelism: each has consecutive layers, and little passes between them.
        #[default]
        Layer = "layer",
        /// Tensor parallelism: each has a part of every layer, so all work on each token. It needs a fast link.
        Tensor = "tensor",
    }
}

choices! {
    /// When the experts that a GPU has offloaded are streamed to it, and not multiplied by the CPU. No result changes.
    #[derive(Default)]
    ExpertStreaming, "choice of streaming" {
        /// In forward passes so long that streaming measured quicker at load.
        #[default]
        Auto = "auto",
        /// In every forward pass of more than 16 tokens, if the GPU has room.
        Always = "always",
        /// Never, which leaves that memory to the expert cache.
        Never = "never",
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
        /// AVX-512 F, BW and VL, with VNNI.
        Avx512Vnni = "avx512-vnni",
    }
}

/// How to load a model. Only the devices, `cpu_experts`, `kv_dtype`, `activations`, `instruction_set`, the adapters and
/// the settings for images change a result.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct LoadOptions {
    /// The devices that the model runs on. Several devices take consecutive layers in this order, and the last takes
    /// the head. None is the same as [`Device::Auto`].
    pub devices: Vec<Device>,
    /// Whether several devices, or a cluster's ranks, take whole layers or a part of each.
    pub split_mode: SplitMode,
    /// Each device's or rank's share of the model, as counts of layers or in any other unit. By default layers are
    /// shared in proportion to memory, and tensors equally.
    pub split: Vec<f64>,
    /// The processes that hold the model together with this one.
    pub cluster: Option<Cluster>,
    /// Has [`info`](crate::ModelFile::info) and dumps describe a cluster of this many machines, each with these devices.
    /// Loading refuses it.
    pub machines: Option<usize>,
    /// How many layers on GPUs offload their routed experts to the CPU, from the first that has any.
    pub cpu_experts: usize,
    /// The bytes of each GPU's memory that hold recently used ones of those experts. By default a card takes what the
    /// sequences leave free.
    pub expert_cache: Option<u64>,
    /// When those experts are streamed to the GPU.
    pub stream_experts: ExpertStreaming,
    /// The bytes that a device may use: one figure for all, or one for each, which one for the CPU with offloaded
    /// experts may follow. The default is what it has free, within any container's limit.
    /// [`info`](crate::ModelFile::info) takes them as the devices' sizes, whatever this machine has.
    pub memory_limits: Vec<u64>,
    /// The number of CPU threads, at most 1,024. The default is one for each physical core that the process may use.
    pub threads: Option<usize>,
    /// The most tokens in a prompt and its reply, which must fit in memory. The default is the model's own limit, cut
    /// to what fits. Memory for the KV cache is taken as tokens arrive.
    pub context: Option<usize>,
    /// The most tokens in one forward pass, at most 16,384. The default is 2,048 on one GPU that has room, up to
    /// 4,096 on GPUs that stream experts, and otherwise 512. A GPU may take fewer.
    pub batch: Option<usize>,
    /// The element type of the KV cache.
    pub kv_dtype: KvDtype,
    /// Whether activations may be rounded.
    pub activations: Activations,
    /// The highest instruction set to use. The default is the best that the CPU has.
    pub instruction_set: Option<InstructionSet>,
    /// Turns speculative decoding off, and loads nothing for it. By default, replies are drafted by prompt lookup, and
    /// by the model's own MTP head if it has one.
    pub no_drafts: bool,
    /// A drafter for this model, in place of its own MTP head: an MTP head in a second file, an assistant, EAGLE-3,
    /// DFlash, or a smaller model with the same tokenizer. By default, an MTP head or an assistant is looked for beside
    /// the model.
    /// It runs on the device of the head.
    pub drafter: Option<PathBuf>,
    /// LoRA adapters that act on everything that the model computes, as if they were merged into it. Each is a PEFT
    /// folder or a GGUF file.
    pub lora: Vec<PathBuf>,
    /// LoRA adapters of which each request may [choose](crate::GenerateOptions::adapter) one, by its
    /// [name](crate::adapter_name). Requests share forward passes whatever they choose.
    pub adapters: Vec<PathBuf>,
    /// A vision projector: a GGUF file, or a folder that has a tower. By default it is the model's own tower, or an
    /// `mmproj` file beside the model.
    pub projector: Option<PathBuf>,
    /// Loads no projector.
    pub no_images: bool,
    /// Runs the projector on the CPU, and not on the device of the head.
    pub projector_on_cpu: bool,
    /// Images are scaled down to this many tokens. The default is the publisher's limit, but at most 4,096 on a GPU.
    pub image_tokens: Option<usize>,
    /// The most requests that run at once, if memory and the batch allow. The default is 32 on the CPU, and up to 256
    /// on a GPU, but as few as 8 where memory is short.
    pub parallel: Option<usize>,
    /// The most requests that wait besides. The default is 256.
    pub queue: Option<usize>,
    /// The share of the time, from 0 to below 1, that decoding has to itself while a prompt is prefilled or an
    /// image encoded. The default is 0.25. Replies also get a token with each chunk of the prefill.
    pub decode_share: Option<f64>,
    /// A folder for cached prefixes that are evicted, and for all of them when the model is dropped.
    pub spill_dir: Option<PathBuf>,
    /// The most bytes that spilled prefixes may take. The default is 16 GiB.
    pub spill_bytes: Option<u64>,
    /// The model families that can be loaded.
    pub registry: Registry,
}
