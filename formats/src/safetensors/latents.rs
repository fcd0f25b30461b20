//! Cuts latent attention's `kv_b_proj` into the two stacks that GGUF and MLX hold, under MLX's names.

use std::path::Path;

use crate::blocks::{Storage, Transposed};
use crate::error::{invalid, quoted, unsupported};
use crate::tensor::Tensors;
use crate::{Blocks, Metadata, Result, TensorInfo};

/// `[heads · (keys + values), latent]` becomes `embed_q`, `[heads, latent, keys]`, and `unembed_out`,
/// `[heads, values, latent]`.
pub(super) fn cut(folder: &Path, config: &Metadata, tensors: &Tensors) -> Result<Tensors> {
    let width = |key: &str| {
        let width = config.get::<u32>(&format!("text_config.{key}"))?.map_or_else(|| config.require(key), Ok);
        width.map(|width| width as usize)
    };
    let mut cut = Tensors::default();
    for tensor @ TensorInfo { name, shape, format, blocks } in tensors.iter() {
        let Some(layer) = name.strip_suffix("kv_b_proj.weight") else {
            cut.push(folder, tensor.clone())?;
            continue;
        };
        let (keys, values) = (width("qk_nope_head_dim")?, width("v_head_dim")?);
        let [heads, latent] = match shape[..] {
            _ if format.band_rows() > 1 => unsupported!(folder, "{} is in {format}, which cannot be cut", quoted(name)),
            [rows @ (1..), latent @ (1..)] if keys > 0 && rows.is_multiple_of(keys + values) => {
                [rows / (keys + values), latent]
            }
            _ => invalid!(folder, "the tensor {} is {shape:?}; expected heads of {keys} + {values} rows", quoted(name)),
        };
        let rows = |head: usize, first: usize, count: usize| {
            let (start, row_bytes) = (head * (keys + values) + first, format.row_bytes(latent));
            blocks.slice(start * row_bytes..(start + count) * row_bytes)
        };
        let stack = |name: &str, [outputs, inputs]: [usize; 2], format, head: &dyn Fn(usize) -> Blocks| TensorInfo {
            name: format!("{layer}{name}.weight"),
            shape: vec![heads, outputs, inputs],
            format,
            blocks: Blocks::new(Storage::Stack((0..heads).map(head).collect())),
        };
        let transposed = |head| Transposed { source: rows(head, 0, keys), format: *format, shape: [keys, latent] };
        let to_latents = |head| Blocks::new(Storage::Transposed(transposed(head)));
        cut.push(folder, stack("embed_q", [latent, keys], transposed(0).floats(), &to_latents))?;
        cut.push(folder, stack("unembed_out", [values, latent], *format, &|head| rows(head, keys, values)))?;
    }
    Ok(cut)
}
