//! The on-disk cache of compiled kernels and of self-check outcomes. It only saves time, so no failure here is an
//! error.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

/// One file of the cache. It holds the BLAKE3 hash of its contents, and then the contents.
pub struct CacheEntry {
    /// `None` if this system has no cache folder.
    path: Option<PathBuf>,
}

impl CacheEntry {
    /// The entry in `subfolder` whose contents are determined by the strings of `key`.
    pub fn new(subfolder: &str, key: &[&str]) -> Self {
        let chosen = env::var_os("TENSORWELD_CACHE_DIR").filter(|folder| !folder.is_empty()).map(PathBuf::from);
        let folder = chosen.or_else(|| Some(dirs::cache_dir()?.join("tensorweld")));
        Self { path: folder.map(|folder| folder.join("kernels-v1").join(subfolder).join(file_name(key))) }
    }

    /// Reads the entry's contents, unless they are missing or damaged.
    pub fn load(&self) -> Option<Vec<u8>> {
        let file = fs::read(self.path.as_ref()?).ok()?;
        let (checksum, contents) = file.split_first_chunk::<{ blake3::OUT_LEN }>()?;
        (blake3::hash(contents) == *checksum).then(|| contents.to_vec())
    }

    /// Replaces the entry's contents atomically: other processes see either the old contents or the new.
    pub fn store(&self, contents: &[u8]) {
        let Some(path) = &self.path else { return };
        if let Err(cause) = write_atomically(path, contents) {
            tracing::debug!("cannot cache kernels in {}: {cause}", path.display());
        }
    }
}

/// A hash of the key's parts, each with its length.
fn file_name(key: &[&str]) -> String {
    let mut hasher = blake3::Hasher::new();
    for part in key {
        hasher.update(&(part.len() as u64).to_le_bytes()).update(part.as_bytes());
    }
    hasher.finalize().to_hex()[..32].to_owned()
}

fn write_atomically(path: &Path, contents: &[u8]) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::NotFound)?;
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(blake3::hash(contents).as_bytes())?;
    file.write_all(contents)?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_entry_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/entry");
        let entry = CacheEntry { path: Some(path.clone()) };
        assert_eq!(entry.load(), None);
        entry.store(b"machine code");
        assert_eq!(entry.load().unwrap(), b"machine code");

        let whole = fs::read(&path).unwrap();
        for length in [0, 20, whole.len() - 1] {
            fs::write(&path, &whole[..length]).unwrap();
            assert_eq!(entry.load(), None);
        }
    }

    #[test]
    fn a_folder_that_cannot_be_made_caches_nothing() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let entry = CacheEntry { path: Some(file.path().join("folder/entry")) };
        entry.store(b"machine code");
        assert_eq!(entry.load(), None);
    }

    #[test]
    fn the_parts_of_a_key_do_not_run_together() {
        assert_ne!(file_name(&["ab", "c"]), file_name(&["a", "bc"]));
    }
}
