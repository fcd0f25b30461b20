//! Checks and times a GPU: `cargo bench --bench gpu`.
//!
//! It checks every kernel against the reference. Then it writes published models with random weights, one at a time,
//! loads each as a user would, times it, and profiles its kernels. llama.cpp runs the same workloads, if it is
//! installed.

mod cases;
mod checks;
mod scripts;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use cases::{Case, Phase, Workload};
use clap::{Parser, ValueEnum};
use scripts::Scripts;
use tensorweld::{BenchOptions, Device, LoadOptions, Model, ModelFile, ProfileOptions};
use tensorweld_driver::{Adapter, Api, adapters};
use tensorweld_gpu::Precision;

/// Beyond this depth, a workload runs once and is not profiled, since each run must prefill the whole prompt again.
const MAX_REPEATED_DEPTH: usize = 32_768;

#[derive(Parser)]
struct Options {
    /// The default is CUDA if it has a usable device.
    #[arg(long)]
    api: Option<Interface>,
    /// The device's index in that API's list.
    #[arg(long, default_value_t = 0)]
    index: usize,
    /// Only the models whose names contain one of these: 27b-pq2_0, 27b-ptq1_0, llama-q4_k_m, llama-bf16, gemma-4,
    /// glm-5.2.
    #[arg(long, value_delimiter = ',')]
    models: Vec<String>,
    /// Time this model instead, on all the workloads of the 27B.
    #[arg(long, conflicts_with_all = ["models", "layers"])]
    file: Option<PathBuf>,
    /// Fewer layers fit a small device. Below 16, a large cache holds some of a kernel's weights.
    #[arg(long)]
    layers: Option<usize>,
    /// Caps the depth of every workload's context.
    #[arg(long)]
    depth: Option<usize>,
    /// The tokens that each sequence decodes in a run.
    #[arg(long, default_value_t = 64)]
    steps: usize,
    /// A folder in which to keep the models for later runs. By default each is removed after its turn.
    #[arg(long)]
    keep: Option<PathBuf>,
    /// A Python with numpy and gguf, and perhaps llama-cpp-python.
    #[arg(long, default_value = "python3")]
    python: PathBuf,
    /// Do not check the kernels.
    #[arg(long)]
    no_check: bool,
    /// Do not profile the kernels.
    #[arg(long)]
    no_profile: bool,
    /// Do not compare with llama.cpp.
    #[arg(long)]
    no_peer: bool,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Interface {
    Cuda,
    Wgpu,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let cases = chosen_cases(&options)?;
    let adapter = choose_adapter(&options)?;
    println!("{} ({}): {:?}", adapter.name, adapter.interface, adapter.target);
    let mut failures = 0;
    if !options.no_check {
        println!("\nPortable kernels, against the reference and bit for bit across batches of every size:");
        failures += checks::check_kernels(&adapter, Precision::Single);
        if adapter.target.card.is_some() {
            println!("\nTensor-core kernels, bit for bit across batches of every size:");
            failures += checks::check_kernels(&adapter, Precision::Half);
        }
    }

    let scripts = Scripts { python: options.python.clone() };
    let has_peer = !options.no_peer && scripts.has_peer();
    if !has_peer && !options.no_peer {
        println!("\nTo race llama.cpp, install llama-cpp-python with a GPU backend for {}.", options.python.display());
    }
    let device = if adapter.api == Api::Cuda { Device::Cuda(adapter.index) } else { Device::Wgpu(adapter.index) };
    let comparison = Comparison { options: &options, scripts, device, has_peer };
    let mut rows = Vec::new();
    for case in &cases {
        if let Err(cause) = comparison.run(case, &mut rows) {
            println!("\nFAILED: {}: {cause:#}", case.name);
            failures += 1;
        }
    }
    println!("\n| Model | Work | Ours | llama.cpp | Ratio |\n|---|---|---:|---:|---:|");
    for row in rows {
        println!("{row}");
    }
    ensure!(failures == 0, "{failures} of the checks and models failed");
    Ok(())
}

/// The models that the options select, with their layers and depths capped and any repeated workloads dropped.
fn chosen_cases(options: &Options) -> Result<Vec<Case>> {
    let mut cases = cases::all();
    for part in &options.models {
        ensure!(cases.iter().any(|case| case.name.contains(part)), "no model's name contains {part:?}");
    }
    cases.retain(|case| options.models.is_empty() || options.models.iter().any(|part| case.name.contains(part)));
    if options.file.is_some() {
        cases.truncate(1);
        cases[0].name = "--file";
    }
    for case in &mut cases {
        case.layers = options.layers.into_iter().chain(case.layers).min();
        let mut distinct = Vec::new();
        for &workload in &case.workloads {
            let workload = Workload { depth: workload.depth.min(options.depth.unwrap_or(usize::MAX)), ..workload };
            if !distinct.contains(&workload) {
                distinct.push(workload);
            }
        }
        case.workloads = distinct;
    }
    Ok(cases)
}

fn choose_adapter(options: &Options) -> Result<Adapter> {
    let has_cuda = || adapters(Api::Cuda).is_ok_and(|found| found.iter().any(|adapter| adapter.unusable.is_none()));
    let api = match options.api {
        Some(Interface::Cuda) => Api::Cuda,
        None if has_cuda() => Api::Cuda,
        _ => Api::Wgpu,
    };
    adapters(api)?.into_iter().nth(options.index).context("there is no device with that index")
}

/// Times models on one device, here and in llama.cpp (the peer).
struct Comparison<'a> {
    options: &'a Options,
    scripts: Scripts,
    device: Device,
    has_peer: bool,
}

