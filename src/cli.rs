//! The command line. It uses nothing but the public API; each command has a file of its own.

mod bench;
#[cfg(feature = "server")]
mod client;
mod devices;
mod dump;
mod info;
#[cfg(feature = "server")]
mod keys;
mod logits;
mod model;
mod progress;
#[cfg(feature = "hub")]
mod pull;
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

use std::process::ExitCode;
use std::{env, io};

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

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
    Tokenize(tokenize::Tokenize),
    Logits(logits::Logits),
    Bench(bench::Bench),
    Info(info::Info),
    #[cfg(feature = "hub")]
    Pull(pull::Pull),
    Dump(dump::Dump),
    Devices(devices::Devices),
}

/// The exit status that shells give a process stopped by Ctrl-C.
const INTERRUPTED: u8 = 130;

pub fn main() -> ExitCode {
    quieten_mesa();
    let command = Cli::parse().command;
    match start_logging().and_then(|()| execute(command)) {
        Ok(()) => ExitCode::SUCCESS,
        // The reader, such as `head`, has all it wants.
        Err(error) if error.is::<streams::Closed>() => ExitCode::SUCCESS,
        Err(error) if error.is::<run::Interrupted>() => INTERRUPTED.into(),
        Err(error) => {
            streams::report(&error);
            ExitCode::FAILURE
        }
    }
}

fn execute(command: Command) -> Result<()> {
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
        Command::Tokenize(command) => command.execute(),
        Command::Logits(command) => command.execute(),
        Command::Bench(command) => command.execute(),
        Command::Info(command) => command.execute(),
        #[cfg(feature = "hub")]
        Command::Pull(command) => command.execute(),
        Command::Dump(command) => command.execute(),
        Command::Devices(command) => command.execute(),
    }
}

/// With no desktop, the Vulkan layer by which Mesa puts the display's GPU first prints lines that begin with `error:`.
#[allow(unsafe_code)]
fn quieten_mesa() {
    if cfg!(target_os = "linux") && env::var_os("XDG_RUNTIME_DIR").is_none_or(|folder| folder.is_empty()) {
        // SAFETY: This runs first in `main`, so there is no other thread.
        unsafe { env::set_var("NODEVICE_SELECT", "1") };
    }
}

fn start_logging() -> Result<()> {
    let filter = env::var("TENSORWELD_LOG").unwrap_or_else(|_| "tensorweld=info".into());
    let filter: Targets = filter.parse().context("TENSORWELD_LOG")?;
    let lines = tracing_subscriber::fmt::layer().without_time().with_target(false).with_level(false);
    tracing_subscriber::registry().with(lines.log_internal_errors(false).with_writer(io::stderr)).with(filter).init();
    Ok(())
}
