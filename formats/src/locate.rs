//! Finds the files of one model, given the path that a user names.

use std::cmp::Reverse;
use std::fs;
use std::path::{Path, PathBuf};

use crate::error::invalid;
use crate::safetensors::{INDEX, Weights};
use crate::{Error, PartName, Result};

/// Where a model's files are.
pub(crate) enum Location {
    Gguf(PathBuf),
    Safetensors { folder: PathBuf, weights: Weights },
}

/// Finds the model at a path. A file is GGUF unless it is named as safetensors. In a folder, safetensors come first.
pub(crate) fn locate(path: &Path) -> Result<Location> {
    if fs::metadata(path).map_err(|cause| Error::io(path, cause))?.is_dir() {
        return in_folder(path);
    }
    if !has_extension(path, "safetensors") {
        return Ok(Location::Gguf(path.to_owned()));
    }
    let folder = folder_of(path);
    let weights = if folder.join(INDEX).exists() { Weights::Sharded } else { single(folder, path)? };
    Ok(Location::Safetensors { folder: folder.to_owned(), weights })
}

/// A safetensors file by itself, whatever other shards its folder has.
pub(crate) fn lone_shard(path: &Path) -> Option<Location> {
    let weights = Weights::Single(path.to_owned());
    has_extension(path, "safetensors").then(|| Location::Safetensors { folder: folder_of(path).to_owned(), weights })
}

fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn in_folder(folder: &Path) -> Result<Location> {
    let found = |weights| Ok(Location::Safetensors { folder: folder.to_owned(), weights });
    let usual = folder.join("model.safetensors");
    if usual.exists() {
        return found(Weights::Single(usual));
    }
    if folder.join(INDEX).exists() {
        return found(Weights::Sharded);
    }
    let mut models = files_with_extension(folder, "gguf")?;
    models.retain(|file| !is_projector(&file_name(file)));
    let all = models.clone();
    // A whole model may have `MTP` in its name too, so only a name that begins with that word is passed over.
    let may_be_whole = |file: &Path| model_words(file).iter().skip(1).any(|word| word == "mtp");
    models.retain(|file| may_be_whole(file) || !all.iter().any(|model| is_drafter_of(file, model)));
    if models.is_empty() {
        models = files_with_extension(folder, "safetensors")?;
    }
    models.dedup_by(|later, first| model_of(later).is_some() && model_of(later) == model_of(first));
    match models.as_slice() {
        [] => invalid!(folder, "expected a .gguf model or .safetensors weights in this folder, but found neither"),
        [first] => {
            if has_extension(first, "gguf") {
                Ok(Location::Gguf(first.clone()))
            } else {
                found(single(folder, first)?)
            }
        }
        _ => {
            let names: Vec<_> = models.iter().map(|file| file_name(file)).collect();
            invalid!(folder, "this folder holds {} models; name one of them: {}", names.len(), names.join(", "))
        }
    }
}

/// Whether a GGUF file of this name is a vision projector, and so no model.
pub fn is_projector(name: &str) -> bool {
    name.to_lowercase().contains("mmproj")
}

/// How many words of a projector's name say which model it is for, if the model's name has them all.
fn shared_words(projector: &str, model: &str) -> Option<usize> {
    let words = |name: &str| {
        let name = name.to_lowercase().replace("mmproj", "");
        let is_neutral = |word: &str| ["", "gguf", "model", "f16", "bf16", "f32", "q8_0"].contains(&word);
        name.split(['-', '.', ' '])
            .map(|word| word.trim_matches('_'))
            .filter(|word| !is_neutral(word))
            .map(String::from)
            .collect()
    };
    let projector_words: Vec<String> = words(projector);
    let model_words: Vec<String> = words(model);
    projector_words.iter().all(|word| model_words.contains(word)).then_some(projector_words.len())
}

