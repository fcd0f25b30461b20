//! Edits of the fixtures' settings. Each must give what llama.cpp or transformers gave, or be refused by name.

use std::fs;
use std::path::{Path, PathBuf};

use libtest_mimic::Trial;
use serde_json::{Value, json};
use tempfile::TempDir;
use tensorweld::{Activations, Device, GenerateOptions, Image, KvDtype, LoadOptions, Model, ModelFile, Prompt};
use tensorweld_formats::testing::{Gguf, Safetensors};
use tensorweld_formats::{Checkpoint, Format};
use tensorweld_models::Families;

use crate::fixture::{FLOAT_TOLERANCE, Fixture, case, folder, names_in, row_errors};

/// A copy of a fixture, whose settings can be edited.
struct Copy {
    scratch: TempDir,
    original: PathBuf,
    gguf: Option<(Gguf, String)>,
}

impl Copy {
    fn of(original: PathBuf) -> Self {
        let architecture = || Checkpoint::open(&original).unwrap().architecture().to_owned();
        let gguf = original.is_file().then(|| (Gguf::load(&original), architecture()));
        Self { scratch: TempDir::new().unwrap(), original, gguf }
    }

    /// The path of the fixture with one case's edits. It stays valid until the next call.
    fn edited(&self, case: &Value) -> PathBuf {
        let removed = case["remove"].as_array().into_iter().flatten().map(|name| (name.as_str().unwrap(), None));
        let set = case["set"].as_object().into_iter().flatten().map(|(name, value)| (name.as_str(), Some(value)));
        let path = self.scratch.path().join("model");
        if let Some((file, architecture)) = &self.gguf {
            let edit = |file: Gguf, (name, value): (&str, Option<&Value>)| match value {
                Some(value) => file.set(&format!("{architecture}.{name}"), gguf_value(value)),
                None => file.remove(&format!("{architecture}.{name}")),
            };
            removed.chain(set).fold(file.clone(), edit).write(&path);
            return path;
        }
        if path.exists() {
            fs::remove_dir_all(&path).unwrap();
        }
        fs::create_dir(&path).unwrap();
        for file in fs::read_dir(&self.original).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), path.join(file.file_name())).unwrap();
        }
        for (name, value) in removed.chain(set) {
            edit_json(&path, name, value);
        }
        path
    }
}

fn gguf_value(json: &Value) -> tensorweld_formats::Value {
    match json {
        Value::Bool(flag) => (*flag).into(),
        Value::String(text) => text.as_str().into(),
        Value::Array(items) if items[0].is_boolean() => Vec::from_iter(items.iter().filter_map(Value::as_bool)).into(),
        Value::Array(items) if items[0].is_u64() => Vec::from_iter(items.iter().filter_map(Value::as_u64)).into(),
        Value::Array(items) => Vec::from_iter(items.iter().filter_map(Value::as_f64)).into(),
        number => number.as_u64().map_or_else(|| number.as_f64().unwrap().into(), Into::into),
    }
}

/// Sets or removes the field that `name` leads to: a file of the folder and then fields, between slashes.
fn edit_json(folder: &Path, name: &str, value: Option<&Value>) {
    let parts = Vec::from_iter(name.split('/'));
    let [file, objects @ .., field] = &parts[..] else { panic!("{name} names no field") };
    let text = fs::read_to_string(folder.join(file)).unwrap_or("{}".into()).replace("Infinity", "1e308");
    let mut whole: Value = serde_json::from_str(&text).unwrap();
    let object = objects.iter().fold(&mut whole, |object, field| &mut object[field]);
    match value {
        Some(value) => object[field] = value.clone(),
        None => _ = object.as_object_mut().map(|fields| fields.remove(*field)),
    }
    fs::write(folder.join(file), whole.to_string()).unwrap();
}

fn load(path: &Path, projector: Option<PathBuf>) -> tensorweld::Result<Model> {
    let mut options = LoadOptions::default();
    options.devices = vec![Device::Cpu];
    options.activations = Activations::F32;
    options.kv_dtype = KvDtype::F32;
    options.threads = Some(1);
    options.context = Some(128);
    options.batch = Some(64);
    options.no_drafts = true;
    options.no_images = projector.is_none();
    options.projector = projector;
    ModelFile::open(path)?.load(&options)
}

