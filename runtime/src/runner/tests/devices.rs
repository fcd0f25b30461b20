//! Models on devices with limits: an imitation of a small one, and every GPU at hand.

use std::sync::Mutex;

use tensorweld_codegen::sampling::Sample;
use tensorweld_codegen::{Observation, StateItem};
use tensorweld_driver::{Adapter, Api, testing};
use tensorweld_reference::Sampler;

use super::*;
use crate::sampling::SamplerState;
use crate::{BenchOptions, GenerateOptions, LoadProgress, Model, ModelFile, Sampling};

/// Every digit is a token of its own.
const PROMPT: &str = "0123456789012";
const SMALL_LIMIT: Bucket = Bucket { tokens: 5, outputs: 2 };

/// The CPU, refusing steps beyond [`CRAMPED`], more than eight pages and, if told to, any reading of logits.
struct Limited {
    cpu: Box<dyn Executor>,
    shows_logits: bool,
}

impl Executor for Limited {
    fn reserve(&mut self, slots: usize, pages: usize) -> tensorweld_codegen::Result<()> {
        if pages > 8 {
            Err(tensorweld_codegen::Error::Device("no room".into()))
        } else {
            self.cpu.reserve(slots, pages)
        }
    }

    fn run(&mut self, batch: &Batch) -> tensorweld_codegen::Result<()> {
        assert!(SMALL_LIMIT.admits(batch), "{batch:?}");
        self.cpu.run(batch)
    }

    fn output(&mut self, name: &str) -> tensorweld_codegen::Result<&[f32]> {
        assert!(self.shows_logits, "logits were read back");
        self.cpu.output(name)
    }

    fn sample(
        &mut self,
        output: &str,
        params: &[SamplingParams],
        samples: &mut [Sample],
    ) -> tensorweld_codegen::Result<()> {
        self.cpu.sample(output, params, samples)
    }

    fn copy_state(&mut self, from: StateItem, to: usize) -> tensorweld_codegen::Result<()> {
        self.cpu.copy_state(from, to)
    }

    fn read_state(&mut self, item: StateItem, out: &mut Vec<u8>) -> tensorweld_codegen::Result<()> {
        self.cpu.read_state(item, out)
    }

    fn write_state(&mut self, item: StateItem, bytes: &mut &[u8]) -> tensorweld_codegen::Result<()> {
        self.cpu.write_state(item, bytes)
    }

    fn observe(&mut self, watch: &Observation) -> tensorweld_codegen::Result<()> {
        self.cpu.observe(watch)
    }

    fn take_observations(&mut self, batch: &Batch) -> tensorweld_codegen::Result<Vec<Observation>> {
        self.cpu.take_observations(batch)
    }

    fn ceilings(&mut self) -> tensorweld_codegen::Result<Vec<tensorweld_codegen::Ceilings>> {
        self.cpu.ceilings()
    }

    fn limit(&self) -> Option<Bucket> {
        Some(SMALL_LIMIT)
    }
}

fn roomy() -> Model {
    ModelFile::open(path(DENSE)).unwrap().load(&on_cpu()).unwrap()
}

fn limited(shows_logits: bool) -> Model {
    let model = roomy();
    model.worker.lock().runner.executor = Box::new(Limited { cpu: load(DENSE).executor, shows_logits });
    model.worker.lock().runner.limit = SMALL_LIMIT;
    model
}

fn reply(model: &Model, prompt: &str, sampling: &Sampling) -> Result<Vec<u32>> {
    let options = GenerateOptions {
        max_tokens: Some(8),
        sampling: Some(sampling.clone()),
        seed: Some(3),
        ignore_eos: true,
        ..GenerateOptions::default()
    };
    model.generate(prompt, &options)?.wait().map(|reply| reply.tokens)
}

fn logits(model: &Model, tokens: &[u32]) -> Vec<f32> {
    let mut rows = model.logits(tokens).unwrap();
    let mut logits = Vec::new();
    while let Some(batch) = rows.next_batch().unwrap() {
        logits.extend(batch);
    }
    logits
}

#[test]
fn batches_are_cut_to_the_limit_of_the_device_and_only_logits_reads_logits() {
    let plain = roomy();
    let tokens = random_tokens(1, 13);
    let sampling = Sampling::default();
    assert_eq!(logits(&limited(true), &tokens), logits(&plain, &tokens));
    let limited = limited(false);
    assert_eq!(reply(&limited, PROMPT, &sampling).unwrap(), reply(&plain, PROMPT, &sampling).unwrap());
    let bench = BenchOptions { prompt_tokens: 12, new_tokens: 2, repeats: 1, depth: 6, parallel: 7, draft_tokens: 0 };
    limited.bench(&bench).unwrap();
    let speculator = |draft_tokens| BenchOptions { draft_tokens, ..bench.clone() };
    assert!(limited.bench(&speculator(1)).unwrap().decode_tok_s.is_some());
    assert!(matches!(limited.bench(&speculator(15)), Err(Error::InvalidOption(_))));
}

