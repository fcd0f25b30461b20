//! The CPU's entry for each weight format: which family of kernels multiplies it, and in which tile layout.

use half::{bf16, f16};
use tensorweld_formats::Format;
use tensorweld_graph::DType;

use super::routines::Routines;
use super::{affine, float, fp8, symmetric, trellis};
use crate::simd::Simd;

/// The most scratch memory that any format's matmul needs, in 32-bit words.
pub(super) fn scratch_words() -> usize {
    symmetric::SCRATCH_WORDS.max(affine::SCRATCH_WORDS).max(fp8::SCRATCH_WORDS).max(trellis::SCRATCH_WORDS)
}

/// The routines for a matrix whose weights BF16 holds exactly, and activations that are rounded to pairs of BF16.
pub(super) fn paired_routines<S: Simd>(format: Format, outputs: usize) -> Option<Routines<S>> {
    if const { !S::MAY_HAVE_BF16_DOT } {
        return None;
    }
    match format {
        Format::BF16 => Some(float::paired_routines(outputs)),
        Format::FP8 => fp8::paired_routines::<S, 4, 128>(format),
        Format::FP8_32 => fp8::paired_routines::<S, 4, 32>(format),
        Format::MXFP8 => fp8::paired_routines::<S, 1, 32>(format),
        _ => None,
    }
}

/// The routines for a matrix in this format with this many outputs, or `None` if it cannot take these activations.
pub(super) fn routines<S: Simd>(format: Format, outputs: usize, activations: DType) -> Option<Routines<S>> {
    match format {
        Format::F32 => float::routines::<S, f32>(outputs, activations),
        Format::F16 => float::routines::<S, f16>(outputs, activations),
        Format::BF16 => float::routines::<S, bf16>(outputs, activations),
        Format::I32 => None,
        Format::Q8_0 => symmetric::routines::<S, symmetric::EightBit>(activations),
        Format::Q4_0 => symmetric::routines::<S, symmetric::FourBit>(activations),
        Format::PQ2_0 | Format::Q2_0Legacy => symmetric::divisible_routines::<S, symmetric::TwoBit128>(activations),
        Format::Q2_0 => symmetric::divisible_routines::<S, symmetric::TwoBit64>(activations),
        Format::PTQ1_0 => symmetric::divisible_routines::<S, symmetric::BaseThree>(activations),
        Format::Q1_0 => symmetric::divisible_routines::<S, symmetric::OneBit>(activations),
        Format::Q4_1 => affine::routines::<S, affine::Q4One>(activations),
        Format::Q5_0 => affine::routines::<S, affine::Q5Zero>(activations),
        Format::Q5_1 => affine::routines::<S, affine::Q5One>(activations),
        Format::Q2_K => affine::routines::<S, affine::Q2K>(activations),
        Format::Q3_K => affine::routines::<S, affine::Q3K>(activations),
        Format::Q4_K => affine::routines::<S, affine::Q4K>(activations),
        Format::Q5_K => affine::routines::<S, affine::Q5K>(activations),
        Format::Q6_K => affine::routines::<S, affine::Q6K>(activations),
        Format::TQ1_0 => affine::routines::<S, affine::Tq1>(activations),
        Format::TQ2_0 => affine::routines::<S, affine::Tq2>(activations),
        Format::MXFP4 => affine::routines::<S, affine::Mxfp4>(activations),
        Format::NVFP4 => affine::routines::<S, affine::Nvfp4>(activations),
        Format::IQ1_S => affine::routines::<S, affine::Iq1S>(activations),
        Format::IQ1_M => affine::routines::<S, affine::Iq1M>(activations),
        Format::IQ2_XXS => affine::routines::<S, affine::Iq2Xxs>(activations),
        Format::IQ2_XS => affine::routines::<S, affine::Iq2Xs>(activations),
        Format::IQ2_S => affine::routines::<S, affine::Iq2S>(activations),
        Format::IQ3_XXS => affine::routines::<S, affine::Iq3Xxs>(activations),
        Format::IQ3_S => affine::routines::<S, affine::Iq3S>(activations),
        Format::IQ4_NL => affine::routines::<S, affine::Iq4Nl>(activations),
        Format::IQ4_XS => affine::routines::<S, affine::Iq4Xs>(activations),
        Format::FP8 => fp8::routines::<S, 4, 128>(format, activations),
        Format::FP8_32 => fp8::routines::<S, 4, 32>(format, activations),
        Format::MXFP8 => fp8::routines::<S, 1, 32>(format, activations),
        Format::Affine(format) => affine::grouped::routines::<S>(format, activations),
        Format::Trellis(format) => trellis::routines(format, activations),
    }
}