fn last_logits(model: &Model, tokens: &[u32]) -> Vec<f32> {
    let images = Vec::from_iter(model.sees_images().then(|| Image::open(folder("images/wide.png")).unwrap()));
    let mut rows = model.logits_with_images(tokens, &images).unwrap();
    let mut logits = Vec::new();
    while let Some(batch) = rows.next_batch().unwrap() {
        logits = batch[batch.len() - model.vocabulary()..].to_vec();
    }
    logits
}

fn greedy_reply(model: &Model, path: &Path, tokens: &[u32], limit: Option<usize>) -> Vec<u32> {
    let mut sampling = ModelFile::open(path).unwrap().sampling().unwrap();
    sampling.temperature = 0.0;
    let mut options = GenerateOptions::default();
    options.sampling = Some(sampling);
    options.max_tokens = limit;
    model.generate(Prompt::Tokens(tokens), &options).unwrap().wait().unwrap().tokens
}

fn list<T: serde::de::DeserializeOwned>(json: &Value) -> Vec<T> {
    serde_json::from_value(json.clone()).unwrap()
}

/// Why a case fails, if it does. `head` is the first line of its file.
fn fault(head: &Value, case: &Value, path: &Path, tolerance: f32) -> Option<String> {
    let of_case = |field: &str| case.get(field).unwrap_or(&head[field]);
    let loaded = match head.get("projector") {
        Some(_) => load(&folder(head["model"].as_str().unwrap()), Some(path.to_owned())),
        None => load(path, None),
    };
    let model = match loaded {
        Ok(model) => model,
        Err(refusal) => {
            let edited = case["set"].as_object().into_iter().flat_map(|set| set.keys().cloned());
            let edited = edited.chain(case.get("remove").map(list).unwrap_or_default());
            let refusal = refusal.to_string();
            // A size that does not fit is refused with the name of its tensor.
            let mut names = edited.flat_map(|name| Vec::from_iter(name.split('/').map(str::to_owned)));
            let is_named =
                names.any(|name| name != "config.json" && refusal.contains(&name)) || refusal.contains(".weight");
            return (case["required"] == true || !is_named).then_some(refusal);
        }
    };
    let tokens = list(of_case("tokens"));
    if head.get("reply").is_some() {
        let limit = case["set"].get("generation_config.json/max_new_tokens").is_none().then_some(24);
        let reply = json!(greedy_reply(&model, path, &tokens, limit));
        return (reply != *of_case("reply")).then(|| format!("the reply is {reply}"));
    }
    let expected: Vec<f32> = list(of_case("logits"));
    let error = row_errors(&last_logits(&model, &tokens)[..expected.len()], &expected, expected.len())[0];
    (error.is_nan() || error > tolerance).then(|| format!("the error is {error}"))
}