#[test]
fn a_model_still_works_after_its_cache_could_not_grow() {
    let limited = limited(false);
    let sampling = Sampling::default();
    let refused = reply(&limited, &"7".repeat(8 * PAGE_TOKENS + 1), &sampling);
    assert!(matches!(&refused, Err(Error::Device(message)) if message == "no room"), "{refused:?}");
    let fresh = reply(&roomy(), PROMPT, &sampling).unwrap();
    assert_eq!(reply(&limited, PROMPT, &sampling).unwrap(), fresh);
}

#[test]
fn a_full_cache_evicts_without_asking_the_device_at_every_page() {
    let limited = limited(false);
    let refused_at = |prompt: usize| {
        reply(&limited, &prompt.to_string(), &Sampling::default()).unwrap();
        limited.worker.lock().runner.refusal.as_ref().map(|refusal| refusal.time)
    };
    let mut times = Vec::from_iter((10..30).filter_map(refused_at));
    assert!(times.len() > 10);
    times.dedup();
    assert_eq!(times.len(), 1);
}

fn load_on(adapter: Adapter, name: &str, progress: &(dyn Fn(LoadProgress) + Sync)) -> Result<Model> {
    let (device, machine) = match adapter.api {
        Api::Cuda => (Device::Cuda(0), Machine::with(Ok(vec![adapter]), Err(""))),
        Api::Wgpu => (Device::Wgpu(0), Machine::with(Err(""), Ok(vec![adapter]))),
    };
    let options = LoadOptions { devices: vec![device], batch: Some(16), ..LoadOptions::default() };
    Model::load(ModelFile::open(path(name))?, &options, &machine, &|heard| {
        progress(heard);
        std::ops::ControlFlow::Continue(())
    })
}

#[test]
fn a_gpu_generates_the_tokens_that_the_host_samples_from_its_logits() {
    let plain = Sampling { temperature: 1.5, min_p: 0.0, ..Sampling::default() };
    let settings = [
        Sampling { temperature: 0.0, ..plain.clone() },
        Sampling { top_k: 40, top_p: 0.9, min_p: 0.02, ..plain.clone() },
        Sampling { temperature: 0.2, repeat_penalty: 1.8, repeat_window: 5, frequency_penalty: 0.5, ..plain.clone() },
        plain,
    ];
    for adapter in testing::adapters() {
        let heard = Mutex::new(Vec::new());
        let model = load_on(adapter, RECURRENT, &|progress| heard.lock().unwrap().push(progress)).unwrap();
        let heard = heard.into_inner().unwrap();
        assert!(heard.iter().any(|item| matches!(*item, LoadProgress::Kernels { done, total } if done == total)));
        assert!(heard.iter().any(|item| matches!(*item, LoadProgress::Weights { done, total } if done == total)));
        assert!(heard.is_sorted_by_key(|item| matches!(item, LoadProgress::Weights { .. })), "{heard:?}");

        let prompt = model.file().tokenizer().unwrap().encode_with_bos(PROMPT).unwrap();
        for sampling in &settings {
            let tokens = reply(&model, PROMPT, sampling).unwrap();
            let rows = logits(&model, &[&prompt[..], &tokens[..7]].concat());
            let mut sampler = SamplerState::new(sampling.clone(), 3, prompt.clone()).unwrap();
            for row in rows.chunks(model.vocabulary()).skip(prompt.len() - 1) {
                sampler.push(Sampler::default().sample(row, &sampler.params()).unwrap());
            }
            assert_eq!(tokens, sampler.tokens()[prompt.len()..], "{sampling:?} on {}", model.device());
        }

        // The cache grows under a sequence that is decoding, which must not notice.
        let runner = &mut model.worker.lock().runner;
        let prompts = [random_tokens(1, 4), random_tokens(2, 3)];
        let [mut alone, mut first, mut second] = [(); 3].map(|()| Sequence::default());
        let mut want = forward_one(runner, &mut alone, &prompts[0], LogitsFor::Last).unwrap().to_vec();
        runner.truncate(&mut alone, 0);
        want.extend(forward_one(runner, &mut alone, &prompts[1], LogitsFor::All).unwrap());
        forward_one(runner, &mut first, &prompts[0][..3], LogitsFor::None).unwrap();
        runner.reserve(&mut alone, runner.context.min(40 * PAGE_TOKENS)).unwrap();
        let mut inputs = [
            SequenceInput { sequence: &mut first, tokens: &prompts[0][3..], logits: LogitsFor::Last },
            SequenceInput { sequence: &mut second, tokens: &prompts[1], logits: LogitsFor::All },
        ];
        assert_eq!(runner.forward(&mut inputs).unwrap(), want);
    }
}

#[test]
fn a_gpu_with_less_room_than_it_reported_fails_with_the_remedy() {
    for mut adapter in testing::adapters() {
        adapter.total_bytes = Some(20_000);
        adapter.free_bytes = Some(u64::MAX);
        let Err(Error::Device(message)) = load_on(adapter, RECURRENT, &|_| {}) else { panic!("it was not refused") };
        assert!(message.contains("out of memory") && message.ends_with("--device cpu"), "{message}");
    }
}
