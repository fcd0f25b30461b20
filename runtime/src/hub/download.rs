//! Lists a repository and downloads a model's files into the cache.

use std::collections::HashMap;
use std::error::Error;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::{fs, iter};

use hf_hub::progress::{DownloadEvent, FileStatus, ProgressEvent, ProgressHandler};
use hf_hub::repository::RepoTreeEntry;
use hf_hub::{HFClient, HFError};

use super::cache;
use super::choice::choose;
use super::id::HubId;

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

/// Returns the path to open. The error is a clause that says why there is none.
pub(super) fn model(id: &HubId, progress: impl Fn(Download) + Send + Sync + 'static) -> Result<PathBuf, String> {
    let client = HFClient::builder().cache_dir(cache::root()).retry_max_attempts(3).build_sync().map_err(explain)?;
    let repository = client.model(id.owner, id.repo);
    let listing = repository.list_tree().recursive(true).send().map_err(explain)?;
    let sizes: HashMap<&str, u64> = listing.iter().filter_map(file_and_size).collect();
    let mut names: Vec<&str> = sizes.keys().copied().collect();
    names.sort_unstable();
    let choice = choose(&names, id.quant)?;
    choice.announce(id);

    let progress = Arc::new(progress);
    let mut snapshot = PathBuf::new();
    for &file in &choice.files {
        let reporter = Reporter { file: file.to_owned(), total: sizes[file], progress: progress.clone() };
        let path = repository.download_file().filename(file).progress(reporter).send().map_err(explain)?;
        check_size(&path, file, sizes[file])?;
        snapshot = path.ancestors().nth(Path::new(file).components().count()).unwrap_or(&path).to_owned();
    }
    Ok(choice.path_in(&snapshot))
}

/// Names become paths in the cache, so one that could lead out of it is no file of ours.
fn file_and_size(entry: &RepoTreeEntry) -> Option<(&str, u64)> {
    let RepoTreeEntry::File { path, size, .. } = entry else { return None };
    Path::new(path).components().all(|part| matches!(part, Component::Normal(_))).then_some((path, *size))
}

/// hf-hub caches whatever the server answers, an error page too, and would never fetch that file again.
fn check_size(path: &Path, file: &str, expected: u64) -> Result<(), String> {
    let found = fs::metadata(path).map_err(|cause| explain(cause.into()))?.len();
    if found == expected {
        return Ok(());
    }
    for stale in path.canonicalize().into_iter().chain([path.to_owned()]) {
        // Failing to tidy up must not hide the cause.
        let _ = fs::remove_file(stale);
    }
    Err(format!("the hub sent {found} bytes for {file}, which has {expected}; try again"))
}

fn explain(error: HFError) -> String {
    // The hub answers alike for a repository that does not exist and for one that is hidden from us.
    const ABSENT: &str = "the hub has no such model; if it is private or gated, set HF_TOKEN";
    const REFUSED: &str = "the hub refused access to it; if it is gated, accept its terms there and set HF_TOKEN";
    match &error {
        HFError::EntryNotFound { .. } => ABSENT.into(),
        HFError::AuthRequired { .. } | HFError::Forbidden { .. } => REFUSED.into(),
        // Listing a repository reports bare statuses.
        HFError::Http { context } if matches!(context.status.as_u16(), 401 | 404) => ABSENT.into(),
        HFError::Http { context } if context.status == 403 => REFUSED.into(),
        HFError::Request { url, .. } => {
            let root_cause = iter::successors(Some(&error as &dyn Error), |&error| error.source()).last();
            format!("the request for {} failed: {}", url.as_deref().unwrap_or("it"), root_cause.unwrap_or(&error))
        }
        HFError::Io(cause) => format!("the cache in {} cannot be written: {cause}", cache::root().display()),
        HFError::Url(cause) => format!("HF_ENDPOINT is not a URL: {cause}"),
        HFError::CacheLockTimeout { .. } => "another process is downloading it".into(),
        _ => format!("the download failed: {error}"),
    }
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
