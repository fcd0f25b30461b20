//! The variables that Python's `huggingface_hub` reads, with the same defaults on every system.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

/// The folder of the cache.
pub(crate) fn cache() -> PathBuf {
    path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| home().join("hub"))
}

/// The hub's address, with no slash at its end.
pub(crate) fn endpoint() -> String {
    text("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').to_owned()
}

/// The access token, from a variable or from the file that `hf auth login` writes.
pub(crate) fn token() -> Option<String> {
    let stored = || {
        let file = path("HF_TOKEN_PATH").unwrap_or_else(|| home().join("token"));
        fs::read_to_string(file).ok().as_deref().and_then(trimmed)
    };
    let token = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")).or_else(stored);
    token.filter(|_| !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
}

/// How long a connection may be silent before it counts as stalled.
pub(crate) fn stall_timeout() -> Duration {
    let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u32>().ok());
    Duration::from_secs(seconds.filter(|&seconds| seconds > 0).unwrap_or(10).into())
}

/// Whether the network must not be used.
pub(crate) fn is_offline() -> bool {
    is_on("HF_HUB_OFFLINE")
}

fn home() -> PathBuf {
    let caches = || path("XDG_CACHE_HOME").unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache"));
    path("HF_HOME").unwrap_or_else(|| caches().join("huggingface"))
}

/// A path, in which `~` and `$NAME` are expanded: service units, Dockerfiles and `.env` files leave them as they are.
fn path(name: &str) -> Option<PathBuf> {
    let path = match env::var_os(name).filter(|value| !value.is_empty())?.into_string() {
        Ok(text) => PathBuf::from(&*shellexpand::env_with_context_no_errors(&text, |name| env::var(name).ok())),
        Err(other) => other.into(),
    };
    let in_home = path.strip_prefix("~").ok().and_then(|rest| Some(env::home_dir()?.join(rest)));
    Some(in_home.unwrap_or(path))
}

fn is_on(name: &str) -> bool {
    text(name).is_some_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()))
}

fn text(name: &str) -> Option<String> {
    trimmed(&env::var(name).ok()?)
}

fn trimmed(text: &str) -> Option<String> {
    Some(text.trim_start_matches('\u{feff}').trim().to_owned()).filter(|text| !text.is_empty())
}
