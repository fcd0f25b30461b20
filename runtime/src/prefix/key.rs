//! The fingerprint that ties spilled state to the weights and the arithmetic that made it.

use std::fs;
use std::time::UNIX_EPOCH;

use tensorweld_formats::Checkpoint;

use super::block::Digest;
use super::build;

/// Reading all of a large model would take minutes, so this many pieces of each tensor are read, evenly spread.
const PIECES: usize = 8;
const PIECE_BYTES: usize = 4096;

/// Covers this build of the engine, the settings, the tensors' types and shapes, samples of their bytes, and when the
/// files were last changed.
pub(crate) fn key<'c>(checkpoints: impl IntoIterator<Item = &'c Checkpoint>, numerics: &str) -> Digest {
    let mut hasher = blake3::Hasher::new();
    let mut add = |bytes: &[u8]| _ = hasher.update(&(bytes.len() as u64).to_le_bytes()).update(bytes);
    add(&build::digest());
    add(numerics.as_bytes());
    checkpoints.into_iter().for_each(|checkpoint| describe(checkpoint, &mut add));
    hasher.finalize().into()
}

fn describe(checkpoint: &Checkpoint, mut add: impl FnMut(&[u8])) {
    checkpoint.metadata().canonical(&mut add);
    for tensor in checkpoint.tensors() {
        add(format!("{} {} {:?}", tensor.name, tensor.format, tensor.shape).as_bytes());
        for bytes in checkpoint.blocks(tensor).parts() {
            let pieces = bytes.chunks(bytes.len().div_ceil(PIECES).max(1));
            pieces.for_each(|piece| add(&piece[..piece.len().min(PIECE_BYTES)]));
            bytes.release();
        }
    }
    let in_folder = fs::read_dir(checkpoint.path()).into_iter().flatten().flatten().map(|entry| entry.path());
    let files = in_folder.chain([checkpoint.path().to_owned()]).filter(|path| path.is_file());
    let changed = files.filter_map(|path| path.metadata().ok()?.modified().ok()?.duration_since(UNIX_EPOCH).ok()).max();
    add(&changed.unwrap_or_default().as_nanos().to_le_bytes());
}
