//! EXL3's trellises: a ring of bits for each 16 × 16 weights, in which every window of 16 bits is hashed to a weight.

use std::fmt;

use half::f16;
use serde::{Deserialize, Serialize};

use super::fields::u16_at;

/// How a window of bits becomes a weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Codebook {
    /// QTIP's 3INST: the sum of the hash's two halves, each masked to be a small half-precision float.
    ThreeInst,
    /// The same sum as 3INST, of a purely multiplicative hash.
    Mcg,
    /// The sum of the hash's bytes, centred and scaled.
    Mul1,
}

impl Codebook {
    /// The masks for a hash whose halves are summed, as `[bits to keep, bits to flip afterwards]`.
    pub const HALF_MASKS: [u32; 2] = [0x8FFF_8FFF, 0x3B60_3B60];
    /// The `[factor, addend]` that turn a sum of bytes into a weight. Neither operation rounds in single precision.
    pub const BYTE_TERMS: [f32; 2] = {
        let step = f16::from_bits(0x1EEE).to_f32_const();
        let offset = f16::from_bits(0xC931).to_f32_const();
        [step, 1024.0 * step + offset]
    };

    /// The `[factor, addend]` of the hash, which is `window · factor + addend` modulo 2³².
    pub const fn hash_terms(self) -> [u32; 2] {
        match self {
            Self::ThreeInst => [89_226_354, 64_248_484],
            Self::Mcg => [0xCBAC_1FED, 0],
            Self::Mul1 => [0x83DC_D12D, 0],
        }
    }

    /// The weight that a window of 16 bits stands for. It is rounded once, to half precision.
    pub fn weight(self, window: u16) -> f32 {
        let [factor, addend] = self.hash_terms();
        let [kept, flipped] = Self::HALF_MASKS;
        let [step, offset] = Self::BYTE_TERMS;
        let hash = u32::from(window).wrapping_mul(factor).wrapping_add(addend);
        let exact = match self {
            Self::Mul1 => hash.to_le_bytes().map(f32::from).iter().sum::<f32>() * step + offset,
            _ => [0, 16].map(|shift| f16::from_bits(((hash & kept ^ flipped) >> shift) as u16).to_f32()).iter().sum(),
        };
        f16::from_f32(exact).to_f32()
    }
}

/// One of EXL3's formats. Rows come in *bands* of 16, and a band is its rings from the first inputs to the last. A
/// *ring* has 16 × 16 weights as eight *runs* of 32, and run `r` has the weights of rows `r` and `r + 8`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Trellis {
    run_halfwords: u8,
    codebook: Codebook,
}

impl Trellis {
    /// The number of rows in a ring, which is also its number of inputs.
    pub const SIDE: usize = 16;
    /// The size of the Hadamard transforms around a matrix, which is padded to whole ones.
    pub const ROTATION: usize = 128;

    /// The format with runs of this size, or `None` unless that makes 1 to 8 bits for each weight or, with `Mul1`, 1.5,
    /// 2.5 or 3.5.
    pub const fn new(run_halfwords: usize, codebook: Codebook) -> Option<Self> {
        match (run_halfwords, run_halfwords % 2, codebook) {
            (2..=16, 0, _) | (3..=7, _, Codebook::Mul1) => Some(Self { run_halfwords: run_halfwords as u8, codebook }),
            _ => None,
        }
    }

    /// Every EXL3 format.
    pub fn all() -> impl Iterator<Item = Self> {
        let codebooks = [Codebook::ThreeInst, Codebook::Mcg, Codebook::Mul1];
        (2..=16).flat_map(move |size| codebooks.map(|codebook| Self::new(size, codebook))).flatten()
    }

    /// The number of halfwords in a run, which is twice the number of bits for each weight.
    pub const fn run_halfwords(self) -> usize {
        self.run_halfwords as usize
    }

    /// The number of bytes in a ring.
    pub const fn ring_bytes(self) -> usize {
        16 * self.run_halfwords()
    }

    /// How its windows are decoded.
    pub const fn codebook(self) -> Codebook {
        self.codebook
    }

    /// Reads the `nth` halfword of a ring. A ring is little-endian words, each of which is read from its top.
    #[inline]
    pub fn halfword(ring: &[u8], nth: usize) -> u16 {
        u16_at(ring, 2 * (nth ^ 1))
    }

    /// Locates a weight's window in its run, as `[the halfword in which it ends, the bits that follow it there]`. The
    /// weight is in the run's lower row if `half` is 0. The rest of the window is in the halfword before, round the
    /// ring.
    pub const fn window(self, input: usize, half: usize) -> [usize; 2] {
        let value = (input & 6) << 2 | half << 2 | input >> 3 << 1 | input & 1;
        let last_bit = (value + 1) * self.run_halfwords() / 2 - 1;
        [last_bit / 16, 15 - last_bit % 16]
    }

    /// Decodes one band.
    pub(super) fn decode(self, band: &[u8], rows: &mut [f32]) {
        let width = rows.len() / Self::SIDE;
        let size = self.run_halfwords();
        for (at, weight) in rows.iter_mut().enumerate() {
            let row = at / width;
            let input = at % width;
            let ring = &band[input / Self::SIDE * self.ring_bytes()..];
            let [last, shift] = self.window(input % Self::SIDE, row / 8);
            let halfword = |back: usize| u32::from(Self::halfword(ring, ((8 + row) * size + last - back) % (8 * size)));
            *weight = self.codebook.weight(((halfword(1) << 16 | halfword(0)) >> shift) as u16);
        }
    }
}

impl fmt::Display for Trellis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let codebook = ["3INST", "MCG", "MUL1"][self.codebook as usize];
        f.pad(&format!("EXL3_{}_{codebook}", f32::from(self.run_halfwords) / 2.0))
    }
}

impl From<Trellis> for String {
    fn from(trellis: Trellis) -> Self {
        trellis.to_string()
    }
}

impl TryFrom<String> for Trellis {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        Self::all().find(|trellis| trellis.to_string() == name).ok_or(format!("{name:?} is no format"))
    }
}
