//! A codebook that is small enough for byte permutes, which look up 64 indices at once.

/// A codebook of 256 points of magnitudes, with each point packed into 16 bits.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only AVX-512 has such permutes"))]
#[repr(C, align(64))]
pub(crate) struct SmallCodebook {
    /// The low and the high byte of each point. It has a field for each weight, the first lowest.
    pub(super) planes: [[u8; 256]; 2],
    /// The code of a byte that has a field in its low bits, and its sign in bit [`Self::SIGN_BIT`].
    pub(super) codes: [u8; 64],
    pub(super) field_bits: usize,
}

impl SmallCodebook {
    pub const SIGN_BIT: usize = 3;

    /// Packs a codebook whose points have four or eight weights. Unpacked codes will be `zero` plus or minus a
    /// magnitude.
    pub const fn new<const WEIGHTS: usize>(points: &[[i8; WEIGHTS]; 256], zero: u8) -> Self {
        let field_bits = if WEIGHTS == 4 { 3 } else { 2 };
        let mut book = Self { planes: [[0; 256]; 2], codes: [0; 64], field_bits };
        let mut magnitudes = [0; 8];
        let mut known = 0;
        let mut at = 0;
        while at < 256 * WEIGHTS {
            let point = at / WEIGHTS;
            let mut field = 0;
            while field < known && magnitudes[field] != points[point][at % WEIGHTS] {
                field += 1;
            }
            if field == known {
                assert!(known < 1 << field_bits, "a field can name every magnitude");
                magnitudes[field] = points[point][at % WEIGHTS];
                known += 1;
            }
            let bits = field << (at % WEIGHTS * field_bits);
            book.planes[0][point] |= bits as u8;
            book.planes[1][point] |= (bits >> 8) as u8;
            at += 1;
        }
        let mut byte = 0;
        while byte < 64 {
            let magnitude = magnitudes[byte % (1 << field_bits)];
            book.codes[byte] =
                zero.wrapping_add_signed(if byte >> Self::SIGN_BIT & 1 == 1 { -magnitude } else { magnitude });
            byte += 1;
        }
        book
    }
}
