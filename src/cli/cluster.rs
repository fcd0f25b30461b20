//! What the command line does as one rank of an MPI job.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;
use std::{process, thread};

use anyhow::{Context, Result};
use signal_hook::consts::TERM_SIGNALS;
use tensorweld::Cluster;

use super::model::{ModelArgs, Source};
use super::witness::Witness;
use super::{log, streams};

/// How long rank 0 goes on after the job has failed, so that its clients are told.
const LEADER_GRACE: Duration = Duration::from_secs(2);
/// How long another rank waits after a failure. The launcher ends all ranks with the first, and rank 0 should report.
const FOLLOWER_GRACE: Duration = Duration::from_secs(4);

/// Runs rank 0's command, and ends the process if the job fails while the command waits for something else.
pub fn lead(cluster: &Cluster, command: impl FnOnce() -> Result<()>) -> Result<()> {
    let witness = Arc::new(Witness::start(0)?);
    let watched = cluster.clone();
    let shared_witness = witness.clone();
    let watch = move || {
        if let Err(failure) = watched.wait() {
            thread::sleep(LEADER_GRACE);
            streams::report(&failure.into());
            _ = log::Stderr.flush();
            shared_witness.dismiss();
            process::exit(1);
        }
    };
    thread::Builder::new().spawn(watch).context("cannot start a thread")?;
    let outcome = command();
    witness.dismiss();
    cluster.leave();
    outcome
}

/// Holds this rank's part of the model until rank 0 is done.
pub fn follow(cluster: &Cluster, source: &Source, model: &ModelArgs) -> Result<()> {
    // The launcher passes signals to every rank, and rank 0 needs the others until it has shut down.
    for &signal in TERM_SIGNALS {
        signal_hook::flag::register(signal, Arc::default()).context("cannot handle signals")?;
    }
    let witness = Witness::start(cluster.rank())?;
    let opened = source.open().and_then(|file| Ok((file, model.options()?)));
    let outcome = match opened {
        Ok((file, options)) => file.follow(&options).map_err(Into::into),
        Err(error) => {
            cluster.abort(format_args!("{error:#}"));
            Err(error)
        }
    };
    witness.dismiss();
    cluster.leave();
    outcome.inspect_err(|_| thread::sleep(FOLLOWER_GRACE)).with_context(|| format!("on rank {}", cluster.rank()))
}
