//! A repository on the hub: the files of one model in it, and their bytes.

use std::collections::HashMap;
use std::error::Error;
use std::ops::Range;
use std::path::{Component, Path};
use std::{iter, panic, thread};

use futures::{StreamExt, TryStreamExt};
use hf_hub::repository::{HFRepository, RepoTreeEntry, RepoTypeModel};
use hf_hub::{HFClient, HFError};

use super::cache;
use super::choice::choose;
use super::id::HubId;

/// The error is a clause that says why.
pub(super) type Outcome<T> = Result<T, String>;

/// Runs asynchronous work to its end. It has a thread of its own, since the caller's may belong to another runtime.
pub(super) fn wait<T: Send>(work: impl AsyncFnOnce() -> Outcome<T> + Send) -> Outcome<T> {
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime.map_err(|cause| format!("the network cannot be used: {cause}"))?.block_on(work())
    };
    thread::scope(|scope| scope.spawn(run).join()).unwrap_or_else(|payload| panic::resume_unwind(payload))
}

#[derive(Clone)]
pub(super) struct RemoteFile {
    pub name: String,
    pub size: u64,
    /// Changes with its contents.
    pub version: String,
    /// Whether the cache names it by its SHA-256.
    pub is_large: bool,
}

/// One model of a repository.
pub(super) struct Remote {
    pub repository: HFRepository<RepoTypeModel>,
    /// The weights come last.
    pub files: Vec<RemoteFile>,
    /// What to open, from the folder that holds the files.
    pub entry: String,
}

impl Remote {
    pub async fn find(id: &HubId<'_>) -> Outcome<Self> {
        let client = HFClient::builder().cache_dir(cache::root()).retry_max_attempts(3).build().map_err(explain)?;
        let repository = client.model(id.owner, id.repo);
        let listing: Vec<_> =
            repository.list_tree().recursive(true).send().map_err(explain)?.try_collect().await.map_err(explain)?;
        let all: HashMap<String, RemoteFile> =
            listing.into_iter().filter_map(file).map(|file| (file.name.clone(), file)).collect();
        let mut names: Vec<&str> = all.keys().map(String::as_str).collect();
        names.sort_unstable();
        let choice = choose(&names, id.quant)?;
        choice.announce(id);
        let files = choice.files.iter().map(|&name| all[name].clone()).collect();
        Ok(Self { repository, files, entry: choice.entry().to_owned() })
    }

    /// Gives `take` each piece of a range of a file, and where in the file it lies, until `take` returns false. A server
    /// that knows no ranges starts from the beginning.
    pub async fn read(
        &self,
        file: &RemoteFile,
        range: Range<u64>,
        mut take: impl FnMut(u64, &[u8]) -> std::io::Result<bool>,
    ) -> Outcome<()> {
        let wanted = Some(range.clone()).filter(|range| *range != (0..file.size));
        let request = self.repository.download_file_stream().filename(&file.name).maybe_range(wanted);
        let (length, mut pieces) = request.send().await.map_err(explain)?;
        let Range { start: mut at, end } = if length == Some(file.size) { 0..file.size } else { range };
        while let Some(piece) = pieces.next().await {
            let piece =
                piece.map_err(|cause| format!("{} broke off at byte {at}: {cause}; try again to go on", file.name))?;
            if at + piece.len() as u64 > end {
                return Err(format!("the hub sent more of {} than it should have; try again", file.name));
            }
            if !take(at, &piece).map_err(|cause| explain(cause.into()))? {
                return Ok(());
            }
            at += piece.len() as u64;
        }
        if at < end { Err(format!("{} broke off at byte {at}; try again to go on", file.name)) } else { Ok(()) }
    }
}

/// Names and versions become paths, so one that could lead elsewhere is no file of ours.
fn file(entry: RepoTreeEntry) -> Option<RemoteFile> {
    let RepoTreeEntry::File { path, size, oid, lfs, .. } = entry else { return None };
    let is_plain = Path::new(&path).components().all(|part| matches!(part, Component::Normal(_)))
        && oid.chars().all(|c| c.is_ascii_alphanumeric());
    is_plain.then_some(RemoteFile { name: path, size, version: oid, is_large: lfs.is_some() })
}

pub(super) fn explain(error: HFError) -> String {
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
