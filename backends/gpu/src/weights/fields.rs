//! Turns a format's unpacked fields into the values that its [`Scheme`] stores.
//!
//! The kernels want codes that become signed bytes with one shift and one mask, unsigned scales, and an offset that is
//! added. Each change here is therefore a small, lossless change of sign or of zero point.

use tensorweld_formats::Format;
use tensorweld_formats::unpack::{Levels, ScaleCoding, Unpacked};

use super::scheme::{Packing, Scheme};

/// A word with the value 1 in each of its four bytes.
pub(super) const ONE_PER_BYTE: u32 = 0x0101_0101;

/// How one format's codes are changed.
#[derive(Clone, Copy)]
enum CodeChange {
    None,
    /// These bits of each code are flipped.
    Flip(u8),
    /// A two-bit code `c`, whose level is `c − 1`, becomes minus that level, modulo 4.
    Negate,
}

/// Reads the fields of one format, 128 weights at a time.
#[derive(Clone, Copy)]
pub(super) struct FieldReader {
    format: Format,
    code_change: CodeChange,
    scale_coding: ScaleCoding,
    /// Whether the format subtracts `m` times a minimum, where the kernels add it.
    negates_m: bool,
}

impl FieldReader {
    /// Returns `None` for floats and for EXL3, which have no fields to unpack.
    pub fn new(format: Format, scheme: Scheme) -> Option<Self> {
        let layout = format.block_layout()?;
        let code_change = match (layout.levels, scheme.packing) {
            (Levels::Unsigned { .. }, _) if scheme.byte_value < 0.0 => CodeChange::Negate,
            // The zero point is the code's top bit, so flipping that gives two's complement.
            (Levels::Unsigned { zero }, Packing::Fields { signed: true, .. }) => CodeChange::Flip(zero),
            _ if scheme.lowered_by != 0.0 => CodeChange::Flip(0x80),
            (Levels::Binary, _) => CodeChange::Flip(1),
            _ => CodeChange::None,
        };
        Some(Self { format, code_change, scale_coding: layout.scale_coding, negates_m: layout.mins.count() > 0 })
    }

    /// The fields of the weights `128 · chunk..128 · (chunk + 1)` of a row.
    #[inline]
    pub fn read(&self, row: &[u8], chunk: usize) -> Unpacked {
        let mut fields = self.format.unpack(row, chunk);
        match self.code_change {
            CodeChange::None => {}
            CodeChange::Flip(bits) => {
                for quad in &mut fields.codes {
                    *quad ^= u32::from(bits) * ONE_PER_BYTE;
                }
            }
            CodeChange::Negate => {
                for quad in &mut fields.codes {
                    *quad = (5 * ONE_PER_BYTE - *quad) & (3 * ONE_PER_BYTE);
                }
            }
        }
        match self.scale_coding {
            ScaleCoding::Signed => fields.scales = fields.scales.map(|scale| scale ^ 0x80),
            ScaleCoding::E4M3 => fields.scales = fields.scales.map(|scale| if scale == 0x7f { 0 } else { scale }),
            _ => {}
        }
        if self.negates_m {
            fields.floats[1] ^= 0x8000;
        }
        fields
    }
}
