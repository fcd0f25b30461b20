//! The files of one commit, as the hub lists them and as the cache remembers them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The version of Python's `trees/COMMIT.json` that is read and written.
const FORMAT_VERSION: u32 = 1;

/// Every file of a commit, by its path in the repository. Its JSON is that of Python's `trees/COMMIT.json`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Listing {
    format_version: u32,
    pub files: BTreeMap<String, Entry>,
}

/// One file of a commit.
#[derive(Serialize, Deserialize)]
pub(crate) struct Entry {
    pub size: u64,
    /// Git's hash of the file.
    blob_id: String,
    /// The SHA-256 of the contents, if the file is stored outside Git.
    #[serde(skip_serializing_if = "Option::is_none")]
    lfs_sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    lfs_size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    xet_hash: Option<String>,
}

/// A file or folder in an answer of the hub's `tree` route.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct TreeItem {
    r#type: String,
    path: String,
    #[serde(default)]
    size: u64,
    #[serde(default)]
    oid: String,
    lfs: Option<Lfs>,
    xet_hash: Option<String>,
}

#[derive(Deserialize)]
struct Lfs {
    oid: String,
}

impl Listing {
    /// Names and hashes become paths, so a file whose own could lead elsewhere on any system is left out.
    pub fn new(items: Vec<TreeItem>) -> Self {
        let is_plain = |part: &str| !["", ".", ".."].contains(&part) && !part.contains(['\\', ':', '\0']);
        let file = |TreeItem { r#type, path, size, oid, lfs, xet_hash }| {
            let lfs_size = lfs.as_ref().map(|_| size);
            let entry = Entry { size, blob_id: oid, lfs_sha256: lfs.map(|lfs| lfs.oid), lfs_size, xet_hash };
            (r#type == "file" && path.split('/').all(is_plain) && is_hash(entry.blob())).then_some((path, entry))
        };
        Self { format_version: FORMAT_VERSION, files: items.into_iter().filter_map(file).collect() }
    }

    /// Reads a stored listing. It gives `None` if the JSON is damaged, or of another version.
    pub fn parse(json: &[u8]) -> Option<Self> {
        serde_json::from_slice(json).ok().filter(|listing: &Self| listing.format_version == FORMAT_VERSION)
    }

    /// The paths of all files, in alphabetical order.
    pub fn names(&self) -> Vec<&str> {
        self.files.keys().map(String::as_str).collect()
    }
}

impl Entry {
    /// The SHA-256 of its contents, if the hub gives one. It masks those of gated repositories.
    pub fn sha256(&self) -> Option<&str> {
        self.lfs_sha256.as_deref().filter(|hash| is_hash(hash))
    }

    /// Its name among the cache's blobs.
    pub fn blob(&self) -> &str {
        self.sha256().unwrap_or(&self.blob_id)
    }
}

fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric())
}