/// What this engine reached on one model.
struct Measurements {
    /// Tokens per second for each workload, or `None` for one that does not fit the context or the memory.
    rates: Vec<Option<f64>>,
    /// The time from opening the file to a model that is ready, with its kernels cached.
    load_seconds: f64,
}

impl Comparison<'_> {
    /// Adds a model's rows to the table. Ours are added even if llama.cpp fails.
    fn run(&self, case: &Case, rows: &mut Vec<String>) -> Result<()> {
        let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
        let folder = self.options.keep.as_deref().unwrap_or(scratch.path());
        fs::create_dir_all(folder)?;
        let file =
            |format| self.options.file.clone().map_or_else(|| self.scripts.write_model(case, format, folder), Ok);
        let Measurements { rates, load_seconds } = self.time(&file(case.format)?, &case.workloads)?;
        let peer_rates = self.has_peer.then(|| self.scripts.time_peer(&file(case.peer_format)?, &case.workloads));
        let peer_rates = peer_rates.transpose().unwrap_or_else(|cause| {
            println!("\n{}: {cause:#}", case.name);
            None
        });

        let name = case.layers.map_or(case.name.to_owned(), |layers| format!("{}, {layers} layers", case.name));
        rows.push(format!("| {name} | Load, with kernels cached | {load_seconds:.1} s | | |"));
        for (nth, (workload, ours)) in case.workloads.iter().zip(rates).enumerate() {
            let theirs = peer_rates.as_ref().and_then(|rates| *rates.get(nth)?);
            let ratio = ours.zip(theirs).map_or(String::new(), |(ours, theirs)| format!("{:.2}", ours / theirs));
            rows.push(format!(
                "| | {workload} | {} | {} | {ratio} |",
                format_rate(*workload, ours),
                format_rate(*workload, theirs)
            ));
        }
        Ok(())
    }

    /// Times a model's workloads. Those of one sequence run with the default options. The model is then loaded again,
    /// for as many sequences as the others need.
    fn time(&self, path: &Path, workloads: &[Workload]) -> Result<Measurements> {
        let mut load = LoadOptions::default();
        load.devices = vec![self.device];
        let mut rates = vec![None; workloads.len()];
        let mut load_seconds = 0.0;
        for is_batched in [false, true] {
            load.parallel = workloads
                .iter()
                .map(|workload| workload.sequences)
                .max()
                .filter(|&sequences| is_batched && sequences > 1);
            let started = Instant::now();
            let model = ModelFile::open(path)?.load(&load).context("if it does not fit, try --layers")?;
            load_seconds = started.elapsed().as_secs_f64();
            println!("\n== {}: loaded in {load_seconds:.1} s, with a context of {}", path.display(), model.context());
            for (workload, rate) in
                workloads.iter().zip(&mut rates).filter(|(workload, _)| (workload.sequences > 1) == is_batched)
            {
                *rate = self.time_workload(&model, *workload)?;
            }
        }
        Ok(Measurements { rates, load_seconds })
    }

    /// Times one workload and prints its profile. Returns its tokens per second, or `None` if it cannot run.
    fn time_workload(&self, model: &Model, workload: Workload) -> Result<Option<f64>> {
        let mut bench = BenchOptions::default();
        bench.depth = workload.depth;
        bench.parallel = workload.sequences;
        bench.prompt_tokens = if workload.phase == Phase::Prefill { workload.tokens } else { 0 };
        if workload.phase == Phase::Decode {
            bench.new_tokens = self.options.steps;
            bench.draft_tokens = workload.tokens - 1;
        } else {
            bench.new_tokens = 0;
        }
        if workload.depth > MAX_REPEATED_DEPTH {
            bench.repeats = 1;
        }
        let rate = match model.bench(&bench) {
            Ok(report) => report.prefill_tok_s.or(report.decode_tok_s),
            Err(cause @ tensorweld::Error::Lost(_)) => return Err(cause.into()),
            Err(cause) => {
                println!("\n{workload} is left out: {cause}");
                return Ok(None);
            }
        };
        println!("\n{workload}: {}", format_rate(workload, rate));

        if !self.options.no_profile && workload.depth <= MAX_REPEATED_DEPTH && workload.sequences == 1 {
            let mut profile = ProfileOptions::default();
            profile.tokens = Some(workload.tokens);
            profile.depth = workload.depth;
            match model.profile(&profile) {
                Ok(profile) => print!("{profile}"),
                // The model's batch size is smaller than this prompt.
                Err(tensorweld::Error::InvalidOption(_)) => {}
                Err(cause) => return Err(cause.into()),
            }
        }
        Ok(rate)
    }
}

/// Formats a rate as tokens per second or, with draft tokens, as the time of one forward pass.
fn format_rate(workload: Workload, rate: Option<f64>) -> String {
    match rate {
        None => String::new(),
        Some(rate) if workload.phase == Phase::Decode && workload.tokens > 1 => {
            format!("{:.1} ms", 1e3 * workload.tokens as f64 / rate)
        }
        Some(rate) => format!("{rate:.0} tok/s"),
    }
}
