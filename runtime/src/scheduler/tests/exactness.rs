//! Whatever else goes on, each request gets the tokens and log-probabilities of its plain run alone.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use tensorweld_codegen::Pipeline;
use tensorweld_codegen::sampling::{SamplingParams, Scoring};
use tensorweld_driver::testing;
use tensorweld_graph::{MAX_DRAFT_TOKENS, PAGE_TOKENS};
use tensorweld_reference::Sampler;
use tensorweld_text::{ReplyParser, ReplyRules};

use super::*;
use crate::kv_cache::{CacheLimits, Capacity, Spill};
use crate::runner::{LogitsFor, SequenceInput};
use crate::scheduler::task::Wait;
use crate::speculative::{AcceptanceRates, DFlashDrafter, DraftJob, Drafter, MtpDrafter};
use crate::{Cluster, Device, Image, JsonFormat, KvDtype, LoadOptions, ModelFile, SplitMode, Tokenizer};

/// The longest prompt and reply together.
const PAGES: usize = 3;
const MAX_REPLY: usize = 40;
/// The first three are equally large.
const IMAGES: [&str; 4] = ["files/grey.png", "files/palette.png", "files/clear.webp", "tall.png"];

/// A request, and what it must get.
struct Case {
    prompt: Vec<u32>,
    images: PromptImages,
    sampling: Sampling,
    max_tokens: usize,
    ignore_eos: bool,
    scores_prompt: bool,
    wants_drafts: bool,
    json: Option<JsonFormat>,
    tokenizer: Tokenizer,
    solo: Outcome,
}

impl Case {
    /// Its prompt may continue an earlier one, with all, some or none of that reply.
    fn new(
        id: u64,
        earlier: &[Case],
        runner: &mut ModelRunner,
        tokenizer: &Tokenizer,
        longest_reply: usize,
        random: &mut Rng,
    ) -> Self {
        let mut prompt = Vec::new();
        let mut files = Vec::new();
        if let Some(old) = random.choice(earlier).filter(|_| random.u8(..4) > 0) {
            prompt = [&old.prompt[..], &old.solo.tokens].concat();
            let cuts = [prompt.len(), old.prompt.len(), random.usize(..=prompt.len())];
            prompt.truncate(random.choice(cuts).unwrap());
            files.extend(
                old.images.all.iter().filter(|item| item.positions.start < prompt.len()).map(|item| item.image.clone()),
            );
        }
        // Some replies should end by themselves.
        let mut logit_bias = BTreeMap::from([(tokenizer.encode("<|im_end|>").unwrap()[0], 3.0)]);
        let mut images = PromptImages::default();
        if let Some(config) = runner.vision_config() {
            let pad = tokenizer.image_token().unwrap();
            logit_bias.insert(pad, -100.0);
            // An image that was cut into grows back. None has more than 12 tokens.
            prompt.dedup_by(|a, b| a == b && *a == pad);
            if prompt.len() + 12 * files.len() < 100 {
                prompt.extend([1, pad, 2]);
                files.push(Image::open(path("../images").join(random.choice(IMAGES).unwrap())).unwrap());
            }
            images = PromptImages::expand(config, pad, &files, &mut prompt, &mut [], usize::MAX).unwrap();
        }
        let words = random_tokens(random.u64(..), random.usize(1..70));
        prompt.extend(words.into_iter().filter(|&word| files.is_empty() || word != images.image_token));
        prompt.truncate(PAGES * PAGE_TOKENS - MAX_REPLY);
        let plain = Sampling { logit_bias, ..Sampling::default() };
        let samplings = [
            Sampling { temperature: 0.0, ..plain.clone() },
            Sampling { temperature: 1.3, top_k: 30, top_p: 0.9, ..plain.clone() },
            Sampling { repeat_penalty: 1.7, repeat_window: 6, frequency_penalty: 0.8, presence_penalty: 0.3, ..plain },
        ];
        let sampling = random.choice(samplings).unwrap();
        let max_tokens = random.usize(1..=longest_reply);
        let schema = serde_json::json!({"type": "array", "items": {"enum": ["a tree", 1000, null]}, "minItems": 3});
        let json = (random.u8(..3) == 0).then(|| JsonFormat::new(schema));
        let scores_prompt = random.u8(..6) == 0;
        let ignore_eos = random.bool();
        let wants_drafts = random.bool();
        let tokenizer = tokenizer.clone();
        let solo = Outcome::default();
        let mut case = Self {
            prompt,
            images,
            sampling,
            max_tokens,
            ignore_eos,
            scores_prompt,
            wants_drafts,
            json,
            tokenizer,
            solo,
        };
        case.run_alone(id, runner);
        case
    }

