//! Splits the matrix that expands the latents of multi-head latent attention (MLA) into two stacks of per-head matrices,
//! as newer GGUF files and MLX hold them: `[heads · (keys + values), latent]` becomes `[heads, latent, keys]` and `[heads,
//! values, latent]`.

use std::path::Path;

use crate::blocks::{Storage, Transposed};
use crate::error::{invalid, quoted, unsupported};
use crate::tensor::Tensors;
use crate::{Blocks, Metadata, Result, TensorInfo};

/// Splits a folder's `kv_b_proj` into MLX's `embed_q` and `unembed_out`.
pub(crate) fn split_in_folder(folder: &Path, config: &Metadata, tensors: &Tensors) -> Result<Tensors> {
    let setting = |key: &str| config.get(&format!("text_config.{key}"))?.map_or_else(|| config.require(key), Ok);
    let head_dims = || Ok([setting("qk_nope_head_dim")?, setting("v_head_dim")?]);
    split(folder, tensors, ["kv_b_proj", "embed_q", "unembed_out"], head_dims)
}

/// Splits the `attn_kv_b` of an older GGUF file into `attn_k_b` and `attn_v_b`, unless it has those too.
pub(crate) fn split_in_gguf(architecture: &str, metadata: &Metadata, tensors: Tensors) -> Result<Tensors> {
    if tensors.get("blk.0.attn_kv_b.weight").is_none() || tensors.get("blk.0.attn_k_b.weight").is_some() {
        return Ok(tensors);
    }
    let setting = |key: &str| metadata.require::<u32>(&format!("{architecture}.{key}"));
    let key_dim = || Result::Ok(setting("attention.key_length")?.saturating_sub(setting("rope.dimension_count")?));
    let head_dims = || Ok([key_dim()?, setting("attention.value_length")?]);
    split(metadata.path(), &tensors, ["attn_kv_b", "attn_k_b", "attn_v_b"], head_dims)
}

/// `head_dims` gives the sizes of the part of a key that RoPE leaves alone, and of a value.
fn split(
    path: &Path,
    tensors: &Tensors,
    [whole_name, keys_name, values_name]: [&str; 3],
    head_dims: impl Fn() -> Result<[u32; 2]>,
) -> Result<Tensors> {
    let mut split = Tensors::default();
    for tensor @ TensorInfo { name, shape, format, blocks } in tensors.iter() {
        let Some(layer) = name.strip_suffix(".weight").and_then(|name| name.strip_suffix(whole_name)) else {
            split.push(path, tensor.clone())?;
            continue;
        };
        let [key_dim, value_dim] = head_dims()?.map(|dim| dim as usize);
        let [heads, latent] = match shape[..] {
            _ if format.band_rows() > 1 => unsupported!(path, "{} is in {format}, which cannot be cut", quoted(name)),
            [rows @ (1..), latent @ (1..)] if key_dim > 0 && rows.is_multiple_of(key_dim + value_dim) => {
                [rows / (key_dim + value_dim), latent]
            }
            _ => invalid!(
                path,
                "the tensor {} is {shape:?}; expected heads of {key_dim} + {value_dim} rows",
                quoted(name)
            ),
        };
        let rows = |head: usize, first: usize, count: usize| {
            let start = head * (key_dim + value_dim) + first;
            let row_bytes = format.row_bytes(latent);
            blocks.slice(start * row_bytes..(start + count) * row_bytes)
        };
        let stack = |name: &str, [outputs, inputs]: [usize; 2], format, head: &dyn Fn(usize) -> Blocks| TensorInfo {
            name: format!("{layer}{name}.weight"),
            shape: vec![heads, outputs, inputs],
            format,
            blocks: Blocks::new(Storage::Stack((0..heads).map(head).collect())),
        };
        let transposed =
            |head| Transposed { source: rows(head, 0, key_dim), format: *format, rows: key_dim, columns: latent };
        let to_latents = |head| Blocks::new(Storage::Transposed(transposed(head)));
        split.push(path, stack(keys_name, [latent, key_dim], transposed(0).floats(), &to_latents))?;
        split.push(path, stack(values_name, [value_dim, latent], *format, &|head| rows(head, key_dim, value_dim)))?;
    }
    Ok(split)
}
