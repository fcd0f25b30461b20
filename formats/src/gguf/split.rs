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
    /// From 1.
    pub number: usize,
    /// The number of parts.
    pub count: usize,
    extension: &'a str,
}

impl<'a> PartName<'a> {
    /// `None` if the name has no such numbers.
    pub fn parse(name: &'a str) -> Option<Self> {
        let (start, end) = name.rsplit_once("-of-")?;
        let ((prefix, number), (count, extension)) = (start.rsplit_once('-')?, end.split_once('.')?);
        Some(Self { prefix, number: number.parse().ok()?, count: count.parse().ok()?, extension })
    }

    /// The name of a file, if it is that of a part.
    pub(crate) fn of(path: &'a Path) -> Option<Self> {
        Self::parse(path.file_name()?.to_str()?)
    }
}

/// What a file says about the whole that it is part of.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Place {
    /// From 1.
    number: usize,
    count: usize,
    tensors: usize,
}

impl Place {
    fn read(metadata: &Metadata) -> Result<Option<Self>> {
        let Some(count @ 2..) = metadata.get("split.count")? else { return Ok(None) };
        let (index, tensors) = (metadata.require::<u32>("split.no")?, metadata.require("split.tensors.count")?);
        Ok(Some(Self { number: index as usize + 1, count, tensors }))
    }
}

/// Reads the model that a file is, or is any part of. Returns the path of its first file too.
pub(crate) fn read_whole(path: &Path) -> Result<(Metadata, Tensors, PathBuf)> {
    let (metadata, tensors) = super::read(path)?;
    let Some(given) = Place::read(&metadata)? else { return Ok((metadata, tensors, path.to_owned())) };
    let count = given.count;
    let Some(PartName { prefix, extension, .. }) = PartName::of(path).filter(|name| name.count == count) else {
        invalid!(
            path,
            "this is one of {count} parts, so to find the others it must be named like NAME-{:05}-of-{count:05}.gguf",
            given.number
        );
    };
    let part = |number: usize| path.with_file_name(format!("{prefix}-{number:05}-of-{count:05}.{extension}"));

    let (mut first, mut all, mut held) = (None, Tensors::default(), Vec::new());
    for number in 1..=count {
        let file = part(number);
        if !file.exists() {
            invalid!(file, "part {number} of {count} is missing; put all parts in one folder, or download it again");
        }
        let (metadata, tensors) = super::read(&file)?;
        let Some(place) = Place::read(&metadata)? else {
            invalid!(file, "this should be part {number} of {count}, but it is a whole model");
        };
        let total = first.get_or_insert((metadata, place.tensors)).1;
        if place != (Place { number, count, tensors: total }) {
            let Place { number: found, count: parts, tensors } = place;
            invalid!(
                file,
                "this should be part {number} of {count} of a model with {total} tensors, but it is part {found} of \
                 {parts} of one with {tensors}"
            );
        }
        held.push(tensors.iter().count());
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
    if held.iter().sum::<usize>() != total {
        invalid!(part(1), "the parts should hold {total} tensors, but hold {held:?}, so one is from another model");
    }
    Ok((metadata, all, part(1)))
}