    /// With no scheduler, cache or draft, and with the host's sampler.
    fn run_alone(&mut self, id: u64, runner: &mut ModelRunner) {
        let Request { mut sampler, parser, .. } = self.request(id);
        let mut sequence = Sequence::default();
        let mut parser = parser.unwrap();
        let vocabulary = runner.vocabulary;
        sequence.images = self.images.clone();
        while self.solo.finish.is_none() {
            let start = sequence.tokens().len();
            let ids = sampler.tokens().to_vec();
            let tokens = &ids[start..self.images.last_break(ids.len().min(start + runner.max_logit_rows()))];
            let rows = runner
                .forward(&mut [SequenceInput { sequence: &mut sequence, tokens, logits: LogitsFor::All }])
                .unwrap()
                .to_vec();
            if self.scores_prompt {
                let next = &self.prompt[self.prompt.len().min(start + 1)..];
                self.solo.log_probabilities.extend(log_probabilities(runner, &rows, 0, next));
            }
            if start + tokens.len() < ids.len() {
                continue;
            }
            let logits = &rows[rows.len() - vocabulary..];
            let mut token = Sampler::default().sample(logits, &sampler.params()).unwrap();
            if !parser.allows(token).unwrap() {
                let mut masked = logits.to_vec();
                parser.mask_logits(&mut masked).unwrap();
                token = Sampler::default().sample(&masked, &sampler.params()).unwrap();
            }
            parser.push(token).unwrap();
            sampler.push(token);
            self.solo.tokens.push(token);
            self.solo.log_probabilities.extend(log_probabilities(runner, &rows, tokens.len() - 1, &[token]));
            let stop = (!self.ignore_eos && self.tokenizer.is_end(token)).then_some(Finish::Stop);
            self.solo.finish = stop.or((sampler.reply_len() == self.max_tokens).then_some(Finish::Length));
        }
        runner.free(sequence);
    }

    fn request(&self, id: u64) -> Request {
        let parser = ReplyParser::plain(&self.tokenizer, ReplyRules { json: self.json.as_ref(), ..Default::default() });
        let parser = Some(parser.unwrap().into());
        let &Self { scores_prompt, wants_drafts, .. } = self;
        Request {
            parser,
            end_tokens: if self.ignore_eos { Vec::new() } else { self.tokenizer.end_tokens().to_vec() },
            scores_prompt,
            wants_drafts,
            images: self.images.clone(),
            ..request(id, &self.images.with_placeholders(&self.prompt).unwrap(), self.sampling.clone(), self.max_tokens)
        }
    }
}

/// The device's log-probabilities of `tokens`, each in its row of the last logits from `first_row` on, as far as those
/// go.
fn log_probabilities(runner: &mut ModelRunner, logits: &[f32], first_row: usize, tokens: &[u32]) -> Vec<f32> {
    let rows = Vec::from_iter(logits.chunks(runner.vocabulary));
    let mut params = vec![SamplingParams::GREEDY; rows.len()];
    for (params, &token) in params[first_row..].iter_mut().zip(tokens) {
        params.scoring = Some(Scoring { token: Some(token), alternatives: 0 });
    }
    let samples = &runner.sample(&params).unwrap()[first_row..];
    let checked = samples.iter().zip(&rows[first_row..]).zip(tokens).map(|((sample, row), &token)| {
        let got = sample.scores.as_ref().map(|scores| scores.softmax.of(scores.logit)).unwrap();
        let want = f64::from(row[token as usize]) - row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        assert!((f64::from(got) - want).abs() < 1e-4, "{got} for {want}");
        got
    });
    checked.collect()
}

/// Knows every reply, and gets one token in six wrong. At times it leaves the turn to the real drafters.
struct OracleDrafter(HashMap<RequestId, Vec<u32>>, Rng);

impl Drafter for OracleDrafter {
    fn predict_acceptance(&mut self, _: RequestId, _: &[u32]) -> AcceptanceRates {
        let length = self.1.usize(..=MAX_DRAFT_TOKENS + 6).saturating_sub(6);
        std::array::from_fn(|nth| if nth < length { 1.0 } else { 0.0 })
    }

