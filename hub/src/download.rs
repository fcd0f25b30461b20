//! Downloads a model's files into the cache, going on from where an earlier try ended.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::cache::Repository;
use crate::environment;
use crate::outcome::Outcome;
use crate::remote::Remote;

/// How far the download of one file has come. Files that are already cached are not reported.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Download<'a> {
    /// The file's name in the repository.
    pub file: &'a str,
    /// The bytes that have been received.
    pub done: u64,
    /// The size of the file, in bytes.
    pub total: u64,
}

/// Downloads all that the cache lacks of a model, and returns the path to open. The revision points to the new snapshot
/// only once that is complete.
pub(crate) fn model(remote: &Remote, progress: &dyn Fn(Download)) -> Outcome<PathBuf> {
    let repository = Repository::of(&remote.id);
    let snapshot = repository.snapshot(&remote.commit);
    repository.store_listing(&remote.commit, &remote.listing).map_err(unwritable)?;
    for name in &remote.choice.files {
        let entry = &remote.listing.files[name];
        let _lock = repository.lock(name, entry).map_err(unwritable)?;
        let copy = repository.copy_of(&remote.commit, name, entry);
        if copy.is_none() {
            fetch_blob(remote, name, &repository.blob(entry), progress)?;
        }
        if copy != Some(snapshot.join(name)) {
            repository.link(&remote.commit, name, entry).map_err(unwritable)?;
        }
    }
    if remote.is_current {
        repository.point(remote.id.reference(), &remote.commit).map_err(unwritable)?;
    }
    Ok(snapshot.join(remote.choice.entry()))
}

/// Copies the headers of a model's files into files in `folder` that have holes in place of weights, and returns the
/// path to open.
pub(crate) fn headers_only(remote: &Remote, folder: &Path) -> Outcome<PathBuf> {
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

fn unwritable(cause: io::Error) -> String {
    format!("the cache in {} cannot be written: {cause}", environment::cache().display())
}

/// Completes a file beside `blob`, and gives it that name if it is sound. A damaged one is downloaded once more.
fn fetch_blob(remote: &Remote, name: &str, blob: &Path, progress: &dyn Fn(Download)) -> Outcome<()> {
    let partial = blob.with_extension("incomplete");
    let expected = remote.listing.files[name].sha256();
    for may_repeat in [true, false] {
        let found = complete(remote, name, &partial, progress)?;
        if expected.is_none_or(|expected| expected.eq_ignore_ascii_case(&found)) {
            return fs::rename(&partial, blob).map_err(unwritable);
        }
        fs::remove_file(&partial).map_err(unwritable)?;
        if may_repeat {
            tracing::warn!("{name} was damaged on its way, and is downloaded again");
        }
    }
    Err(format!("{name} twice arrived with another SHA-256 than the hub lists"))
}

/// Appends what `partial` lacks, and returns the SHA-256 of the whole.
fn complete(remote: &Remote, name: &str, partial: &Path, progress: &dyn Fn(Download)) -> Outcome<String> {
    let entry = &remote.listing.files[name];
    let mut hash = Sha256::new();
    let mut open = || -> io::Result<(File, u64)> {
        fs::create_dir_all(partial.parent().unwrap_or(partial))?;
        // Without a hash, bytes from an earlier try could not be checked.
        let mut file =
            File::options().read(true).write(true).create(true).truncate(entry.sha256().is_none()).open(partial)?;
        let mut buffer = vec![0; 1 << 20];
        while let count @ 1.. = file.read(&mut buffer)? {
            hash.update(&buffer[..count]);
        }
        file.stream_position().map(|held| (file, held))
    };
    let (mut file, mut done) = open().map_err(unwritable)?;
    remote.read(name, done..entry.size, |piece| {
        hash.update(piece);
        done += piece.len() as u64;
        progress(Download { file: name, done, total: entry.size });
        file.write_all(piece).map_err(unwritable)
    })?;
    file.sync_all().map_err(unwritable)?;
    Ok(hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}
