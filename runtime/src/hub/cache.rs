//! Finds models in the Hugging Face cache, without a network client.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use walkdir::WalkDir;

use super::choice::choose;
use super::id::HubId;

/// The folder of the cache.
pub(super) fn root() -> PathBuf {
    // Where `HOME` is unset, as on Windows, hf-hub would settle for `/tmp`.
    let settings = ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME", "HOME"];
    match env::home_dir() {
        Some(home) if settings.iter().all(|name| env::var_os(name).is_none()) => home.join(".cache/huggingface/hub"),
        _ => hf_hub::resolve_cache_dir(),
    }
}

pub(super) fn repository(id: &HubId) -> PathBuf {
    root().join(format!("models--{}--{}", id.owner, id.repo))
}

/// Whether some snapshot has a file of this name and size, which is then very likely the current one.
pub(super) fn has_blob(id: &HubId, file: &str, size: u64) -> bool {
    let mut snapshots = fs::read_dir(repository(id).join("snapshots")).into_iter().flatten().flatten();
    snapshots.any(|snapshot| fs::metadata(snapshot.path().join(file)).is_ok_and(|found| found.len() == size))
}

/// The path of a completely downloaded model. Quantisations that were pulled at different times lie in different
/// snapshots, so after the current snapshot the others are tried, newest first.
pub(super) fn find(id: &HubId) -> Option<PathBuf> {
    let repository = repository(id);
    let current = fs::read_to_string(repository.join("refs/main")).unwrap_or_default();
    let mut snapshots: Vec<_> = fs::read_dir(repository.join("snapshots")).ok()?.flatten().collect();
    snapshots.sort_by_cached_key(|snapshot| {
        Reverse((snapshot.file_name() == current.trim(), snapshot.metadata().and_then(|about| about.modified()).ok()))
    });
    snapshots.iter().find_map(|snapshot| in_snapshot(&snapshot.path(), id))
}

/// A GGUF file's whole name picks it, so that stands for its quantisation.
pub(super) fn list() -> Vec<(String, PathBuf)> {
    let folders = |path: PathBuf| fs::read_dir(path).into_iter().flatten().flatten();
    let mut found = BTreeMap::new();
    for repository in folders(root()) {
        let name = repository.file_name().to_string_lossy().into_owned();
        let Some(id) = name.strip_prefix("models--").map(|id| id.replacen("--", "/", 1)) else { continue };
        for snapshot in folders(repository.path().join("snapshots")).map(|snapshot| snapshot.path()) {
            let names = file_names(&snapshot);
            let names = Vec::from_iter(names.iter().map(String::as_str));
            let files =
                names.iter().filter(|name| name.to_lowercase().ends_with(".gguf")).map(|name| name.rsplit('/').next());
            for quant in files.chain([None]) {
                let Ok(choice) = choose(&names, quant) else { continue };
                let id = quant.map_or_else(|| id.clone(), |quant| format!("{id}:{quant}"));
                found.entry(snapshot.join(choice.entry())).or_insert(id);
            }
        }
    }
    let by_id: BTreeMap<String, PathBuf> = found.into_iter().map(|(path, id)| (id, path)).collect();
    by_id.into_iter().collect()
}

fn file_names(snapshot: &Path) -> Vec<String> {
    let entries = WalkDir::new(snapshot).into_iter().flatten().filter(|entry| entry.path().is_file());
    let names =
        entries.filter_map(|entry| Some(entry.path().strip_prefix(snapshot).ok()?.to_str()?.replace('\\', "/")));
    names.collect()
}

fn in_snapshot(snapshot: &Path, id: &HubId) -> Option<PathBuf> {
    let names = file_names(snapshot);
    let choice = choose(&names.iter().map(String::as_str).collect::<Vec<_>>(), id.quant).ok()?;
    choice.announce(id);
    Some(snapshot.join(choice.entry()))
}