    fn draft(&mut self, _: &mut ModelRunner, jobs: &mut [DraftJob<'_>]) -> Result<()> {
        for job in jobs {
            for index in job.sampler.tokens().len()..job.max_len {
                let right = self.0[&job.id].get(index).copied().filter(|_| self.1.u8(..6) > 0);
                job.sampler.push(right.unwrap_or_else(|| self.1.u32(..300)));
            }
        }
        Ok(())
    }
}

/// Has a real drafter draft in many iterations, however wrong it is, and counts its draft tokens.
struct Eager<D>(D, Rng, Arc<AtomicUsize>);

impl<D: Drafter> Drafter for Eager<D> {
    fn predict_acceptance(&mut self, _: RequestId, _: &[u32]) -> AcceptanceRates {
        let length = self.1.usize(..=2 * MAX_DRAFT_TOKENS).saturating_sub(MAX_DRAFT_TOKENS);
        std::array::from_fn(|nth| if nth < length { 2.0 } else { 0.0 })
    }

    fn draft(&mut self, runner: &mut ModelRunner, jobs: &mut [DraftJob<'_>]) -> Result<()> {
        self.0.draft(runner, jobs)
    }

    fn block_len(&self) -> Option<usize> {
        self.0.block_len()
    }

    fn record_verification(&mut self, drafted: usize, _: usize) {
        self.2.fetch_add(drafted, Relaxed);
    }
}

/// How often each thing happened that the test is about.
#[derive(Debug, Default)]
struct Events {
    shared_steps: usize,
    /// The times that a forward pass was left in flight: on one device by running ahead, and on several as a microbatch.
    passes_ahead: usize,
    tokens_overridden_ahead: usize,
    drafts_beside_prefills: usize,
    right_drafts: usize,
    right_drafts_of_json: usize,
    scored_prompts: usize,
    wrong_drafts: usize,
    /// The draft tokens of MTP heads and their like, if any model has one.
    built_in_drafts: Option<usize>,
    cancellations: usize,
    preemptions: usize,
    evictions: usize,
    hits: usize,
    hits_after_restart: usize,
}

fn cache_in(folder: &Path) -> PrefixCache {
    PrefixCache::new(
        CacheLimits::default(),
        Some(Spill::open(Spill::prepare(folder).unwrap(), [1; 32], u64::MAX).unwrap()),
    )
}

fn run_mix(scheduler: &mut Scheduler, tokenizer: &Tokenizer, seed: u64, events: &mut Events) {
    let mut random = Rng::with_seed(seed);
    let mut cases = Vec::new();
    let folder = tempfile::tempdir().unwrap();
    for id in 0..10 {
        cases.push(Case::new(id, &cases, &mut scheduler.runner, tokenizer, MAX_REPLY, &mut random));
    }
    let prompts = (0..).zip(&cases).map(|(id, case)| (RequestId(id), [&case.prompt[..], &case.solo.tokens].concat()));
    scheduler.speculator = Speculator::new(&scheduler.runner, None);
    scheduler.speculator.add(OracleDrafter(prompts.collect(), random.fork()), 0.0);
    let drafts = Arc::new(AtomicUsize::new(0));
    if let Some(model) = scheduler.runner.dflash.clone() {
        scheduler.speculator.add(Eager(DFlashDrafter::new(model), random.fork(), drafts.clone()), 0.0);
    } else if scheduler.runner.has_builtin_drafter() {
        scheduler.speculator.add(Eager(MtpDrafter::default(), random.fork(), drafts.clone()), 0.0);
    }
    scheduler.prefix_cache = cache_in(folder.path());
    scheduler.runner.capacity = Capacity { slots: random.usize(3..8), pages: random.usize(PAGES..3 * PAGES) };
    scheduler.policy.parallel = scheduler.runner.capacity.slots.min(4);
    scheduler.prefix_cache.limits.host_slots = random.usize(..3);

    let mut run = |scheduler: &mut Scheduler, ids: Vec<u64>, events: &mut Events| {
        let mut outcomes = Outcomes::new();
        let mut arrivals = ids.into_iter().peekable();
        while arrivals.peek().is_some() || !scheduler.is_idle() {
            if let Some(id) = arrivals.next_if(|_| random.u8(..3) == 0) {
                scheduler.submit(RequestId(id), cases[id as usize].request(id));
            }
            if random.u8(..25) == 0 {
                scheduler.cancel(RequestId(random.u64(..10)));
            }
            scheduler.runner.limit_batch(random.usize(4..=32));
            let totals = |outcomes: &Outcomes| {
                outcomes.values().fold((0, 0), |(chunks, drafted), got| (chunks + got.chunks, drafted + got.drafted))
            };
            let (chunks, drafted) = totals(&outcomes);
            scheduler.iterate_into(&mut outcomes);
            let (new_chunks, new_drafted) = totals(&outcomes);
            events.drafts_beside_prefills += usize::from(new_chunks > chunks && new_drafted > drafted);
            events.passes_ahead += usize::from(scheduler.has_uncommitted_pass());
            let is_masked = scheduler.running.iter().any(|task| matches!(task.wait, Some(Wait::Mask(_))));
            events.tokens_overridden_ahead +=
                scheduler.logit_reads.len() + usize::from(is_masked && !scheduler.microbatches.is_empty());
            events.shared_steps += usize::from(scheduler.running.len() > 1);
            events.preemptions += usize::from(scheduler.waiting.front().is_some_and(|task| task.has_started));
        }
        for (id, got) in &outcomes {
            let want = &cases[id.0 as usize].solo;
            let is_cancelled = got.finish == Some(Finish::Cancelled);
            let length = if is_cancelled { got.tokens.len() } else { want.tokens.len() };
            let bits = |scores: &[f32]| scores.iter().map(|score| score.to_bits()).collect::<Vec<_>>();
            assert_eq!(got.tokens, want.tokens[..length], "{id:?} with seed {seed}");
            let scores = if is_cancelled { got.log_probabilities.len() } else { want.log_probabilities.len() };
            assert_eq!(
                bits(&got.log_probabilities),
                bits(&want.log_probabilities[..scores]),
                "{id:?} with seed {seed}"
            );
            assert!(is_cancelled || got.finish == want.finish, "{id:?} with seed {seed}");
            events.cancellations += usize::from(is_cancelled);
            events.hits += usize::from(got.cached > 0);
            events.right_drafts_of_json += got.accepted * usize::from(cases[id.0 as usize].json.is_some());
            events.scored_prompts += usize::from(scores > length);
            events.right_drafts += got.accepted;
            events.wrong_drafts += got.drafted - got.accepted;
        }
        outcomes
    };
    run(scheduler, (0..7).collect(), events);
    events.evictions += std::fs::read_dir(folder.path().join("prefixes")).unwrap().count();

    // A restart keeps nothing but the folder.
    scheduler.prefix_cache.clear(&mut scheduler.runner);
    assert_eq!(scheduler.runner.in_use(), Capacity { slots: 0, pages: 0 }, "state has leaked with seed {seed}");
    scheduler.prefix_cache = cache_in(folder.path());
    events.hits_after_restart += usize::from(run(scheduler, vec![5, 7, 8, 9, 2], events)[&RequestId(5)].cached > 0);
    scheduler.prefix_cache.spill = None;
    scheduler.prefix_cache.clear(&mut scheduler.runner);
    scheduler.runner.limit_batch(32);
    if scheduler.runner.has_builtin_drafter() {
        *events.built_in_drafts.get_or_insert(0) += drafts.load(Relaxed);
    }
}

/// Gives a runner the means to run ahead if it has none, and is no pipeline. Otherwise the switches do nothing.
fn able_to_run_ahead(mut runner: ModelRunner) -> (ModelRunner, Arc<Switches>) {
    if runner.can_run_ahead() || runner.pipeline_depth() > 1 { (runner, Arc::default()) } else { with_queue(runner) }
}

fn check(name: &str, devices: &[Device], kv_dtype: KvDtype, seeds: std::ops::Range<u64>, events: &mut Events) {
    check_with(name, LoadOptions { devices: devices.to_vec(), kv_dtype, ..on_cpu() }, seeds, events);
}

fn check_with(name: &str, options: LoadOptions, seeds: std::ops::Range<u64>, events: &mut Events) {
    let options = LoadOptions { batch: Some(32), context: Some(256), ..options };
    let (runner, switches) = able_to_run_ahead(load_with(&path(name), &options).unwrap());
    let mut scheduler = Scheduler::plain(runner, POLICY);
    println!("{name} on {:?} with {}", options.devices, options.kv_dtype);
    let file = ModelFile::open(path(name)).unwrap();
    for seed in seeds {
        switches.is_synchronous.store(seed % 2 == 1, Relaxed);
        scheduler.policy.tunes_microbatches = seed % 4 == 3;
        run_mix(&mut scheduler, file.tokenizer().unwrap(), seed, events);
    }
}

/// Calls `run` with a first seed, and with further ones until all that the test is about has happened. The scheduler
/// paces itself by the clock, so the seeds alone do not decide whether a request is ever preempted or cancelled.
fn until_all_happened(run: impl Fn(u64, &mut Events)) {
    let mut events = Events::default();
    let has_all_happened = (0..8).any(|attempt| {
        run(100 * attempt, &mut events);
        !format!("{events:?}").contains(": 0") && events.built_in_drafts.is_none_or(|tokens| tokens > 20)
    });
    assert!(has_all_happened, "{events:?}");
}

#[test]
fn on_the_cpu() {
    for name in [RECURRENT, SPARSE, DENSE] {
        until_all_happened(|seed, events| check(name, &[Device::Cpu], KvDtype::F16, seed..seed + 10, events));
    }
}

#[test]
fn with_every_other_family() {
    for name in OTHERS {
        until_all_happened(|seed, events| {
            check(name, &[Device::Cpu], KvDtype::F16, seed..seed + 4, events);
            check(name, &[Device::Cpu; 2], KvDtype::Int8, seed + 4..seed + 6, events);
        });
    }
}

#[test]
fn with_every_published_family() {
    until_all_happened(|seed, events| {
        for (seed, name) in (seed..).zip(PUBLISHED) {
            check(name, &[Device::Cpu], KvDtype::F16, seed..seed + 1, events);
            check(name, &[Device::Cpu; 2], KvDtype::Int8, seed + 50..seed + 51, events);
        }
    });
}

#[test]
fn with_quantised_kv_caches_and_on_several_devices() {
    until_all_happened(|seed, events| {
        check("qwen35-fused.gguf", &[Device::Cpu; 2], KvDtype::Int8, seed + 10..seed + 14, events);
        check(SPARSE, &[Device::Cpu; 3], KvDtype::Int4, seed + 14..seed + 18, events);
    });
}

#[test]
fn with_microbatches() {
    for devices in [2, 3] {
        until_all_happened(|seed, events| {
            for options in [on_cpu(), with_dflash(RECURRENT)] {
                let split = LoadOptions { devices: vec![Device::Cpu; devices], ..options };
                check_with(RECURRENT, split, seed..seed + 4, events);
            }
            check(SPARSE, &vec![Device::Cpu; devices], KvDtype::F16, seed + 4..seed + 8, events);
        });
    }
}

#[test]
fn with_microbatches_queued_in_front_of_one_executor() {
    let options = LoadOptions { batch: Some(32), context: Some(256), ..on_cpu() };
    let file = ModelFile::open(path(SPARSE)).unwrap();
    until_all_happened(|seed, events| {
        let mut runner = load_with(&path(SPARSE), &options).unwrap();
        runner.executor = Box::new(Pipeline::around(runner.executor, 3, 32).unwrap());
        let mut scheduler = Scheduler::plain(runner, POLICY);
        (seed..seed + 6).for_each(|seed| run_mix(&mut scheduler, file.tokenizer().unwrap(), seed, events));
    });
}

fn with_tower(name: &str, options: LoadOptions) -> LoadOptions {
    LoadOptions { projector: Some(path("../images").join(name).with_extension("mmproj.gguf")), ..options }
}

#[test]
fn with_dflash_and_with_images() {
    until_all_happened(|seed, events| {
        let split = |options| LoadOptions { devices: vec![Device::Cpu; 2], ..options };
        check_with(RECURRENT, with_tower(RECURRENT, with_dflash(RECURRENT)), seed..seed + 4, events);
        check_with(DENSE, with_dflash(DENSE), seed..seed + 3, events);
        let quantised = LoadOptions { kv_dtype: KvDtype::Int8, ..with_dflash(DENSE) };
        check_with(DENSE, split(quantised), seed + 3..seed + 5, events);
        for name in ["qwen4exp.gguf", "glm5next.gguf"] {
            check_with(name, with_tower(name, split(on_cpu())), seed..seed + 2, events);
        }
    });
}

#[test]
fn with_a_drafter_from_a_second_file() {
    let pairs = [
        ("../drafters/deepseek_v4/tiny-BF16.gguf", "deepseek_v4/mtp-tiny-BF16.gguf"),
        ("../published/gemma4-e2b.gguf", "gemma4-e2b-assistant.gguf"),
        ("../published/gemma3.gguf", "eagle3.gguf"),
    ];
    until_all_happened(|seed, events| {
        for (name, drafter) in pairs {
            let options = LoadOptions { drafter: Some(path("../drafters").join(drafter)), ..on_cpu() };
            check_with(name, options.clone(), seed..seed + 2, events);
            let split = LoadOptions { devices: vec![Device::Cpu; 2], kv_dtype: KvDtype::Int8, ..options };
            check_with(name, split, seed + 2..seed + 3, events);
        }
    });
}

#[test]
fn with_deepstack_and_with_bidirectional_images() {
    until_all_happened(|seed, events| {
        for (name, seeds) in [("qwen3_vl", 1), ("gemma3", 4), ("gemma4", 2), ("gemma4-e2b", 1)] {
            let options = LoadOptions { image_tokens: Some(12), ..on_cpu() };
            check_with(&format!("../multimodal/{name}.gguf"), options, seed..seed + seeds, events);
        }
        check("../multimodal/gemma3", &[Device::Cpu; 2], KvDtype::Int8, seed + 4..seed + 6, events);
    });
}

/// Calls `lead` with the options of rank 0, while the others of this many ranks follow.
fn on_ranks(name: &str, options: LoadOptions, ranks: usize, lead: impl FnOnce(LoadOptions)) {
    let mut members = Cluster::of_threads(ranks);
    let first = members.remove(0);
    std::thread::scope(|scope| {
        for member in members {
            let options = LoadOptions { cluster: Some(member), ..options.clone() };
            scope.spawn(move || ModelFile::open(path(name)).unwrap().follow(&options).unwrap());
        }
        let options = LoadOptions { cluster: Some(first.clone()), ..options };
        let outcome = catch_unwind(AssertUnwindSafe(|| lead(options)));
        first.leave();
        outcome.unwrap();
    });
}

#[test]
fn on_several_ranks() {
    let assistant = LoadOptions { drafter: Some(path("../drafters/gemma4-e2b-assistant.gguf")), ..on_cpu() };
    let cases = [
        (RECURRENT, with_tower(RECURRENT, with_dflash(RECURRENT)), 2),
        (SPARSE, LoadOptions { kv_dtype: KvDtype::Int8, ..on_cpu() }, 3),
        ("../published/gemma4-e2b.gguf", assistant, 2),
    ];
    for split_mode in [SplitMode::Tensor, SplitMode::Layer] {
        until_all_happened(|seed, events| {
            for (name, options, ranks) in cases.clone() {
                let check = |options| check_with(name, options, seed..seed + 2, events);
                on_ranks(name, LoadOptions { split_mode, ..options }, ranks, check);
            }
        });
        // The first two have a microbatch for each rank. Gemma's passes go back and forth.
        for ((name, options, ranks), depth) in cases.clone().into_iter().zip([2, 3, 1]) {
            on_ranks(name, LoadOptions { split_mode, ..options }, ranks, |options| {
                let want = if split_mode == SplitMode::Layer { depth } else { 1 };
                assert_eq!(load_with(&path(name), &options).unwrap().pipeline_depth(), want, "{name}");
            });
        }
    }
}

#[test]
fn on_every_gpu() {
    for adapter in testing::adapters() {
        until_all_happened(|seed, events| {
            let both = with_tower(RECURRENT, with_dflash(RECURRENT));
            let cases =
                [(RECURRENT, both, seed + 2), (SPARSE, on_cpu(), seed + 4), (DENSE, with_dflash(DENSE), seed + 6)];
            for (name, options, seed) in cases {
                check_with(
                    name,
                    LoadOptions { devices: vec![Device::of(&adapter)], ..options },
                    seed..seed + 2,
                    events,
                );
            }
        });
    }
}

#[test]
#[ignore = "a software adapter takes minutes"]
fn on_every_gpu_with_several_ranks() {
    for adapter in testing::adapters() {
        let devices = vec![Device::of(&adapter); 2];
        let offloading = LoadOptions { cpu_experts: 1, ..on_cpu() };
        until_all_happened(|seed, events| {
            for (name, options) in [(RECURRENT, with_dflash(RECURRENT)), (SPARSE, offloading.clone())] {
                let options = LoadOptions { devices: devices.clone(), split_mode: SplitMode::Tensor, ..options };
                check_with(name, options, seed..seed + 2, events);
            }
        });
    }
}

#[test]
#[ignore = "a software adapter takes minutes"]
fn on_every_gpu_with_microbatches() {
    for adapter in testing::adapters() {
        until_all_happened(|seed, events| {
            for name in [RECURRENT, SPARSE] {
                check(name, &[Device::of(&adapter); 2], KvDtype::F16, seed..seed + 2, events);
            }
        });
    }
}

#[test]
#[ignore = "a software adapter takes minutes"]
fn on_every_gpu_with_every_other_family() {
    for adapter in testing::adapters() {
        until_all_happened(|seed, events| {
            for name in OTHERS.into_iter().chain(PUBLISHED) {
                check(name, &[Device::of(&adapter)], KvDtype::F16, seed + 2..seed + 3, events);
            }
        });
    }
}

/// Many copies of a few requests arrive in waves, so that the batch grows through every bucket up to 256 sequences.
fn check_crowd(name: &str, device: Device) {
    const PARALLEL: usize = 256;
    const KINDS: u64 = 12;
    let options = LoadOptions { devices: vec![device], parallel: Some(PARALLEL), context: Some(512), ..on_cpu() };
    let (runner, _) = able_to_run_ahead(load_with(&path(name), &options).unwrap());
    let mut scheduler = Scheduler::plain(runner, Policy { parallel: PARALLEL, decode_share: 0.0, ..POLICY });
    let file = ModelFile::open(path(name)).unwrap();
    let mut random = Rng::with_seed(1);
    let mut cases = Vec::new();
    while cases.len() < KINDS as usize {
        let id = cases.len() as u64;
        let case = Case::new(id, &cases, &mut scheduler.runner, file.tokenizer().unwrap(), 16, &mut random);
        cases.extend(Some(case).filter(|case| !case.scores_prompt && case.solo.tokens.len() > 7));
    }
    // Once the prompts are cached, each copy decodes almost at once.
    for (id, case) in (0..).zip(&cases) {
        scheduler.complete(Request { max_tokens: 1, ..case.request(id) });
    }

    let mut outcomes = Outcomes::new();
    let mut most_running = 0;
    let mut widest_pass = 0;
    let mut ids = 0..;
    let mut waves = [20, 20, 60, 300].into_iter();
    while waves.len() > 0 || !scheduler.is_idle() {
        for id in ids.by_ref().take(waves.next().unwrap_or(0)) {
            let request = cases[(id % KINDS) as usize].request(id % KINDS);
            scheduler.submit(RequestId(id), Request { wants_drafts: false, ..request });
        }
        for _ in 0..2 {
            // However slow the device is, the prompts' ends all fit in one chunk.
            scheduler.pacing.record(10_000, 0, 1.0);
            scheduler.iterate_into(&mut outcomes);
            most_running = most_running.max(scheduler.running());
            widest_pass = widest_pass.max(scheduler.in_flight.as_ref().map_or(0, |pass| pass.plan.requests.len()));
        }
    }
    println!("{name} on {device} ran ahead with up to {widest_pass} sequences");
    assert!(outcomes.len() == 400 && most_running == PARALLEL && widest_pass > PARALLEL / 2);
    for (id, got) in &outcomes {
        let want = &cases[(id.0 % KINDS) as usize].solo;
        assert_eq!((&got.tokens, &got.log_probabilities), (&want.tokens, &want.log_probabilities), "{id:?} of {name}");
    }
}

#[test]
fn with_256_sequences_on_the_cpu() {
    for name in [RECURRENT, SPARSE, DENSE, "gemma4.gguf"] {
        check_crowd(name, Device::Cpu);
    }
}

#[test]
#[ignore = "a software adapter takes minutes"]
fn on_every_gpu_with_256_sequences() {
    for adapter in testing::adapters() {
        for name in [RECURRENT, SPARSE, DENSE] {
            check_crowd(name, Device::of(&adapter));
        }
    }
}
