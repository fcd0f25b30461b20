//! Tensors of 64-bit integers: routing tables, and short lists that GGUF holds as settings.

use std::path::Path;

use ::safetensors::Dtype;

use super::stored::Stored;
use crate::tensor::Tensors;
use crate::{Format, Metadata, Result, TensorInfo};

const MAX_LIST_LENGTH: usize = 1024;

/// Adds the integer tensors. A routing table becomes an I32 tensor, and a short list becomes a setting under its
/// tensor's name.
pub(super) fn add(
    folder: &Path,
    stored: &[Stored],
    mut tensors: Tensors,
    mut metadata: Metadata,
) -> Result<(Metadata, Tensors)> {
    for Stored { name, dtype, shape, bytes } in stored {
        let numbers = || bytes.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes));
        let table = |bytes| TensorInfo::new(name.clone(), shape.clone(), Format::I32, bytes);
        match (dtype, &shape[..]) {
            (Dtype::I32, _) if name.ends_with(".tid2eid") => tensors.push(folder, table(bytes.clone()))?,
            (Dtype::I64, _) if name.ends_with(".tid2eid") => {
                let narrowed = numbers().flat_map(|number| i32::try_from(number).unwrap_or(i32::MAX).to_le_bytes());
                tensors.push(folder, table(Vec::from_iter(narrowed).into()))?;
            }
            (Dtype::I64, [..=MAX_LIST_LENGTH]) => metadata = metadata.with(name, &numbers().collect())?,
            _ => {}
        }
    }
    Ok((metadata, tensors))
}
