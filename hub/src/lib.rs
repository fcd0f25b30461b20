//! Models by their Hugging Face id, `owner/repo[@revision][:quant]`. A URL of the hub, or the short name of a cached
//! model, may stand for an id.
//!
//! Downloads go to the cache that the Python tools use. `HF_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT`, `HF_TOKEN`,
//! `HF_HUB_DOWNLOAD_TIMEOUT` and `HF_HUB_OFFLINE` have their usual meanings.

mod cache;
mod choice;
mod client;
mod download;
mod environment;
mod headers;
mod id;
mod listing;
mod names;
mod outcome;
mod remote;

use std::path::{Path, PathBuf};

use tensorweld_runtime::{Error, Info, LoadOptions, ModelFile, Result};

pub use crate::cache::CachedModel;
use crate::cache::{Cached, Repository, State};
use crate::client::Client;
pub use crate::download::Download;
use crate::id::HubId;
use crate::outcome::Outcome;
use crate::remote::Remote;

/// The local path of a model that is given by path or by hub id, for [`ModelFile::open`].
///
/// A path that exists wins. An id is looked up in the cache, and only downloaded if it is not there, so a model that
/// has run once never needs the network again.
pub fn resolve(model: impl AsRef<Path>, progress: impl Fn(Download) + Send + Sync + 'static) -> Result<PathBuf> {
    locate(model.as_ref(), |remote| download::model(remote, &progress))
}

/// What [`ModelFile::info`] says of a model that is given by path or by hub id. Of an id that is not in the cache, only
/// the headers are downloaded.
pub fn info(model: impl AsRef<Path>, options: &LoadOptions) -> Result<Info> {
    let mut folder = None;
    let path = locate(model.as_ref(), |remote| {
        let made = tempfile::tempdir().map_err(|cause| format!("its headers cannot be stored: {cause}"))?;
        download::headers_only(remote, folder.insert(made).path())
    })?;
    ModelFile::open(path)?.info(options)
}

/// The id of each model in the cache that is complete, with its quantisation if it is GGUF, and its path.
pub fn cached() -> Vec<(String, PathBuf)> {
    list().into_iter().map(|model| (model.id, model.path)).collect()
}

/// The models in the cache that are complete, with their sizes.
pub fn list() -> Vec<CachedModel> {
    cache::list()
}

/// Removes a model from the cache, and returns the bytes that this freed. An id with neither a quantisation nor a
/// revision means the whole repository.
pub fn remove(id: &str) -> Result<u64> {
    let text = names::expand(id).map_err(Error::Hub)?;
    let not_cached = || Error::Hub(format!("{text} is not a model in the hub's cache"));
    let id = HubId::parse(&text).ok_or_else(not_cached)?;
    let freed = Repository::of(&id).remove(&id).map_err(|cause| Error::Hub(format!("cannot remove {id}: {cause}")))?;
    freed.ok_or_else(not_cached)
}

/// Downloads the newest version of a model, or whatever is missing of it, and returns its local path.
pub fn pull(id: &str, progress: impl Fn(Download) + Send + Sync + 'static) -> Result<PathBuf> {
    let not_an_id = || Error::Hub(format!("{id:?} is not a hub id like owner/repo[@revision][:quant]"));
    let text = names::expand(id).map_err(Error::Hub)?;
    let id = HubId::parse(&text).ok_or_else(not_an_id)?;
    if environment::is_offline()
        && let Some(cached) = Repository::of(&id).find(&id)
    {
        return Ok(cached.path);
    }
    let pull = || download::model(&Remote::find(Client::new()?, &id)?, &progress);
    pull().map_err(|reason| Error::Hub(format!("cannot pull {id}: {reason}")))
}

/// The path of a model, from the disk or the cache if it is there, and otherwise from `obtain`.
fn locate(path: &Path, obtain: impl FnOnce(&Remote) -> Outcome<PathBuf>) -> Result<PathBuf> {
    let text = path.to_str().filter(|_| !path.exists()).map(names::expand).transpose().map_err(Error::Hub)?;
    let Some(id) = text.as_deref().and_then(HubId::parse) else {
        return Ok(path.to_owned());
    };
    if let Some(cached) = Repository::of(&id).find(&id) {
        let path = complete(&id, cached, obtain);
        announce(&id, &path);
        return Ok(path);
    }
    // `models/lama` beside a folder `models` is far more likely a slip than an id.
    if path == Path::new(id.owner).join(id.repo) && Path::new(id.owner).is_dir() {
        return Err(Error::Hub(format!("{id}: no such file or folder; if this is a hub id, pull it first")));
    }
    let fetch = || {
        let remote = Remote::find(Client::new()?, &id)?;
        announce(&id, Path::new(remote.choice.entry()));
        obtain(&remote)
    };
    fetch().map_err(|reason| Error::Hub(format!("{id} is not a local file or folder, and {reason}")))
}

/// Logs which GGUF file is used, if the id left that open.
fn announce(id: &HubId, model: &Path) {
    let file = model.file_name().unwrap_or_default().to_string_lossy();
    if id.quant.is_none() && choice::is_gguf(&file) {
        tracing::info!("using {file}; for another quantisation, write {id}:QUANT");
    }
}

/// Fetches what another tool left out of a snapshot, from the same commit, so that its weights still serve. The model
/// can run without those files, so a failure is only a warning.
fn complete(id: &HubId, cached: Cached, obtain: impl FnOnce(&Remote) -> Outcome<PathBuf>) -> PathBuf {
    let lack = match cached.state {
        State::Lacks(file) => format!("lacks {file}"),
        State::Unknown if !environment::is_offline() => "may lack some files".to_owned(),
        State::Unknown | State::Complete => return cached.path,
    };
    let completed = Client::new().and_then(|client| obtain(&Remote::at(client.impatient(), id, cached.commit)?));
    completed.unwrap_or_else(|reason| {
        tracing::warn!("the cached copy of {id} {lack}: {reason}");
        cached.path
    })
}
