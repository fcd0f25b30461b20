//! Puts stacked experts into the usual form, `[experts, outputs, inputs]` with the gate apart from or in front of the up
//! projection. gpt-oss and Qwen3-VL publish theirs transposed, and gpt-oss also interleaves the two projections.

use std::path::Path;

use crate::blocks::{Storage, Transposed};
use crate::error::{invalid, quoted};
use crate::tensor::Tensors;
use crate::{Blocks, Metadata, Result, TensorInfo};

const GATE_UP: &str = "gate_up_proj";
const DOWN: &str = "down_proj";

pub(super) fn normalise(folder: &Path, config: &Metadata, tensors: Tensors) -> Result<Tensors> {
    let is_gpt_oss = match config.get("model_type")? {
        Some("gpt_oss") => true,
        Some("qwen3_vl_moe" | "qwen3_vl_moe_text") => false,
        _ => return Ok(tensors),
    };
    let mut normalised = Tensors::default();
    for tensor in tensors.iter() {
        let Some((layer, part)) = tensor.name.split_once(".experts.") else {
            normalised.push(folder, tensor.clone())?;
            continue;
        };
        // The gate and up projections are twice as wide as the down projection's input, which tells their axes apart.
        let shape_of = |part: &str| tensors.get(&format!("{layer}.experts.{part}")).map(|tensor| &tensor.shape[..]);
        let is_transposed =
            matches!((shape_of(GATE_UP), shape_of(DOWN)), (Some([_, _, both]), Some([_, one, _])) if *both == 2 * one);
        let (part, tensor) = match part {
            GATE_UP | DOWN if is_transposed && is_gpt_oss => (format!("{part}.weight"), transposed(tensor)),
            GATE_UP | DOWN if is_transposed => (part.to_owned(), transposed(tensor)),
            _ => (part.replace("_proj_bias", "_proj.bias"), tensor.clone()),
        };
        let named = |part: &str, tensor| TensorInfo { name: format!("{layer}.experts.{part}"), ..tensor };
        match part.strip_prefix(GATE_UP).filter(|_| is_gpt_oss) {
            Some(suffix) => {
                for (first, projection) in ["gate_proj", "up_proj"].into_iter().enumerate() {
                    normalised.push(
                        folder,
                        named(&format!("{projection}{suffix}"), alternate_outputs(folder, &tensor, first)?),
                    )?;
                }
            }
            None => normalised.push(folder, named(&part, tensor))?,
        }
    }
    Ok(normalised)
}

/// A stack of float matrices, with each transposed.
fn transposed(stack: &TensorInfo) -> TensorInfo {
    let &TensorInfo { format, ref shape, ref blocks, .. } = stack;
    let [experts, rows, columns] = shape[..] else { unreachable!("its shape showed that it is transposed") };
    let bytes = rows * format.row_bytes(columns);
    let matrix = |expert: usize| Transposed {
        source: blocks.slice(expert * bytes..(expert + 1) * bytes),
        format,
        rows,
        columns,
    };
    let matrices = (0..experts).map(|expert| Blocks::new(Storage::Transposed(matrix(expert))));
    TensorInfo {
        shape: vec![experts, columns, rows],
        blocks: Blocks::new(Storage::Stack(matrices.collect())),
        ..stack.clone()
    }
}

/// Every other output, from `first` on, of a stack of matrices or of biases.
fn alternate_outputs(folder: &Path, stack: &TensorInfo, first: usize) -> Result<TensorInfo> {
    let mut shape = stack.shape.clone();
    let row_bytes = match shape[..] {
        [_, outputs] if outputs.is_multiple_of(2) && stack.format.is_float() => stack.format.block_bytes(),
        [_, outputs, inputs] if outputs.is_multiple_of(2) && stack.format.band_rows() == 1 => {
            stack.format.row_bytes(inputs)
        }
        _ => {
            invalid!(folder, "the tensor {} is {shape:?}; expected experts with pairs of outputs", quoted(&stack.name))
        }
    };
    shape[1] /= 2;
    let blocks = Blocks::new(Storage::AlternateRows { source: stack.blocks.clone(), row_bytes, first });
    Ok(TensorInfo { shape, blocks, ..stack.clone() })
}
