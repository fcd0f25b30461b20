//! What each weight format is to a GPU: a way to pack codes that unpack to signed bytes, and a way to store scales.
//!
//! A weight is its byte times its run's scale, plus that run's offset if there is one.

use tensorweld_formats::{Format, Trellis, codebooks};

/// How a format's codes are packed into words.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Packing {
    /// Fields whose high and low bits lie in planes of their own. A word's first quad is in the top bits of its bytes.
    /// A signed field is two's complement, and unpacks to the top of its byte.
    Fields { high: usize, low: usize, signed: bool },
    /// One bit, set for −1.
    Signs,
    /// Five digits to a byte, as a fraction of 256. The 16th quad is two-bit digits beside the scales.
    BaseThree,
    /// Nibbles, which the codebook turns into bytes two at a time.
    Levels,
    /// Indices of points of `width` weights. For each output, a unit has words of their low bytes, and a word of signs.
    Points { width: usize, high_bits: usize, signs: Signs },
    /// Floats of this many bytes.
    Floats(usize),
    /// A pair's runs of two rings, in order, with a word's first halfword on top.
    Runs(Trellis),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Signs {
    /// The points have their own. The indices' high bits lie beside the scales.
    None,
    /// Seven of each eight, whose parity is even. The word's top nibble has the high bits or else a scale.
    Even,
    /// The indices' high bits lie beside the scales.
    All,
}

/// What a run's field says, in units of its block's half.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Coding {
    /// Itself less this.
    Biased(u32),
    /// Twice itself plus one.
    Odd,
    /// A power of two with a bias of 127.
    Exponent,
    /// An unsigned E4M3 float.
    SmallFloat,
}

/// Where a format keeps its scales.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Scaling {
    /// The weights that share a scale, up to a span.
    pub run: usize,
    pub has_offset: bool,
    /// The weights that share a half for the scale and one for the offset. Zero if there are none.
    pub block: usize,
    /// The format of those halves. One of single precision takes the room of two.
    pub floats: Format,
    /// The size of each run's own fields, which those halves multiply. Zero if there are none.
    pub bits: usize,
    pub coding: Coding,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Scheme {
    pub packing: Packing,
    pub scaling: Scaling,
    /// What an unpacked byte is worth, in units of its scale. A power of two, so it costs no accuracy.
    pub byte_value: f32,
    /// What was taken off each code to make it a signed byte, and so must join the offset.
    pub lowered_by: f32,
}

impl Scheme {
    pub fn of(format: Format) -> Self {
        let block = format.block_weights();
        let halves = |has_offset| Scaling {
            run: block.min(128),
            has_offset,
            block,
            floats: Format::F16,
            bits: 0,
            coding: Coding::Biased(0),
        };
        let fields = |run, bits, coding| Scaling { run, bits, coding, ..halves(false) };
        let minima = |run, bits| Scaling { has_offset: true, ..fields(run, bits, Coding::Biased(0)) };
        let signed = |high, low| Packing::Fields { high, low, signed: true };
        let unsigned = |high, low| Packing::Fields { high, low, signed: false };
        let points = |width, high_bits, signs| Packing::Points { width, high_bits, signs };
        let (packing, scaling, bytes_per_unit) = match format {
            Format::F32 | Format::F16 | Format::BF16 => {
                (Packing::Floats(format.block_bytes()), Scaling { run: 128, block: 0, ..halves(false) }, 1)
            }
            Format::Trellis(trellis) => (Packing::Runs(trellis), Scaling { run: 128, block: 0, ..halves(false) }, 1),
            Format::I32 => unreachable!("validation lets no kernel read integers as stored"),
            Format::Q8_0 => (signed(8, 0), halves(false), 1),
            Format::Q4_0 => (signed(4, 0), halves(false), 16),
            Format::Q5_0 => (signed(1, 4), halves(false), 8),
            Format::Q4_1 => (unsigned(4, 0), halves(true), 1),
            Format::Q5_1 => (unsigned(1, 4), halves(true), 1),
            // Levels −1 to 2 fit two signed bits once they are negated.
            Format::PQ2_0 | Format::Q2_0 | Format::Q2_0Legacy | Format::TQ2_0 => (signed(2, 0), halves(false), -64),
            Format::PTQ1_0 | Format::TQ1_0 => (Packing::BaseThree, halves(false), 1),
            Format::Q1_0 => (Packing::Signs, halves(false), 64),
            Format::Q2_K => (unsigned(2, 0), minima(16, 4), 1),
            Format::Q3_K => (signed(1, 2), fields(16, 6, Coding::Biased(32)), 32),
            Format::Q4_K => (unsigned(4, 0), minima(32, 6), 1),
            Format::Q5_K => (unsigned(1, 4), minima(32, 6), 1),
            Format::Q6_K => (signed(2, 4), fields(16, 8, Coding::Biased(128)), 4),
            Format::MXFP4 => (Packing::Levels, Scaling { block: 0, ..fields(32, 8, Coding::Exponent) }, 2),
            Format::NVFP4 => (Packing::Levels, Scaling { block: 0, ..fields(16, 8, Coding::SmallFloat) }, 2),
            Format::IQ4_NL => (Packing::Levels, halves(false), 1),
            Format::IQ4_XS => (Packing::Levels, fields(32, 6, Coding::Biased(32)), 1),
            Format::IQ1_S => (points(8, 4, Signs::None), fields(32, 4, Coding::Odd), 8),
            Format::IQ1_M => (points(8, 4, Signs::None), fields(16, 4, Coding::Odd), 8),
            Format::IQ2_XXS => (points(8, 0, Signs::Even), fields(32, 4, Coding::Odd), 8),
            Format::IQ2_XS => (points(8, 1, Signs::Even), fields(16, 4, Coding::Odd), 8),
            Format::IQ2_S => (points(8, 2, Signs::All), fields(16, 4, Coding::Odd), 8),
            Format::IQ3_XXS => (points(4, 0, Signs::Even), fields(32, 4, Coding::Odd), 4),
            Format::IQ3_S => (points(4, 1, Signs::All), fields(32, 4, Coding::Odd), 1),
            // Their bytes are floats, which only the engine for floats takes.
            Format::FP8 | Format::FP8_32 => (signed(8, 0), Scaling { floats: Format::F32, ..halves(false) }, 1),
            Format::MXFP8 => (signed(8, 0), Scaling { block: 0, ..fields(32, 8, Coding::Exponent) }, 1),
            Format::Affine(affine) => {
                let [high, low] = affine.planes();
                (unsigned(high, low), Scaling { floats: affine.floats(), ..halves(true) }, 1)
            }
        };
        let lowered_by = if packing == unsigned(8, 0) { 128.0 } else { 0.0 };
        Self { packing, scaling, byte_value: 1.0 / bytes_per_unit as f32, lowered_by }
    }
}

