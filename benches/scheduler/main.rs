//! Measures the host's side of serving, with a stand-in for the device that only takes time.
//!
//! `cargo bench --bench scheduler -- MODEL`. The model gives the tokenizer and the vocabulary, and its weights are not
//! used.

mod stand_in;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Parser;
use futures_util::future::try_join_all;
use stand_in::{Clock, StandIn};
use tensorweld::{Device, GenerateOptions, Generation, Grammar, LoadOptions, Model, ModelFile};
use tensorweld_codegen::Pipeline;
use tensorweld_runtime::testing::{pipeline_schedule, replace_executor};

/// The stand-in's tokens spell this, and the grammar allows nothing else.
const WORDS: &str = "the rain in spain stays mainly in the plain";
const PATTERN: &str = "[a-z ]*";
const PROMPT_TOKENS: usize = 8;
/// The tokens of each cached conversation. The first half is the same in all.
const CONVERSATION_TOKENS: usize = 500;
const LOOKUPS: usize = 200;
/// No forward pass has more tokens than this.
const MAX_BATCH: usize = 2048;

#[derive(Parser)]
struct Arguments {
    model: std::path::PathBuf,
    /// The streams that run at once; an eighth have a grammar, and an eighth log-probabilities
    #[arg(long, default_value_t = 256)]
    sequences: usize,
    /// The time of a forward pass
    #[arg(long, default_value_t = 10)]
    milliseconds: u64,
    /// The devices over which the layers are split, in the cases that split them
    #[arg(long, default_value_t = 3)]
    devices: usize,
    /// The tokens of each reply
    #[arg(long, default_value_t = 600)]
    tokens: usize,
    /// One sampled token in this many is one that the grammar forbids
    #[arg(long, default_value_t = 100)]
    stray_every: u32,
    /// Cargo passes this to every benchmark
    #[arg(long, hide = true)]
    bench: bool,
}

fn load(arguments: &Arguments, devices: usize) -> Result<Model> {
    let mut options = LoadOptions::default();
    options.devices = vec![Device::Cpu; devices];
    options.parallel = Some(arguments.sequences);
    Ok(ModelFile::open(&arguments.model)?.load(&options)?)
}

/// A device for this model on which every forward pass takes the same time.
fn stand_in(arguments: &Arguments, model: &Model, pass: Duration) -> Result<StandIn> {
    let tokenizer = model.file().tokenizer()?;
    Ok(StandIn {
        pass,
        per_token: Duration::ZERO,
        runs_ahead: false,
        vocabulary: model.vocabulary(),
        words: tokenizer.encode(WORDS)?,
        stray: tokenizer.encode("7")?[0],
        stray_every: arguments.stray_every,
    })
}

/// Takes every event of a reply as it comes, as a server would, and returns how many tokens it had.
async fn stream(mut generation: Generation) -> Result<usize> {
    let mut tokens = 0;
    while let Some(event) = generation.next_event().await {
        tokens += usize::from(matches!(event?, tensorweld::Event::Token(_)));
    }
    Ok(tokens)
}

/// Streams all replies, and returns their tokens a second. The devices' clocks are restarted at the beginning.
fn serve(arguments: &Arguments, model: &Model, clocks: &[Clock]) -> Result<f64> {
    let mut generations = Vec::new();
    for index in 0..arguments.sequences {
        let mut options = GenerateOptions::default();
        options.max_tokens = Some(arguments.tokens);
        options.ignore_eos = true;
        options.no_drafts = true;
        options.grammar = (index % 8 == 0).then(|| Grammar::regex(PATTERN)).transpose()?;
        options.scores = (index % 8 == 1).then_some(5);
        generations.push(model.generate(&[index as u32; PROMPT_TOKENS][..], &options)?);
    }
    clocks.iter().for_each(Clock::restart);
    let started = Instant::now();
    let tokens: usize = pollster::block_on(try_join_all(generations.into_iter().map(stream)))?.iter().sum();
    ensure!(tokens == arguments.sequences * arguments.tokens, "the replies had {tokens} tokens");
    Ok(tokens as f64 / started.elapsed().as_secs_f64())
}

