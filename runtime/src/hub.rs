//! Models by their Hugging Face id, `owner/repo[:quant]`.
//!
//! Downloads go to the cache that the Python tools use. `HF_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT`, `HF_TOKEN` and
//! `HF_HUB_OFFLINE` have their usual meanings.

mod cache;
mod choice;
mod download;
mod headers;
mod id;
mod remote;

use std::env;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

pub use self::download::Download;
use self::id::HubId;
use self::remote::Outcome;
use crate::{Error, Info, LoadOptions, ModelFile, Result};

/// The local path of a model that is given by path or by hub id, for [`ModelFile::open`].
///
/// A path that exists wins. An id is looked up in the cache, and only downloaded if it is not there, so a model that
/// has run once never needs the network again.
pub fn resolve(model: impl AsRef<Path>, progress: impl Fn(Download) + Send + Sync + 'static) -> Result<PathBuf> {
    locate(model.as_ref(), async |id| download::model(id, progress).await)
}

/// What [`ModelFile::info`] says of a model that is given by path or by hub id. Of an id that is not in the cache, only
/// the headers are downloaded.
pub fn info(model: impl AsRef<Path>, options: &LoadOptions) -> Result<Info> {
    let folder = OnceLock::new();
    let path = locate(model.as_ref(), async |id| {
        let made = tempfile::tempdir().map_err(|cause| format!("its headers cannot be stored: {cause}"))?;
        headers::copy(id, folder.get_or_init(|| made).path()).await
    })?;
    ModelFile::open(path)?.info(options)
}

/// The id of each model in the cache that is complete, with its quantisation if it is GGUF, and its path.
pub fn cached() -> Vec<(String, PathBuf)> {
    cache::list()
}

fn locate(path: &Path, obtain: impl AsyncFnOnce(&HubId) -> Outcome<PathBuf> + Send) -> Result<PathBuf> {
    let Some(id) = path.to_str().filter(|_| !path.exists()).and_then(HubId::parse) else {
        return Ok(path.to_owned());
    };
    if let Some(cached) = cache::find(&id) {
        return Ok(cached);
    }
    // `models/lama` beside a folder `models` is far more likely a slip than an id.
    if id.quant.is_none() && Path::new(id.owner).is_dir() {
        return Err(Error::Hub(format!("{id}: no such file or folder; if this is a hub id, pull it first")));
    }
    online(async || obtain(&id).await)
        .map_err(|reason| Error::Hub(format!("{id} is not a local file or folder, and {reason}")))
}

/// Downloads the newest version of a model, or whatever is missing of it, and returns its local path.
pub fn pull(id: &str, progress: impl Fn(Download) + Send + Sync + 'static) -> Result<PathBuf> {
    let id = HubId::parse(id).ok_or_else(|| Error::Hub(format!("{id:?} is not a hub id like owner/repo[:quant]")))?;
    if is_offline()
        && let Some(cached) = cache::find(&id)
    {
        return Ok(cached);
    }
    online(async || download::model(&id, progress).await)
        .map_err(|reason| Error::Hub(format!("cannot pull {id}: {reason}")))
}

fn online(work: impl AsyncFnOnce() -> Outcome<PathBuf> + Send) -> Outcome<PathBuf> {
    if is_offline() {
        return Err("it is not in the cache while HF_HUB_OFFLINE is set".into());
    }
    remote::wait(work)
}

fn is_offline() -> bool {
    env::var("HF_HUB_OFFLINE").is_ok_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()))
}
