//! The weight formats: their names, block sizes and properties.
//!
//! The modules below have each format's scalar decoder. Where a format's fields lie, for backends to repack them, is in
//! [`crate::unpack`].

pub(crate) mod affine;
mod codebook_data;
pub mod codebooks;
mod decode;
mod fields;
mod fp4;
pub(crate) mod fp8;
mod i_quants;
mod k_quants;
mod linear;
mod ternary;
mod trellis;

use std::fmt;

use affine::ScaleType;
pub use affine::{Affine, Offset};
use serde::{Deserialize, Serialize};
pub use trellis::{Codebook, Trellis};

/// How a tensor's weights are stored. The names are ggml's, where it has the format. A row is a run of whole blocks,
/// and `d` is a block's scale, a little-endian f16.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[allow(non_camel_case_types, reason = "these are the names in files")]
pub enum Format {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `F32`.
    BF16,
    /// `d`, then 32 signed bytes `q`; a weight is `q·d`.
    Q8_0,
    /// `d`, then 32 nibbles `q`, the first 16 in the low halves of the bytes; a weight is `(q − 8)·d`.
    Q4_0,
    /// Bonsai's ternary format: `d`, then 128 two-bit codes `c`, lowest bits first; a weight is `(c − 1)·d`. Code 3 is
    /// legal.
    PQ2_0,
    /// 128 base-3 digits `t` in 26 bytes, then `d`; a weight is `(t − 1)·d`.
    PTQ1_0,
    /// `d`, then 64 two-bit codes `c`, lowest bits first; a weight is `(c − 1)·d`.
    Q2_0,
    /// The blocks of [`PQ2_0`](Self::PQ2_0) under the type id of [`Q2_0`](Self::Q2_0), in first-generation Bonsai.
    Q2_0Legacy,
    /// `d`, then 128 bits, lowest first; a weight is `d` if its bit is set and `−d` if not.
    Q1_0,
    /// 32 four-bit codes `q`, with an offset `m`; a weight is `q·d + m`.
    Q4_1,
    /// 32 five-bit codes `q`; a weight is `(q − 16)·d`.
    Q5_0,
    /// 32 five-bit codes `q`, with an offset `m`; a weight is `q·d + m`.
    Q5_1,
    /// 256 two-bit codes, with a four-bit scale and minimum for each 16.
    Q2_K,
    /// 256 three-bit codes, with a six-bit scale for each 16.
    Q3_K,
    /// 256 four-bit codes, with a six-bit scale and minimum for each 32.
    Q4_K,
    /// 256 five-bit codes, with a six-bit scale and minimum for each 32.
    Q5_K,
    /// 256 six-bit codes, with an eight-bit scale for each 16.
    Q6_K,
    /// 256 base-3 digits `t`; a weight is `(t − 1)·d`.
    TQ1_0,
    /// 256 two-bit codes `c`; a weight is `(c − 1)·d`.
    TQ2_0,
    /// 32 four-bit floats, scaled by a power of two.
    MXFP4,
    /// 64 four-bit floats, with an eight-bit float scale for each 16.
    NVFP4,
    /// 256 weights, as indices into a codebook of 2,048 ternary points of eight, with a scale and a shift of ±⅛ for
    /// each 32 weights.
    IQ1_S,
    /// 256 weights from the codebook of [`IQ1_S`](Self::IQ1_S), with a shift for each point, and a scale for each 16
    /// weights.
    IQ1_M,
    /// 256 weights, as indices into a codebook of 256 points of eight magnitudes, with signs, and a scale for each 32
    /// weights.
    IQ2_XXS,
    /// 256 weights, as indices into a codebook of 512 points of eight magnitudes, with signs, and a scale for each 16
    /// weights.
    IQ2_XS,
    /// 256 weights, as indices into a codebook of 1,024 points of eight magnitudes, with signs, and a scale for each 16
    /// weights.
    IQ2_S,
    /// 256 weights, as indices into a codebook of 256 points of four magnitudes, with signs, and a scale for each 32
    /// weights.
    IQ3_XXS,
    /// 256 weights, as indices into a codebook of 512 points of four magnitudes, with signs, and a scale for each 32
    /// weights.
    IQ3_S,
    /// 32 four-bit indices of unevenly spaced levels.
    IQ4_NL,
    /// 256 four-bit indices of the levels of [`IQ4_NL`](Self::IQ4_NL), with a six-bit scale for each 32.
    IQ4_XS,
    /// Signed integers, in tables of indices. They are not weights, so no matmul takes them.
    I32,
    /// A scale in single precision, then 128 E4M3 floats.
    FP8,
    /// A scale in single precision, then 32 E4M3 floats.
    FP8_32,
    /// 32 E4M3 floats, scaled by a power of two.
    MXFP8,
    /// Unsigned codes of any width, with a scale and an [`Offset`] for each group, as in MLX, AWQ and GPTQ.
    #[serde(untagged)]
    Affine(Affine),
    /// EXL3's trellis quantisation. A block is one row's share of a ring, and has no meaning apart from the other rows
    /// of its band.
    #[serde(untagged)]
    Trellis(Trellis),
}

struct BlockSize {
    weights: usize,
    bytes: usize,
}

impl Format {
    /// The formats of weights that GGUF files hold.
    pub const GGUF: [Format; 31] = [
        Self::F32,
        Self::F16,
        Self::BF16,
        Self::Q8_0,
        Self::Q4_0,
        Self::PQ2_0,
        Self::PTQ1_0,
        Self::Q2_0,
        Self::Q2_0Legacy,
        Self::Q1_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q2_K,
        Self::Q3_K,
        Self::Q4_K,
        Self::Q5_K,
        Self::Q6_K,
        Self::TQ1_0,
        Self::TQ2_0,
        Self::MXFP4,
        Self::NVFP4,
        Self::IQ1_S,
        Self::IQ1_M,
        Self::IQ2_XXS,
        Self::IQ2_XS,
        Self::IQ2_S,
        Self::IQ3_XXS,
        Self::IQ3_S,
        Self::IQ4_NL,
        Self::IQ4_XS,
    ];

