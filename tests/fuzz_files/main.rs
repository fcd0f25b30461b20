//! However a model's files are damaged, using them gives an error or a result: no panic, and no memory without bound.
//!
//! Each case is made from its seed alone. `TENSORWELD_FUZZ_SECONDS` makes each test go on for that long, with new
//! seeds, and `TENSORWELD_FUZZ_SEED` sets the first.

mod folder;
mod gguf;
mod limits;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, fs};

use fastrand::Rng;
use tempfile::TempDir;
use tensorweld::{Chat, Device, GenerateOptions, Image, LoadOptions, Message, ModelFile, Prompt};

/// The cases of each test in an ordinary run.
const QUICK_CASES: u64 = 100;
/// Numbers at the edges of the ranges that sizes, counts and offsets have.
const EDGES: [u64; 18] = [
    0,
    1,
    2,
    3,
    4,
    7,
    16,
    31,
    128,
    1024,
    1 << 16,
    1 << 20,
    1 << 24,
    (1 << 31) - 1,
    1 << 32,
    1 << 44,
    1 << 63,
    u64::MAX,
];
const FLOATS: [f64; 9] = [0.0, -1.0, 1e-45, 1e-6, 0.5, 1.0, 1e9, 3e38, 1e308];
const WORDS: [&str; 16] = [
    "",
    "yarn",
    "linear",
    "llama3",
    "proportional",
    "sliding_attention",
    "full_attention",
    "llama",
    "gemma4",
    "gpt2",
    "qwen35",
    "nvfp4",
    "fp8",
    "../x",
    "<|im_end|>",
    "é\n▁ \u{0}",
];

