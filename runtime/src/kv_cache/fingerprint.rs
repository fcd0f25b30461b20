//! The fingerprint that ties spilled state to the weights and the arithmetic that made it.

use std::fs;
use std::time::{Duration, UNIX_EPOCH};

use tensorweld_formats::Checkpoint;

use super::build_id;
use super::spill_format::Digest;

/// Reading all of a large model would take minutes, so this many samples of each tensor are read, evenly spread.
const SAMPLES: usize = 8;
const SAMPLE_BYTES: usize = 4096;

/// A hash that covers this build of the engine, the settings, the tensors' types and shapes, samples of their bytes,
/// and when the files were last changed.
pub(crate) fn fingerprint<'c>(checkpoints: impl IntoIterator<Item = &'c Checkpoint>, numerics: &str) -> Digest {
    let mut hasher = blake3::Hasher::new();
    hasher.update(&build_id::digest());
    hasher.update(blake3::hash(numerics.as_bytes()).as_bytes());
    for checkpoint in checkpoints {
        hasher.update(&content_digest(checkpoint));
        hasher.update(&last_change(checkpoint).as_nanos().to_le_bytes());
    }
    hasher.finalize().into()
}

/// A hash of a checkpoint's settings, of its tensors' types and shapes, and of samples of their bytes. Copies of the
/// files have the same one.
pub(crate) fn content_digest(checkpoint: &Checkpoint) -> Digest {
    let mut hasher = blake3::Hasher::new();
    let mut add = |bytes: &[u8]| _ = hasher.update(&(bytes.len() as u64).to_le_bytes()).update(bytes);
    checkpoint.metadata().canonical(&mut add);
    for tensor in checkpoint.tensors() {
        add(format!("{} {} {:?}", tensor.name, tensor.format, tensor.shape).as_bytes());
        for bytes in checkpoint.blocks(tensor).parts() {
            for stretch in bytes.chunks(bytes.len().div_ceil(SAMPLES).max(1)) {
                add(&stretch[..stretch.len().min(SAMPLE_BYTES)]);
            }
            bytes.release();
        }
    }
    hasher.finalize().into()
}

/// When any of a checkpoint's files was last changed, since the epoch.
fn last_change(checkpoint: &Checkpoint) -> Duration {
    let in_folder = fs::read_dir(checkpoint.path()).into_iter().flatten().flatten().map(|entry| entry.path());
    let files = in_folder.chain([checkpoint.path().to_owned()]).filter(|path| path.is_file());
    let changed = files.filter_map(|path| path.metadata().ok()?.modified().ok()?.duration_since(UNIX_EPOCH).ok()).max();
    changed.unwrap_or_default()
}
