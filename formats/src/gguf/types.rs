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

/// Types that ggml has and we do not, so that a refusal can name them.
#[rustfmt::skip]
const UNSUPPORTED: &[(u32, &str)] = &[
    (3, "Q4_1"), (6, "Q5_0"), (7, "Q5_1"), (9, "Q8_1"),
    (10, "Q2_K"), (11, "Q3_K"), (12, "Q4_K"), (13, "Q5_K"), (14, "Q6_K"), (15, "Q8_K"),
    (16, "IQ2_XXS"), (17, "IQ2_XS"), (18, "IQ3_XXS"), (19, "IQ1_S"), (20, "IQ4_NL"),
    (21, "IQ3_S"), (22, "IQ2_S"), (23, "IQ4_XS"), (29, "IQ1_M"),
    (24, "I8"), (25, "I16"), (26, "I32"), (27, "I64"), (28, "F64"),
    (34, "TQ1_0"), (35, "TQ2_0"), (39, "MXFP4"), (40, "NVFP4"),
];

/// The ggml type id of a format.
pub(crate) fn id(format: Format) -> u32 {
    match format {
        Format::F32 => 0,
        Format::F16 => 1,
        Format::Q4_0 => 2,
        Format::Q8_0 => 8,
        Format::BF16 => 30,
        Format::Q1_0 => 41,
        Format::Q2_0 | Format::Q2_0Legacy => 42,
        Format::PQ2_0 => 142,
        Format::PTQ1_0 => 143,
    }
}

/// The format of a tensor with this type id. Id 42 gives [`Format::Q2_0`]: only offsets reveal the legacy layout.
pub(super) fn format(path: &Path, tensor: &str, type_id: u32) -> Result<Format> {
    let formats = || Format::ALL.into_iter().filter(|&format| format != Format::Q2_0Legacy);
    if let Some(format) = formats().find(|&format| id(format) == type_id) {
        return Ok(format);
    }
    let found = match UNSUPPORTED.iter().find(|(id, _)| *id == type_id) {
        Some((_, name)) => format!("the unsupported type {name}"),
        None => format!("the unknown type id {type_id}"),
    };
    let supported = formats().map(|format| format.to_string()).collect::<Vec<_>>().join(", ");
    unsupported!(path, "the tensor {} has {found}; the supported types are {supported}", quoted(tensor))
}