    /// Every format of weights.
    pub fn all() -> impl Iterator<Item = Self> {
        let plain = Self::GGUF.into_iter().chain([Self::FP8, Self::FP8_32, Self::MXFP8]);
        plain.chain(Affine::all().map(Self::Affine)).chain(Trellis::all().map(Self::Trellis))
    }

    /// The number of rows that can only be decoded together: 16 for EXL3, and otherwise 1.
    pub const fn band_rows(self) -> usize {
        if let Self::Trellis(_) = self { Trellis::SIDE } else { 1 }
    }

    /// The number of weights in one block, which is 1 for floats.
    pub const fn block_weights(self) -> usize {
        self.block_size().weights
    }

    /// The number of bytes in one block, its scales included.
    pub const fn block_bytes(self) -> usize {
        self.block_size().bytes
    }

    const fn block_size(self) -> BlockSize {
        let (weights, bytes) = match self {
            Self::F32 | Self::I32 => (1, 4),
            Self::F16 | Self::BF16 => (1, 2),
            Self::Q8_0 => (32, 34),
            Self::Q4_0 | Self::IQ4_NL => (32, 18),
            Self::PQ2_0 | Self::Q2_0Legacy => (128, 34),
            Self::PTQ1_0 => (128, 28),
            Self::Q2_0 => (64, 18),
            Self::Q1_0 => (128, 18),
            Self::Q4_1 => (32, 20),
            Self::Q5_0 => (32, 22),
            Self::Q5_1 => (32, 24),
            Self::Q2_K => (256, 84),
            Self::Q3_K | Self::IQ3_S => (256, 110),
            Self::Q4_K => (256, 144),
            Self::Q5_K => (256, 176),
            Self::Q6_K => (256, 210),
            Self::TQ1_0 => (256, 54),
            Self::TQ2_0 | Self::IQ2_XXS => (256, 66),
            Self::MXFP4 => (32, 17),
            Self::NVFP4 => (64, 36),
            Self::IQ1_S => (256, 50),
            Self::IQ1_M => (256, 56),
            Self::IQ2_XS => (256, 74),
            Self::IQ2_S => (256, 82),
            Self::IQ3_XXS => (256, 98),
            Self::IQ4_XS => (256, 136),
            Self::FP8 => (128, 132),
            Self::FP8_32 => (32, 36),
            Self::MXFP8 => (32, 33),
            Self::Affine(affine) => (affine.group(), affine.header_bytes() + affine.group() * affine.bits() / 8),
            Self::Trellis(trellis) => (Trellis::SIDE, trellis.ring_bytes() / Trellis::SIDE),
        };
        BlockSize { weights, bytes }
    }

    /// The largest group of activations that may share one int8 scale in a matmul with this format.
    pub const fn coarse_group(self) -> usize {
        match self {
            Self::PQ2_0 | Self::PTQ1_0 | Self::Q2_0 | Self::Q2_0Legacy | Self::Q1_0 => self.block_weights(),
            _ => 32,
        }
    }

    /// Whether each weight is a float of its own, with no shared scale.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    /// Whether each weight is an E4M3 float, under a shared scale.
    pub const fn is_fp8(self) -> bool {
        matches!(self, Self::FP8 | Self::FP8_32 | Self::MXFP8)
    }

    /// Whether its codes are integers that fit a byte, and so can be multiplied with int8 activations.
    pub const fn takes_int8(self) -> bool {
        !self.is_float() && !self.is_fp8() && !matches!(self, Self::Trellis(_))
    }

    /// The number of bytes in a row of `inputs` weights, which must be whole blocks.
    pub const fn row_bytes(self, inputs: usize) -> usize {
        inputs / self.block_weights() * self.block_bytes()
    }
}

impl Affine {
    /// The formats that scales and biases may have.
    pub const FLOATS: [Format; 3] = [Format::BF16, Format::F16, Format::F32];

    /// MLX's format with these parameters, or `None` unless `bits` is 1 to 6 or 8, `group` is 32, 64 or 128, and `floats`
    /// is a float format.
    pub const fn new(bits: usize, group: usize, floats: Format) -> Option<Self> {
        match floats {
            Format::BF16 => Self::with_biases(bits, group, ScaleType::BF16),
            Format::F16 => Self::with_biases(bits, group, ScaleType::F16),
            Format::F32 => Self::with_biases(bits, group, ScaleType::F32),
            _ => None,
        }
    }

    /// The format of the scale, and of a stored offset.
    pub const fn floats(self) -> Format {
        Self::FLOATS[self.scale_type as usize]
    }

    /// The bytes of a block that come before its codes.
    pub const fn header_bytes(self) -> usize {
        self.floats().block_bytes() * if matches!(self.offset(), Offset::Symmetric) { 1 } else { 2 }
    }
}

impl fmt::Display for Affine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.offset() {
            Offset::Bias => "MLX",
            Offset::ZeroPoint => "UINT",
            Offset::Symmetric => "INT",
        };
        f.pad(&format!("{kind}{}_G{}_{}", self.bits(), self.group(), self.floats()))
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Q2_0Legacy => f.pad("Q2_0 (legacy)"),
            Self::Affine(affine) => affine.fmt(f),
            Self::Trellis(trellis) => trellis.fmt(f),
            _ => f.pad(&format!("{self:?}")),
        }
    }
}
