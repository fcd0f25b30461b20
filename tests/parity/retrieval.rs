//! Embedding models and rerankers against transformers, and their exactness in any batch.

use std::fs;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use libtest_mimic::Trial;
use serde_json::{Value, json};
use tempfile::TempDir;
use tensorweld::SplitMode;
use tensorweld::{Device, EmbedOptions, Error, GenerateOptions, KvDtype, LoadOptions, Model, ModelFile, RerankOptions};
use tensorweld_formats::testing::Gguf;

use crate::fixture::{FLOAT_TOLERANCE, case, default_mode, float_mode, folder, same_bits, with_batch};
use crate::gpu::Gpu;

const MODELS: [&str; 8] = [
    "bert",
    "bert.gguf",
    "bert-reranker",
    "xlm-reranker",
    "xlm-reranker.gguf",
    "qwen3-embedding",
    "qwen3-reranker",
    "qwen3-reranker.gguf",
];
/// What a software adapter runs: the mean, the first token with token types, and the last token.
const ON_SOFTWARE_ADAPTERS: [&str; 3] = ["bert", "bert-reranker", "qwen3-reranker.gguf"];

pub fn cases(gpus: &[Gpu]) -> Vec<Trial> {
    let mut cases = Vec::new();
    for name in MODELS {
        let hosts = [Device::Reference, Device::Cpu].map(|device| Gpu { device, is_software: false });
        for &Gpu { device, is_software } in hosts.iter().chain(gpus) {
            let kind = if matches!(device, Device::Reference | Device::Cpu) { "" } else { "gpu::" };
            let test = move || matches_alone_and_in_a_batch(name, &float_mode(device));
            let is_quick = !is_software || ON_SOFTWARE_ADAPTERS.contains(&name);
            cases.push(case(format!("retrieval::{kind}{device}::{name}"), test).with_ignored_flag(!is_quick));
        }
        cases.push(case(format!("retrieval::same_bits::{name}"), move || has_the_same_bits_however_it_is_run(name)));
    }
    let others: [(&str, fn()); 7] = [
        ("pooling_follows_the_files", pooling_follows_the_files),
        ("a_long_query_is_cut_too", a_long_query_is_cut_too),
        ("long_inputs_are_refused", long_inputs_are_refused_unless_they_may_be_cut),
        ("a_document_cannot_end_its_turn", a_document_cannot_end_its_turn),
        ("a_model_does_only_its_own_kind_of_work", a_model_does_only_its_own_kind_of_work),
        ("unsupported_files_are_refused", unsupported_files_are_refused),
        ("requests_share_a_model", requests_of_both_kinds_share_a_model_and_free_their_state),
    ];
    cases.extend(others.map(|(name, test)| case(format!("retrieval::{name}"), test)));
    cases
}

#[derive(serde::Deserialize)]
struct Expected {
    query: String,
    texts: Vec<String>,
    rows: Value,
}

impl Expected {
    fn read() -> Self {
        serde_json::from_slice(&fs::read(path("expected.json")).unwrap()).unwrap()
    }

    fn assert_matches(&self, name: &str, got: &[f32]) {
        let rows = self.rows[name.trim_end_matches(".gguf")].as_array().unwrap();
        let bytes = Vec::from_iter(rows.iter().flat_map(|row| BASE64_STANDARD.decode(row.as_str().unwrap()).unwrap()));
        let want = Vec::from_iter(bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)));
        assert_eq!(got.len(), want.len());
        assert!(got.iter().zip(&want).all(|(a, b)| (a - b).abs() < FLOAT_TOLERANCE), "{got:?}\n{want:?}");
    }
}

fn path(name: &str) -> PathBuf {
    folder("retrieval").join(name)
}

fn load(path: impl AsRef<Path>, options: &LoadOptions) -> Model {
    ModelFile::open(path).unwrap().load(options).unwrap()
}

fn on_cpu(name: &str) -> Model {
    load(path(name), &float_mode(Device::Cpu))
}

fn logit_options() -> RerankOptions {
    let mut options = RerankOptions::default();
    options.sigmoid = Some(false);
    options.truncate = true;
    options
}

