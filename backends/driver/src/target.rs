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

/// Hardware for matrix products.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum MatrixUnit {
    /// NVIDIA's `mma.m16n8k32` on int8, from compute capability 8.0.
    TensorCore,
    /// Apple's 8 × 8 matrices of halves, with planes of 32. WGSL has none, so a kernel that uses them is MSL.
    Simdgroup,
}

/// The instructions with which a kernel streams its operands through shared memory to NVIDIA's tensor cores.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Pipeline {
    /// Bulk copies and `wgmma`, which only compute capability 9.0 has.
    Warpgroup,
    /// `cp.async` and `mma.sync`, from compute capability 8.0 on.
    Warp,
}

impl fmt::Display for Pipeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Warpgroup { "wgmma" } else { "mma.sync" })
    }
}

/// An NVIDIA card, as far as tuned kernels are shaped for it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Card {
    /// Ten times its compute capability: 90 for `sm_90`.
    pub capability: u32,
    /// Its streaming multiprocessors.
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

    /// The fastest pipeline that it can run.
    pub fn pipeline(self) -> Pipeline {
        if self.capability == 90 { Pipeline::Warpgroup } else { Pipeline::Warp }
    }

    /// Whether its tensor cores multiply E4M3 floats.
    pub fn has_fp8(self) -> bool {
        self.capability >= 89
    }
}

/// The abilities and limits that kernels are made for. Every device runs cubes of 256 units.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Target {
    /// The language of its kernels.
    pub language: Language,
    /// Its matrix hardware, if kernels can use it.
    pub matrix: Option<MatrixUnit>,
    /// Aligned runs of this many units can always shuffle values among themselves. A power of two; 1 means never.
    pub plane: usize,
    /// The shared memory of a cube.
    pub shared_bytes: usize,
    /// The largest buffer that can be bound whole: a multiple of [`Self::ALIGNMENT`], at most [`Self::LARGEST_BUFFER`].
    pub buffer_bytes: usize,
    /// The most buffers that one kernel binds.
    pub bindings: usize,
    /// The card, if it is NVIDIA's and has tensor cores.
    pub card: Option<Card>,
    /// The pipeline of its matrix products. Without one, they run on the portable kernels.
    pub gemm: Option<Pipeline>,
    /// The pipeline of its flash attention. Without one, attention runs on the portable kernels.
    pub attention: Option<Pipeline>,
    /// Whether a step of one token has kernels of its own. Otherwise it uses those for a few rows.
    pub has_one_row_kernels: bool,
    /// The most tokens in a model's step, if kernels for more would give other bits.
    pub max_step_rows: usize,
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
            has_one_row_kernels: true,
            max_step_rows: usize::MAX,
        }
    }
}
