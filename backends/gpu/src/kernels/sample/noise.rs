//! The Gumbel noise of sampling. It is the device's twin of `tensorweld_codegen::sampling::Noise`.

use cubecl::prelude::*;

use super::params::RowParams;

/// The Gumbel noise of a token, or 0 in greedy sampling.
#[cube]
pub(super) fn noise(params: &RowParams, id: u32) -> f32 {
    let hash = mix((params.noise_key + 0x9e37_79b9u32) ^ mix(id));
    // A GPU's logarithm has an absolute error of up to 2⁻²¹ near 1, which is where winning noise comes from. There the
    // series for −ln(1 − x) takes its place.
    let x = uniform(hash ^ 0xffff_ffffu32);
    let series = x * (1.0 + x * (0.5 + x * (0.333_333_34 + x * (0.25 + x * (0.2 + x * 0.166_666_67)))));
    let exponential = select(x < 0.0625, series, -uniform(hash).ln());
    select(params.noisy, -exponential.ln(), 0.0f32)
}

/// A uniform number between 0 and 1: a hash's high 23 bits and a half, over 2²³.
#[cube]
fn uniform(hash: u32) -> f32 {
    f32::cast_from((hash >> 8) | 1) * comptime![0.5f32.powi(24)]
}

/// The finaliser of MurmurHash3.
#[cube]
fn mix(word: u32) -> u32 {
    let once = (word ^ (word >> 16)) * 0x85eb_ca6bu32;
    let twice = (once ^ (once >> 13)) * 0xc2b2_ae35u32;
    twice ^ (twice >> 16)
}
