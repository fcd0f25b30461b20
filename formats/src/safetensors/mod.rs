//! Safetensors folders: `config.json`, and weights in one file or in shards.

mod experts;
mod integers;
mod quantised;
mod stacks;
mod stored;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use ::safetensors::tensor::Metadata as Header;
use serde::Deserialize;

use self::stored::Stored;
use crate::error::{invalid, quoted, unsupported};
use crate::tensor::Tensors;
use crate::{Bytes, Metadata, Result, TensorInfo, files, mla, read_json};

/// The file that says which shard holds each tensor.
pub(crate) const INDEX: &str = "model.safetensors.index.json";
/// The file that makes a folder a PEFT adapter.
pub(crate) const PEFT_CONFIG: &str = "adapter_config.json";
/// The format's own limit on its JSON header.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// Where a folder keeps its weights.
pub(crate) enum Weights {
    Single(PathBuf),
    /// The weights are in the files that [`INDEX`] names.
    Sharded,
}

#[derive(Deserialize)]
struct Index {
    /// The name of the file that holds each tensor.
    weight_map: BTreeMap<String, String>,
}

/// Reads a folder's settings and tensors, with the tensors in the form that models see.
pub(crate) fn read(folder: &Path, weights: &Weights) -> Result<(Metadata, Tensors)> {
    let config = folder.join("config.json");
    if !config.exists() && folder.join(PEFT_CONFIG).exists() {
        invalid!(folder, "this is a LoRA adapter; name its model, and pass it as --lora");
    }
    if !config.exists() {
        invalid!(folder, "config.json is missing; safetensors weights need it beside them");
    }
    let metadata = Metadata::open(&config)?;
    quantised::check_method(&metadata)?;
    let mut tensors = Vec::new();
    match weights {
        Weights::Single(file) => _ = read_file(file, &mut tensors)?,
        Weights::Sharded => read_shards(folder, &mut tensors)?,
    }
    // EAGLE's authors give its one layer a name and no number.
    for tensor in tensors.iter_mut().filter(|tensor| tensor.name.starts_with("midlayer.")) {
        tensor.name = tensor.name.replacen("midlayer.", "layers.0.", 1);
    }
    let joined = quantised::join(folder, &metadata, &tensors)?;
    let stacked = experts::normalise(folder, &metadata, stacks::join(folder, &joined)?)?;
    let split = mla::split_in_folder(folder, &metadata, &stacked)?;
    integers::add(folder, &tensors, split, metadata)
}

/// The tensors of one file as it holds them, which must all be floats.
pub(crate) fn read_floats(path: &Path) -> Result<Vec<TensorInfo>> {
    let mut tensors = Vec::new();
    read_file(path, &mut tensors)?;
    let describe = |tensor: Stored| match tensor.floats() {
        Some(format) => Ok(TensorInfo::new(tensor.name, tensor.shape, format, tensor.bytes)),
        None => {
            unsupported!(path, "the tensor {} is {:?}; expected F32, F16 or BF16", quoted(&tensor.name), tensor.dtype)
        }
    };
    tensors.into_iter().map(describe).collect()
}

fn read_shards(folder: &Path, tensors: &mut Vec<Stored>) -> Result<()> {
    let path = folder.join(INDEX);
    let Index { weight_map } = read_json(&path)?;
    let mut headers = BTreeMap::new();
    for shard in weight_map.values().collect::<BTreeSet<_>>() {
        if Path::new(shard).file_name() != Some(shard.as_ref()) {
            invalid!(path, "a shard should be a file in the same folder, but one is {}", quoted(shard));
        }
        let file = folder.join(shard);
        if !file.exists() {
            invalid!(folder, "the shard {}, which {INDEX} lists, is missing", quoted(shard));
        }
        headers.insert(shard, read_file(&file, tensors)?);
    }
    match weight_map.iter().find(|(name, shard)| headers[shard].info(name).is_none()) {
        Some((name, shard)) => invalid!(path, "the tensor {} is not in its shard {}", quoted(name), quoted(shard)),
        None => Ok(()),
    }
}

/// Adds one file's tensors, and returns its header.
fn read_file(path: &Path, tensors: &mut Vec<Stored>) -> Result<Header> {
    let (header, data) = split_file(path, &Bytes::map(path)?)?;
    for name in header.offset_keys() {
        // Nothing bounds the other axes of an empty tensor, and no model has a use for one.
        let Some(info) = header.info(&name).filter(|info| !info.shape.contains(&0)) else { continue };
        let (start, end) = info.data_offsets;
        tensors.push(Stored { name, dtype: info.dtype, shape: info.shape.clone(), bytes: data.slice(start..end) });
    }
    Ok(header)
}

/// Splits a file into its header and its data. A file is a 64-bit length, a JSON header of that length, and the data.
fn split_file(path: &Path, file: &Bytes) -> Result<(Header, Bytes)> {
    files::refuse_failed_download(path, file)?;
    let Some((length, rest)) = file.split_first_chunk() else {
        invalid!(path, "the file is cut off: it has only {} bytes", file.len());
    };
    let length = u64::from_le_bytes(*length);
    if length > MAX_HEADER_BYTES {
        invalid!(path, "not a safetensors file: its header claims {length} bytes; the limit is {MAX_HEADER_BYTES}");
    }
    let Some((json, data)) = rest.split_at_checked(length as usize) else {
        invalid!(path, "the file is cut off: its header needs {length} bytes, but only {} follow", rest.len());
    };
    // Deserialising also checks that sizes match shapes, and that the tensors follow each other with no gap.
    let header: Header = match serde_json::from_slice(json) {
        Ok(header) => header,
        Err(error) => invalid!(path, "the safetensors header is not valid: {}", error.to_string().escape_debug()),
    };
    let needed = header.data_len();
    let found = data.len();
    if found < needed {
        invalid!(path, "the file is cut off: its tensors need {needed} bytes, but it holds {found}; download it again");
    }
    Ok((header, file.slice(file.len() - found..file.len())))
}
