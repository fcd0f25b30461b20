//! Reads as much of a model's file as its header takes, and no more.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::Path;

use tensorweld_formats::has_whole_header;

use crate::choice::is_gguf;
use crate::outcome::Outcome;

/// The size of the first read. Each later one is for three times all that came before.
const FIRST_BYTES: u64 = 64 << 10;
/// The largest header that is read.
const MAX_BYTES: u64 = 256 << 20;

/// Returns all of a file of settings, and at least the header of a file of weights. `append` adds the next range of the
/// file to a buffer.
pub(crate) fn beginning(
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

/// The [`beginning`] of a file on disk, whose name in its repository is `name`.
pub(crate) fn of_file(path: &Path, name: &str) -> Outcome<Vec<u8>> {
    let unreadable = |cause| format!("{} cannot be read: {cause}", path.display());
    let file = File::open(path).map_err(unreadable)?;
    beginning(name, file.metadata().map_err(unreadable)?.len(), |range, bytes| {
        (&file).take(range.end - range.start).read_to_end(bytes).map(drop).map_err(unreadable)
    })
}
