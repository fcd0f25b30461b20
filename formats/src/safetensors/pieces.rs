//! Joins tensors that a file holds in numbered pieces: `P.experts.N.REST` are stacked as `P.experts.REST`, and
//! `P.shard_N.REST` are runs of the rows of `P.REST`.

use std::collections::BTreeMap;
use std::path::Path;

use crate::blocks::Storage;
use crate::error::{invalid, quoted, unsupported};
use crate::tensor::Tensors;
use crate::{Blocks, Result, TensorInfo};

const EXPERTS: &str = ".experts.";
const SHARD: &str = ".shard_";

/// What comes before a piece's number, the mark in front of it, and what comes after.
type Whole<'a> = [&'a str; 3];

fn place(name: &str) -> Option<(Whole<'_>, usize)> {
    [EXPERTS, SHARD].into_iter().find_map(|mark| {
        let (layer, rest) = name.split_once(mark)?;
        let (index, rest) = rest.split_once('.')?;
        Some(([layer, mark, rest], index.parse().ok()?))
    })
}

pub(super) fn join(folder: &Path, tensors: &Tensors) -> Result<Tensors> {
    let (mut joined, mut wholes) = (Tensors::default(), BTreeMap::<Whole, BTreeMap<usize, &TensorInfo>>::new());
    for tensor in tensors.iter() {
        match place(&tensor.name) {
            Some((whole, index)) => _ = wholes.entry(whole).or_default().insert(index, tensor),
            None => joined.push(folder, tensor.clone())?,
        }
    }
    for ([layer, mark, rest], pieces) in wholes {
        if let Some(missing) = (0..pieces.len()).find(|index| !pieces.contains_key(index)) {
            invalid!(folder, "the tensor {} is missing", quoted(&format!("{layer}{mark}{missing}.{rest}")));
        }
        let (first @ TensorInfo { shape, format, .. }, are_rows) = (pieces[&0], mark == SHARD);
        let is_short_end = |index: usize, it: &TensorInfo| {
            are_rows && index + 1 == pieces.len() && it.shape.get(1..) == shape.get(1..) && it.shape < *shape
        };
        let fits = |index, it: &TensorInfo| it.format == *format && (it.shape == *shape || is_short_end(index, it));
        if let Some((_, odd)) = pieces.iter().find(|&(&index, it)| !fits(index, it)) {
            let (found, first) = (format!("{:?} in {}", odd.shape, odd.format), quoted(&first.name));
            unsupported!(
                folder,
                "{} is {found}, but it must be {shape:?} in {format}, as {first} is",
                quoted(&odd.name)
            );
        }
        let (name, shape) = match &shape[..] {
            [_, inner @ ..] if are_rows => {
                (format!("{layer}.{rest}"), [&[pieces.values().map(|it| it.shape[0]).sum()], inner].concat())
            }
            _ => (format!("{layer}{mark}{rest}"), [&[pieces.len()], &shape[..]].concat()),
        };
        let blocks = Blocks::new(Storage::Stack(pieces.values().map(|it| it.blocks.clone()).collect()));
        joined.push(folder, TensorInfo { name, shape, format: *format, blocks })?;
    }
    Ok(joined)
}
