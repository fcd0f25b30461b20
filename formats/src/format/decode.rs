//! The scalar decoders, which define each format one weight at a time.
//!
//! They are written for reading, and are the oracle for the [unpack](crate::unpack) and for every backend's kernels.

use half::bf16;

use super::affine::{Affine, Offset, code_at};
use super::{Format, fields, fp4, fp8, i_quants, k_quants, linear, ternary};

impl Format {
    /// Dequantises whole blocks, or one band of a trellis, exactly. Integers are exact up to 2²⁴. `bytes` needs no
    /// alignment.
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
            Self::F32 => self.fill(bytes, out, |block, _| f32::from_bits(fields::u32_at(block, 0))),
            Self::F16 => self.fill(bytes, out, |block, _| fields::half_at(block, 0)),
            Self::BF16 => self.fill(bytes, out, |block, _| bf16::from_bits(fields::u16_at(block, 0)).to_f32()),
            Self::I32 => self.fill(bytes, out, |block, _| fields::u32_at(block, 0).cast_signed() as f32),
            Self::Q8_0 => self.fill(bytes, out, linear::q8_0),
            Self::Q4_0 => self.fill(bytes, out, linear::q4_0),
            Self::PQ2_0 | Self::Q2_0 | Self::Q2_0Legacy => self.fill(bytes, out, linear::q2_0),
            Self::PTQ1_0 => self.fill(bytes, out, ternary::ptq1_0),
            Self::Q1_0 => self.fill(bytes, out, linear::q1_0),
            Self::Q4_1 => self.fill(bytes, out, linear::q4_1),
            Self::Q5_0 => self.fill(bytes, out, linear::q5_0),
            Self::Q5_1 => self.fill(bytes, out, linear::q5_1),
            Self::Q2_K => self.fill(bytes, out, k_quants::q2_k),
            Self::Q3_K => self.fill(bytes, out, k_quants::q3_k),
            Self::Q4_K => self.fill(bytes, out, k_quants::q4_k),
            Self::Q5_K => self.fill(bytes, out, k_quants::q5_k),
            Self::Q6_K => self.fill(bytes, out, k_quants::q6_k),
            Self::TQ1_0 => self.fill(bytes, out, ternary::tq1_0),
            Self::TQ2_0 => self.fill(bytes, out, ternary::tq2_0),
            Self::MXFP4 => self.fill(bytes, out, fp4::mxfp4),
            Self::NVFP4 => self.fill(bytes, out, fp4::nvfp4),
            Self::IQ1_S => self.fill(bytes, out, i_quants::iq1_s),
            Self::IQ1_M => self.fill(bytes, out, i_quants::iq1_m),
            Self::IQ2_XXS => self.fill(bytes, out, i_quants::iq2_xxs),
            Self::IQ2_XS => self.fill(bytes, out, i_quants::iq2_xs),
            Self::IQ2_S => self.fill(bytes, out, i_quants::iq2_s),
            Self::IQ3_XXS => self.fill(bytes, out, i_quants::iq3_xxs),
            Self::IQ3_S => self.fill(bytes, out, i_quants::iq3_s),
            Self::IQ4_NL => self.fill(bytes, out, i_quants::iq4_nl),
            Self::IQ4_XS => self.fill(bytes, out, i_quants::iq4_xs),
            Self::FP8 | Self::FP8_32 => self.fill(bytes, out, fp8::fp8),
            Self::MXFP8 => self.fill(bytes, out, fp8::mxfp8),
            Self::Affine(affine) => {
                for (block, weights) in bytes.chunks_exact(self.block_bytes()).zip(out.chunks_exact_mut(affine.group()))
                {
                    affine.decode(block, weights);
                }
            }
            Self::Trellis(trellis) => trellis.decode(bytes, out),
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
}

impl Affine {
    /// The scalar decoder of one block.
    fn decode(self, block: &[u8], weights: &mut [f32]) {
        let (header, codes) = block.split_at(self.header_bytes());
        let mut terms = [0.0, f32::from(self.midpoint())];
        self.floats().decode(header, &mut terms[..header.len() / self.floats().block_bytes()]);
        let [scale, offset] = terms;
        for (j, weight) in weights.iter_mut().enumerate() {
            let code = f32::from(code_at(codes, j, self.bits()));
            *weight = if self.offset() == Offset::Bias { scale * code + offset } else { (code - offset) * scale };
        }
    }
}