impl Packing {
    /// The words of codes that a unit takes.
    pub fn unit_words(self) -> usize {
        match self {
            Self::Fields { high, low, .. } => 2 * (high + low),
            Self::Signs => 2,
            Self::BaseThree => 3,
            Self::Levels => 8,
            Self::Points { width, signs, .. } => 2 * (8 / width + usize::from(signs != Signs::None)),
            Self::Floats(bytes) => 16 * bytes,
            Self::Runs(trellis) => trellis.run_halfwords(),
        }
    }

    /// The bits that a unit takes beside the scales.
    pub fn side_bits(self) -> usize {
        match self {
            Self::BaseThree => 8,
            Self::Points { width, high_bits, signs: Signs::None | Signs::All } => 64 / width * high_bits,
            _ => 0,
        }
    }

    /// Whether the scale of each quarter's 32 inputs lies above that quarter's signs.
    pub fn holds_scales(self) -> bool {
        matches!(self, Self::Points { high_bits: 0, signs: Signs::Even, .. })
    }
}

impl Scaling {
    /// The runs in 32 inputs, if there are any whole ones.
    pub fn parts(self) -> usize {
        (32 / self.run).max(1)
    }

    /// A scale, and perhaps an offset.
    pub fn terms(self) -> usize {
        1 + usize::from(self.has_offset)
    }

    /// The halves of one output's block.
    pub fn block_halves(self) -> usize {
        self.terms() * self.floats.block_bytes() / 2
    }

    /// The halves of one output that belong to a span, and those that two spans share.
    pub fn halves(self) -> [usize; 2] {
        match self.block {
            0 => [0, 0],
            256 => [0, self.block_halves()],
            block => [128 / block * self.block_halves(), 0],
        }
    }

    /// The halfwords that one output's fields fill in a span.
    pub fn field_halfwords(self) -> usize {
        self.field_bit(self.terms(), 0).div_ceil(16)
    }

    /// Where the four fields start that give one term for the same part of each 32 inputs.
    pub fn field_bit(self, term: usize, part: usize) -> usize {
        (term * self.parts() + part) * 4 * self.bits
    }
}

/// The table that a format's codes index, as bytes. It is empty if there is none.
pub(crate) fn codebook(format: Format) -> Vec<i8> {
    let pairs = |levels: [i8; 16]| (0..256).flat_map(|byte| [levels[byte % 16], levels[byte / 16], 0, 0]).collect();
    match format {
        Format::MXFP4 | Format::NVFP4 => pairs(codebooks::FP4),
        Format::IQ4_NL | Format::IQ4_XS => pairs(codebooks::IQ4),
        // In eighths, shifted up and then down.
        Format::IQ1_S | Format::IQ1_M => {
            let shifted = |shift: i8| codebooks::IQ1_S.as_flattened().iter().map(move |level| 8 * level + shift);
            shifted(1).chain(shifted(-1)).collect()
        }
        Format::IQ2_XXS => codebooks::IQ2_XXS.concat(),
        Format::IQ2_XS => codebooks::IQ2_XS.concat(),
        Format::IQ2_S => codebooks::IQ2_S.concat(),
        Format::IQ3_XXS => codebooks::IQ3_XXS.concat(),
        Format::IQ3_S => codebooks::IQ3_S.concat(),
        _ => Vec::new(),
    }
}
