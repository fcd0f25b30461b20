//! Tests of the model runner, and the fixtures and helpers that other tests of the runtime share.

mod devices;
mod offload;
mod pipeline;

use std::path::{Path, PathBuf};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use tensorweld_codegen::sampling::SamplingParams;
use tensorweld_codegen::{Bucket, Executor};
use tensorweld_formats::Checkpoint;
use tensorweld_graph::{Batch, PAGE_TOKENS};

use super::*;
use crate::device::Machine;
use crate::kv_cache::{Capacity, Sequence};
use crate::load::{Loaded, ModelSpec, Placement};
use crate::{Device, Error, LoadOptions, Result};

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

/// One of each family whose fixture is as its publisher's tools make it, and Gemma 4 with shared KV caches.
pub(crate) const PUBLISHED: [&str; 19] = [
    "../published/qwen2.gguf",
    "../published/qwen3_moe.gguf",
    "../published/qwen3_vl.gguf",
    "../published/qwen3_vl_moe.gguf",
    "../published/qwen3_next.gguf",
    "../published/gpt_oss-mxfp4.gguf",
    "../published/mistral3.gguf",
    "../published/phi3.gguf",
    "../published/gemma3.gguf",
    "../published/gemma4-e2b.gguf",
    "../published/deepseek_v3.gguf",
    "../published/deepseek_v32.gguf",
    "../published/glm4_moe.gguf",
    "../published/minimax_m2.gguf",
    "../published/granite.gguf",
    "../published/granitemoe.gguf",
    "../published/granitemoehybrid.gguf",
    "../published/lfm2.gguf",
    "../published/lfm2_moe.gguf",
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

pub(crate) fn load_with(path: &Path, options: &LoadOptions) -> Result<ModelRunner> {
    Loaded::new(&Checkpoint::open(path)?, options, &Machine::this(), &|_| std::ops::ControlFlow::Continue(()))
        .map(|loaded| loaded.runner)
}

pub(crate) fn load(name: &str) -> ModelRunner {
    load_with(&path(name), &on_cpu()).unwrap()
}

pub(crate) fn random_tokens(seed: u64, length: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..length).map(|_| random.u32(..300)).collect()
}

/// One forward pass of a single sequence.
fn forward_one<'e>(
    runner: &'e mut ModelRunner,
    sequence: &mut Sequence,
    tokens: &[u32],
    logits: LogitsFor,
) -> Result<&'e [f32]> {
    runner.forward(&mut [SequenceInput { sequence, tokens, logits }])
}

/// The logits after the last token, from a model that has seen nothing else.
fn solo(name: &str, tokens: &[u32]) -> Vec<f32> {
    let mut runner = load(name);
    let mut sequence = Sequence::default();
    forward_one(&mut runner, &mut sequence, tokens, LogitsFor::Last).unwrap().to_vec()
}

#[test]
fn a_batch_mixes_prefill_and_decode_without_changing_either() {
    for name in [DENSE, RECURRENT] {
        let mut runner = load(name);
        let prompts = [random_tokens(1, 70), random_tokens(2, 90), random_tokens(3, 2)];
        let [mut decoding, mut prefilling, mut short] = [(); 3].map(|()| Sequence::default());
        forward_one(&mut runner, &mut decoding, &prompts[0][..69], LogitsFor::None).unwrap();
        let mut inputs = [
            SequenceInput { sequence: &mut decoding, tokens: &prompts[0][69..], logits: LogitsFor::Last },
            SequenceInput { sequence: &mut prefilling, tokens: &prompts[1][..80], logits: LogitsFor::None },
            SequenceInput { sequence: &mut short, tokens: &prompts[2], logits: LogitsFor::All },
        ];
        let want = [solo(name, &prompts[0]), solo(name, &prompts[2][..1]), solo(name, &prompts[2])].concat();
        assert_eq!(runner.forward(&mut inputs).unwrap(), want, "{name}");
        assert_eq!(
            forward_one(&mut runner, &mut prefilling, &prompts[1][80..], LogitsFor::Last).unwrap(),
            solo(name, &prompts[1])
        );
    }
}

#[test]
fn a_truncated_or_reopened_sequence_shows_no_trace_of_its_past() {
    for (name, kept) in [(DENSE, 65), (RECURRENT, 0)] {
        let mut runner = load(name);
        let old = random_tokens(1, 150);
        let new = [&old[..65], &random_tokens(2, 10)].concat();
        let mut sequence = Sequence::default();
        forward_one(&mut runner, &mut sequence, &old, LogitsFor::None).unwrap();
        assert_eq!(runner.truncate(&mut sequence, 150), 150);
        assert_eq!(runner.truncate(&mut sequence, 65), kept);
        assert_eq!(forward_one(&mut runner, &mut sequence, &new[kept..], LogitsFor::Last).unwrap(), solo(name, &new));

        runner.free(sequence);
        let mut sequence = Sequence::default();
        assert_eq!(
            forward_one(&mut runner, &mut sequence, &old[99..], LogitsFor::Last).unwrap(),
            solo(name, &old[99..])
        );
        assert_eq!(runner.reserved, Capacity { slots: 1, pages: 3 }, "state is reused, and grows only with use");
    }
}

#[test]
fn a_refused_batch_leaves_its_sequences_as_they_were() {
    let options = LoadOptions { context: Some(8), ..on_cpu() };
    let mut runner = load_with(&path(RECURRENT), &options).unwrap();
    let mut sequence = Sequence::default();
    let tokens = random_tokens(1, 9);
    forward_one(&mut runner, &mut sequence, &tokens[..5], LogitsFor::None).unwrap();
    let overflow = forward_one(&mut runner, &mut sequence, &tokens[5..], LogitsFor::Last);
    assert!(matches!(overflow, Err(Error::ContextOverflow { needed: 9, context: 8 })));
    let unknown = forward_one(&mut runner, &mut sequence, &[1, 320], LogitsFor::Last);
    assert!(matches!(unknown, Err(Error::UnknownToken { token: 320, vocabulary: 320 })));
    assert_eq!(
        forward_one(&mut runner, &mut sequence, &tokens[5..8], LogitsFor::Last).unwrap(),
        solo(RECURRENT, &tokens[..8])
    );
}

/// Offsets of the bytes that follow each name in a GGUF's header: a key's type and value, or a tensor's shape and
/// place.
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
            let mut file = original.clone();
            let path = folder.path().join("mutated.gguf");
            for &(offset, value) in &edits { file[offset..offset + 4].copy_from_slice(&value.to_le_bytes()); }
            std::fs::write(&path, file).unwrap();
            let run = || -> Result<bool> {
                // `auto` sizes a model for a GPU first, which may refuse it but must not panic.
                let checkpoint = Checkpoint::open(&path)?;
                let on_gpu = LoadOptions { devices: vec![Device::Cuda(0)], ..on_cpu() };
                let bare = Machine::with(Err(""), Err(""));
                _ = Placement::for_inspection(&ModelSpec::new(&checkpoint, &on_gpu)?, &on_gpu, &bare);
                let mut runner = load_with(&path, &on_cpu())?;
                let mut sequence = Sequence::default();
                let vocabulary = runner.vocabulary;
                Ok(forward_one(&mut runner, &mut sequence, &[0, 0], LogitsFor::Last)?.len() == vocabulary)
            };
            match run() {
                Ok(whole_row) => prop_assert!(whole_row),
                Err(error) => prop_assert!(!matches!(error, Error::Resources(_)), "{error}"),
            }
        });
    }
}
