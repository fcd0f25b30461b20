//! The formats of unsigned integer codes in groups: MLX's, and those that AWQ, GPTQ and compressed-tensors are read as.

use serde::{Deserialize, Serialize};

/// A format whose block is one quantisation group: its scale `s`, any bias or zero point in the same type of float, and
/// its codes `q` as one stream of bits, lowest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Affine {
    bits: u8,
    group: u8,
    pub(super) scale_type: ScaleType,
    offset: Offset,
}

/// The type of a group's scale, and of a stored offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum ScaleType {
    BF16,
    F16,
    F32,
}

/// How a group's codes are shifted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Offset {
    /// A weight is `q·s + b`, with a stored bias `b`, as in MLX.
    Bias,
    /// A weight is `(q − z)·s`, with a stored zero point `z`.
    ZeroPoint,
    /// A weight is `(q − z)·s`, where `z` is the middle of the codes' range and is not stored.
    Symmetric,
}

impl Offset {
    /// Every kind of offset.
    pub const ALL: [Self; 3] = [Self::Bias, Self::ZeroPoint, Self::Symmetric];
}

impl Affine {
    /// The format with these parameters and a stored bias, if there is one.
    pub(super) const fn with_biases(bits: usize, group: usize, scale_type: ScaleType) -> Option<Self> {
        match (bits, group) {
            (1..=6 | 8, 32 | 64 | 128) => {
                Some(Self { bits: bits as u8, group: group as u8, scale_type, offset: Offset::Bias })
            }
            _ => None,
        }
    }

    /// This format with another kind of offset, if there is such a format. Each has kernels of its own, so zero points
    /// exist only for what is commonly published: 16-bit scales, with 4 bits or with 8 symmetric bits in groups of 128.
    pub const fn with_offset(self, offset: Offset) -> Option<Self> {
        match (offset, self.bits, self.group, self.scale_type) {
            (Offset::Bias, ..)
            | (_, 4, _, ScaleType::BF16 | ScaleType::F16)
            | (Offset::Symmetric, 8, 128, ScaleType::BF16 | ScaleType::F16) => Some(Self { offset, ..self }),
            _ => None,
        }
    }

    /// Every affine format.
    pub fn all() -> impl Iterator<Item = Self> {
        let sizes = (1..=8).flat_map(|bits| [32, 64, 128].map(|group| (bits, group)));
        let types = [ScaleType::BF16, ScaleType::F16, ScaleType::F32];
        let with_biases =
            sizes.flat_map(move |(bits, group)| types.map(|scales| Self::with_biases(bits, group, scales)));
        with_biases.flatten().flat_map(|affine| Offset::ALL.map(|offset| affine.with_offset(offset))).flatten()
    }

    /// The number of bits in a code.
    pub const fn bits(self) -> usize {
        self.bits as usize
    }

    /// The number of weights that share a scale and an offset.
    pub const fn group(self) -> usize {
        self.group as usize
    }

    /// How the codes are shifted.
    pub const fn offset(self) -> Offset {
        self.offset
    }

    /// The code in the middle of the range, which is the zero point of a symmetric format.
    pub const fn midpoint(self) -> u8 {
        1 << (self.bits - 1)
    }

    /// Splits a code's width into `[high bits, low bits]`, so that each part is a power of two, or zero.
    pub const fn planes(self) -> [usize; 2] {
        let low = if self.bits.is_power_of_two() { 0 } else { 1 << self.bits.ilog2() };
        [self.bits() - low, low]
    }
}

/// Code `index` of a stream of codes of `bits` bits, lowest first.
#[inline]
pub(crate) fn code_at(stream: &[u8], index: usize, bits: usize) -> u8 {
    let first_bit = index * bits;
    let window = u16::from_le_bytes([stream[first_bit / 8], stream[(first_bit + bits - 1) / 8]]);
    (window >> (first_bit % 8) & ((1 << bits) - 1)) as u8
}

impl From<Affine> for String {
    fn from(affine: Affine) -> Self {
        affine.to_string()
    }
}

impl TryFrom<String> for Affine {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        Self::all().find(|affine| affine.to_string() == name).ok_or(format!("{name:?} is no format"))
    }
}