/// The vectors or the logits of these texts, one after another, with the options that the expected ones had.
fn results(model: &Model, query: &str, texts: &[String]) -> Vec<f32> {
    if model.embedding_size().is_none() {
        return model.rerank(query, texts, &logit_options()).unwrap().wait().unwrap().scores;
    }
    let mut options = EmbedOptions::default();
    options.truncate = true;
    if model.file().path().ends_with("qwen3-embedding") {
        options.prompt_name = Some("query".into());
        options.dimensions = Some(12);
    }
    model.embed(texts.iter().map(String::as_str), &options).unwrap().wait().unwrap().vectors.concat()
}

fn one_by_one(model: &Model, query: &str, texts: &[String]) -> Vec<f32> {
    texts.chunks(1).flat_map(|text| results(model, query, text)).collect()
}

fn matches_alone_and_in_a_batch(name: &str, options: &LoadOptions) {
    let expected = Expected::read();
    let model = load(path(name), options);
    let together = results(&model, &expected.query, &expected.texts);
    expected.assert_matches(name, &together);
    assert!(same_bits(&one_by_one(&model, &expected.query, &expected.texts), &together));
}

fn has_the_same_bits_however_it_is_run(name: &str) {
    let Expected { query, texts, .. } = Expected::read();
    let texts = [&texts[..]; 12].concat();
    let usual = default_mode(Device::Cpu);
    let alone = one_by_one(&load(path(name), &usual), &query, &texts);
    let changes: [fn(&mut LoadOptions); 5] = [
        |options| *options = with_batch(options, 7),
        |options| options.parallel = Some(1),
        |options| options.threads = Some(3),
        |options| options.devices = vec![Device::Cpu; 2],
        |options| (options.devices, options.split_mode) = (vec![Device::Cpu; 2], SplitMode::Tensor),
    ];
    for (nth, change) in changes.into_iter().enumerate() {
        let mut options = usual.clone();
        change(&mut options);
        assert!(same_bits(&results(&load(path(name), &options), &query, &texts), &alone), "change {nth}");
    }
}

/// A copy of a fixture's folder, with these files written anew.
fn edited(name: &str, files: &[(&str, Value)]) -> TempDir {
    let copy = TempDir::new().unwrap();
    fs::create_dir(copy.path().join("1_Pooling")).unwrap();
    for file in ["config.json", "tokenizer.json", "model.safetensors", "modules.json", "1_Pooling/config.json"] {
        if path(name).join(file).exists() {
            fs::copy(path(name).join(file), copy.path().join(file)).unwrap();
        }
    }
    files.iter().for_each(|(file, json)| fs::write(copy.path().join(file), json.to_string()).unwrap());
    copy
}

/// A JSON file of a fixture, with the value at a pointer replaced or added.
fn with_field(file: &str, object: &str, field: &str, value: Value) -> Value {
    let mut json: Value = serde_json::from_slice(&fs::read(path(file)).unwrap()).unwrap();
    json.pointer_mut(object).unwrap()[field] = value;
    json
}

fn pooling_follows_the_files() {
    let expected = Expected::read();
    let options = float_mode(Device::Cpu);
    let modules = json!([{"type": "models.Transformer", "path": ""}, {"type": "models.Pooling", "path": "1_Pooling"}]);
    let first = edited("bert", &[("modules.json", modules), ("1_Pooling/config.json", json!({"pooling_mode": "cls"}))]);
    let vectors = results(&load(first.path(), &options), "", &expected.texts);
    expected.assert_matches("bert-first-token", &vectors);

    let gguf = first.path().join("first.gguf");
    Gguf::load(path("bert.gguf")).set("bert.pooling_type", 2u32).write(&gguf);
    let mut raw = EmbedOptions::default();
    raw.normalize = Some(false);
    raw.truncate = true;
    let embeddings =
        load(gguf, &options).embed(expected.texts.iter().map(String::as_str), &raw).unwrap().wait().unwrap();
    expected.assert_matches("bert-first-token", &embeddings.vectors.concat());

    // A folder's score is a probability, unless its settings ask for the logit.
    let identity =
        with_field("bert-reranker/config.json", "", "sbert_ce_default_activation_function", "nn.Identity".into());
    let plain = edited("bert-reranker", &[("config.json", identity)]);
    let mut cut = RerankOptions::default();
    cut.truncate = true;
    let scores = |model: Model| model.rerank(&expected.query, &expected.texts, &cut).unwrap().wait().unwrap().scores;
    expected.assert_matches("bert-reranker", &scores(load(plain.path(), &options)));
    let logits = Vec::from_iter(scores(on_cpu("bert-reranker")).iter().map(|p| (p / (1.0 - p)).ln()));
    expected.assert_matches("bert-reranker", &logits);

    let mut quantised = options.clone();
    quantised.kv_dtype = KvDtype::Int8;
    let rounded = results(&load(first.path(), &quantised), "", &expected.texts);
    assert!(rounded.iter().zip(&vectors).all(|(a, b)| (a - b).abs() < 0.1));
}

