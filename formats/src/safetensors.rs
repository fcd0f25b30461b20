//! Safetensors folders: `config.json`, and weights in one file or in shards.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use ::safetensors::Dtype;
use ::safetensors::tensor::Metadata as Header;
use serde::Deserialize;

use crate::error::{invalid, quoted, unsupported};
use crate::tensor::Tensors;
use crate::{Bytes, Format, Metadata, Result, TensorInfo, files, read_json};

/// The file that says which shard holds each tensor.
pub(crate) const INDEX: &str = "model.safetensors.index.json";
/// The format's own limit on its JSON header.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const SUPPORTED: &str = "only F32, F16 and BF16 safetensors are supported";

/// Where a folder keeps its weights.
pub(crate) enum Weights {
    Single(PathBuf),
    /// In the files that [`INDEX`] names.
    Sharded,
}

#[derive(Deserialize)]
struct Index {
    /// Tensor name to file name.
    weight_map: BTreeMap<String, String>,
}

pub(crate) fn read(folder: &Path, weights: &Weights) -> Result<(Metadata, Tensors)> {
    let config = folder.join("config.json");
    if !config.exists() {
        invalid!(folder, "config.json is missing; safetensors weights need it beside them");
    }
    let metadata = Metadata::from_json(&config, &read_json(&config)?)?;
    refuse_quantized(&metadata)?;
    let mut tensors = Tensors::default();
    match weights {
        Weights::Single(file) => _ = read_file(file, &mut tensors)?,
        Weights::Sharded => read_shards(folder, &mut tensors)?,
    }
    Ok((metadata, tensors))
}

/// Quantised checkpoints keep scales in tensors of their own, so reading them as plain ones would give garbage.
fn refuse_quantized(config: &Metadata) -> Result<()> {
    let has = |object: &str| config.keys().any(|key| key.strip_prefix(object).is_some_and(|key| key.starts_with('.')));
    if has("quantization") {
        unsupported!(config.path(), "the weights have MLX quantization; {SUPPORTED}");
    }
    for object in ["quantization_config", "text_config.quantization_config"] {
        if has(object) {
            let method = config.get(&format!("{object}.quant_method"))?.unwrap_or("unnamed");
            unsupported!(config.path(), "{object} asks for the method {}; {SUPPORTED}", quoted(method));
        }
    }
    Ok(())
}

fn read_shards(folder: &Path, tensors: &mut Tensors) -> Result<()> {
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
fn read_file(path: &Path, tensors: &mut Tensors) -> Result<Header> {
    let (header, data) = split_file(path, &Bytes::map(path)?)?;
    for name in header.offset_keys() {
        let Some(info) = header.info(&name) else { continue };
        let format = match info.dtype {
            Dtype::F32 => Format::F32,
            Dtype::F16 => Format::F16,
            Dtype::BF16 => Format::BF16,
            // Position ids, masks and counters, which training code saves and inference never reads.
            Dtype::BOOL | Dtype::U8 | Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 if !name.ends_with("weight") => {
                continue;
            }
            other => unsupported!(path, "the tensor {} has the type {other:?}; {SUPPORTED}", quoted(&name)),
        };
        let (start, end) = info.data_offsets;
        tensors.push(path, TensorInfo { name, shape: info.shape.clone(), format, bytes: data.slice(start..end) })?;
    }
    Ok(header)
}

/// A file is a 64-bit length, a JSON header of that length, and the data.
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
    let (needed, found) = (header.data_len(), data.len());
    if found < needed {
        invalid!(path, "the file is cut off: its tensors need {needed} bytes, but it holds {found}; download it again");
    }
    Ok((header, file.slice(file.len() - found..file.len())))
}
