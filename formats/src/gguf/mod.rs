//! GGUF files: a header of keys and tensor entries, then aligned tensor data.

mod layout;
mod reader;
pub(crate) mod split;
pub(crate) mod types;

use std::path::Path;

use self::layout::Entry;
use self::reader::Reader;
use crate::error::{invalid, quoted, unsupported};
use crate::tensor::{DRAFT_VOCABULARY, Tensors};
use crate::{Bytes, Format, Metadata, Result, files};

pub(crate) const MAGIC: &[u8; 4] = b"GGUF";
pub(crate) const DEFAULT_ALIGNMENT: usize = 32;

// Each limit is far above any published model, and low enough that a header at the limit is quick to read.
const MAX_KEYS: u64 = 1 << 16;
const MAX_TENSORS: u64 = 1 << 18;
const MAX_ALIGNMENT: usize = 1 << 24;
/// The most axes that a tensor may have, which is ggml's own limit.
const MAX_AXES: u32 = 4;
/// The most weights that a tensor may have. It keeps its size in bytes, and sums of such sizes, from overflowing.
const MAX_WEIGHTS: u64 = 1 << 44;

/// Reads one GGUF file, which may be one part of a split model.
fn read(path: &Path) -> Result<(Metadata, Tensors)> {
    let file = Bytes::map(path)?;
    files::refuse_failed_download(path, &file)?;
    let mut reader = Reader::new(path, &file);
    let (metadata, entries) = read_header(path, &mut reader)?;
    let tensors = layout::place(path, &file, reader.position(), alignment(&metadata)?, entries)?;
    file.slice(0..reader.position()).release();
    Ok((metadata, tensors))
}

/// Whether the start of a file ends inside its header.
pub(crate) fn is_cut_off(start: &[u8]) -> bool {
    let mut reader = Reader::new(Path::new(""), start);
    read_header(Path::new(""), &mut reader).is_err() && reader.has_run_out
}

/// Whether `start`, the beginning of a file, is the header of something that only adds to a model: a vision projector,
/// a draft model, an MTP head, a LoRA adapter or an importance matrix. It is false unless `start` has a whole GGUF
/// header.
pub fn is_accessory(start: &[u8]) -> bool {
    const ARCHITECTURES: [&str; 5] = ["clip", "dflash", "dspark", "eagle", "assistant"];
    let Ok((metadata, entries)) = read_header(Path::new(""), &mut Reader::new(Path::new(""), start)) else {
        return false;
    };
    let text = |key: &str| metadata.get::<&str>(key).ok().flatten();
    let has_tensor = |part: &str| entries.iter().any(|entry| entry.name.contains(part));
    text("general.type").is_some_and(|kind| ["adapter", "imatrix", "mmproj"].contains(&kind))
        || text("general.architecture").is_some_and(|name| ARCHITECTURES.iter().any(|word| name.contains(word)))
        || (has_tensor(".nextn.") || has_tensor("mtp.0.")) && !has_tensor("blk.0.")
}

fn read_header<'a>(path: &Path, reader: &mut Reader<'a>) -> Result<(Metadata, Vec<Entry<'a>>)> {
    check_magic_and_version(path, reader)?;
    let tensor_count = reader.count("tensors", MAX_TENSORS)?;
    let key_count = reader.count("keys", MAX_KEYS)?;

    let mut metadata = Metadata::new(path);
    for _ in 0..key_count {
        let key = reader.name("key")?;
        metadata.insert(key, reader.value()?)?;
    }
    let entries = (0..tensor_count).map(|_| read_entry(path, reader)).collect::<Result<_>>()?;
    Ok((metadata, entries))
}

fn check_magic_and_version(path: &Path, reader: &mut Reader) -> Result<()> {
    let magic = reader.array()?;
    if magic != *MAGIC {
        invalid!(path, "not a GGUF file: it should begin with `GGUF`, but begins with `{}`", magic.escape_ascii());
    }
    // Version 3 only added big-endian files to version 2.
    match reader.u32()? {
        2 | 3 => Ok(()),
        version if (1..=3).contains(&version.swap_bytes()) => {
            unsupported!(path, "this GGUF file is big-endian; only little-endian files are supported")
        }
        version => unsupported!(path, "GGUF version {version} is not supported; versions 2 and 3 are"),
    }
}

fn alignment(metadata: &Metadata) -> Result<usize> {
    const KEY: &str = "general.alignment";
    let alignment = metadata.get(KEY)?.unwrap_or(DEFAULT_ALIGNMENT);
    if !alignment.is_power_of_two() || alignment > MAX_ALIGNMENT {
        return Err(metadata.bad_value(KEY, format!("a power of two up to {MAX_ALIGNMENT}"), alignment));
    }
    Ok(alignment)
}

fn read_entry<'a>(path: &Path, reader: &mut Reader<'a>) -> Result<Entry<'a>> {
    let name = reader.name("tensor")?;
    let axes = reader.u32()?;
    if axes > MAX_AXES {
        invalid!(path, "the tensor {} has {axes} axes; the limit is {MAX_AXES}", quoted(name));
    }
    let mut shape = (0..axes).map(|_| reader.u64()).collect::<Result<Vec<_>>>()?;
    shape.reverse();
    let weights = shape.iter().try_fold(1, |product: u64, &axis| product.checked_mul(axis));
    let Some(weights @ 1..=MAX_WEIGHTS) = weights else {
        invalid!(path, "the tensor {} has the impossible shape {shape:?}", quoted(name));
    };
    let type_id = reader.u32()?;
    let is_i64 = type_id == types::I64 && name == DRAFT_VOCABULARY;
    let format = if is_i64 { Format::I32 } else { types::format(path, name, type_id)? };
    Ok(Entry { name, shape, weights, format, is_i64, offset: reader.u64()? })
}
