//! The command line, for programs that run it over a [`Registry`] of their own.

// It uses nothing but the public API; each command has a file of its own.
mod arrays;
mod bench;
mod capture;
mod check;
#[cfg(feature = "server")]
mod client;
mod cluster;
mod devices;
mod dump;
mod environment;
mod exit;
mod info;
#[cfg(feature = "server")]
mod keys;
mod llama_cpp;
mod log;
mod logits;
mod model;
mod models;
mod output;
mod perplexity;
mod profile;
mod progress;
#[cfg(feature = "hub")]
mod pull;
mod retrieval;
#[cfg(feature = "hub")]
mod rm;
mod run;
mod sampling;
#[cfg(feature = "server")]
mod serve;
#[cfg(feature = "server")]
mod service;
#[cfg(feature = "server")]
mod settings;
mod streams;
mod tokenize;
#[cfg(feature = "server")]
mod tui;
mod witness;

use std::env;
use std::ffi::OsString;
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser, Subcommand};
use tensorweld::{Cluster, Registry};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

pub use self::environment::missing_environment;

/// Runs language models from GGUF files, safetensors folders and the Hugging Face hub
#[derive(Parser)]
#[command(version, after_help = "Try: tensorweld run HuggingFaceTB/SmolLM2-135M-Instruct")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Run),
    #[cfg(feature = "server")]
    Serve(serve::Serve),
    #[cfg(feature = "server")]
    Tui(tui::Tui),
    #[cfg(feature = "server")]
    Settings(settings::Settings),
    #[cfg(feature = "server")]
    Service(service::Service),
    Embed(retrieval::Embed),
    Rerank(retrieval::Rerank),
    Tokenize(tokenize::Tokenize),
    Logits(logits::Logits),
    Bench(bench::Bench),
    Info(info::Info),
    #[cfg(feature = "hub")]
    Pull(pull::Pull),
    #[cfg(feature = "hub")]
    Rm(rm::Rm),
    Dump(dump::Dump),
    Profile(profile::Profile),
    Check(check::Check),
    Capture(capture::Capture),
    Perplexity(perplexity::Perplexity),
    Models(models::Models),
    Devices(devices::Devices),
    /// Print the script that completes these commands in a shell
    Completions {
        shell: clap_complete::Shell,
        /// The path or the name by which the command was started.
        #[arg(skip)]
        program: OsString,
    },
}

/// Runs the command that the process was given, over these families and ops.
///
/// It is meant to be the whole of a `main`: it prints, logs, and handles signals.
pub fn main(registry: Registry) -> ExitCode {
    main_with(registry, Vec::new(), env::args_os().collect()).into()
}

/// Does what [`main`] does, inside a program with arguments of its own, such as an interpreter, and returns the
/// exit status.
///
/// `arguments` begin with the command's name. `launcher` is the program and the leading arguments that start this
/// command in a new process, which `service` puts in its unit. If it is empty, that is the present program.
#[cfg_attr(not(feature = "server"), allow(unused_variables))]
pub fn main_with(registry: Registry, launcher: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    let arguments = llama_cpp::translate(&Cli::command(), arguments).unwrap_or_else(|error| error.exit());
    let mut command = Cli::parse_from(&arguments).command;
    match &mut command {
        #[cfg(feature = "server")]
        Command::Service(service) => service.launcher = launcher,
        Command::Completions { program, .. } => *program = arguments.into_iter().next().unwrap_or_default(),
        _ => {}
    }
    let status = match start_logging().and_then(|()| start(command, registry)) {
        Ok(()) => exit::SUCCESS,
        // The reader, such as `head`, has all it wants.
        Err(error) if error.is::<streams::Closed>() => exit::SUCCESS,
        Err(error) if error.is::<run::Interrupted>() => exit::INTERRUPTED,
        Err(error) => {
            streams::report(&error);
            exit::FAILURE
        }
    };
    // There is nowhere to report a failure to write to stderr.
    let _ = log::Stderr.flush();
    status
}

/// Runs a command alone, or as one rank of the MPI job that the process was launched in.
fn start(mut command: Command, registry: Registry) -> Result<()> {
    let (source, model) = match &mut command {
        #[cfg(feature = "server")]
        Command::Serve(serve::Serve { source, model, .. }) => (Some(source), model),
        Command::Run(run::Run { source, model, .. })
        | Command::Embed(retrieval::Embed { source, model, .. })
        | Command::Rerank(retrieval::Rerank { source, model, .. })
        | Command::Logits(logits::Logits { source, model, .. })
        | Command::Bench(bench::Bench { source, model, .. })
        | Command::Profile(profile::Profile { source, model, .. })
        | Command::Check(check::Check { source, model, .. })
        | Command::Capture(capture::Capture { source, model, .. })
        | Command::Perplexity(perplexity::Perplexity { source, model, .. }) => (Some(source), model),
        Command::Info(info::Info { model, .. }) | Command::Dump(dump::Dump { model, .. }) => (None, model),
        _ => return execute(command, &registry),
    };
    model.registry = registry.clone();
    let Some(source) = source else { return execute(command, &registry) };
    model.cluster = Cluster::join()?;
    match model.cluster.clone() {
        None => execute(command, &registry),
        Some(cluster) if cluster.rank() == 0 => cluster::lead(&cluster, || execute(command, &registry)),
        Some(cluster) => cluster::follow(&cluster, source, model),
    }
}

fn execute(command: Command, registry: &Registry) -> Result<()> {
    match command {
        Command::Run(command) => command.execute(),
        #[cfg(feature = "server")]
        Command::Serve(command) => command.execute(),
        #[cfg(feature = "server")]
        Command::Tui(command) => command.execute(),
        #[cfg(feature = "server")]
        Command::Settings(command) => command.execute(),
        #[cfg(feature = "server")]
        Command::Service(command) => command.execute(),
        Command::Embed(command) => command.execute(),
        Command::Rerank(command) => command.execute(),
        Command::Tokenize(command) => command.execute(),
        Command::Logits(command) => command.execute(),
        Command::Bench(command) => command.execute(),
        Command::Info(command) => command.execute(),
        #[cfg(feature = "hub")]
        Command::Pull(command) => command.execute(),
        #[cfg(feature = "hub")]
        Command::Rm(command) => command.execute(),
        Command::Dump(command) => command.execute(),
        Command::Profile(command) => command.execute(),
        Command::Check(command) => command.execute(),
        Command::Capture(command) => command.execute(),
        Command::Perplexity(command) => command.execute(),
        Command::Models(command) => command.execute(registry),
        Command::Devices(command) => command.execute(),
        Command::Completions { shell, program } => {
            let mut script = Vec::new();
            let name = Path::new(&program).file_stem().unwrap_or("tensorweld".as_ref()).to_string_lossy();
            clap_complete::generate(shell, &mut Cli::command(), name, &mut script);
            streams::print_line(String::from_utf8(script)?)
        }
    }
}

fn start_logging() -> Result<()> {
    let filter = env::var("TENSORWELD_LOG").unwrap_or_else(|_| "tensorweld=info".into());
    let filter: Targets = filter.parse().context("TENSORWELD_LOG")?;
    let lines = tracing_subscriber::fmt::layer().without_time().with_target(false).with_level(false);
    tracing_subscriber::registry()
        .with(lines.log_internal_errors(false).with_writer(|| log::Stderr))
        .with(filter)
        .try_init()
        .context("cannot start the log")
}
