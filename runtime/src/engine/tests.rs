mod devices;
mod row_check;
mod several;

use std::path::{Path, PathBuf};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use tensorweld_formats::Checkpoint;

use super::*;
use crate::device::Machine;
use crate::placement::Placement;
use crate::{Device, LoadOptions};

pub(crate) const DENSE: &str = "llama-q4_0.gguf";
pub(crate) const RECURRENT: &str = "bonsai2-tied.gguf";
pub(crate) const SPARSE: &str = "glm-dsa.gguf";
/// One of each family that those leave out, and a quantised folder.
pub(crate) const OTHERS: [&str; 8] = [
    "deepseek4.gguf",
    "gemma4.gguf",
    "glm5next.gguf",
    "nemotron_h_moe.gguf",
    "qwen4exp.gguf",
    "qwen35moe.gguf",
    "qwen35moe-mlx",
    "qwen3-yarn.gguf",
];

pub(crate) fn path(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/models").join(name)
}

pub(crate) fn on_cpu() -> LoadOptions {
    LoadOptions { devices: vec![Device::Cpu], ..LoadOptions::default() }
}

/// With the DFlash drafter of [`RECURRENT`] or of [`DENSE`].
pub(crate) fn with_dflash(name: &str) -> LoadOptions {
    let file = if name == DENSE { "llama-q4_0" } else { name };
    LoadOptions { drafter: Some(path("../drafters").join(file)), ..on_cpu() }
}

pub(crate) fn load_with(path: &Path, options: &LoadOptions) -> Result<Engine> {
    Loaded::new(&Checkpoint::open(path)?, options, &Machine::this(), &|_| std::ops::ControlFlow::Continue(()))
        .map(|loaded| loaded.engine)
}

pub(crate) fn load(name: &str) -> Engine {
    load_with(&path(name), &on_cpu()).unwrap()
}

pub(crate) fn text(seed: u64, length: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..length).map(|_| random.u32(..300)).collect()
}

/// One step of a single sequence.
fn feed<'e>(engine: &'e mut Engine, sequence: &mut Sequence, tokens: &[u32], logits: Logits) -> Result<&'e [f32]> {
    engine.step(&mut [Feed { sequence, tokens, logits }])
}

/// The logits after the last token, from an engine that has seen nothing else.
fn solo(name: &str, tokens: &[u32]) -> Vec<f32> {
    let mut engine = load(name);
    let mut sequence = Sequence::default();
    feed(&mut engine, &mut sequence, tokens, Logits::Last).unwrap().to_vec()
}

#[test]
fn a_step_mixes_prefill_and_decode_without_changing_either() {
    for name in [DENSE, RECURRENT] {
        let (mut engine, texts) = (load(name), [text(1, 70), text(2, 90), text(3, 2)]);
        let [mut decoding, mut prefilling, mut short] = [(); 3].map(|()| Sequence::default());
        feed(&mut engine, &mut decoding, &texts[0][..69], Logits::None).unwrap();
        let mut feeds = [
            Feed { sequence: &mut decoding, tokens: &texts[0][69..], logits: Logits::Last },
            Feed { sequence: &mut prefilling, tokens: &texts[1][..80], logits: Logits::None },
            Feed { sequence: &mut short, tokens: &texts[2], logits: Logits::All },
        ];
        let want = [solo(name, &texts[0]), solo(name, &texts[2][..1]), solo(name, &texts[2])].concat();
        assert_eq!(engine.step(&mut feeds).unwrap(), want, "{name}");
        assert_eq!(feed(&mut engine, &mut prefilling, &texts[1][80..], Logits::Last).unwrap(), solo(name, &texts[1]));
    }
}

