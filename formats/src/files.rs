//! Opening files, reading small text ones, and recognising failed downloads.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::error::invalid;
use crate::{Error, Result};

/// The largest text file that is read. The largest published `tokenizer.json` files take about 35 MB.
const MAX_TEXT_BYTES: u64 = 128 << 20;

/// Reads a UTF-8 file of at most 128 MiB, without its byte order mark if it has one.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    // A pipe has no length to check beforehand, so the limit applies to what is read.
    File::open(path)
        .and_then(|file| file.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|cause| Error::io(path, cause))?;
    if bytes.len() as u64 > MAX_TEXT_BYTES {
        invalid!(path, "expected a text file of at most {} MiB, but it is larger", MAX_TEXT_BYTES >> 20);
    }
    if bytes.starts_with("\u{feff}".as_bytes()) {
        bytes.drain(..'\u{feff}'.len_utf8());
    }
    match String::from_utf8(bytes) {
        Ok(text) => Ok(text),
        Err(error) => invalid!(path, "expected UTF-8 text, but byte {} is not valid", error.utf8_error().valid_up_to()),
    }
}

/// Reads a JSON file, within the limits of [`read_text`]. It may hold the `Infinity` that Python writes.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = read_text(path)?;
    refuse_failed_download(path, text.as_bytes())?;
    let retry = |error: serde_json::Error| {
        if error.is_syntax() { serde_json::from_str(&without_infinities(&text)) } else { Err(error) }
    };
    match serde_json::from_str(&text).or_else(retry) {
        Ok(value) => Ok(value),
        Err(error) if error.is_data() => invalid!(path, "unexpected contents: {error}"),
        Err(error) => invalid!(path, "not valid JSON: {error}"),
    }
}

/// Replaces each `Infinity` outside a string by a number too large to matter.
fn without_infinities(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    let mut is_in_string = false;
    for fragment in text.split_inclusive('"') {
        if is_in_string {
            plain.push_str(fragment);
        } else {
            plain.push_str(&fragment.replace("Infinity", "1e308"));
        }
        let backslashes = fragment.bytes().rev().skip(1).take_while(|&byte| byte == b'\\').count();
        is_in_string = !is_in_string || backslashes % 2 == 1;
    }
    plain
}

/// Opens a regular file. Opening a named pipe would wait for a writer, and a device cannot be mapped.
pub(crate) fn open(path: &Path) -> Result<File> {
    if !fs::metadata(path).map_err(|cause| Error::io(path, cause))?.is_file() {
        invalid!(path, "expected a regular file");
    }
    File::open(path).map_err(|cause| Error::io(path, cause))
}

/// Refuses, by name, the things that a download commonly leaves in place of the file that was asked for.
pub(crate) fn refuse_failed_download(path: &Path, contents: &[u8]) -> Result<()> {
    if contents.is_empty() {
        invalid!(path, "the file is empty; download it again");
    }
    let start = String::from_utf8_lossy(&contents[..contents.len().min(256)]).to_lowercase();
    let start = start.trim_start_matches('\u{feff}').trim_start();
    if ["<!doctype", "<html", "<head", "<?xml", "<!--"].iter().any(|tag| start.starts_with(tag)) {
        invalid!(path, "this is a web page (HTML), not a model's file; download the file itself, not its page");
    }
    if start.starts_with("version https://git-lfs") {
        invalid!(path, "this is a Git LFS pointer, not the file that it points to; run `git lfs pull`");
    }
    Ok(())
}
