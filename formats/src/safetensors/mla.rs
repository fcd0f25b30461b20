//! Splits the `kv_b_proj` of multi-head latent attention (MLA) into the two stacks of per-head matrices that GGUF and
//! MLX hold, under MLX's names.

use std::path::Path;

use crate::blocks::{Storage, Transposed};
use crate::error::{invalid, quoted, unsupported};
use crate::tensor::Tensors;
use crate::{Blocks, Metadata, Result, TensorInfo};

/// `[heads · (keys + values), latent]` becomes `embed_q`, `[heads, latent, keys]`, and `unembed_out`,
/// `[heads, values, latent]`.
pub(super) fn split_kv_b_proj(folder: &Path, config: &Metadata, tensors: &Tensors) -> Result<Tensors> {
    let setting = |key: &str| {
        let setting = config.get::<u32>(&format!("text_config.{key}"))?.map_or_else(|| config.require(key), Ok);
        setting.map(|setting| setting as usize)
    };
    let mut split = Tensors::default();
    for tensor @ TensorInfo { name, shape, format, blocks } in tensors.iter() {
        let Some(layer) = name.strip_suffix("kv_b_proj.weight") else {
            split.push(folder, tensor.clone())?;
            continue;
        };
        let key_dim = setting("qk_nope_head_dim")?;
        let value_dim = setting("v_head_dim")?;
        let [heads, latent] = match shape[..] {
            _ if format.band_rows() > 1 => unsupported!(folder, "{} is in {format}, which cannot be cut", quoted(name)),
            [rows @ (1..), latent @ (1..)] if key_dim > 0 && rows.is_multiple_of(key_dim + value_dim) => {
                [rows / (key_dim + value_dim), latent]
            }
            _ => invalid!(
                folder,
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
        split.push(folder, stack("embed_q", [latent, key_dim], transposed(0).floats(), &to_latents))?;
        split
            .push(folder, stack("unembed_out", [value_dim, latent], *format, &|head| rows(head, key_dim, value_dim)))?;
    }
    Ok(split)
}
