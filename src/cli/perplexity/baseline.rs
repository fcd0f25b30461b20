//! Ties saved logits to their text.
//!
//! `perplexity --out` puts a label after the array, where readers of .npy files do not look: the token ids and the
//! window's length as little-endian 32-bit numbers, and then `twtokens`.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Result, bail, ensure};

const MAGIC: &[u8; 8] = b"twtokens";

pub fn label(tokens: &[u32], window: usize) -> Vec<u8> {
    tokens.iter().chain(&[window as u32]).flat_map(|word| word.to_le_bytes()).chain(*MAGIC).collect()
}

/// Refuses a file, with a row for each of `tokens`, whose label is of another text or of other windows. Returns whether
/// it has a label.
pub fn check_label(path: &Path, tokens: &[u32], window: usize) -> Result<bool> {
    let mut found = label(tokens, window);
    let mut read = || -> io::Result<()> {
        let mut file = File::open(path)?;
        file.seek(SeekFrom::End(-(found.len() as i64)))?;
        file.read_exact(&mut found)
    };
    if !path.is_file() || read().is_err() || !found.ends_with(MAGIC) {
        return Ok(false);
    }
    let words = Vec::from_iter(found.as_chunks().0.iter().copied().map(u32::from_le_bytes));
    let path = path.display();
    let saved_window = words[tokens.len()];
    if let Some(at) = tokens.iter().zip(&words).position(|(own, saved)| own != saved) {
        bail!(
            "{path} holds the logits of another text: its token {at} is {}, and this text's is {}",
            words[at],
            tokens[at]
        );
    }
    ensure!(saved_window as usize == window, "{path} was saved with --window {saved_window}, not {window}");
    Ok(true)
}

/// Judges a file without a label, such as another program writes, by its mean KL divergences from the model's logits:
/// of the rows at the same position, and of the rows one before. Only for the same text are the first much the smaller.
pub fn check_alignment(path: &Path, aligned: f64, shifted: f64) -> Result<()> {
    /// A text that repeats one token has nearly the same logits everywhere.
    const MIN_TELLING_DIVERGENCE: f64 = 0.01;
    const MAX_RATIO: f64 = 0.6;
    ensure!(
        aligned < MIN_TELLING_DIVERGENCE || aligned < MAX_RATIO * shifted,
        "{} holds the logits of another text: its rows are about as far from this text's (KL {aligned:.3}) as they are \
         when shifted by one ({shifted:.3}); save the baseline with `perplexity --out`, which records its text",
        path.display()
    );
    Ok(())
}