#[test]
fn a_rewound_or_reopened_sequence_shows_no_trace_of_its_past() {
    for (name, kept) in [(DENSE, 65), (RECURRENT, 0)] {
        let (mut engine, old) = (load(name), text(1, 150));
        let new = [&old[..65], &text(2, 10)].concat();
        let mut sequence = Sequence::default();
        feed(&mut engine, &mut sequence, &old, Logits::None).unwrap();
        assert_eq!(engine.rewind(&mut sequence, 150), 150);
        assert_eq!(engine.rewind(&mut sequence, 65), kept);
        assert_eq!(feed(&mut engine, &mut sequence, &new[kept..], Logits::Last).unwrap(), solo(name, &new));

        engine.close(sequence);
        let mut sequence = Sequence::default();
        assert_eq!(feed(&mut engine, &mut sequence, &old[99..], Logits::Last).unwrap(), solo(name, &old[99..]));
        assert_eq!(engine.reserved, Capacity { slots: 1, pages: 3 }, "state is reused, and grows only with use");
    }
}

#[test]
fn a_refused_step_leaves_its_sequences_as_they_were() {
    let options = LoadOptions { context: Some(8), ..on_cpu() };
    let mut engine = load_with(&path(RECURRENT), &options).unwrap();
    let (mut sequence, tokens) = (Sequence::default(), text(1, 9));
    feed(&mut engine, &mut sequence, &tokens[..5], Logits::None).unwrap();
    let overflow = feed(&mut engine, &mut sequence, &tokens[5..], Logits::Last);
    assert!(matches!(overflow, Err(Error::ContextOverflow { needed: 9, context: 8 })));
    let unknown = feed(&mut engine, &mut sequence, &[1, 320], Logits::Last);
    assert!(matches!(unknown, Err(Error::UnknownToken { token: 320, vocabulary: 320 })));
    assert_eq!(feed(&mut engine, &mut sequence, &tokens[5..8], Logits::Last).unwrap(), solo(RECURRENT, &tokens[..8]));
}

/// Offsets of the bytes that follow each name in a GGUF's header: a key's type and value, or a tensor's shape and place.
fn header_fields(file: &[u8], checkpoint: &Checkpoint) -> Vec<usize> {
    let keys = checkpoint.metadata().keys().filter(|key| !key.starts_with("tokenizer"));
    let names = keys.chain(checkpoint.tensors().map(|tensor| tensor.name.as_str()));
    let header = &file[..file.len() - checkpoint.tensors().map(|tensor| tensor.byte_len() as usize).sum::<usize>()];
    let end_of =
        |name: &str| header.windows(name.len()).rposition(|bytes| bytes == name.as_bytes()).unwrap() + name.len();
    names.map(end_of).flat_map(|end| [end + 4, end + 12]).collect()
}

#[test]
fn a_model_with_a_mutated_header_is_refused_or_runs() {
    let folder = tempfile::tempdir().unwrap();
    for name in [RECURRENT, "qwen3-yarn.gguf", "llama-linear-rope.gguf"] {
        let original = std::fs::read(path(name)).unwrap();
        let fields = header_fields(&original, &Checkpoint::open(&path(name)).unwrap());
        let value = prop_oneof![0..10u32, (0..32u32).prop_map(|bit| 1 << bit), Just(u32::MAX), any::<u32>()];
        let config = Config { cases: 150, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() };
        proptest!(config, |(edits in prop::collection::vec((prop::sample::select(fields), value), 1..3))| {
            let (mut file, path) = (original.clone(), folder.path().join("mutated.gguf"));
            edits.iter().for_each(|&(at, value)| file[at..at + 4].copy_from_slice(&value.to_le_bytes()));
            std::fs::write(&path, file).unwrap();
            let run = || -> Result<bool> {
                // `auto` sizes a model for a GPU first, which may refuse it but must not panic.
                let (checkpoint, on_gpu) = (Checkpoint::open(&path)?, LoadOptions { devices: vec![Device::Cuda(0)], ..on_cpu() });
                let bare = Machine::with(Err(""), Err(""));
                _ = Placement::for_inspection(&Blueprint::new(&checkpoint, &on_gpu)?, &on_gpu, &bare);
                let mut engine = load_with(&path, &on_cpu())?;
                let (mut sequence, vocabulary) = (Sequence::default(), engine.vocabulary);
                Ok(feed(&mut engine, &mut sequence, &[0, 0], Logits::Last)?.len() == vocabulary)
            };
            match run() {
                Ok(whole_row) => prop_assert!(whole_row),
                Err(error) => prop_assert!(!matches!(error, Error::Resources(_)), "{error}"),
            }
        });
    }
}
