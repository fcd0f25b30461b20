//! Models by their Hugging Face id, `owner/repo[:quant]`.
//!
//! Downloads go to the cache that the Python tools use. `HF_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT`, `HF_TOKEN` and
//! `HF_HUB_OFFLINE` have their usual meanings.

mod cache;
mod choice;
mod download;
mod id;

use std::env;
use std::path::{Path, PathBuf};

pub use self::download::Download;
use self::id::HubId;
use crate::{Error, Result};

/// The local path of a model that is given by path or by hub id, for [`ModelFile::open`](crate::ModelFile::open).
///
/// A path that exists wins. An id is looked up in the cache, and only downloaded if it is not there, so a model that
/// has run once never needs the network again.
pub fn resolve(model: impl AsRef<Path>, progress: impl Fn(Download) + Send + Sync + 'static) -> Result<PathBuf> {
    let path = model.as_ref();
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
    fetch(&id, progress).map_err(|reason| Error::Hub(format!("{id} is not a local file or folder, and {reason}")))
}

/// Downloads the newest version of a model, or whatever is missing of it, and returns its local path.
pub fn pull(id: &str, progress: impl Fn(Download) + Send + Sync + 'static) -> Result<PathBuf> {
    let id = HubId::parse(id).ok_or_else(|| Error::Hub(format!("{id:?} is not a hub id like owner/repo[:quant]")))?;
    if is_offline()
        && let Some(cached) = cache::find(&id)
    {
        return Ok(cached);
    }
    fetch(&id, progress).map_err(|reason| Error::Hub(format!("cannot pull {id}: {reason}")))
}

/// The error is a clause that says why.
fn fetch(id: &HubId, progress: impl Fn(Download) + Send + Sync + 'static) -> std::result::Result<PathBuf, String> {
    if is_offline() {
        return Err("it is not in the cache while HF_HUB_OFFLINE is set".into());
    }
    download::model(id, progress)
}

fn is_offline() -> bool {
    env::var("HF_HUB_OFFLINE").is_ok_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()))
}
