//! Damage to GGUF files: their keys, their tensors, their parts and their bytes.

use std::fs;
use std::path::{Path, PathBuf};

use fastrand::Rng;
use tensorweld_formats::Checkpoint;
use tensorweld_formats::testing::Gguf;

use crate::*;

/// Keys after the architecture's name that some family reads, and that few fixtures have.
const RARE_KEYS: [&str; 10] = [
    "rope.scaling.type",
    "rope.scaling.factor",
    "rope.scaling.attn_factor",
    "rope.scaling.original_context_length",
    "rope.dimension_count",
    "nextn_predict_layers",
    "full_attention_interval",
    "leading_dense_block_count",
    "attention.sliding_window",
    "expert_shared_count",
];

struct Sample {
    file: Gguf,
    checkpoint: Checkpoint,
    role: Role,
}

#[test]
fn damaged_gguf_files() {
    let mut paths =
        models_in(&["models", "text"], |path| path.extension().is_some_and(|extension| extension == "gguf"));
    paths.extend([
        (fixture("images/qwen4exp.mmproj.gguf"), Role::Projector("models/qwen4exp.gguf")),
        (fixture("images/glm5next.mmproj.gguf"), Role::Projector("models/glm5next.gguf")),
        (fixture("drafters/bonsai2-tied.gguf"), Role::Drafter("models/bonsai2-tied.gguf")),
    ]);
    let sample = |(path, role): (PathBuf, _)| Sample {
        file: Gguf::load(&path),
        checkpoint: Checkpoint::open(&path).unwrap(),
        role,
    };
    let samples = Vec::from_iter(paths.into_iter().map(sample));
    fuzz(|rng, folder| {
        let sample = pick(rng, &samples);
        (write(rng, sample, folder), sample.role)
    });
}

fn write(rng: &mut Rng, sample: &Sample, folder: &Path) -> PathBuf {
    let mut file = sample.file.clone();
    let header = 64 * file.tensors.len() + file.keys.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>();
    let kind = rng.u8(..10);
    for _ in 0..if kind < 2 { 0 } else { *pick(rng, &[1, 1, 1, 2, 3]) } {
        file = if rng.u8(..3) > 0 { edit_key(rng, file, &sample.checkpoint) } else { edit_tensor(rng, file) };
    }
    let mut parts = vec![file];
    if kind == 0 {
        let count = parts[0].tensors.len();
        let first = rng.usize(..=count);
        parts = parts.remove(0).split(&[first, count - first]);
        let part = parts.remove(rng.usize(..2));
        let key = *pick(rng, &["split.no", "split.count", "split.tensors.count"]);
        let part = if rng.bool() { part.set(key, other_number(rng, 2)) } else { edit_tensor(rng, part) };
        parts.insert(rng.usize(..2), part);
    }
    let path = |nth: usize| folder.join(format!("m-{:05}-of-{:05}.gguf", nth + 1, parts.len()));
    for (nth, part) in parts.iter().enumerate() {
        let mut bytes = part.to_bytes();
        if kind == 1 {
            damage_bytes(rng, &mut bytes, header);
        }
        fs::write(path(nth), bytes).unwrap();
    }
    path(rng.usize(..parts.len()))
}

/// Mostly gives a key another value of its own type.
fn edit_key(rng: &mut Rng, file: Gguf, original: &Checkpoint) -> Gguf {
    let metadata = original.metadata();
    let rare = format!("{}.{}", original.architecture(), pick(rng, &RARE_KEYS));
    let key = if rng.u8(..8) == 0 { &rare } else { *pick(rng, &Vec::from_iter(metadata.keys())) };
    let float = *pick(rng, &[&FLOATS[..], &[f64::NAN, f64::INFINITY]].concat());
    let word = *pick(rng, &WORDS);
    match rng.u8(..12) {
        0 => file.remove(key),
        1 => file.set(key, word),
        2 => file.set(key, -1),
        3 => file.set(key, vec![*pick(rng, &EDGES); rng.usize(..9)]),
        _ => {
            if let Ok(Some(list)) = metadata.get::<Vec<i64>>(key) {
                file.set(key, edit_list(rng, list, |rng, old| other_number(rng, old as u64) as i64))
            } else if let Ok(Some(list)) = metadata.get::<Vec<f64>>(key) {
                file.set(key, edit_list(rng, list, |_, _| float))
            } else if let Ok(Some(list)) = metadata.get::<Vec<bool>>(key) {
                file.set(key, edit_list(rng, list, |_, old| !old))
            } else if let Ok(Some(list)) = metadata.get::<Vec<&str>>(key) {
                let other = *pick(rng, &[&list[..], &[word]].concat());
                file.set(key, edit_list(rng, list, |rng, _| if rng.bool() { word } else { other }))
            } else if let Ok(Some(flag)) = metadata.get::<bool>(key) {
                file.set(key, !flag)
            } else if let Ok(number) = metadata.get::<usize>(key) {
                file.set(key, other_number(rng, number.unwrap_or(2) as u64))
            } else if metadata.get::<f64>(key).is_ok() {
                file.set(key, float)
            } else {
                file.set(key, word)
            }
        }
    }
}

fn edit_list<T: Copy>(rng: &mut Rng, mut list: Vec<T>, change: impl Fn(&mut Rng, T) -> T) -> Vec<T> {
    let at = rng.usize(..list.len().max(1));
    match rng.u8(..6) {
        _ if list.is_empty() => {}
        0 => list.truncate(at),
        1 => list.extend_from_within(at..),
        2 => list = vec![change(rng, list[at]); list.len()],
        _ => list[at] = change(rng, list[at]),
    }
    list
}

fn edit_tensor(rng: &mut Rng, mut file: Gguf) -> Gguf {
    if file.tensors.is_empty() {
        return file;
    }
    let at = rng.usize(..file.tensors.len());
    let other = pick(rng, &file.tensors).clone();
    let tensor = &mut file.tensors[at];
    match rng.u8(..10) {
        0 => _ = file.tensors.remove(at),
        1 => tensor.offset = Some(other_number(rng, 32)),
        2 => {
            tensor.type_id = *pick(rng, &[rng.clone().u32(..45), 26, 142, 143]);
            tensor.data = tensor.data.repeat(4);
        }
        3 => (tensor.shape, tensor.type_id, tensor.data) = (other.shape, other.type_id, other.data),
        4 => tensor.data.fill_with(|| rng.u8(..)),
        5 => {
            let mut beside = other;
            beside.name = tensor.name.replace("weight", pick::<&str>(rng, &["bias", "scale", "suh", "multiplier"]));
            file.tensors.push(beside);
        }
        _ => {
            let old = tensor.shape.clone();
            reshape(rng, &mut tensor.shape);
            refit(&mut tensor.data, &old, &tensor.shape);
        }
    }
    file
}
