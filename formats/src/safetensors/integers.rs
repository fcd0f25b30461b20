//! Tensors of 64-bit integers: routing tables, a drafter's vocabulary, and short lists that GGUF holds as settings.

use std::path::Path;

use ::safetensors::Dtype;

use super::stored::Stored;
use crate::tensor::{DRAFT_VOCABULARY, Tensors, narrowed};
use crate::{Format, Metadata, Result, TensorInfo};

const MAX_LIST_LENGTH: usize = 1024;

/// Adds the integer tensors. A routing table or a drafter's vocabulary becomes an I32 tensor, and a short list becomes
/// a setting under its tensor's name.
pub(super) fn add(
    folder: &Path,
    stored: &[Stored],
    mut tensors: Tensors,
    mut metadata: Metadata,
) -> Result<(Metadata, Tensors)> {
    for Stored { name, dtype, shape, bytes } in stored {
        let numbers = || bytes.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes));
        let table = |bytes| TensorInfo::new(name.clone(), shape.clone(), Format::I32, bytes);
        let is_table = name.ends_with(".tid2eid") || name == DRAFT_VOCABULARY;
        match (dtype, &shape[..]) {
            (Dtype::I32, _) if is_table => tensors.push(folder, table(bytes.clone()))?,
            (Dtype::I64, _) if is_table => tensors.push(folder, table(narrowed(bytes)))?,
            (Dtype::I64, [..=MAX_LIST_LENGTH]) => metadata = metadata.with(name, &numbers().collect())?,
            _ => {}
        }
    }
    Ok((metadata, tensors))
}
