//! Drafters from a second file against their publishers' implementations, and how they are found or refused.

use std::fs;
use std::path::Path;

use libtest_mimic::Trial;
use tempfile::TempDir;
use tensorweld::{Device, LoadOptions, Model, ModelFile};

use crate::fixture::{FLOAT_TOLERANCE, case, float_mode, folder, read_floats, read_ids, row_errors, with_batch};
use crate::gpu::Gpu;

/// The logit that the fixtures have for a token outside a drafter's vocabulary.
const NEVER: f32 = -1e4;

/// A drafter with its model.
#[derive(Clone, Copy)]
struct Pair {
    /// A name in `tests/fixtures/drafters`.
    drafter: &'static str,
    /// A name in `tests/fixtures`.
    model: &'static str,
    /// The stem of the expected drafts and logits, beside the drafter.
    expected: &'static str,
    /// The stem of the file with the model's tokens.
    tokens: &'static str,
    /// Whether a software adapter runs it without `--ignored`.
    is_quick: bool,
}

impl Pair {
    const fn new(drafter: &'static str, model: &'static str) -> Self {
        Self { drafter, model, expected: drafter, tokens: model, is_quick: false }
    }

    const fn deepseek(drafter: &'static str, model: &'static str) -> Self {
        Self { expected: "deepseek_v4", tokens: "folders/deepseek_v4", ..Self::new(drafter, model) }
    }

    const fn quick(self) -> Self {
        Self { is_quick: true, ..self }
    }
}

const DEEPSEEK: Pair = Pair::deepseek("deepseek_v4/mtp-tiny-BF16.gguf", "drafters/deepseek_v4/tiny-BF16.gguf");
const ASSISTANT: Pair = Pair::new("gemma4-e2b-assistant.gguf", "published/gemma4-e2b.gguf").quick();

const PAIRS: [Pair; 12] = [
    Pair::new("bonsai2-tied.gguf", "models/bonsai2-tied.gguf").quick(),
    Pair::new("llama-q4_0", "models/llama-q4_0.gguf"),
    DEEPSEEK,
    Pair::deepseek("deepseek_v4-mlx", "folders/deepseek_v4"),
    ASSISTANT,
    Pair::new("gemma4-e2b-assistant", "published/gemma4-e2b"),
    Pair::new("gemma4_unified-assistant", "published/gemma4_unified"),
    Pair::new("eagle3.gguf", "published/gemma3.gguf").quick(),
    Pair::new("eagle3", "published/gemma3"),
    Pair::new("eagle3-original.gguf", "published/gemma3.gguf"),
    Pair::new("eagle3-original", "published/gemma3.gguf"),
    Pair::new("eagle3-qwen3", "published/deepseek_v3"),
];

pub fn cases(gpus: &[Gpu]) -> Vec<Trial> {
    let mut placements = vec![
        ("reference".to_owned(), vec![Device::Reference], false),
        ("cpu".to_owned(), vec![Device::Cpu], false),
        ("cpu::split".to_owned(), vec![Device::Cpu; 2], false),
    ];
    placements.extend(gpus.iter().map(|gpu| (format!("gpu::{}", gpu.device), vec![gpu.device], gpu.is_software)));
    let mut cases = vec![
        case("drafters::found_beside".into(), a_drafter_is_found_beside_its_model_by_its_name),
        case("drafters::refused".into(), a_drafter_for_another_model_is_refused),
    ];
    for pair in PAIRS {
        for (label, devices, is_software) in placements.clone() {
            let name = format!("{label}::drafters/{}", pair.drafter);
            let test = move || logits_and_drafts_match(pair, devices);
            cases.push(case(name, test).with_ignored_flag(is_software && !pair.is_quick));
        }
    }
    cases
}

fn load(model: &Path, options: &LoadOptions) -> tensorweld::Result<Model> {
    ModelFile::open(model)?.load(options)
}

