//! The GPU's entry for each weight format: how its codes are packed so that they unpack to signed bytes, and how its
//! scales are stored.
//!
//! A weight is its byte times the scale of its *run*, or sub-block, plus that run's offset if there is one. Where a
//! file keeps a format's bits is no concern of this module: see [`tensorweld_formats::unpack`].

use tensorweld_formats::unpack::Levels;
use tensorweld_formats::{Format, Offset, Trellis};

/// How a format's codes are packed into words.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Packing {
    /// Integer codes, whose `high` and `low` bits lie in planes of their own. A word's first quad is in the top bits of
    /// its bytes. A signed code is two's complement, and unpacks to the top of its byte.
    Fields { high: usize, low: usize, signed: bool },
    /// One bit for each weight, which is set for −1.
    Signs,
    /// Five base-3 digits to a byte, as a fraction of 256. A unit's 16th quad is two-bit digits beside the scales.
    BaseThree,
    /// Four-bit indices into a table of levels, which the codebook turns into bytes two at a time.
    Levels,
    /// Codebook indices of points of `width` weights. For each output, a unit has words of their low bytes, and a word
    /// of signs.
    Points { width: usize, high_bits: usize, signs: Signs },
    /// Floats of this many bytes.
    Floats(usize),
    /// The halfwords of an EXL3 trellis. A unit has its pair's runs of two rings, in order, with a word's first
    /// halfword on top.
    Runs(Trellis),
}

/// Which signs are stored beside a codebook's indices.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Signs {
    /// None, since the points are signed. The indices' high bits lie beside the scales.
    None,
    /// Seven of each eight, whose parity is even. The top nibble of the word of signs has the indices' high bits, or
    /// else a scale.
    Even,
    /// All of them. The indices' high bits lie beside the scales.
    All,
}

/// What a run's stored scale stands for, in units of its block's float scale.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Coding {
    /// The stored integer minus this bias.
    Biased(u32),
    /// Twice the stored integer, plus one.
    Odd,
    /// A power of two with a bias of 127.
    Exponent,
    /// An unsigned E4M3 float.
    SmallFloat,
}

/// Where a format keeps its scales.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Scaling {
    /// The number of weights that share a scale, up to a K block.
    pub run: usize,
    pub has_offset: bool,
    /// The number of weights that share a float for the scale and one for the offset. It is zero if the format has no
    /// such floats.
    pub block: usize,
    /// The format of those floats. One of single precision takes two halfwords.
    pub floats: Format,
    /// The width of each run's integer scale and minimum, which those floats multiply. It is zero if there are none.
    pub bits: usize,
    pub coding: Coding,
}

/// Everything that the GPU's kernels need to know about a weight format.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Scheme {
    pub packing: Packing,
    pub scaling: Scaling,
    /// What an unpacked byte is worth, in units of its scale. A power of two, so it costs no accuracy.
    pub byte_value: f32,
    /// What was taken off each code to make it a signed byte, and so must join the offset.
    pub lowered_by: f32,
    /// Whether the stored offset is the code of a zero weight, which is yet to be multiplied by minus the scale.
    pub has_zero_point: bool,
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
        let with_mins = |run, bits| Scaling { has_offset: true, ..fields(run, bits, Coding::Biased(0)) };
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
            Format::Q2_K => (unsigned(2, 0), with_mins(16, 4), 1),
            Format::Q3_K => (signed(1, 2), fields(16, 6, Coding::Biased(32)), 32),
            Format::Q4_K => (unsigned(4, 0), with_mins(32, 6), 1),
            Format::Q5_K => (unsigned(1, 4), with_mins(32, 6), 1),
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
            // Their bytes are floats, which only the kernels for float activations take.
            Format::FP8 | Format::FP8_32 => (signed(8, 0), Scaling { floats: Format::F32, ..halves(false) }, 1),
            Format::MXFP8 => (signed(8, 0), Scaling { block: 0, ..fields(32, 8, Coding::Exponent) }, 1),
            Format::Affine(affine) if affine.offset() == Offset::Symmetric => {
                (signed(affine.bits(), 0), Scaling { floats: affine.floats(), ..halves(false) }, 256 >> affine.bits())
            }
            Format::Affine(affine) => {
                let [high, low] = affine.planes();
                (unsigned(high, low), Scaling { floats: affine.floats(), ..halves(true) }, 1)
            }
        };
        let lowered_by = if packing == unsigned(8, 0) { 128.0 } else { 0.0 };
        let has_zero_point = format.block_layout().is_some_and(|layout| layout.m_is_zero_point);
        Self { packing, scaling, byte_value: 1.0 / bytes_per_unit as f32, lowered_by, has_zero_point }
    }
}

impl Packing {
    /// The number of words of codes that a unit takes of each K block.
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

    /// The number of bits that a unit takes beside the scales, in each K block.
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
    /// The number of runs in 32 inputs, or 1 if a run is longer than that.
    pub fn parts(self) -> usize {
        (32 / self.run).max(1)
    }

    /// The number of values that scale a run: 2 if it has an offset beside its scale, and otherwise 1.
    pub fn terms(self) -> usize {
        1 + usize::from(self.has_offset)
    }

    /// The halfwords that the floats of one block of one output take.
    pub fn block_halves(self) -> usize {
        self.terms() * self.floats.block_bytes() / 2
    }

    /// The halfwords of one output's floats that belong to one K block, and those that two K blocks share.
    pub fn halves(self) -> [usize; 2] {
        match self.block {
            0 => [0, 0],
            256 => [0, self.block_halves()],
            block => [128 / block * self.block_halves(), 0],
        }
    }

    /// The halfwords that one output's integer scales and minima fill in a K block.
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
    match format.block_layout().map(|layout| layout.levels) {
        // Each byte of two codes has a word, which starts with their levels.
        Some(Levels::Table(levels)) => (0..256).flat_map(|byte| [levels[byte % 16], levels[byte / 16], 0, 0]).collect(),
        // Levels are in eighths. All points are listed shifted up, and then all shifted down.
        Some(Levels::ShiftedCodebook(points)) => {
            let shifted = |shift: i8| points.iter().map(move |level| 8 * level + shift);
            shifted(1).chain(shifted(-1)).collect()
        }
        Some(Levels::Codebook(points)) => points.to_vec(),
        _ => Vec::new(),
    }
}