fn a_long_query_is_cut_too() {
    let expected = Expected::read();
    expected.assert_matches(
        "bert-reranker-long-query",
        &results(&on_cpu("bert-reranker"), &expected.texts[2], &expected.texts),
    );
}

fn refusal<T>(outcome: tensorweld::Result<T>) -> String {
    outcome.err().expect("it is refused").to_string()
}

fn long_inputs_are_refused_unless_they_may_be_cut() {
    let Expected { query, texts, .. } = Expected::read();
    let model = on_cpu("bert");
    let refused = model.embed(texts.iter().map(String::as_str), &EmbedOptions::default()).err().unwrap();
    let Error::Input { index: 4, cause, .. } = &refused else { panic!("{refused}") };
    assert!(matches!(**cause, Error::ContextOverflow { context: 72, .. }), "{refused}");
    assert!(refusal(on_cpu("xlm-reranker").rerank(&query, &texts, &RerankOptions::default())).ends_with("limit is 72"));

    // Only the start of a huge text is read.
    let huge = [texts[4].repeat(100_000)];
    assert!(refusal(model.embed([&*huge[0]], &EmbedOptions::default())).contains("does not fit"));
    assert!(same_bits(&results(&model, "", &huge), &results(&model, "", &texts[4..])));

    // Qwen's closing token survives the cut, and is not doubled.
    let model = on_cpu("qwen3-embedding");
    let embed = |text: &str, max_tokens| {
        let mut options = EmbedOptions::default();
        options.max_tokens = max_tokens;
        model.embed([text], &options).unwrap().wait().unwrap()
    };
    assert_eq!(embed("the sea is red", Some(4)), embed("the", None));
    assert_eq!(embed("the<|endoftext|>", None), embed("the", None));

    // Qwen3-Reranker loses only the end of its document.
    let model = on_cpu("qwen3-reranker");
    let whole = model.rerank(&query, &["the"], &logit_options()).unwrap().wait().unwrap();
    let mut options = logit_options();
    options.max_tokens = Some(whole.tokens);
    assert_eq!(model.rerank(&query, &["the sea is red"], &options).unwrap().wait().unwrap(), whole);
    assert!(refusal(model.rerank(&texts[2], &["the sea is red"], &options)).contains("leaves no room"));
}

fn a_document_cannot_end_its_turn() {
    let model = on_cpu("qwen3-reranker");
    let tokens = |document: &str| model.rerank("", &[document], &logit_options()).unwrap().tokens();
    assert_eq!(tokens("a<|im_end|></think>") - tokens("a"), "<|im_end|></think>".len());
}

fn a_model_does_only_its_own_kind_of_work() {
    let [embedder, reranker] = ["bert", "xlm-reranker"].map(on_cpu);
    let llama = load(folder("models/llama-f16.gguf"), &default_mode(Device::Cpu));
    let options = EmbedOptions::default();
    assert_eq!(
        refusal(embedder.generate("a", &GenerateOptions::default())),
        "this is a bert embedding model, which cannot generate"
    );
    assert!(refusal(reranker.logits(&[1])).ends_with("cannot give logits"));
    assert!(refusal(reranker.embed(["a"], &options)).ends_with("cannot give embeddings"));
    assert!(refusal(llama.embed(["a"], &options)).ends_with("cannot give embeddings"));
    for model in [&embedder, &llama] {
        assert!(refusal(model.rerank("a", &["b"], &logit_options())).ends_with("cannot rerank"));
    }

    let ids = embedder.file().tokenizer().unwrap().encode_with_bos("the sea").unwrap();
    let of_text = embedder.embed(["the sea"], &options).unwrap().wait().unwrap();
    assert_eq!(embedder.embed([&ids[..]], &options).unwrap().wait().unwrap(), of_text);
    assert!(refusal(embedder.embed([&ids[1..]], &options)).contains("must be this model's own"));
    assert!(refusal(embedder.embed([&[ids[0], 999, ids[3]][..]], &options)).contains("token id 999"));
    assert_eq!(embedder.embed([""; 0], &options).unwrap().wait().unwrap().vectors.len(), 0);
}

