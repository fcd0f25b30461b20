//! Downloads a model's files into the cache, going on from where an earlier try ended.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hf_hub::progress::{DownloadEvent, FileStatus, ProgressEvent, ProgressHandler};
use sha2::{Digest, Sha256};

use super::cache;
use super::id::HubId;
use super::remote::{Outcome, Remote, RemoteFile, explain};

/// How far the download of one file has come. Files that are already cached are not reported.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Download<'a> {
    /// The file's name in the repository.
    pub file: &'a str,
    /// Bytes received.
    pub done: u64,
    /// Bytes in the file.
    pub total: u64,
}

/// Returns the path to open.
pub(super) async fn model(id: &HubId<'_>, progress: impl Fn(Download) + Send + Sync + 'static) -> Outcome<PathBuf> {
    let (remote, blobs, progress) = (Remote::find(id).await?, cache::repository(id).join("blobs"), Arc::new(progress));
    let mut snapshot = PathBuf::new();
    for file in &remote.files {
        let is_new = file.is_large && !cache::has_blob(id, &file.name, file.size);
        let blob = if is_new { Some(fetch_blob(&remote, file, &blobs, &*progress).await?) } else { None };

        // hf-hub, which cannot resume, finds a blob with the hash that the hub names. Failing that, it downloads afresh.
        let reporter = Reporter { file: file.name.clone(), total: file.size, progress: progress.clone() };
        let request = remote.repository.download_file().filename(&file.name).progress(reporter);
        let path = request.send().await.map_err(explain)?;
        let is_unused =
            |blob: &PathBuf| fs::read_link(&path).is_ok_and(|linked| linked.file_name() != blob.file_name());
        if let Some(blob) = blob.filter(is_unused) {
            tracing::warn!("{} was damaged on its way, and was downloaded again", file.name);
            fs::remove_file(blob).map_err(unwritable)?;
        }
        check_size(&path, &file.name, file.size)?;
        snapshot = path.ancestors().nth(Path::new(&file.name).components().count()).unwrap_or(&path).to_owned();
    }
    Ok(snapshot.join(&remote.entry))
}

fn unwritable(cause: io::Error) -> String {
    explain(cause.into())
}

/// Completes a file among the cache's blobs, and names it by its hash.
async fn fetch_blob(
    remote: &Remote,
    file: &RemoteFile,
    blobs: &Path,
    progress: &impl Fn(Download),
) -> Outcome<PathBuf> {
    let partial = blobs.join(format!("{}.partial", file.version));
    fs::create_dir_all(blobs).map_err(unwritable)?;
    let mut copy =
        File::options().read(true).write(true).create(true).truncate(false).open(&partial).map_err(unwritable)?;
    copy.try_lock().map_err(|_| "another process is downloading it".to_owned())?;

    let (mut hash, mut buffer, mut held) = (Sha256::new(), vec![0; 1 << 20], 0);
    while let count @ 1.. = copy.read(&mut buffer).map_err(unwritable)? {
        hash.update(&buffer[..count]);
        held += count as u64;
    }
    let take = |at: u64, piece: &[u8]| {
        if at == 0 {
            hash.reset();
            copy.set_len(0).and_then(|()| copy.rewind())?;
        }
        hash.update(piece);
        progress(Download { file: &file.name, done: at + piece.len() as u64, total: file.size });
        copy.write_all(piece).map(|()| true)
    };
    if held < file.size {
        remote.read(file, held..file.size, take).await?;
    }
    let blob = blobs.join(hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect::<String>());
    copy.sync_all().and_then(|()| fs::rename(&partial, &blob)).map_err(unwritable)?;
    Ok(blob)
}

/// hf-hub caches whatever the server answers, an error page too, and would never fetch that file again.
fn check_size(path: &Path, file: &str, expected: u64) -> Outcome<()> {
    let found = fs::metadata(path).map_err(unwritable)?.len();
    if found == expected {
        return Ok(());
    }
    for stale in path.canonicalize().into_iter().chain([path.to_owned()]) {
        // Failing to tidy up must not hide the cause.
        let _ = fs::remove_file(stale);
    }
    Err(format!("the hub sent {found} bytes for {file}, which has {expected}; try again"))
}

/// Passes hf-hub's events for one file on to the caller.
struct Reporter<F> {
    file: String,
    total: u64,
    progress: Arc<F>,
}

impl<F: Fn(Download) + Send + Sync> ProgressHandler for Reporter<F> {
    fn on_progress(&self, event: &ProgressEvent) {
        let done = match event {
            // A cached file has one event only, which says that it is complete.
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().find(|file| file.status != FileStatus::Complete).map(|file| file.bytes_completed)
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, .. }) => Some(*bytes_completed),
            _ => None,
        };
        if let Some(done) = done {
            (self.progress)(Download { file: &self.file, done, total: self.total });
        }
    }
}
