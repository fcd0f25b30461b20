//! A tensor as a safetensors header lists it.

use ::safetensors::Dtype;

use crate::{Bytes, Format};

/// A tensor as a file holds it, which may be one part of a quantised matrix.
pub(super) struct Stored {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Bytes,
}

impl Stored {
    pub fn floats(&self) -> Option<Format> {
        match self.dtype {
            Dtype::F32 => Some(Format::F32),
            Dtype::F16 => Some(Format::F16),
            Dtype::BF16 => Some(Format::BF16),
            _ => None,
        }
    }
}
