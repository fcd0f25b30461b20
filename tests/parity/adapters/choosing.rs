//! Requests that choose among a model's adapters.

use std::path::{Path, PathBuf};

use libtest_mimic::Trial;
use tempfile::TempDir;
use tensorweld::{Device, EmbedOptions, GenerateOptions, LoadOptions, Model, ModelFile, Prompt, Reply, SplitMode};

use super::peft::{Expected, Peft};
use crate::fixture::{Fixture, case, default_mode, folder};
use crate::gpu::Gpu;

/// A rotated recurrent model, and one with MLA, experts and an MTP head.
const BASES: [&str; 2] = ["models/bonsai2-tied.gguf", "models/glm-dsa.gguf"];
/// A model whose embedding and head are adapted too.
const SMALL_BASE: &str = "models/llama-rotated.gguf";
const CHOICES: [Option<&str>; 3] = [None, Some("wide"), Some("narrow")];

pub fn cases(gpus: &[Gpu]) -> Vec<Trial> {
    let mut cases = Vec::new();
    for base in BASES.into_iter().chain([SMALL_BASE]) {
        let mut add = |kind: String, options: LoadOptions, is_quick: bool| {
            let test = move || each_request_of_a_mixed_batch_gets_its_solo_reply(base, &options);
            cases.push(case(format!("adapters::mixed::{kind}::{base}"), test).with_ignored_flag(!is_quick));
        };
        add("cpu".to_owned(), default_mode(Device::Cpu), true);
        let mut two_ranks = default_mode(Device::Cpu);
        two_ranks.devices.push(Device::Cpu);
        two_ranks.split_mode = SplitMode::Tensor;
        add("ranks".to_owned(), two_ranks, base == SMALL_BASE);
        for &Gpu { device, is_software } in gpus {
            add(format!("gpu::{device}"), default_mode(device), !is_software);
            let mut offloading = default_mode(device);
            offloading.cpu_experts = usize::MAX;
            if base == BASES[1] {
                add(format!("gpu::{device}::offloaded_experts"), offloading, !is_software);
            }
        }
    }
    cases.push(case("adapters::prefix_cache".to_owned(), cached_prefixes_never_cross_adapters));
    cases.push(case("adapters::embeddings".to_owned(), an_embedding_model_takes_adapters));
    cases
}

/// Writes the adapters of [`CHOICES`]. The narrow one has fewer modules, and values that need single precision.
fn write_adapters(base: &str, parent: &Path) -> Vec<PathBuf> {
    let wide = Expected::of(base).adapter();
    let mut narrow = wide.clone();
    narrow.tensors.retain(|name, _| !name.contains("up_proj") && !name.contains("o_proj"));
    narrow.tensors.values_mut().flat_map(|(_, values)| values).for_each(|value| *value = 0.7 * *value + 0.01);
    vec![wide.write(parent, "wide"), narrow.write(parent, "narrow")]
}

fn load(base: &str, options: &LoadOptions, lora: &[PathBuf], adapters: &[PathBuf]) -> Model {
    let mut options = options.clone();
    options.lora = lora.to_vec();
    options.adapters = adapters.to_vec();
    options.no_images = true;
    ModelFile::open(folder(base)).unwrap().load(&options).unwrap()
}

fn asking(adapter: Option<&str>) -> GenerateOptions {
    let mut options = GenerateOptions::default();
    options.adapter = adapter.map(String::from);
    options.max_tokens = Some(12);
    options.seed = Some(1);
    options.ignore_eos = true;
    options.scores = Some(0);
    options
}

/// A reply's tokens, each with the bits of its log-probability.
fn bits(reply: &Reply) -> Vec<(u32, u32)> {
    reply.tokens.iter().copied().zip(reply.scores.iter().map(|score| score.log_probability.to_bits())).collect()
}