/// The vision projectors in a model's folder whose names belong to no other model, likeliest first. For a split model
/// it also looks one level up, since publishers put the parts in a folder of their own.
pub(crate) fn projectors_beside(model: &Path) -> Vec<PathBuf> {
    let model = std::path::absolute(model).unwrap_or_default();
    let folders =
        model.ancestors().skip(usize::from(model.is_file())).take(1 + usize::from(model_of(&model).is_some()));
    let files = folders.flat_map(|folder| files_with_extension(folder, "gguf").unwrap_or_default());
    let ranked = |file: PathBuf| Some((shared_words(&file_name(&file), &file_name(&model))?, file));
    let mut found: Vec<_> = files.filter(|file| is_projector(&file_name(file))).filter_map(ranked).collect();
    found.sort_by_key(|(shared_words, file)| {
        (Reverse(*shared_words), fs::metadata(file).map_or(0, |metadata| metadata.len()))
    });
    found.into_iter().map(|(_, file)| file).collect()
}

/// The words of a name that say which model it is, without its quantisation and its part's number.
fn model_words(path: &Path) -> Vec<String> {
    let name = model_of(path).map_or_else(|| file_name(path), |(prefix, _)| prefix.to_owned()).to_lowercase();
    let is_format = |word: &str| {
        let after = |prefix| word.strip_prefix(prefix).is_some_and(|rest| rest.starts_with(char::is_numeric));
        ["", "gguf", "ud", "mlx"].contains(&word)
            || word.ends_with("bit")
            || ["q", "iq", "tq", "f", "bf", "fp", "mxfp", "nvfp"].into_iter().any(after)
    };
    name.split(['-', '.', ' ']).filter(|word| !is_format(word)).map(String::from).collect()
}

/// Whether `path` is named as the MTP head or the assistant of `model`: it has one of those words, which the model's
/// name lacks, and its other words begin the model's name.
fn is_drafter_of(path: &Path, model: &Path) -> bool {
    let is_mark = |word: &String| word == "mtp" || word == "assistant";
    let (marks, words): (Vec<_>, Vec<_>) = model_words(path).into_iter().partition(is_mark);
    let of_model = model_words(model);
    !marks.is_empty() && !of_model.iter().any(is_mark) && !words.is_empty() && of_model.starts_with(&words)
}

/// The files and folders that are named as a model's drafter, smallest first. It looks beside the model, in a folder
/// `MTP` there, and for a split model one level up.
pub(crate) fn drafters_beside(model: &Path) -> Vec<PathBuf> {
    let model = std::path::absolute(model).unwrap_or_default();
    let folders = model.ancestors().skip(1).take(1 + usize::from(model_of(&model).is_some()));
    let entries = folders.flat_map(|folder| [folder.to_owned(), folder.join("MTP")]).flat_map(fs::read_dir).flatten();
    let mut found = Vec::from_iter(entries.flatten().map(|entry| entry.path()));
    found.retain(|path| (has_extension(path, "gguf") || path.is_dir()) && is_drafter_of(path, &model));
    found.sort_by_key(|path| (fs::metadata(path).map_or(0, |metadata| metadata.len()), path.clone()));
    found
}

/// Takes a safetensors file that has no index beside it, and so must be the whole model.
fn single(folder: &Path, file: &Path) -> Result<Weights> {
    if model_of(file).is_some() {
        invalid!(folder, "{} is one shard of several, but {INDEX} is missing", file_name(file));
    }
    Ok(Weights::Single(file.to_owned()))
}

/// What a file has in common with the other parts of its model, if it is one of several.
fn model_of(file: &Path) -> Option<(&str, usize)> {
    PartName::of(file).map(|name| (name.prefix, name.count)).filter(|&(_, count)| count > 1)
}

fn files_with_extension(folder: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> = entries.map_err(|cause| Error::io(folder, cause))?;
    // macOS leaves a hidden `._NAME` beside each file on foreign file systems.
    files.retain(|file| has_extension(file, extension) && !file_name(file).starts_with('.'));
    files.sort();
    Ok(files)
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|found| found.eq_ignore_ascii_case(extension))
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