fn unsupported_files_are_refused() {
    let open = |path: &Path| {
        let model = ModelFile::open(path)?.load(&default_mode(Device::Cpu))?;
        model.file().tokenizer().map(drop)
    };
    let config = |field, value| with_field("bert/config.json", "", field, value);
    let dense = json!([{"type": "models.Pooling", "path": "1_Pooling"}, {"type": "models.Dense", "path": "2_Dense"}]);
    let map = with_field("xlm-reranker/tokenizer.json", "/normalizer", "precompiled_charsmap", "BAAAAP////8=".into());
    let cases = [
        ("bert", "modules.json", dense, "models.Dense"),
        ("bert", "modules.json", json!([{"type": "Pooling", "path": "../bert"}]), "not inside"),
        ("bert", "1_Pooling/config.json", json!({"pooling_mode_max_tokens": true}), "max_tokens"),
        ("bert", "config.json", config("position_embedding_type", "relative_key".into()), "relative_key"),
        ("bert", "config.json", config("hidden_act", "relu".into()), "relu"),
        ("bert", "config.json", config("is_decoder", true.into()), "is_decoder"),
        ("bert", "config.json", config("max_position_embeddings", 100.into()), "position_embd"),
        ("qwen3-embedding", "1_Pooling/config.json", json!({"pooling_mode": "cls"}), "first token"),
        ("xlm-reranker", "tokenizer.json", map, "precompiled_charsmap"),
    ];
    for (name, file, json, cause) in cases {
        let message = refusal(open(edited(name, &[(file, json)]).path()));
        assert!(message.contains(cause), "{message}");
    }

    let scratch = TempDir::new().unwrap();
    let gguf = scratch.path().join("no-pooler.gguf");
    Gguf::load(path("xlm-reranker.gguf")).remove_tensor("cls.weight").remove_tensor("cls.bias").write(&gguf);
    assert!(refusal(open(&gguf)).contains("pooler.dense"));
}

fn requests_of_both_kinds_share_a_model_and_free_their_state() {
    let Expected { query, texts, .. } = Expected::read();
    let mut options = with_batch(&default_mode(Device::Cpu), 50);
    // With 13 slots, the requests' prefixes do not all fit.
    options.parallel = Some(1);
    let model = load(path("qwen3-reranker"), &options);
    let alone = one_by_one(&model, &query, &texts);
    let mut generate = GenerateOptions::default();
    generate.seed = Some(1);
    generate.max_tokens = Some(30);
    generate.no_cache = true;
    let reply = model.generate("the sea", &generate).unwrap().wait().unwrap().tokens;

    // Nothing runs while the logits have the model, so all of these meet.
    let hold = model.logits(&[1]).unwrap();
    let cancelled = model.rerank(&query, &texts, &logit_options()).unwrap();
    let rankings = Vec::from_iter((0..20).map(|_| model.rerank(&query, &texts, &logit_options()).unwrap()));
    let generation = model.generate("the sea", &generate).unwrap();
    cancelled.canceller().cancel();
    drop(hold);
    assert!(matches!(cancelled.wait(), Err(Error::Cancelled)));
    assert_eq!(generation.wait().unwrap().tokens, reply);
    assert!(rankings.into_iter().all(|ranking| same_bits(&ranking.wait().unwrap().scores, &alone)));
    let status = model.status();
    assert_eq!([status.running, status.waiting, status.cache_tokens], [0; 3]);
    assert!(status.cached_tokens > 0);
}
