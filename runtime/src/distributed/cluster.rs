//! The processes that a launcher such as `mpiexec` has started together.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, fmt};

use tensorweld_codegen::Link;

use super::communicator::Communicator;
use super::mailbox::Ending;
use super::mpi::MpiTransport;
use crate::{Error, Result};

/// The variables in which MPICH's launcher, Slurm and Open MPI's launcher give the number of ranks.
const RANK_COUNT_VARIABLES: [&str; 2] = ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE"];

/// This process's membership of an MPI job, whose ranks hold one model together.
///
/// Rank 0 loads the model with this as its [`LoadOptions::cluster`](crate::LoadOptions::cluster), and uses it as any
/// other. Every other rank calls [`ModelFile::follow`](crate::ModelFile::follow). All then [`leave`](Self::leave).
///
/// A rank that fails, or is silent for 15 seconds, ends the job: each call on each rank then gives an
/// [`Error::Lost`] that names it.
#[derive(Clone)]
pub struct Cluster {
    pub(crate) communicator: Arc<Communicator>,
    /// `None` for the ranks of a test, which are threads.
    transport: Option<Arc<MpiTransport>>,
    /// Whether the ranks have been given a model.
    is_taken: Arc<AtomicBool>,
}

impl Cluster {
    /// Joins the job that this process was launched in, or returns `None` if it runs alone. It can join only once.
    ///
    /// The MPI library is loaded now, and must have the standard ABI of MPI 5.
    pub fn join() -> Result<Option<Self>> {
        let rank_count = |name| env::var(name).ok()?.trim().parse::<usize>().ok();
        if RANK_COUNT_VARIABLES.into_iter().find_map(rank_count).is_none_or(|ranks| ranks < 2) {
            return Ok(None);
        }
        let transport = MpiTransport::start().map_err(Error::Device)?;
        let communicator =
            Communicator::new(transport.rank, transport.ranks, transport.mailbox.clone(), transport.clone());
        Ok(Some(Self { communicator, transport: Some(transport), is_taken: Arc::default() }))
    }

    /// Every rank of a cluster whose processes are imitated by threads.
    #[cfg(test)]
    pub(crate) fn of_threads(ranks: usize) -> Vec<Self> {
        let member = |communicator| Self { communicator, transport: None, is_taken: Arc::default() };
        Communicator::for_threads(ranks).into_iter().map(member).collect()
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.communicator.rank()
    }

    /// The number of processes.
    pub fn ranks(&self) -> usize {
        self.communicator.ranks()
    }

    /// Blocks until the job has ended, and returns its failure if it had one.
    pub fn wait(&self) -> Result<()> {
        match self.communicator.mailbox.wait_for_ending() {
            Ending::Finished => Ok(()),
            Ending::Failed(reason) => Err(Error::Lost(reason)),
        }
    }

    /// Fails the job on every rank, because this one cannot do its part.
    pub fn abort(&self, cause: impl fmt::Display) {
        self.communicator.abort(cause);
    }

    /// Leaves the job, on the thread that joined it. When rank 0 leaves, the others stop following. Another rank that
    /// leaves before then fails the job.
    pub fn leave(&self) {
        match self.rank() {
            0 => self.communicator.finish(),
            _ => self.abort("it has left the job"),
        }
        if let Some(transport) = &self.transport {
            transport.close(self.communicator.has_finished());
        }
    }

    /// Claims the ranks for a model.
    pub(crate) fn take(&self) -> Result<Arc<Communicator>> {
        if self.rank() != 0 {
            return Err(Error::InvalidOption(format!("rank {} must follow a model, not load it", self.rank())));
        } else if self.is_taken.swap(true, Ordering::Relaxed) {
            return Err(Error::InvalidOption("a cluster takes one model, and this one has had its own".to_owned()));
        }
        Ok(self.communicator.clone())
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}", self.rank(), self.ranks())
    }
}
