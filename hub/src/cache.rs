//! The cache that Python's tools use too. A repository has `blobs/HASH`, `snapshots/COMMIT/NAME` that link to them,
//! `refs/REVISION` that name commits, and `trees/COMMIT.json` that list all the files of a commit.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use tensorweld_formats::is_projector;
use walkdir::WalkDir;

use crate::choice::{SETTINGS, VOCABULARIES, choose, is_gguf, is_one_bit, projector};
use crate::id::{HubId, MAIN, is_commit};
use crate::listing::{Entry, Listing};
use crate::{environment, headers};

/// One repository's part of the cache, which need not exist yet.
pub(crate) struct Repository {
    folder: PathBuf,
    locks: PathBuf,
}

/// A model whose weights, settings and tokenizer are in the cache.
pub(crate) struct Cached {
    /// The file or folder to open.
    pub path: PathBuf,
    pub commit: String,
    /// The names of its files in the snapshot.
    pub files: Vec<String>,
    pub state: State,
}

/// Whether a snapshot has the other files that would be read, such as a chat template or a projector.
pub(crate) enum State {
    Complete,
    Lacks(String),
    /// It was made by a tool that keeps no listing.
    Unknown,
}

impl Repository {
    pub fn of(id: &HubId) -> Self {
        let root = environment::cache();
        let name = format!("models--{}--{}", id.owner, id.repo);
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn blob(&self, entry: &Entry) -> PathBuf {
        self.folder.join("blobs").join(entry.blob())
    }

    fn listing_path(&self, commit: &str) -> PathBuf {
        self.folder.join("trees").join(format!("{commit}.json"))
    }

    /// A whole copy of a commit's file: the one in its snapshot, or else the blob.
    pub fn copy_of(&self, commit: &str, name: &str, entry: &Entry) -> Option<PathBuf> {
        [self.snapshot(commit).join(name), self.blob(entry)].into_iter().find(|path| has_size(path, entry.size))
    }

    /// The model that an id names, if it can be run from the cache.
    pub fn find(&self, id: &HubId) -> Option<Cached> {
        self.commits(id.reference()).into_iter().find_map(|commit| self.in_snapshot(id, commit))
    }

    /// The commits that may stand for a revision, best first. Quantisations that were pulled at different times lie in
    /// different snapshots, so the main branch also has those that no revision names, newest first.
    fn commits(&self, revision: &str) -> Vec<String> {
        if is_commit(revision) {
            return vec![revision.to_lowercase()];
        }
        let references = self.references();
        let Some(current) = references.get(revision) else { return Vec::new() };
        let mut earlier = if revision == MAIN { names_in(&self.folder.join("snapshots")) } else { Vec::new() };
        earlier.retain(|commit| references.values().all(|named| named != commit));
        earlier.sort_by_cached_key(|commit| {
            Reverse(self.snapshot(commit).metadata().and_then(|about| about.modified()).ok())
        });
        [vec![current.clone()], earlier].concat()
    }

    /// The commit of each revision.
    fn references(&self) -> BTreeMap<String, String> {
        let folder = self.folder.join("refs");
        let read = |name: String| {
            let commit = fs::read_to_string(folder.join(&name)).ok()?.trim().to_owned();
            is_commit(&commit).then_some((name, commit))
        };
        files_under(&folder).into_iter().filter_map(read).collect()
    }

    fn in_snapshot(&self, id: &HubId, commit: String) -> Option<Cached> {
        let snapshot = self.snapshot(&commit);
        let listing = self.listing(&commit);
        let listed = |name: &str| listing.as_ref().and_then(|listing| listing.files.get(name));
        let mut held = files_under(&snapshot);
        held.retain(|name| listed(name).is_none_or(|entry| has_size(&snapshot.join(name), entry.size)));
        let held = Vec::from_iter(held.iter().map(String::as_str));

        let beginning = |name: &str| headers::of_file(&snapshot.join(name), name);
        let choice = choose(&held, id, beginning).ok()?;
        let entry = choice.entry();
        // What was pulled by its own name must not become the default, unless the repository's files make it that.
        let is_default = || match &listing {
            Some(listing) => choose(&listing.names(), id, beginning).is_ok_and(|of_all| of_all.entry() == entry),
            None => !is_one_bit(entry),
        };
        if choice.is_last_resort && !is_default() {
            return None;
        }
        // Without a listing, only the marks that Python leaves for absent files say that a file is not missing.
        let is_missing = |name: &str| {
            let may_exist = match listing {
                Some(_) => listed(name).is_some(),
                None => !self.folder.join(".no_exist").join(&commit).join(name).exists(),
            };
            may_exist && !held.contains(&name)
        };
        let holds_vocabulary = VOCABULARIES.iter().any(|name| held.contains(name));
        let missing = match &listing {
            _ if !is_gguf(entry) && !holds_vocabulary && VOCABULARIES.into_iter().any(is_missing) => return None,
            _ if !is_gguf(entry) => SETTINGS.into_iter().find(|name| is_missing(name)),
            Some(listing) => projector(&listing.names()).filter(|_| projector(&held).is_none()),
            None => None,
        };
        let state = match missing {
            Some(name) if listing.is_some() => State::Lacks(name.to_owned()),
            Some(_) => State::Unknown,
            None => State::Complete,
        };
        Some(Cached { path: snapshot.join(entry), commit, files: choice.files.clone(), state })
    }

    fn listing(&self, commit: &str) -> Option<Listing> {
        Listing::parse(&fs::read(self.listing_path(commit)).ok()?)
    }

    /// Removes the model that an id names or, if it has neither a quantisation nor a revision, the whole repository.
    /// Returns the bytes that this freed, or `None` if there was nothing to remove.
    pub fn remove(&self, id: &HubId) -> io::Result<Option<u64>> {
        let before = self.stored_bytes();
        if id.quant.is_none() && id.revision.is_none() {
            return self.folder.exists().then(|| fs::remove_dir_all(&self.folder).map(|()| before)).transpose();
        }
        let Some(first) = self.find(id) else { return Ok(None) };
        // Earlier snapshots may have the same model, and would then stand in for it.
        while let Some(cached) = self.find(id).filter(|cached| cached.files.last() == first.files.last()) {
            let snapshot = self.snapshot(&cached.commit);
            let is_other_model = |name: &String| is_gguf(name) && !is_projector(name) && !cached.files.contains(name);
            let keeps_projector = files_under(&snapshot).iter().any(is_other_model);
            for name in cached.files.iter().filter(|name| !(keeps_projector && is_projector(name))) {
                self.unlink(&cached.commit, name)?;
            }
        }
        Ok(Some(before.saturating_sub(self.stored_bytes())))
    }

    /// Takes a file out of a snapshot, and removes its blob unless another symbolic link leads there.
    fn unlink(&self, commit: &str, name: &str) -> io::Result<()> {
        let path = self.snapshot(commit).join(name);
        let listed = || Some(self.listing(commit)?.files.get(name)?.blob().into());
        let linked = fs::read_link(&path).ok().and_then(|target| Some(target.file_name()?.to_owned()));
        fs::remove_file(&path)?;
        let Some(blob) = linked.or_else(listed) else { return Ok(()) };
        let snapshots = self.folder.join("snapshots");
        let leads_there =
            |name: &String| fs::read_link(snapshots.join(name)).is_ok_and(|target| target.ends_with(&blob));
        let blob_path = self.folder.join("blobs").join(&blob);
        if blob_path.is_file() && !files_under(&snapshots).iter().any(leads_there) {
            fs::remove_file(blob_path)?;
        }
        Ok(())
    }

    /// The bytes of the blobs or, where there are none since the file system has no links, of the snapshots.
    fn stored_bytes(&self) -> u64 {
        let size = |folder: PathBuf| total_size(&folder, &files_under(&folder));
        Some(size(self.folder.join("blobs")))
            .filter(|&bytes| bytes > 0)
            .unwrap_or_else(|| size(self.folder.join("snapshots")))
    }

    /// Remembers a commit's files, by which a snapshot can later be told complete.
    pub fn store_listing(&self, commit: &str, listing: &Listing) -> io::Result<()> {
        replace(&self.listing_path(commit), &serde_json::to_vec(listing)?)
    }

    /// Makes a revision name a commit. Outside the main branch the commit also gets a reference of its own, so that it
    /// is never taken for an earlier state of that branch.
    pub fn point(&self, revision: &str, commit: &str) -> io::Result<()> {
        let mut names = [revision].into_iter().chain((revision != MAIN).then_some(commit));
        names.try_for_each(|name| replace(&self.folder.join("refs").join(name), commit.as_bytes()))
    }

    /// Waits for other processes that are downloading a file, and keeps them out until the result is dropped.
    pub fn lock(&self, name: &str, entry: &Entry) -> io::Result<File> {
        fs::create_dir_all(&self.locks)?;
        let path = self.locks.join(format!("{}.lock", entry.blob()));
        let file = File::options().write(true).create(true).truncate(false).open(path)?;
        // Any other error means a file system without locks. There, the hash still catches a clash.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            tracing::info!("waiting for another process, which is downloading {name}");
            file.lock()?;
        }
        Ok(file)
    }