fn logits_and_drafts_match(pair: Pair, devices: Vec<Device>) {
    let mut options = with_batch(&float_mode(devices[0]), 16);
    options.devices = devices;
    options.drafter = Some(folder("drafters").join(pair.drafter));
    assert_drafts_as_expected(&load(&folder(pair.model), &options).unwrap(), pair);
}

fn assert_drafts_as_expected(model: &Model, pair: Pair) {
    let stem = folder("drafters").join(pair.expected);
    // Each line has the position of the token that a draft follows, and then the greedy draft.
    let expected = Vec::from_iter(fs::read_to_string(stem.with_extension("drafts")).unwrap().lines().map(read_ids));
    let tokens = read_ids(&fs::read_to_string(folder(pair.tokens).with_extension("tokens")).unwrap());

    let mut rows = model.draft_logits(&tokens).unwrap();
    let mut logits = Vec::new();
    for position in 1..=expected[expected.len() - 1][0] {
        let block = rows.next_batch().unwrap().unwrap();
        if let Some(line) = expected.iter().find(|line| line[0] == position) {
            logits.extend(block);
            assert_eq!(rows.greedy_draft().unwrap()[..line.len() - 1], line[1..], "at position {position}");
        }
    }
    // Those logits would dwarf every error among the others.
    let without_never = |logits: Vec<f32>| Vec::from_iter(logits.into_iter().map(|x| if x == NEVER { 0.0 } else { x }));
    let want = without_never(read_floats(stem.with_extension("logits.npy")));
    let errors = row_errors(&without_never(logits), &want, model.vocabulary());
    assert!(errors.iter().all(|&error| error <= FLOAT_TOLERANCE), "{errors:?}");
}

fn a_drafter_is_found_beside_its_model_by_its_name() {
    let options = float_mode(Device::Cpu);
    assert_drafts_as_expected(&load(&folder("drafters/deepseek_v4"), &options).unwrap(), DEEPSEEK);

    for (name, is_found) in [
        ("gemma-4-E2B-it-assistant-Q8_0.gguf", true),
        ("MTP/mtp-gemma-4-E2B-it.gguf", true),
        ("gemma-4-E4B-it-assistant-Q8_0.gguf", false),
    ] {
        let scratch = TempDir::new().unwrap();
        let path = scratch.path().join("gemma-4-E2B-it-UD-Q4_K_XL.gguf");
        fs::create_dir(scratch.path().join("MTP")).unwrap();
        fs::copy(folder(ASSISTANT.model), &path).unwrap();
        fs::copy(folder("drafters").join(ASSISTANT.drafter), scratch.path().join(name)).unwrap();
        let model = load(&path, &options).unwrap();
        assert_eq!(model.draft_logits(&[1, 2]).is_ok(), is_found, "{name}");
        if is_found {
            assert_drafts_as_expected(&model, ASSISTANT);
        }
    }
}

fn a_drafter_for_another_model_is_refused() {
    let mut options = float_mode(Device::Cpu);
    for (drafter, model, cause) in [
        (DEEPSEEK.drafter, "published/qwen2.gguf", "the MTP head of `deepseek4`, not of `qwen2`"),
        ("deepseek_v4-mlx", DEEPSEEK.model, "they must agree"),
        ("gemma4-e2b-assistant", "published/gemma3", "gemma3 models have no assistant"),
        ("gemma4-e2b-assistant", "models/gemma4.gguf", "made for a model with a width of"),
        ("eagle3", "published/qwen2", "which the model does not offer"),
    ] {
        options.drafter = Some(folder("drafters").join(drafter));
        let error = load(&folder(model), &options).err().expect(drafter).to_string();
        assert!(error.contains(cause), "{error}");
    }
    options.drafter = None;
    for drafter in [DEEPSEEK.drafter, ASSISTANT.drafter, "eagle3"] {
        let error = load(&folder("drafters").join(drafter), &options).err().expect(drafter).to_string();
        assert!(error.contains("pass it as --drafter"), "{error}");
    }
}
