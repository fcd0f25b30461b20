//! Joins tensors that a file holds in numbered parts. The experts `P.experts.N.REST` are stacked as `P.experts.REST`,
//! and the shards `P.shard_N.REST`, or mlx-vlm's `P.shards.N.REST`, are runs of the rows of `P.REST`.

use std::collections::BTreeMap;
use std::path::Path;

use crate::blocks::Storage;
use crate::error::{invalid, quoted, unsupported};
use crate::tensor::Tensors;
use crate::{Blocks, Result, TensorInfo};

const EXPERTS: &str = ".experts.";
pub(super) const SHARD: &str = ".shard_";
const MLX_SHARD: &str = ".shards.";

/// The name of a numbered tensor, without its number.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct StackName<'a> {
    layer: &'a str,
    /// What stands in front of the number: [`EXPERTS`], [`SHARD`] or [`MLX_SHARD`].
    mark: &'a str,
    rest: &'a str,
}

fn parse_numbered(name: &str) -> Option<(StackName<'_>, usize)> {
    [EXPERTS, SHARD, MLX_SHARD].into_iter().find_map(|mark| {
        let (layer, rest) = name.split_once(mark)?;
        let (index, rest) = rest.split_once('.')?;
        Some((StackName { layer, mark, rest }, index.parse().ok()?))
    })
}

pub(super) fn join(folder: &Path, tensors: &Tensors) -> Result<Tensors> {
    let mut joined = Tensors::default();
    let mut stacks = BTreeMap::<StackName, BTreeMap<usize, &TensorInfo>>::new();
    for tensor in tensors.iter() {
        match parse_numbered(&tensor.name) {
            Some((name, index)) => _ = stacks.entry(name).or_default().insert(index, tensor),
            None => joined.push(folder, tensor.clone())?,
        }
    }
    for (StackName { layer, mark, rest }, parts) in stacks {
        if let Some(missing) = (0..parts.len()).find(|index| !parts.contains_key(index)) {
            invalid!(folder, "the tensor {} is missing", quoted(&format!("{layer}{mark}{missing}.{rest}")));
        }
        let first @ TensorInfo { shape, format, .. } = parts[&0];
        let are_rows = mark != EXPERTS;
        let is_short_last_shard = |index: usize, part: &TensorInfo| {
            are_rows && index + 1 == parts.len() && part.shape.get(1..) == shape.get(1..) && part.shape < *shape
        };
        let fits = |index, part: &TensorInfo| {
            part.format == *format && (part.shape == *shape || is_short_last_shard(index, part))
        };
        if let Some((_, misfit)) = parts.iter().find(|&(&index, part)| !fits(index, part)) {
            let found = format!("{:?} in {}", misfit.shape, misfit.format);
            let first = quoted(&first.name);
            unsupported!(
                folder,
                "{} is {found}, but it must be {shape:?} in {format}, as {first} is",
                quoted(&misfit.name)
            );
        }
        let (name, shape) = match &shape[..] {
            [_, inner @ ..] if are_rows => {
                (format!("{layer}.{rest}"), [&[parts.values().map(|part| part.shape[0]).sum()], inner].concat())
            }
            _ => (format!("{layer}{mark}{rest}"), [&[parts.len()], &shape[..]].concat()),
        };
        let blocks = Blocks::new(Storage::Stack(parts.values().map(|part| part.blocks.clone()).collect()));
        joined.push(folder, TensorInfo { name, shape, format: *format, blocks })?;
    }
    Ok(joined)
}