    /// Puts a blob into a snapshot, under its name in the repository.
    pub fn link(&self, commit: &str, name: &str, entry: &Entry) -> io::Result<()> {
        #[cfg(unix)]
        use std::os::unix::fs::symlink;
        #[cfg(windows)]
        use std::os::windows::fs::symlink_file as symlink;

        let up = std::iter::repeat_n("..", name.split('/').count() + 1);
        let relative = PathBuf::from_iter(up.chain(["blobs", entry.blob()]));
        place(&self.blob(entry), &self.snapshot(commit).join(name), |target| symlink(&relative, target))
    }
}

/// Makes `target` the file `blob` without copying it. Windows gives symbolic links only to some users, and some file
/// systems have no links of either kind.
fn place(blob: &Path, target: &Path, symlink: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    fs::create_dir_all(target.parent().unwrap_or(target))?;
    if target.symlink_metadata().is_ok() {
        fs::remove_file(target)?;
    }
    symlink(target).or_else(|_| fs::hard_link(blob, target)).or_else(|_| fs::rename(blob, target))
}

/// Writes a file so that no reader sees a part of it. One that has these contents already is left alone.
fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    if fs::read(path).is_ok_and(|held| held == contents) {
        return Ok(());
    }
    let folder = path.parent().unwrap_or(path);
    let scratch = folder.join(format!(".{:x}.tmp", fastrand::u64(..)));
    fs::create_dir_all(folder)?;
    fs::write(&scratch, contents).and_then(|()| fs::rename(&scratch, path))
}

