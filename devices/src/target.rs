//! What kernels may assume about a device.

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
}

impl Target {
    /// Bindings start on multiples of this many bytes.
    pub const ALIGNMENT: usize = 256;
    /// Kernels index with 32 bits, and some drivers treat byte offsets as signed.
    pub const LARGEST_BUFFER: usize = (1 << 31) - Self::ALIGNMENT;

    /// A current GPU that takes this language, for when none is at hand.
    pub fn typical(language: Language) -> Self {
        let (matrix, plane, shared_bytes, bindings) = match language {
            Language::Cuda => (Some(MatrixUnit::TensorCore), 32, 48 << 10, 256),
            Language::Msl => (Some(MatrixUnit::Simdgroup), 32, 32 << 10, 31),
            Language::Wgsl => (None, 8, 32 << 10, 31),
        };
        Self { language, matrix, plane, shared_bytes, buffer_bytes: Self::LARGEST_BUFFER, bindings }
    }
}