fn one_device(arguments: &Arguments, runs_ahead: bool) -> Result<()> {
    let model = load(arguments, 1)?;
    let pass = Duration::from_millis(arguments.milliseconds);
    let (executor, clock) = StandIn { runs_ahead, ..stand_in(arguments, &model, pass)? }.start();
    replace_executor(&model, executor);
    let speed = serve(arguments, &model, std::slice::from_ref(&clock))?;
    println!(
        "{}: the device is idle {:.2}% of the time; {speed:.0} tok/s, and {} token masks",
        if runs_ahead { "running ahead" } else { "pass by pass" },
        100.0 * clock.idle_share(),
        clock.rows_read(),
    );
    Ok(())
}

/// Splits the layers over devices, each of which takes the time of a pass for all sequences. A quarter of that is for
/// reading its weights, and does not shrink with the batch.
fn split_by_layer(arguments: &Arguments, has_microbatches: bool) -> Result<()> {
    let model = load(arguments, arguments.devices)?;
    let pass = Duration::from_millis(arguments.milliseconds);
    let per_token = pass * 3 / 4 / arguments.sequences as u32;
    let device = StandIn { per_token, ..stand_in(arguments, &model, pass / 4)? };
    let (executors, clocks): (Vec<_>, Vec<_>) = (0..arguments.devices).map(|_| device.clone().start()).unzip();
    let pipeline = Pipeline::new(executors, pipeline_schedule(&model), MAX_BATCH)?;
    let pipeline = if has_microbatches { pipeline } else { Pipeline::around(Box::new(pipeline), 1, MAX_BATCH)? };
    replace_executor(&model, Box::new(pipeline));
    let speed = serve(arguments, &model, &clocks)?;
    println!(
        "{} devices, {}: they are idle {:.2}% of the time; {speed:.0} tok/s",
        arguments.devices,
        if has_microbatches { "microbatches" } else { "pass by pass" },
        100.0 * clocks.iter().map(Clock::idle_share).sum::<f64>() / clocks.len() as f64,
    );
    Ok(())
}

/// Times whole requests that hit the cache, on a device that takes no time, as the cache grows.
fn lookups(arguments: &Arguments) -> Result<()> {
    let model = load(arguments, 1)?;
    replace_executor(&model, stand_in(arguments, &model, Duration::ZERO)?.start().0);
    let mut options = GenerateOptions::default();
    options.max_tokens = Some(1);
    let ask = |conversation: usize| {
        let mut random = fastrand::Rng::with_seed(conversation as u64);
        let token = |position| if position < CONVERSATION_TOKENS / 2 { 5 } else { random.u32(..1000) };
        model.generate(&Vec::from_iter((0..CONVERSATION_TOKENS).map(token))[..], &options)?.wait()
    };
    let mut cached = 0;
    for size in [LOOKUPS, 10 * LOOKUPS, 100 * LOOKUPS] {
        (std::mem::replace(&mut cached, size)..size).try_for_each(|conversation| ask(conversation).map(drop))?;
        let mut times = Vec::new();
        for conversation in (0..size).step_by(size / LOOKUPS) {
            let started = Instant::now();
            let hit = ask(conversation)?.cached_tokens;
            times.push(started.elapsed());
            ensure!(hit > CONVERSATION_TOKENS * 9 / 10, "only {hit} tokens were cached");
        }
        times.sort_unstable();
        println!("{size} conversations cached: a request that hits takes {:.0?} at the median", times[LOOKUPS / 2]);
    }
    Ok(())
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    one_device(&arguments, true)?;
    one_device(&arguments, false)?;
    split_by_layer(&arguments, true)?;
    split_by_layer(&arguments, false)?;
    lookups(&arguments)
}