fn check(name: &str, tolerance: f32) {
    let text = fs::read_to_string(folder("settings").join(format!("{name}.jsonl"))).unwrap();
    let lines = Vec::from_iter(text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    let head = &lines[0];
    let copy = Copy::of(folder(head.get("projector").unwrap_or(&head["model"]).as_str().unwrap()));
    let families = Families::new(tensorweld_families::BUILT_IN);
    let graph = |path: &Path| families.build(&Checkpoint::open(path).ok()?).ok().map(|model| json!(model.graph));
    let unedited = graph(&copy.original).filter(|_| head.get("reply").is_none());

    let mut faults = Vec::new();
    for case in &lines {
        let path = copy.edited(case);
        // Most edits change nothing in the peer. One that changes nothing in our graph either need not be run.
        if case.get("logits").is_some() || unedited.is_none() || graph(&path) != unedited {
            let edits = || format!("set {}, remove {}", case["set"], case["remove"]);
            faults.extend(fault(head, case, &path, tolerance).map(|why| format!("{}: {why}", edits())));
        }
    }
    assert!(lines.len() > 10 && faults.is_empty(), "{name}:\n{}", faults.join("\n"));
}

/// A case for each file of edits in `tests/fixtures/settings`, and those for settings that no peer's edit covers.
pub fn cases() -> Vec<Trial> {
    let mut cases = Vec::new();
    for file in names_in("settings") {
        let name = file.strip_suffix(".jsonl").unwrap().to_owned();
        let tolerance = match name.as_str() {
            // llama.cpp looks GELU up in a table of 16-bit floats.
            "gemma4.gguf" => 3e-3,
            "generation" => 0.0,
            _ => FLOAT_TOLERANCE,
        };
        cases.push(case(format!("settings::{name}"), move || check(&name, tolerance)));
    }
    assert!(cases.len() >= 22, "files of edits are missing");
    let others: [(&str, fn()); 4] = [
        ("output_scale", the_scale_of_a_head_multiplies_the_logits_and_that_of_its_input_does_not),
        ("mlx_gains", flash_next_from_mlx_runs_whether_or_not_its_gains_have_had_one_added),
        ("suppressed_tokens", the_suppressed_tokens_of_a_gguf_file_are_never_taken),
        ("unsupported_sampling", a_way_of_sampling_that_is_not_implemented_is_named),
    ];
    cases.extend(others.map(|(name, test)| case(format!("settings::{name}"), test)));
    cases
}

/// The error of the last position's logits against a multiple of the fixture's.
fn last_error(fixture: &Fixture, path: &Path, factor: f32) -> f32 {
    let logits = last_logits(&load(path, None).unwrap(), &fixture.tokens);
    let expected = fixture.expected[fixture.expected.len() - logits.len()..].iter().map(|logit| logit * factor);
    row_errors(&logits, &Vec::from_iter(expected), logits.len())[0]
}

fn the_scale_of_a_head_multiplies_the_logits_and_that_of_its_input_does_not() {
    let fixture = Fixture::new("models/llama-f16.gguf");
    let scratch = TempDir::new().unwrap();
    let path = scratch.path().join("model.gguf");
    let file = Gguf::load(&fixture.model).tensor("output.scale", &[1], Format::F32, &0.25f32.to_le_bytes());
    file.tensor("output.input_scale", &[1], Format::F32, &3f32.to_le_bytes()).write(&path);
    assert!(last_error(&fixture, &path, 0.25) <= 1e-4);
}

fn flash_next_from_mlx_runs_whether_or_not_its_gains_have_had_one_added() {
    let fixture = Fixture::new("folders/qwen4_exp");
    for added in [0.0, 1.0] {
        let copy = Copy::of(fixture.model.clone());
        let path = copy.edited(&Value::Null);
        let mut weights = Safetensors::load(path.join("model.safetensors"));
        for tensor in &mut weights.tensors {
            if tensor.name.ends_with("conv1d.weight") {
                tensor.shape.swap(1, 2);
            } else if tensor.dtype == "BF16"
                && tensor.name.contains("norm")
                && !tensor.name.ends_with("linear_attn.norm.weight")
            {
                let mut gains = vec![0.0; tensor.data.len() / 2];
                Format::BF16.decode(&tensor.data, &mut gains);
                tensor.dtype = "F32".into();
                tensor.data = gains.iter().flat_map(|gain| (gain + added).to_le_bytes()).collect();
            }
        }
        fs::write(path.join("model.safetensors"), weights.to_bytes()).unwrap();
        assert!(last_error(&fixture, &path, 1.0) <= 1e-4, "with {added} added");
    }
}

fn the_suppressed_tokens_of_a_gguf_file_are_never_taken() {
    let fixture = Fixture::new("models/llama-f16.gguf");
    let mut ranked = Vec::from_iter((0u32..).zip(&fixture.expected[fixture.expected.len() - 300..]));
    ranked.sort_by(|a, b| b.1.total_cmp(a.1));
    let scratch = TempDir::new().unwrap();
    let path = scratch.path().join("model.gguf");
    Gguf::load(&fixture.model).set("tokenizer.ggml.suppress_tokens", vec![ranked[0].0, ranked[1].0]).write(&path);
    assert_eq!(greedy_reply(&load(&path, None).unwrap(), &path, &fixture.tokens, Some(1)), [ranked[2].0]);
}

fn a_way_of_sampling_that_is_not_implemented_is_named() {
    let copy = Copy::of(folder("models/llama-biases"));
    let sampling = |field: &str, value: Value| {
        let edits = json!({"generation_config.json/do_sample": true, format!("generation_config.json/{field}"): value});
        ModelFile::open(copy.edited(&json!({"set": edits}))).unwrap().sampling()
    };
    for (field, off, on) in [("typical_p", json!(1.0), json!(0.9)), ("num_beams", json!(1), json!(4))] {
        assert!(sampling(field, off).is_ok());
        assert!(sampling(field, on).unwrap_err().to_string().contains(field));
    }
    let copy = Copy::of(folder("models/llama-f16.gguf"));
    let path = copy.edited(&Value::Null);
    copy.gguf.clone().unwrap().0.set("general.sampling.mirostat", 2).write(&path);
    assert!(ModelFile::open(path).unwrap().sampling().unwrap_err().to_string().contains("mirostat"));
}
