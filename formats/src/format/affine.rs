//! MLX's affine quantisation: unsigned codes of any width, with a scale and a bias for each group.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Format;

/// A block is a group: its scale, its bias, and its codes as one stream of bits, lowest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Affine {
    bits: u8,
    group: u8,
    /// An index into [`Self::FLOATS`].
    floats: u8,
}

impl Affine {
    /// The formats that scales and biases may have.
    pub const FLOATS: [Format; 3] = [Format::BF16, Format::F16, Format::F32];

    /// `None` unless `bits` is 1 to 6 or 8, `group` is 32, 64 or 128, and `floats` is a float.
    pub const fn new(bits: usize, group: usize, floats: Format) -> Option<Self> {
        let floats = match floats {
            Format::BF16 => 0,
            Format::F16 => 1,
            Format::F32 => 2,
            _ => return None,
        };
        match (bits, group) {
            (1..=6 | 8, 32 | 64 | 128) => Some(Self { bits: bits as u8, group: group as u8, floats }),
            _ => None,
        }
    }

    /// Every one.
    pub fn all() -> impl Iterator<Item = Self> {
        let sizes = (1..=8).flat_map(|bits| [32, 64, 128].map(|group| (bits, group)));
        sizes.flat_map(|(bits, group)| Self::FLOATS.map(|floats| Self::new(bits, group, floats))).flatten()
    }

    /// Of a code.
    pub const fn bits(self) -> usize {
        self.bits as usize
    }

    /// The weights in a block.
    pub const fn group(self) -> usize {
        self.group as usize
    }

    /// The format of the scale and the bias.
    pub const fn floats(self) -> Format {
        Self::FLOATS[self.floats as usize]
    }

    /// The bytes of a block that come before its codes.
    pub const fn header_bytes(self) -> usize {
        2 * self.floats().block_bytes()
    }

    /// A code's high and low bits, cut so that each part has a power of two of them, or none.
    pub const fn planes(self) -> [usize; 2] {
        let low = if self.bits.is_power_of_two() { 0 } else { 1 << self.bits.ilog2() };
        [self.bits() - low, low]
    }

    /// Code `j` of a block.
    pub fn code(self, block: &[u8], j: usize) -> u8 {
        let (first, last) = (8 * self.header_bytes() + j * self.bits(), self.bits() - 1);
        let window = u16::from_le_bytes([block[first / 8], block[(first + last) / 8]]);
        (window >> (first % 8) & ((1 << self.bits) - 1)) as u8
    }

    pub(super) fn decode(self, block: &[u8], weights: &mut [f32]) {
        let mut terms = [0.0; 2];
        self.floats().decode(&block[..self.header_bytes()], &mut terms);
        for (j, weight) in weights.iter_mut().enumerate() {
            *weight = terms[0] * f32::from(self.code(block, j)) + terms[1];
        }
    }
}

impl fmt::Display for Affine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("MLX{}_G{}_{}", self.bits, self.group, self.floats()))
    }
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
