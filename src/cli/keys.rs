//! The flags that give API keys, to a server or to its clients.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::streams;

#[derive(clap::Args)]
pub struct KeyArgs {
    /// An API key. Other users can see a command line, so prefer the variable or a file
    #[arg(long, value_name = "KEY", env = "TENSORWELD_API_KEY", hide_env_values = true, allow_hyphen_values = true)]
    pub api_key: Vec<String>,
    /// A file that only its owner can read, with a key on each line; lines that begin with # are comments
    #[arg(long, value_name = "FILE")]
    pub api_key_file: Option<PathBuf>,
}

impl KeyArgs {
    /// The keys from the file, and then those from the command line or the environment.
    pub fn read(&self) -> Result<Vec<String>> {
        let stored = self.api_key_file.as_deref().map(read_file).transpose()?;
        Ok(stored.into_iter().flatten().chain(self.api_key.clone()).collect())
    }
}

/// Reads a key file. On Unix it is refused unless only its owner has access.
pub fn read_file(path: &Path) -> Result<Vec<String>> {
    let text = streams::read_text(path)?;
    #[cfg(unix)]
    ensure!(
        std::os::unix::fs::MetadataExt::mode(&path.metadata()?) & 0o077 == 0,
        "others can use the key file {0}; make it private with `chmod 600 {0}`",
        path.display()
    );
    let lines = text.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    let keys: Vec<String> = lines.map(String::from).collect();
    ensure!(!keys.is_empty(), "the key file {} holds no key", path.display());
    Ok(keys)
}
