//! Damage to safetensors folders: their JSON files, their tensors and their bytes.

use std::fs;
use std::path::Path;

use fastrand::Rng;
use serde_json::{Value, json};
use tensorweld_formats::testing::Safetensors;

use crate::*;

/// Each type with the bytes of an element.
const DTYPES: [(&str, usize); 11] = [
    ("F32", 4),
    ("F16", 2),
    ("BF16", 2),
    ("U32", 4),
    ("I32", 4),
    ("I64", 8),
    ("I16", 2),
    ("U8", 1),
    ("I8", 1),
    ("F8_E4M3", 1),
    ("F8_E8M0", 1),
];

/// Settings that some family reads, and that few fixtures have.
fn rare_settings() -> Value {
    json!({
        "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "mscale": 1.0},
        "sliding_window": 8, "use_sliding_window": true, "max_window_layers": 1, "partial_rotary_factor": 0.5,
        "index_topk_freq": 2, "index_skip_topk_offset": 1, "num_nextn_predict_layers": 1,
        "suppress_tokens": [1, 2], "bad_words_ids": [[0], [1, 2]], "sequence_bias": [[[1], 2.0]],
        "no_repeat_ngram_size": 2, "min_length": 4, "stop_strings": ["a"],
    })
}

#[test]
fn damaged_safetensors_folders() {
    let mut samples = models_in(&["models", "folders"], Path::is_dir);
    samples.extend([
        (fixture("images/qwen35-safetensors.mmproj"), Role::Projector("models/qwen35-safetensors")),
        (fixture("drafters/llama-q4_0"), Role::Drafter("models/llama-q4_0.gguf")),
    ]);
    fuzz(|rng, folder| {
        let (original, role) = pick(rng, &samples);
        let mut names = Vec::from_iter(fs::read_dir(original).unwrap().map(|entry| entry.unwrap().file_name()));
        names.sort();
        for name in &names {
            fs::copy(original.join(name), folder.join(name)).unwrap();
        }
        let name = if rng.u8(..3) == 0 { "config.json".as_ref() } else { pick(rng, &names).as_os_str() };
        damage(rng, &folder.join(name));
        (folder.to_owned(), *role)
    });
}

fn damage(rng: &mut Rng, path: &Path) {
    let mut bytes = fs::read(path).unwrap();
    let edits = *pick(rng, &[1, 1, 1, 2, 3]);
    let is_json = path.extension().is_some_and(|extension| extension == "json");
    if rng.u8(..10) == 0 {
        let header = if is_json { bytes.len() } else { 8 + u32::from_le_bytes(*bytes.first_chunk().unwrap()) as usize };
        damage_bytes(rng, &mut bytes, header);
    } else if is_json {
        let mut json = serde_json::from_str(&str::from_utf8(&bytes).unwrap().replace("Infinity", "1e308")).unwrap();
        for _ in 0..edits {
            edit_json(rng, &mut json);
        }
        bytes = json.to_string().into();
    } else {
        let mut file = Safetensors::load(path);
        for _ in 0..edits {
            edit_tensor(rng, &mut file);
        }
        bytes = file.to_bytes();
    }
    fs::write(path, bytes).unwrap();
}

/// Walks to some value, and mostly gives it another of its own type.
fn edit_json(rng: &mut Rng, json: &mut Value) {
    let choice = rng.u8(..16);
    match json {
        Value::Object(fields) if !fields.is_empty() => {
            let mut key = fields.keys().nth(rng.usize(..fields.len())).unwrap().clone();
            // Most of a file's settings lie in its few objects.
            let objects =
                Vec::from_iter(fields.iter().filter(|(_, value)| value.is_object()).map(|(key, _)| key.clone()));
            if choice > 11 && !objects.is_empty() {
                key = pick(rng, &objects).clone();
            } else if choice < 2 {
                let rare = Vec::from_iter(rare_settings().as_object().unwrap().clone());
                let (name, value) = pick(rng, &rare).clone();
                fields.insert(name.clone(), value);
                key = name;
            }
            if choice == 2 { _ = fields.remove(&key) } else { edit_json(rng, &mut fields[&key]) }
        }
        Value::Array(items) if !items.is_empty() && choice > 0 => {
            let at = rng.usize(..items.len());
            match choice {
                1..3 => items.truncate(at),
                3..5 => items.extend_from_within(at..),
                _ => edit_json(rng, &mut items[at]),
            }
        }
        Value::Bool(flag) if choice > 2 => *flag = !*flag,
        Value::String(text) if choice > 2 => *text = pick(rng, &WORDS).to_string(),
        Value::Number(number) if choice > 2 => {
            *json = number.as_u64().map_or(json!(pick(&mut rng.fork(), &FLOATS)), |old| json!(other_number(rng, old)));
        }
        _ => {
            *json = pick(rng, &[json!(null), json!(-1), json!(0.5), json!(7), json!("x"), json!([]), json!({})]).clone()
        }
    }
}

fn edit_tensor(rng: &mut Rng, file: &mut Safetensors) {
    if file.tensors.is_empty() {
        return;
    }
    let at = rng.usize(..file.tensors.len());
    let other = pick(rng, &file.tensors).clone();
    let (module, _) = file.tensors[at].name.rsplit_once('.').unwrap_or_default();
    let module = module.to_owned();
    let tensor = &mut file.tensors[at];
    match rng.u8(..12) {
        0 => _ = file.tensors.remove(at),
        1 | 2 => {
            let (dtype, size) = *pick(rng, &DTYPES);
            let count = tensor.shape.iter().fold(1, |all, &axis| u64::saturating_mul(all, axis)).min(1 << 18);
            tensor.dtype = dtype.into();
            tensor.data.resize(count as usize * size, 1);
        }
        3 => (tensor.shape, tensor.dtype, tensor.data) = (other.shape, other.dtype, other.data),
        4 => tensor.data.fill_with(|| rng.u8(..)),
        5 => {
            let parts = ["bias", "scale", "scales", "weight_scale", "pre_quant_scale", "suh", "mcg", "tid2eid"];
            let mut beside = other;
            beside.name = format!("{module}.{}", pick(rng, &parts));
            file.tensors.push(beside);
        }
        6 => tensor.name = tensor.name.replacen(char::is_numeric, &pick(rng, &EDGES).to_string(), 1),
        // All the tensors of a quantised layer change alike, so that they still fit each other.
        kind => {
            let name = tensor.name.clone();
            let is_changed = |other: &str| other == name || kind < 9 && other.starts_with(&module);
            for tensor in file.tensors.iter_mut().filter(|tensor| is_changed(&tensor.name)) {
                let old = tensor.shape.clone();
                reshape(&mut rng.clone(), &mut tensor.shape);
                refit(&mut tensor.data, &old, &tensor.shape);
            }
        }
    }
}