/// A model in the cache.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CachedModel {
    /// Its id, with its quantisation if it is GGUF.
    pub id: String,
    /// The file or folder to open.
    pub path: PathBuf,
    /// The size of its files, with any projector.
    pub bytes: u64,
}

/// The complete models, in the order of their ids. A GGUF file's whole name picks it, so that stands for its quantisation.
pub(crate) fn list() -> Vec<CachedModel> {
    let mut found = BTreeMap::new();
    for folder in names_in(&environment::cache()) {
        let Some((owner, repo)) = folder.strip_prefix("models--").and_then(|id| id.split_once("--")) else { continue };
        let bare = HubId { owner, repo, revision: None, quant: None };
        let repository = Repository::of(&bare);
        let references = repository.references();
        let commits = names_in(&repository.folder.join("snapshots"));
        let named = references.keys().filter(|revision| !is_commit(revision));
        for revision in [MAIN].into_iter().chain(named.chain(&commits).map(String::as_str)) {
            let snapshots = repository.commits(revision).into_iter().map(|commit| repository.snapshot(&commit));
            let files = Vec::from_iter(snapshots.flat_map(|snapshot| files_under(&snapshot)));
            let ggufs = files.iter().filter(|name| is_gguf(name) && !is_projector(name));
            for quant in ggufs.map(|name| name.rsplit('/').next()).chain([None]) {
                let id = HubId { revision: Some(revision).filter(|&revision| revision != MAIN), quant, ..bare };
                if let Some(cached) = repository.find(&id) {
                    let bytes = total_size(&repository.snapshot(&cached.commit), &cached.files);
                    found.entry(cached.path.clone()).or_insert_with(|| CachedModel {
                        id: id.to_string(),
                        path: cached.path,
                        bytes,
                    });
                }
            }
        }
    }
    BTreeMap::from_iter(found.into_values().map(|model| (model.id.clone(), model))).into_values().collect()
}

fn total_size(folder: &Path, names: &[String]) -> u64 {
    names.iter().filter_map(|name| folder.join(name).metadata().ok()).map(|about| about.len()).sum()
}

fn has_size(path: &Path, size: u64) -> bool {
    path.metadata().is_ok_and(|about| about.is_file() && about.len() == size)
}

fn names_in(folder: &Path) -> Vec<String> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok())
        .collect()
}

/// The files at any depth, with `/` between folders, in alphabetical order. A link that leads nowhere is no file.
fn files_under(folder: &Path) -> Vec<String> {
    let files = WalkDir::new(folder).sort_by_file_name().into_iter().flatten().filter(|entry| entry.path().is_file());
    files.filter_map(|file| Some(file.path().strip_prefix(folder).ok()?.to_str()?.replace('\\', "/"))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_symbolic_links_a_snapshot_shares_the_bytes_of_its_blob() {
        let folder = tempfile::tempdir().unwrap();
        let blob = folder.path().join("blob");
        let target = folder.path().join("snapshot/m.gguf");
        fs::write(&blob, "before").unwrap();
        place(&blob, &target, |_| Err(io::ErrorKind::PermissionDenied.into())).unwrap();
        fs::write(&blob, "after").unwrap();
        assert_eq!(fs::read_to_string(target).unwrap(), "after");
    }
}
