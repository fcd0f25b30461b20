//! Checkpoints made from the vocabularies in `tests/fixtures/text`, whose expected values come from Python.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tempfile::TempDir;
use tensorweld_formats::testing::Gguf;
use tensorweld_formats::{Checkpoint, read_json};
use tensorweld_text::Result;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/text").join(name)
}

pub fn json(name: &str) -> Value {
    read_json(&fixture(name)).unwrap()
}

/// The publishers' templates in the folder that `TENSORWELD_TEMPLATES` names, or else beside the repository.
#[allow(dead_code)]
pub fn published_templates() -> Vec<PathBuf> {
    let beside = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/templates");
    let folder = std::env::var_os("TENSORWELD_TEMPLATES").map_or_else(beside, PathBuf::from);
    let paths = folder.read_dir().expect("TENSORWELD_TEMPLATES names a folder").map(|entry| entry.unwrap().path());
    let paths = Vec::from_iter(paths.filter(|path| path.extension().is_some_and(|extension| extension == "jinja")));
    assert!(!paths.is_empty(), "{} has no templates", folder.display());
    paths
}

pub fn byte_level() -> Gguf {
    Gguf::load(fixture("byte-level.gguf"))
}

pub fn gemma() -> Gguf {
    Gguf::load(fixture("gemma4.gguf"))
}

/// Calls `open` on this GGUF file.
pub fn from_gguf<T>(file: Gguf, open: fn(&Checkpoint) -> Result<T>) -> Result<T> {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.gguf");
    file.write(&path);
    open(&Checkpoint::open(&path).unwrap())
}

/// Calls `open` on a safetensors folder that has these files. A JSON string stands for a plain text file.
pub fn from_folder<T>(files: &[(&str, Value)], open: fn(&Checkpoint) -> Result<T>) -> Result<T> {
    let folder = TempDir::new().unwrap();
    let header = br#"{"w":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}"#;
    let weights = [&(header.len() as u64).to_le_bytes()[..], header, &[0; 4]].concat();
    fs::write(folder.path().join("model.safetensors"), weights).unwrap();
    fs::write(folder.path().join("config.json"), r#"{"model_type": "llama"}"#).unwrap();
    for (name, contents) in files {
        fs::write(folder.path().join(name), contents.as_str().map_or_else(|| contents.to_string(), String::from))
            .unwrap();
    }
    open(&Checkpoint::open(folder.path()).unwrap())
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, cause: &str) {
    let message = result.err().expect("it should fail").to_string();
    assert!(message.contains(cause), "{message:?} does not mention {cause:?}");
}
