//! Reads the headers of a model's files, and copies them into files that have holes in place of weights.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use tensorweld_formats::has_whole_header;

use super::Outcome;
use super::choice::is_gguf;
use super::remote::Remote;

/// The first read. Each later one is for three times all that came before.
const FIRST_BYTES: u64 = 64 << 10;
/// The largest header that is read.
const MAX_BYTES: u64 = 256 << 20;

/// Returns the path to open.
pub(super) fn copy(remote: &Remote, folder: &Path) -> Outcome<PathBuf> {
    for name in &remote.choice.files {
        let start = remote.beginning(name)?;
        let path = folder.join(name);
        let write = || {
            fs::create_dir_all(path.parent().unwrap_or(folder))?;
            let mut copy = File::create(&path)?;
            copy.write_all(&start).and_then(|()| copy.set_len(remote.listing.files[name].size))
        };
        write().map_err(|cause| format!("{} cannot be written: {cause}", path.display()))?;
    }
    Ok(folder.join(remote.choice.entry()))
}

/// All of a file of settings, and at least the header of weights. `append` adds the next range of the file to a buffer.
pub(super) fn beginning(
    name: &str,
    size: u64,
    mut append: impl FnMut(Range<u64>, &mut Vec<u8>) -> Outcome<()>,
) -> Outcome<Vec<u8>> {
    let holds_weights = is_gguf(name) || name.ends_with(".safetensors");
    let limit = size.min(MAX_BYTES);
    let mut bytes = Vec::new();
    let mut start = 0;
    while start < limit && !(holds_weights && has_whole_header(&bytes)) {
        let end = if holds_weights { (4 * start).max(FIRST_BYTES).min(limit) } else { limit };
        append(start..end, &mut bytes)?;
        start = end;
    }
    Ok(bytes)
}

/// The same of a file on disk, whose name in its repository is `name`.
pub(super) fn of_file(path: &Path, name: &str) -> Outcome<Vec<u8>> {
    let unreadable = |cause| format!("{} cannot be read: {cause}", path.display());
    let file = File::open(path).map_err(unreadable)?;
    beginning(name, file.metadata().map_err(unreadable)?.len(), |range, bytes| {
        (&file).take(range.end - range.start).read_to_end(bytes).map(drop).map_err(unreadable)
    })
}
