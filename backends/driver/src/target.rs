//! What kernels may assume about a device.

use std::fmt;

/// A language of kernel source.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Language {
    /// CUDA C++ that needs no header.
    Cuda,
    /// The Metal Shading Language.
    Msl,
    /// The WebGPU Shading Language.
    Wgsl,
}

impl Language {
    /// The extension of a source file.
    pub fn extension(self) -> &'static str {
        match self {
            Self::Cuda => "cu",
            Self::Msl => "metal",
            Self::Wgsl => "wgsl",
        }
    }
}

/// A GPU's hardware for matmuls.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum MatrixUnit {
    /// NVIDIA's `mma.m16n8k32` on int8, from compute capability 8.0.
    TensorCore,
    /// Apple's 8 × 8 matrices of halves, with planes of 32. WGSL has none, so a kernel that uses them is MSL.
    Simdgroup,
}

/// The instructions with which a software-pipelined kernel streams its operands through shared memory to NVIDIA's
/// tensor cores.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Pipeline {
    /// Bulk asynchronous copies and `wgmma`, which only compute capability 9.0 (Hopper) has.
    Warpgroup,
    /// `cp.async` and `mma.sync`, from compute capability 8.0 on.
    Warp,
}

impl fmt::Display for Pipeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Warpgroup { "wgmma" } else { "mma.sync" })
    }
}

/// The facts about an NVIDIA card that tensor-core kernels are tuned for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Card {
    /// Ten times the compute capability: 90 for `sm_90`.
    pub capability: u32,
    /// The number of streaming multiprocessors (SMs).
    pub multiprocessors: usize,
    /// The shared memory that a cube may ask for if it has a multiprocessor to itself.
    pub shared_bytes: usize,
}

impl Card {
    /// The best-known card of a compute capability from 8.0 on, for when none is at hand.
    pub fn typical(capability: u32) -> Option<Self> {
        let (multiprocessors, shared_kib) = match capability {
            80 => (108, 163),
            86 => (82, 99),
            89 => (128, 99),
            90 => (132, 227),
            100 => (148, 227),
            120 => (170, 99),
            _ => return None,
        };
        Some(Self { capability, multiprocessors, shared_bytes: shared_kib << 10 })
    }

    /// The fastest pipeline that the card can run.
    pub fn pipeline(self) -> Pipeline {
        if self.capability == 90 { Pipeline::Warpgroup } else { Pipeline::Warp }
    }

    /// Whether the card's tensor cores multiply FP8 (E4M3).
    pub fn has_fp8(self) -> bool {
        self.capability >= 89
    }
}

/// The abilities and limits that kernels are made for. Every device runs cubes of 256 units.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Target {
    /// The language in which kernels are written.
    pub language: Language,
    /// The device's matmul hardware, if kernels can use it.
    pub matrix: Option<MatrixUnit>,
    /// The width of a plane (warp) that kernels may rely on: aligned runs of this many units can always shuffle values
    /// among themselves. It is a power of two, and 1 if there are no shuffles.
    pub plane: usize,
    /// The shared memory that a cube of a portable kernel may use.
    pub shared_bytes: usize,
    /// The largest buffer that can be bound whole: a multiple of [`Self::ALIGNMENT`], at most [`Self::LARGEST_BUFFER`].
    pub buffer_bytes: usize,
    /// The most buffers that one kernel binds.
    pub bindings: usize,
    /// The card, if it is NVIDIA's and has tensor cores.
    pub card: Option<Card>,
    /// The pipeline of the tensor-core GEMM and GEMV. Without one, matmuls run on the portable kernels.
    pub gemm: Option<Pipeline>,
    /// The pipeline of flash attention. Without one, attention runs on the portable kernels.
    pub attention: Option<Pipeline>,
    /// Whether `fma` is expected to round once. Software Vulkan multiplies and adds.
    pub has_fma: bool,
    /// Whether a batch of one token has kernels of its own. Otherwise it uses those for small batches.
    pub has_one_row_kernels: bool,
    /// The most tokens in a forward pass. It is lowered if the kernels for more tokens would give other bits.
    pub max_batch_tokens: usize,
}

impl Target {
    /// Bindings start on multiples of this many bytes.
    pub const ALIGNMENT: usize = 256;
    /// Kernels index with 32 bits, and some drivers treat byte offsets as signed.
    pub const LARGEST_BUFFER: usize = (1 << 31) - Self::ALIGNMENT;

    /// A current GPU that takes this language, for when none is at hand. For CUDA, that is an H100.
    pub fn typical(language: Language) -> Self {
        let (matrix, plane, shared_bytes, bindings) = match language {
            Language::Cuda => return Self::cuda(Card::typical(90)),
            Language::Msl => (Some(MatrixUnit::Simdgroup), 32, 32 << 10, 31),
            Language::Wgsl => (None, 8, 32 << 10, 31),
        };
        Self { language, matrix, plane, shared_bytes, bindings, ..Self::cuda(None) }
    }

    /// An NVIDIA GPU, with tensor cores if `card` is given. Portable kernels have the same limits on all of them.
    pub fn cuda(card: Option<Card>) -> Self {
        Self {
            language: Language::Cuda,
            matrix: card.map(|_| MatrixUnit::TensorCore),
            plane: 32,
            shared_bytes: 48 << 10,
            buffer_bytes: Self::LARGEST_BUFFER,
            bindings: 256,
            card,
            gemm: card.map(Card::pipeline),
            attention: card.map(Card::pipeline),
            has_fma: true,
            has_one_row_kernels: true,
            max_batch_tokens: usize::MAX,
        }
    }
}
