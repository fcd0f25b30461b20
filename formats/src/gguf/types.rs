//! The type ids of GGUF's values and of ggml's tensors.

use std::path::Path;

use crate::error::{quoted, unsupported};
use crate::{Format, Result};

/// The types of metadata values.
pub(crate) mod value {
    pub(crate) const U8: u32 = 0;
    pub(crate) const I8: u32 = 1;
    pub(crate) const U16: u32 = 2;
    pub(crate) const I16: u32 = 3;
    pub(crate) const U32: u32 = 4;
    pub(crate) const I32: u32 = 5;
    pub(crate) const F32: u32 = 6;
    pub(crate) const BOOL: u32 = 7;
    pub(crate) const STRING: u32 = 8;
    pub(crate) const ARRAY: u32 = 9;
    pub(crate) const U64: u32 = 10;
    pub(crate) const I64: u32 = 11;
    pub(crate) const F64: u32 = 12;
}

/// The type id of F8_E4M3, which is a bare E4M3 float for each weight. Its scale is a tensor of its own.
const F8_E4M3: u32 = 43;

/// The type id of 64-bit integers, which only a drafter's vocabulary may have.
pub(super) const I64: u32 = 27;

/// Types that ggml has and we do not, so that a refusal can name them.
const UNSUPPORTED: &[(u32, &str)] = &[(9, "Q8_1"), (15, "Q8_K"), (24, "I8"), (25, "I16"), (27, "I64"), (28, "F64")];

/// The ggml type id of a format, if it has one.
pub(crate) fn id(format: Format) -> Option<u32> {
    Some(match format {
        Format::F32 => 0,
        Format::F16 => 1,
        Format::Q4_0 => 2,
        Format::Q4_1 => 3,
        Format::Q5_0 => 6,
        Format::Q5_1 => 7,
        Format::Q8_0 => 8,
        Format::Q2_K => 10,
        Format::Q3_K => 11,
        Format::Q4_K => 12,
        Format::Q5_K => 13,
        Format::Q6_K => 14,
        Format::IQ2_XXS => 16,
        Format::IQ2_XS => 17,
        Format::IQ3_XXS => 18,
        Format::IQ1_S => 19,
        Format::IQ4_NL => 20,
        Format::IQ3_S => 21,
        Format::IQ2_S => 22,
        Format::IQ4_XS => 23,
        Format::I32 => 26,
        Format::IQ1_M => 29,
        Format::BF16 => 30,
        Format::TQ1_0 => 34,
        Format::TQ2_0 => 35,
        Format::MXFP4 => 39,
        Format::NVFP4 => 40,
        Format::Q1_0 => 41,
        Format::Q2_0 | Format::Q2_0Legacy => 42,
        Format::PQ2_0 => 142,
        Format::PTQ1_0 => 143,
        Format::FP8 | Format::FP8_32 | Format::MXFP8 | Format::Affine(_) | Format::Trellis(_) => return None,
    })
}

/// The format of a tensor with this type id. Id 42 gives [`Format::Q2_0`]: only offsets reveal the legacy layout.
/// F8_E4M3 gives [`Format::FP8_32`], although the file has no scales in its blocks.
pub(super) fn format(path: &Path, tensor: &str, type_id: u32) -> Result<Format> {
    if type_id == F8_E4M3 {
        return Ok(Format::FP8_32);
    }
    let formats = || Format::GGUF.into_iter().filter(|&format| format != Format::Q2_0Legacy);
    if let Some(format) = formats().chain([Format::I32]).find(|&format| id(format) == Some(type_id)) {
        return Ok(format);
    }
    let found = match UNSUPPORTED.iter().find(|(id, _)| *id == type_id) {
        Some((_, name)) => format!("the unsupported type {name}"),
        None => format!("the unknown type id {type_id}"),
    };
    let supported = formats().map(|format| format.to_string()).collect::<Vec<_>>().join(", ") + " and F8_E4M3";
    unsupported!(path, "the tensor {} has {found}; the supported types are {supported}", quoted(tensor))
}