/// What a damaged file is used as.
#[derive(Clone, Copy)]
enum Role {
    Model,
    /// Of this model.
    Projector(&'static str),
    Drafter(&'static str),
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn pick<'a, T>(rng: &mut Rng, items: &'a [T]) -> &'a T {
    &items[rng.usize(..items.len())]
}

/// A number near `old`, or at some edge.
fn other_number(rng: &mut Rng, old: u64) -> u64 {
    let edge = *pick(rng, &EDGES);
    *pick(rng, &[old.wrapping_add(1), old.wrapping_sub(1), old.wrapping_mul(2), old / 2, edge, edge])
}

/// Another shape, which often has as many elements.
fn reshape(rng: &mut Rng, shape: &mut Vec<u64>) {
    let axis = rng.usize(..shape.len().max(1));
    match rng.u8(..6) {
        _ if shape.is_empty() => shape.push(*pick(rng, &EDGES)),
        0 => shape.insert(rng.usize(..=shape.len()), 1),
        1 => shape.reverse(),
        2 => *shape = vec![shape.iter().fold(1, |all, &axis| u64::wrapping_mul(all, axis))],
        3 => _ = shape.remove(axis),
        4 => {
            shape[axis] /= 2;
            shape.insert(axis, 2);
        }
        _ => shape[axis] = other_number(rng, shape[axis]),
    }
}

/// Cuts or repeats a tensor's data in proportion to a change of its shape, unless that would make it large.
fn refit(data: &mut Vec<u8>, old: &[u64], new: &[u64]) {
    let count = |shape: &[u64]| shape.iter().map(|&axis| axis as f64).product::<f64>();
    let length = (data.len() as f64 * count(new) / count(old)) as usize;
    if length <= 1 << 20 {
        *data = data.iter().copied().cycle().take(length).collect();
    }
}

/// Cuts a file short, or overwrites a few of its first `header` bytes.
fn damage_bytes(rng: &mut Rng, bytes: &mut Vec<u8>, header: usize) {
    let at = rng.usize(..=header.min(bytes.len()));
    let patch = match rng.u8(..4) {
        0 => return bytes.truncate(rng.usize(..=bytes.len())),
        1 => vec![rng.u8(..)],
        2 => vec![rng.u8(b'0'..=b'9')],
        _ => pick(rng, &EDGES).to_le_bytes()[..*pick(rng, &[4, 8])].to_vec(),
    };
    for (byte, new) in bytes[at..].iter_mut().zip(patch) {
        *byte = new;
    }
}

/// Does with a file all that a user can, until something refuses it.
fn exercise(path: &Path, role: Role) -> tensorweld::Result<()> {
    let mut options = LoadOptions::default();
    options.devices = vec![Device::Cpu];
    options.threads = Some(1);
    options.context = Some(64);
    options.batch = Some(16);
    options.memory_limits = vec![limits::MAX_BYTES as u64 / 4];
    match role {
        Role::Model => {}
        Role::Projector(_) => options.projector = Some(path.to_owned()),
        Role::Drafter(_) => options.drafter = Some(path.to_owned()),
    }
    let file = match role {
        Role::Model => ModelFile::open(path)?,
        Role::Projector(model) | Role::Drafter(model) => ModelFile::open(fixture(model))?,
    };
    if let Ok(tokenizer) = file.tokenizer() {
        let ids = tokenizer.encode_with_bos("It's  42 trees, 盆栽<|im_end|>\n").unwrap_or_default();
        for id in ids.into_iter().chain([0, u32::MAX]) {
            drop(tokenizer.bytes(id));
        }
        let chat = Chat::new([Message::user("Hello")]);
        _ = file.chat_template().map(|template| template.prompt(&chat, tokenizer));
    }
    file.info(&options)?;
    let model = file.load(&options)?;
    let last = model.vocabulary() as u32 - 1;
    if model.sees_images() {
        let image = Image::open(fixture("images/tall.png"))?;
        model.logits_with_images(&[0, last - 1, 0], &[image])?.next_batch()?;
    }
    model.logits(&[0, last, 0, 0, last])?.next_batch()?;
    let mut reply = GenerateOptions::default();
    reply.max_tokens = Some(3);
    reply.seed = Some(1);
    match model.generate(Prompt::Tokens(&[0, last]), &reply).and_then(|reply| reply.wait()) {
        Err(tensorweld::Error::Lost(why)) => panic!("{why}"),
        _ => Ok(()),
    }
}

/// `write` puts a damaged model into a folder, and returns its path and its role.
fn fuzz(write: impl Fn(&mut Rng, &Path) -> (PathBuf, Role)) {
    let setting = |name: &str| env::var(name).ok().map(|text| text.parse::<u64>().expect("a number"));
    let duration = setting("TENSORWELD_FUZZ_SECONDS").map(Duration::from_secs);
    let first = setting("TENSORWELD_FUZZ_SEED").unwrap_or_else(|| duration.map_or(0, |_| fastrand::u32(..).into()));
    let start = Instant::now();
    let goes_on = |seed: &u64| duration.map_or(seed - first < QUICK_CASES, |duration| start.elapsed() < duration);

    let mut cases = 0;
    let mut ran = 0;
    let mut failures = Vec::new();
    for seed in (first..).take_while(goes_on) {
        let scratch = TempDir::new().unwrap();
        let (path, role) = write(&mut Rng::with_seed(seed), scratch.path());
        let _watch = limits::Watch::new(seed, duration.is_some());
        match catch_unwind(AssertUnwindSafe(|| exercise(&path, role))) {
            Ok(result) => ran += u64::from(result.is_ok()),
            Err(_) => {
                eprintln!("seed {seed} panicked; its files are kept in {}", scratch.keep().display());
                failures.push(seed);
            }
        }
        cases += 1;
    }
    println!("{cases} cases from seed {first}, of which {ran} ran");
    assert!(failures.is_empty(), "these seeds panicked: {failures:?}");
    assert!(cases < QUICK_CASES || (cases / 20..cases * 9 / 10).contains(&ran), "{ran} of {cases} cases ran");
}

/// The fixtures in some folders whose paths pass a test, as models.
fn models_in(folders: &[&str], wanted: impl Fn(&Path) -> bool) -> Vec<(PathBuf, Role)> {
    let entries = folders.iter().flat_map(|name| fs::read_dir(fixture(name)).unwrap());
    let mut paths = Vec::from_iter(entries.map(|entry| entry.unwrap().path()).filter(|path| wanted(path)));
    paths.sort();
    paths.into_iter().map(|path| (path, Role::Model)).collect()
}
