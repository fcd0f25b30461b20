//! Reads the fields of 128 weights out of their blocks, for backends that repack one row at a time.

use super::layout::{BlockLayout, Levels};

/// The fields of 128 adjacent weights of a row: several small blocks, or half of a super-block of 256.
///
/// Every value is as the file stores it, and means what the format's [`BlockLayout`] says. Unused entries are zero.
#[derive(Clone, Debug, Default)]
pub struct Unpacked {
    /// The codes, four to a word with the first in the lowest byte. Base-3 digits are separated into codes. With a
    /// codebook, each word is instead the code of one point.
    pub codes: [u32; 32],
    /// The stored signs of each eight weights.
    pub signs: [u8; 16],
    /// Each block's `d` and then its `m`, as halfwords. A single-precision float takes two, the low one first.
    pub floats: [u16; 16],
    /// The stored scale of each sub-block.
    pub scales: [u8; 8],
    /// The stored minimum of each sub-block.
    pub mins: [u8; 8],
}

impl Unpacked {
    /// The number of weights that are unpacked at a time.
    pub const WEIGHTS: usize = 128;

    /// Unpacks the weights `128 · chunk..128 · (chunk + 1)` of a row whose blocks have this layout and these sizes.
    #[inline(always)]
    pub(super) fn read(
        layout: &BlockLayout,
        block_weights: usize,
        block_bytes: usize,
        row: &[u8],
        chunk: usize,
    ) -> Self {
        let mut unpacked = Self::default();
        if block_weights > Self::WEIGHTS {
            let block = &row[chunk / 2 * block_bytes..][..block_bytes];
            // Each half gets its own copy of the code, in which every position is a constant.
            match chunk % 2 {
                0 => unpacked.add(layout, block_weights, block, 0, 0),
                _ => unpacked.add(layout, block_weights, block, 0, 1),
            }
        } else {
            let blocks = Self::WEIGHTS / block_weights;
            let bytes = &row[chunk * blocks * block_bytes..][..blocks * block_bytes];
            for nth in 0..blocks {
                unpacked.add(layout, block_weights, &bytes[nth * block_bytes..][..block_bytes], nth, 0);
            }
        }
        unpacked
    }

    /// Adds the `nth` of the small blocks that make up the 128 weights, or one `half` of a super-block.
    #[inline(always)]
    fn add(&mut self, layout: &BlockLayout, block_weights: usize, block: &[u8], nth: usize, half: usize) {
        let halves = block_weights.div_ceil(Self::WEIGHTS);
        let quads = block_weights / halves / 4;
        match layout.levels {
            Levels::BaseThree => {
                let digit_bytes = layout.codes.byte_range().expect("digits lie in whole bytes");
                let digits = base_three_digits(&block[digit_bytes], block_weights / 8);
                for (word, quad) in self.codes.iter_mut().zip(&digits.as_chunks().0[half * quads..]) {
                    *word = u32::from_le_bytes(*quad);
                }
            }
            Levels::Codebook(_) | Levels::ShiftedCodebook(_) => {
                let points = layout.codes.count() / halves;
                for point in 0..points {
                    self.codes[nth * points + point] = layout.codes.read(block, half * points + point);
                }
            }
            _ => {
                // The eight quads of 32 weights usually share their shifts, so the inner loop is vectorised.
                for run in 0..quads / 8 {
                    for quad in 0..8 {
                        let quad = 8 * run + quad;
                        self.codes[nth * quads + quad] = layout.codes.read_quad(block, half * quads + quad);
                    }
                }
            }
        }

        let signs = layout.signs.count() / halves;
        for index in 0..signs {
            self.signs[nth * signs + index] = layout.signs.read(block, half * signs + index) as u8;
        }
        let sub_blocks = layout.scales.count() / halves;
        for index in 0..sub_blocks {
            self.scales[nth * sub_blocks + index] = layout.scales.read(block, half * sub_blocks + index) as u8;
            if layout.mins.count() > 0 {
                self.mins[nth * sub_blocks + index] = layout.mins.read(block, half * sub_blocks + index) as u8;
            }
        }

        let float_halfwords = layout.d.width() / 16;
        let first = nth * (layout.d.count() + layout.m.count()) * float_halfwords;
        for halfword in 0..float_halfwords {
            self.floats[first + halfword] = (layout.d.read(block, 0) >> (16 * halfword)) as u16;
            if layout.m.count() > 0 {
                self.floats[first + float_halfwords + halfword] = (layout.m.read(block, 0) >> (16 * halfword)) as u16;
            }
        }
    }
}

/// Separates the `8 · run` digits of a block, whose order [`Levels::BaseThree`] describes.
#[inline(always)]
fn base_three_digits(bytes: &[u8], run: usize) -> [u8; 256] {
    let mut digits = [0; 256];
    separate_digits(&bytes[..run], &[1, 3, 9, 27, 81], &mut digits);
    separate_digits(&bytes[run..][..run / 2], &[1, 3, 9, 27, 81], &mut digits[5 * run..]);
    separate_digits(&bytes[run + run / 2..][..run / 8], &[1, 3, 9, 27], &mut digits[5 * (run + run / 2)..]);
    digits
}

/// Writes one digit of every byte for each power of three in turn.
#[inline(always)]
fn separate_digits(bytes: &[u8], powers: &[u8], digits: &mut [u8]) {
    for (digits, &power) in digits.chunks_exact_mut(bytes.len()).zip(powers) {
        for (digit, byte) in digits.iter_mut().zip(bytes) {
            // The multiplication drops the earlier digits. The next one says which third of 256 the rest lies in.
            let fraction = byte.wrapping_mul(power);
            *digit = u8::from(fraction > 85) + u8::from(fraction > 170);
        }
    }
}
