//! The whole picture of a GPU in a few minutes: `cargo bench --bench gpu`.
//!
//! It checks every kernel against the reference, measures the device's ceilings, and times the steps of Bonsai 2 27B
//! against them, kernel by kernel. It needs no model: it writes one with random weights under `target/`, and removes it.

mod model;
mod report;

use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use clap::{Parser, ValueEnum};
use tensorweld_codegen::testing::{Check, SCHEDULES, random_text, suite};
use tensorweld_codegen::{CacheType, Ceilings, Executor, Rounding, fuse, lower};
use tensorweld_cube::{Compiled, Gpu, Precision, Settings, ceilings};
use tensorweld_devices::{Adapter, Api, adapters};
use tensorweld_formats::{Checkpoint, Format};
use tensorweld_graph::{Batch, PAGE_TOKENS, Rows};
use tensorweld_models::Families;
use tensorweld_ops::sampling::Draw;

#[derive(Parser)]
struct Options {
    /// The default is CUDA if it has a usable device.
    #[arg(long)]
    api: Option<Interface>,
    /// The device's place in that interface's list.
    #[arg(long, default_value_t = 0)]
    index: usize,
    /// The matrices' format.
    #[arg(long, default_value = "PQ2_0", value_parser = format)]
    format: Format,
    /// Fewer fit a small device. Below 16, a large cache holds some of a kernel's weights.
    #[arg(long, default_value_t = 64)]
    layers: usize,
    /// The tokens of a prefill step.
    #[arg(long, default_value_t = 512)]
    batch: usize,
    /// The tokens that are already in the sequence, for the long steps.
    #[arg(long, default_value_t = 8192)]
    depth: usize,
    /// Only time.
    #[arg(long)]
    no_check: bool,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Interface {
    Cuda,
    Wgpu,
}

fn format(name: &str) -> Result<Format> {
    let found = Format::GGUF.into_iter().find(|format| format.to_string().eq_ignore_ascii_case(name));
    found.context("it is no format's name")
}

fn main() -> Result<()> {
    let options = Options::parse();
    let adapter = choose(&options)?;
    println!("{} ({}): {:?}", adapter.name, adapter.interface, adapter.target);
    let faults = if options.no_check { 0 } else { check_kernels(&adapter) };

    let ceilings = ceilings(&mut *adapter.open()?)?;
    let [bandwidth, int8, float] = [ceilings.bandwidth, ceilings.int8, ceilings.float].map(|rate| rate / 1e9);
    let launch = 1e6 * ceilings.launch;
    println!(
        "\nCeilings: {bandwidth:.1} GB/s, int8 {int8:.0} GMAC/s, float {float:.0} GMAC/s, {launch:.2} µs a launch"
    );
    time_model(&adapter, &options, ceilings)?;
    ensure!(faults == 0, "{faults} of the checks failed");
    Ok(())
}

fn choose(options: &Options) -> Result<Adapter> {
    let has_cuda = || adapters(Api::Cuda).is_ok_and(|found| found.iter().any(|adapter| adapter.unusable.is_none()));
    let api = match options.api {
        Some(Interface::Cuda) => Api::Cuda,
        None if has_cuda() => Api::Cuda,
        _ => Api::Wgpu,
    };
    adapters(api)?.into_iter().nth(options.index).context("there is no device with that index")
}

/// Prints a line for each case, and returns how many failed.
fn check_kernels(adapter: &Adapter) -> usize {
    let run = |check: &Check| -> Result<f32> {
        let settings = Settings {
            target: adapter.target,
            batch: 512,
            context: 512,
            cache: check.cache,
            precision: Precision::Single,
        };
        let compiled = Compiled::new(fuse(check.case.lowered(check.rounding)), settings)?;
        let mut gpu = compiled.load(adapter.open()?, &check.case.checkpoint, [tensorweld_codegen::UNREPORTED; 2])?;
        let got = check.results(&mut gpu);
        let exact = SCHEDULES.iter().try_for_each(|chunks| check.exactness(&mut gpu, chunks, &got));
        let exact = exact.and_then(|()| check.rollback(&mut gpu, &got));
        check.accuracy(&got, &check.expected()).and_then(|error| exact.map(|()| error)).map_err(anyhow::Error::msg)
    };
    println!("\nAgainst the reference, and bit for bit across steps of every size:");
    let report = |check: Check| {
        let outcome = run(&check);
        match &outcome {
            Ok(error) => println!("  ok      {error:7.1e}  {}", check.name),
            Err(fault) => println!("  FAILED           {fault:#}"),
        }
        outcome.is_err()
    };
    // Most of the time goes to compiling, so the cores share out the cases.
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let share = |first| suite::all().skip(first).step_by(cores).map(report).filter(|&failed| failed).count();
    thread::scope(|scope| {
        let threads: Vec<_> = (0..cores).map(|first| scope.spawn(move || share(first))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap_or(1)).sum()
    })
}

fn time_model(adapter: &Adapter, options: &Options, ceilings: Ceilings) -> Result<()> {
    let &Options { format, layers, batch, depth, .. } = options;
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let path = folder.path().join("random.gguf");
    model::write(&path, format, layers);
    let checkpoint = Checkpoint::open(&path)?;
    let graph = Families::default().build(&checkpoint)?.graph;
    let fused = fuse(lower(&graph, checkpoint.hadamard(), Rounding::Int8)?);

    let (context, start) = (depth + batch.max(PAGE_TOKENS), Instant::now());
    let compiled = Compiled::new(
        fused,
        Settings { target: adapter.target, batch, context, cache: CacheType::F16, precision: Precision::Half },
    )?;
    let weights = compiled.memory().weights as f64 / 1e9;
    let mut gpu = compiled
        .load(adapter.open()?, &checkpoint, [tensorweld_codegen::UNREPORTED; 2])
        .context("try fewer --layers")?;
    println!("{layers} layers as {format}: {weights:.2} GB, compiled and loaded in {:.1?}", start.elapsed());

    let pages: Vec<u32> = (0..context.div_ceil(PAGE_TOKENS) as u32).collect();
    gpu.reserve(1, pages.len())?;
    let batch = gpu.limit().map_or(batch, |limit| limit.tokens);
    let steps =
        [(1, 1, 1), (8, 8, 1), (batch, 1, 0), (1, 1, depth), (batch, 1, depth)].map(|(tokens, outputs, position)| {
            let (mut step, tokens) = (Batch::default(), tokens.min(batch));
            step.push(0, position, &random_text(1, tokens), &pages, outputs.min(tokens));
            step
        });
    // Timing kernels apart spoils the state, so whole steps come first.
    let wholes: Vec<f64> = steps.iter().map(|step| time_whole(&mut gpu, step)).collect::<Result<_>>()?;
    for (step, seconds) in steps.into_iter().zip(wholes) {
        let (tokens, position) = (step.rows(Rows::Tokens), step.segments()[0].position);
        let rate = tokens as f64 / seconds;
        println!("\n{tokens} rows at position {position}: {:.3} ms with sampling, {rate:.1} tokens/s", 1e3 * seconds);
        let timings = gpu.profile(&step)?;
        report::print(gpu.fused(), &step, timings, ceilings);
    }
    Ok(())
}

/// The median seconds of a step as a user's reply takes it, with its write, its sampling and its wait.
fn time_whole(gpu: &mut Gpu, step: &Batch) -> Result<f64> {
    let draws = vec![Draw { temperature: 0.7, top_k: 20, top_p: 0.95, ..Draw::GREEDY }; step.rows(Rows::Outputs)];
    let (mut tokens, mut times) = (vec![None; draws.len()], Vec::new());
    while times.len() < 2 || times.iter().sum::<f64>() < 1.0 {
        let start = Instant::now();
        gpu.run(step)?;
        gpu.sample(0, &draws, &mut tokens)?;
        times.push(start.elapsed().as_secs_f64());
    }
    if tokens.contains(&None) {
        bail!("the logits are not numbers");
    }
    times.sort_by(f64::total_cmp);
    Ok(times[(times.len() - 1) / 2])
}
