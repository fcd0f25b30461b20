//! Weight formats, and the plain decoders that define them.

use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// How a tensor's weights are stored. A row is a run of whole blocks; `d` is a block's scale, a little-endian f16.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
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
    /// `d`, then 128 two-bit codes `c`, lowest bits first; a weight is `(c − 1)·d`. Code 3 is legal.
    PQ2_0,
    /// 128 base-3 digits `t` in 26 bytes, then `d`; a weight is `(t − 1)·d`.
    PTQ1_0,
    /// As [`PQ2_0`](Self::PQ2_0), with 64 weights to a block.
    Q2_0,
    /// The blocks of [`PQ2_0`](Self::PQ2_0) under the type id of [`Q2_0`](Self::Q2_0), in first-generation Bonsai.
    Q2_0Legacy,
    /// `d`, then 128 bits, lowest first; a weight is `d` if its bit is set and `−d` if not.
    Q1_0,
}

impl Format {
    /// Every format.
    pub const ALL: [Format; 10] = [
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
    ];

    /// Weights in one block; 1 for floats.
    pub const fn block_weights(self) -> usize {
        match self {
            Self::F32 | Self::F16 | Self::BF16 => 1,
            Self::Q8_0 | Self::Q4_0 => 32,
            Self::Q2_0 => 64,
            Self::PQ2_0 | Self::PTQ1_0 | Self::Q2_0Legacy | Self::Q1_0 => 128,
        }
    }

    /// Bytes in one block, its scale included.
    pub const fn block_bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::Q4_0 | Self::Q2_0 | Self::Q1_0 => 18,
            Self::PTQ1_0 => 28,
            Self::Q8_0 | Self::PQ2_0 | Self::Q2_0Legacy => 34,
        }
    }

    /// Whether each weight is a float of its own, with no shared scale.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    /// Bytes in a row of `inputs` weights, which must be whole blocks.
    pub const fn row_bytes(self, inputs: usize) -> usize {
        inputs / self.block_weights() * self.block_bytes()
    }

    /// Decodes whole blocks, exactly. `bytes` needs no alignment.
    ///
    /// # Panics
    ///
    /// If `bytes` and `out` are not the same whole number of blocks.
    pub fn decode(self, bytes: &[u8], out: &mut [f32]) {
        assert!(
            out.len().is_multiple_of(self.block_weights()) && bytes.len() == self.row_bytes(out.len()),
            "{} bytes of {self} do not hold {} weights",
            bytes.len(),
            out.len(),
        );
        match self {
            Self::F32 => self.fill(bytes, out, |b, _| f32::from_le_bytes([b[0], b[1], b[2], b[3]])),
            Self::F16 => self.fill(bytes, out, |b, _| half_at(b, 0)),
            Self::BF16 => self.fill(bytes, out, |b, _| bf16::from_le_bytes([b[0], b[1]]).to_f32()),
            Self::Q8_0 => self.fill_scaled(bytes, out, 0, |b, j| b[2 + j] as i8),
            Self::Q4_0 => self.fill_scaled(bytes, out, 0, |b, j| bits(b[2 + j % 16], 4, j / 16) - 8),
            Self::PQ2_0 | Self::Q2_0 | Self::Q2_0Legacy => {
                self.fill_scaled(bytes, out, 0, |b, j| bits(b[2 + j / 4], 2, j % 4) - 1);
            }
            Self::PTQ1_0 => self.fill_scaled(bytes, out, 26, |b, j| ternary_digit(b, j) - 1),
            Self::Q1_0 => self.fill_scaled(bytes, out, 0, |b, j| 2 * bits(b[2 + j / 8], 1, j % 8) - 1),
        }
    }

    /// Sets weight `j` of each block to `weight(block, j)`.
    fn fill(self, bytes: &[u8], out: &mut [f32], weight: impl Fn(&[u8], usize) -> f32) {
        for (block, weights) in bytes.chunks_exact(self.block_bytes()).zip(out.chunks_exact_mut(self.block_weights())) {
            for (j, out) in weights.iter_mut().enumerate() {
                *out = weight(block, j);
            }
        }
    }

    /// Sets weight `j` of each block to `level(block, j)` times the scale at byte `scale_at` of that block.
    fn fill_scaled(self, bytes: &[u8], out: &mut [f32], scale_at: usize, level: impl Fn(&[u8], usize) -> i8) {
        self.fill(bytes, out, |block, j| f32::from(level(block, j)) * half_at(block, scale_at));
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Q2_0Legacy => f.pad("Q2_0 (legacy)"),
            _ => f.pad(&format!("{self:?}")),
        }
    }
}

fn half_at(block: &[u8], at: usize) -> f32 {
    // The software conversion can be hoisted out of a block's loop; the one that detects CPU features cannot.
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32_const()
}

/// Field number `index` of `byte`, counting fields of `width` bits from the lowest.
fn bits(byte: u8, width: usize, index: usize) -> i8 {
    ((byte >> (width * index)) & ((1 << width) - 1)) as i8
}

/// Digit `j` of a PTQ1_0 block: 0, 1 or 2.
///
/// A byte is a base-3 fraction of 256. Multiplying by 3ⁿ, with wrap-around, drops its first n digits; one more
/// multiplication carries the next digit out of the byte. Digits run across 16 bytes, then 8, then 2.
fn ternary_digit(block: &[u8], j: usize) -> i8 {
    let (at, n) = match j {
        0..80 => (j % 16, j / 16),
        80..120 => (16 + (j - 80) % 8, (j - 80) / 8),
        _ => (24 + (j - 120) % 2, (j - 120) / 2),
    };
    let fraction = block[at].wrapping_mul([1, 3, 9, 27, 81][n]);
    ((u16::from(fraction) * 3) >> 8) as i8
}
