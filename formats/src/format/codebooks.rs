//! The tables that the IQ and FP4 formats index. They are part of those formats, and no file holds them.

use super::codebook_data as data;

/// The codebook of IQ1_S and IQ1_M, whose points have levels of −1, 0 and 1.
pub static IQ1_S: [[i8; 8]; 2048] = expand(data::IQ1_S, data::IQ1_S_LEVELS);
/// The codebook of IQ2_XXS, whose points have magnitudes of 8, 25 and 43.
pub static IQ2_XXS: [[i8; 8]; 256] = expand(data::IQ2_XXS, data::IQ2_XXS_LEVELS);
/// The codebook of IQ2_XS, whose points have magnitudes of 8, 25 and 43.
pub static IQ2_XS: [[i8; 8]; 512] = expand(data::IQ2_XS, data::IQ2_XS_LEVELS);
/// The codebook of IQ2_S, whose points have magnitudes of 8, 25 and 43.
pub static IQ2_S: [[i8; 8]; 1024] = expand(data::IQ2_S, data::IQ2_S_LEVELS);
/// The codebook of IQ3_XXS, whose points have magnitudes from 4 to 62.
pub static IQ3_XXS: [[i8; 4]; 256] = expand(data::IQ3_XXS, data::IQ3_XXS_LEVELS);
/// The codebook of IQ3_S, whose points have odd magnitudes from 1 to 15.
pub static IQ3_S: [[i8; 4]; 512] = expand(data::IQ3_S, data::IQ3_S_LEVELS);
/// The levels of IQ4_NL and IQ4_XS.
pub const IQ4: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice the value of each E2M1 float, for MXFP4 and NVFP4.
pub const FP4: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// Completes the low seven bits of `stored` to eight sign bits. The eighth makes the number of minus signs even.
pub const fn even_signs(stored: u8) -> u8 {
    let seven = stored & 0x7F;
    seven | (seven.count_ones() as u8 & 1) << 7
}

/// Expands a codebook from the hex digits in which `codebook_data` keeps it.
const fn expand<const WIDTH: usize, const POINTS: usize>(hex: &[u8], levels: &[i8]) -> [[i8; WIDTH]; POINTS] {
    assert!(hex.len() == 4 * POINTS);
    let mut points = [[0; WIDTH]; POINTS];
    let bits = 16 / WIDTH;
    let mut at = 0;
    while at < POINTS * WIDTH {
        let point = at / WIDTH;
        let bit = at % WIDTH * bits;
        let digit = (hex[4 * point + 3 - bit / 4] as char).to_digit(16).expect("a hex digit") as usize;
        points[point][at % WIDTH] = levels[(digit >> (bit % 4)) & ((1 << bits) - 1)];
        at += 1;
    }
    points
}
