//! Copies a model's headers from the hub, into files that have holes in place of weights.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use tensorweld_formats::has_whole_header;

use super::id::HubId;
use super::remote::{Outcome, Remote, RemoteFile};

/// The first request. Each later one is for three times all that came before.
const FIRST_BYTES: u64 = 64 << 10;
/// The largest header that is read.
const MOST_BYTES: u64 = 256 << 20;

/// Returns the path to open.
pub(super) async fn copy(id: &HubId<'_>, folder: &Path) -> Outcome<PathBuf> {
    let remote = Remote::find(id).await?;
    for file in &remote.files {
        let (start, path) = (beginning(&remote, file).await?, folder.join(&file.name));
        let write = || {
            fs::create_dir_all(path.parent().unwrap_or(folder))?;
            let mut copy = File::create(&path)?;
            copy.write_all(&start).and_then(|()| copy.set_len(file.size))
        };
        write().map_err(|cause| format!("{} cannot be written: {cause}", path.display()))?;
    }
    Ok(folder.join(&remote.entry))
}

/// All of a file of settings, and at least the header of weights.
async fn beginning(remote: &Remote, file: &RemoteFile) -> Outcome<Vec<u8>> {
    let holds_weights = [".gguf", ".safetensors"].iter().any(|end| file.name.to_lowercase().ends_with(end));
    let (mut bytes, most) = (Vec::new(), file.size.min(MOST_BYTES));
    while (bytes.len() as u64) < most && !(holds_weights && has_whole_header(&bytes)) {
        let end = if holds_weights { (4 * bytes.len() as u64).max(FIRST_BYTES).min(most) } else { most };
        let range = bytes.len() as u64..end;
        let take = |at: u64, piece: &[u8]| {
            bytes.truncate(at as usize);
            bytes.extend(piece);
            Ok((bytes.len() as u64) < end)
        };
        remote.read(file, range, take).await?;
    }
    Ok(bytes)
}
