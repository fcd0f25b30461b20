//! Good and bad model files, through the public API. One binary, since each takes seconds to link.

mod blocks;
mod folders;
mod gguf;
mod hadamard;
mod metadata;
mod mutations;
mod q2_0;
mod quantised;
mod split;
mod unpack;

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use tensorweld_formats::{Checkpoint, Result};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures").join(name)
}

/// A temporary folder that holds these files.
fn folder(files: &[(&str, &[u8])]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, contents) in files {
        fs::write(folder.path().join(name), contents).unwrap();
    }
    folder
}

/// Opens these bytes as `model.gguf`.
fn open(bytes: &[u8]) -> Result<Checkpoint> {
    Checkpoint::open(&folder(&[("model.gguf", bytes)]).path().join("model.gguf"))
}

/// Asserts a failure whose message is one line and contains `expected`.
#[track_caller]
fn assert_refused<T>(result: Result<T>, expected: &str) {
    let Err(error) = result else { panic!("accepted, but should have failed with: {expected}") };
    let message = error.to_string();
    assert!(message.contains(expected), "expected: {expected}\n   found: {message}");
    assert!(!message.contains('\n'), "more than one line: {message}");
}

/// Declares a test for each row, which says that a GGUF file is refused with a given message.
macro_rules! refusals {
    ($($name:ident: $file:expr => $message:expr;)+) => {$(
        #[test]
        fn $name() {
            crate::assert_refused(crate::open(&$file.to_bytes()), $message);
        }
    )+};
}

use refusals;
