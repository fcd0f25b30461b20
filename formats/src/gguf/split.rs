//! A model in several GGUF files. Each has tensors of its own, and only the first has the settings.

use std::path::{Path, PathBuf};

use crate::error::{invalid, quoted};
use crate::tensor::Tensors;
use crate::{Metadata, Result};

/// The name of a part, such as `model-00002-of-00005.gguf`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PartName<'a> {
    /// What all parts have before their numbers.
    pub prefix: &'a str,
    /// The part's number, counting from 1.
    pub number: usize,
    /// The number of parts.
    pub count: usize,
    extension: &'a str,
}

impl<'a> PartName<'a> {
    /// Parses a file's name, or returns `None` if it has no such numbers.
    pub fn parse(name: &'a str) -> Option<Self> {
        let (start, end) = name.rsplit_once("-of-")?;
        let (prefix, number) = start.rsplit_once('-')?;
        let (count, extension) = end.split_once('.')?;
        Some(Self { prefix, number: number.parse().ok()?, count: count.parse().ok()?, extension })
    }

    /// Parses the name of the file at `path`.
    pub(crate) fn of(path: &'a Path) -> Option<Self> {
        Self::parse(path.file_name()?.to_str()?)
    }
}

/// What was read from all of a model's files.
pub(crate) struct ModelFiles {
    pub metadata: Metadata,
    pub tensors: Tensors,
    /// The model's first file, or its folder.
    pub path: PathBuf,
}

/// A file's `split.*` keys, which say which part of which model it is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct SplitInfo {
    /// The part's number, counting from 1.
    number: usize,
    count: usize,
    tensors: usize,
}

impl SplitInfo {
    fn read(metadata: &Metadata) -> Result<Option<Self>> {
        let Some(count @ 2..) = metadata.get("split.count")? else { return Ok(None) };
        let index = metadata.require::<u32>("split.no")?;
        let tensors = metadata.require("split.tensors.count")?;
        Ok(Some(Self { number: index as usize + 1, count, tensors }))
    }
}

/// Reads a whole model, given its one file or any of its parts.
pub(crate) fn read_all_parts(path: &Path) -> Result<ModelFiles> {
    let (metadata, tensors) = super::read(path)?;
    let Some(given) = SplitInfo::read(&metadata)? else {
        return Ok(ModelFiles { metadata, tensors, path: path.to_owned() });
    };
    let count = given.count;
    let Some(PartName { prefix, extension, .. }) = PartName::of(path).filter(|name| name.count == count) else {
        invalid!(
            path,
            "this is one of {count} parts, so to find the others it must be named like NAME-{:05}-of-{count:05}.gguf",
            given.number
        );
    };
    let part = |number: usize| path.with_file_name(format!("{prefix}-{number:05}-of-{count:05}.{extension}"));

    let mut first = None;
    let mut all = Tensors::default();
    let mut tensor_counts = Vec::new();
    for number in 1..=count {
        let file = part(number);
        if !file.exists() {
            invalid!(file, "part {number} of {count} is missing; put all parts in one folder, or download it again");
        }
        let (metadata, tensors) = super::read(&file)?;
        let Some(split) = SplitInfo::read(&metadata)? else {
            invalid!(file, "this should be part {number} of {count}, but it is a whole model");
        };
        let total = first.get_or_insert((metadata, split.tensors)).1;
        if split != (SplitInfo { number, count, tensors: total }) {
            let SplitInfo { number: found, count: parts, tensors } = split;
            invalid!(
                file,
                "this should be part {number} of {count} of a model with {total} tensors, but it is part {found} of \
                 {parts} of one with {tensors}"
            );
        }
        tensor_counts.push(tensors.iter().count());
        for tensor in tensors.iter() {
            if all.get(&tensor.name).is_some() {
                invalid!(
                    file,
                    "an earlier part has {} too, so one of them is from another model",
                    quoted(&tensor.name)
                );
            }
            all.push(&file, tensor.clone())?;
        }
    }
    let (metadata, total) = first.expect("there are at least two parts");
    if tensor_counts.iter().sum::<usize>() != total {
        invalid!(
            part(1),
            "the parts should hold {total} tensors, but hold {tensor_counts:?}, so one is from another model"
        );
    }
    Ok(ModelFiles { metadata, tensors: all, path: part(1) })
}