/// The solo replies come without drafts, from models that have only the one adapter, or none.
fn each_request_of_a_mixed_batch_gets_its_solo_reply(base: &str, options: &LoadOptions) {
    let scratch = TempDir::new().unwrap();
    let adapters = write_adapters(base, scratch.path());
    let tokens = Fixture::new(base).tokens;
    let prompts = [&tokens[..70], &tokens[..70], &tokens[5..14]];
    let solo = [&[][..], &adapters[..1], &adapters[1..]].map(|lora| {
        let mut options = options.clone();
        options.no_drafts = true;
        let model = load(base, &options, lora, &[]);
        prompts.map(|prompt| bits(&model.generate(Prompt::Tokens(prompt), &asking(None)).unwrap().wait().unwrap()))
    });
    assert!(solo[0] != solo[1] && solo[0] != solo[2] && solo[1] != solo[2]);

    let model = load(base, options, &[], &adapters);
    let mut generations = Vec::new();
    for (nth, prompt) in prompts.into_iter().enumerate() {
        for (adapter, solo) in CHOICES.into_iter().zip(&solo) {
            generations.push((model.generate(Prompt::Tokens(prompt), &asking(adapter)).unwrap(), adapter, &solo[nth]));
        }
    }
    let mut drafted = 0;
    for (generation, adapter, solo) in generations {
        let reply = generation.wait().unwrap();
        assert_eq!(&bits(&reply), solo, "with {adapter:?}");
        drafted += reply.drafted;
    }
    assert!(drafted > 0 || base != BASES[1], "the MTP head drafted nothing");
}

fn cached_prefixes_never_cross_adapters() {
    let scratch = TempDir::new().unwrap();
    let adapters = write_adapters(SMALL_BASE, scratch.path());
    let tokens = Fixture::new(SMALL_BASE).tokens.repeat(2);
    let mut options = default_mode(Device::Cpu);
    options.spill_dir = Some(scratch.path().join("spill"));
    let ask = |model: &Model, adapter, salt: &str| {
        let mut options = asking(adapter);
        options.cache_salt = salt.to_owned();
        let reply = model.generate(Prompt::Tokens(&tokens), &options).unwrap().wait().unwrap();
        (reply.cached_tokens > 0, bits(&reply))
    };

    let model = load(SMALL_BASE, &options, &[], &adapters);
    let first = CHOICES.map(|adapter| ask(&model, adapter, ""));
    assert!(first.iter().all(|(is_cached, _)| !is_cached));
    let hits = first.clone().map(|(_, bits)| (true, bits));
    assert_eq!(CHOICES.map(|adapter| ask(&model, adapter, "")), hits);
    assert_eq!(ask(&model, CHOICES[1], "salt"), first[1]);
    drop(model);

    // On disk, a prefix belongs to an adapter's weights, and not to its name or its place.
    let reversed = load(SMALL_BASE, &options, &[], &[adapters[1].clone(), adapters[0].clone()]);
    assert_eq!(CHOICES.map(|adapter| ask(&reversed, adapter, "")), hits);
    drop(reversed);
    assert_eq!(ask(&load(SMALL_BASE, &options, &[], &[]), None, ""), hits[0]);
    assert_eq!(ask(&load(SMALL_BASE, &options, &adapters[..1], &[]), None, ""), first[1]);
    let mut retrained = Expected::of(SMALL_BASE).adapter();
    retrained.tensors.values_mut().next().unwrap().1[5] += 0.5;
    let retrained = load(SMALL_BASE, &options, &[], &[retrained.write(scratch.path(), "wide")]);
    assert!(!ask(&retrained, CHOICES[1], "").0);
}

fn an_embedding_model_takes_adapters() {
    let scratch = TempDir::new().unwrap();
    let options = default_mode(Device::Cpu);
    for base in ["retrieval/bert", "retrieval/bert.gguf"] {
        let embed = |model: &Model, adapter: Option<&str>| {
            let mut options = EmbedOptions::default();
            options.adapter = adapter.map(String::from);
            model.embed([Prompt::Raw("a tree")], &options).unwrap().wait().unwrap().vectors
        };
        let plain = load(base, &options, &[], &[]);
        let width = plain.embedding_size().unwrap();
        let adapter = Peft::new().with_module("encoder.layer.0.attention.self.value", width, width);
        let adapter = [adapter.write(scratch.path(), "tuned")];
        let choosing = load(base, &options, &[], &adapter);
        assert_eq!(embed(&choosing, None), embed(&plain, None));
        assert_ne!(embed(&choosing, Some("tuned")), embed(&plain, None));
        assert_eq!(embed(&choosing, Some("tuned")), embed(&load(base, &options, &adapter, &[]), None));
    }
}
