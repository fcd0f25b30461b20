//! One rank's means to talk to the others, over any transport.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tensorweld_codegen::{Error, Link, Result};

use super::mailbox::{Channel, Ending, Mailbox};

/// How long a rank spins for a message before it sleeps. It covers the sampling between two forward passes.
const SPIN: Duration = Duration::from_millis(2);

/// Moves bytes into other ranks' mailboxes. It reports its own failures by ending this rank's.
pub(super) trait Transport: Send + Sync {
    /// Sends a copy of `bytes`, without waiting.
    fn send(&self, rank: usize, channel: Channel, bytes: &[u8]);

    /// Delivers what has arrived, if that does not happen by itself.
    fn poll(&self) {}

    /// Moves what is on its way to `rank`, for a short while at most.
    fn flush(&self, _rank: usize) {}

    /// How long a rank that has waited this long may sleep before it polls again.
    fn pause(&self, _waited: Duration) -> Duration {
        Duration::from_secs(3600)
    }
}

/// The transport between the threads of one process.
struct Threads {
    rank: usize,
    mailboxes: Vec<Arc<Mailbox>>,
}

impl Transport for Threads {
    fn send(&self, rank: usize, channel: Channel, bytes: &[u8]) {
        self.mailboxes[rank].deliver(self.rank, channel, bytes.to_vec());
    }
}

/// A rank's end of the links to all others.
pub(crate) struct Communicator {
    rank: usize,
    ranks: usize,
    pub(super) mailbox: Arc<Mailbox>,
    transport: Arc<dyn Transport>,
}

impl Communicator {
    pub(super) fn new(rank: usize, ranks: usize, mailbox: Arc<Mailbox>, transport: Arc<dyn Transport>) -> Arc<Self> {
        Arc::new(Self { rank, ranks, mailbox, transport })
    }

    /// The communicators of ranks that are threads of this process.
    pub fn for_threads(ranks: usize) -> Vec<Arc<Self>> {
        let mailboxes = Vec::from_iter((0..ranks).map(|_| Arc::<Mailbox>::default()));
        let communicator = |rank: usize| {
            Self::new(rank, ranks, mailboxes[rank].clone(), Arc::new(Threads { rank, mailboxes: mailboxes.clone() }))
        };
        (0..ranks).map(communicator).collect()
    }

    /// The other ranks, in ascending order.
    pub fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        let own = self.rank;
        (0..self.ranks).filter(move |&rank| rank != own)
    }

    /// Fails if the job has ended.
    pub fn check_open(&self) -> Result<()> {
        self.mailbox.check_open()
    }

    /// Whether rank 0 has ended the job, with no failure before.
    pub fn has_finished(&self) -> bool {
        matches!(self.mailbox.ending(), Some(Ending::Finished))
    }

    /// Ends the job on every rank, because of this one, unless it has already ended.
    pub fn abort(&self, cause: impl std::fmt::Display) {
        let reason = format!("rank {}: {cause}", self.rank);
        self.end(Channel::Abort, reason.as_bytes());
    }

    /// Tells every rank that there is no more work, unless the job has already ended.
    pub fn finish(&self) {
        self.end(Channel::Goodbye, &[]);
    }

    fn end(&self, channel: Channel, bytes: &[u8]) {
        if self.check_open().is_ok() {
            self.peers().for_each(|peer| self.transport.send(peer, channel, bytes));
            self.mailbox.deliver(self.rank, channel, bytes.to_vec());
        }
    }

    fn wait_for(&self, rank: usize, channel: Channel) -> Result<Vec<u8>> {
        let start = Instant::now();
        loop {
            self.transport.poll();
            let waited = start.elapsed();
            let patience = if waited < SPIN { Duration::ZERO } else { self.transport.pause(waited) };
            match self.mailbox.take(rank, channel, patience)? {
                Some(bytes) => return Ok(bytes),
                None => std::thread::yield_now(),
            }
        }
    }

    pub(super) fn send_bytes(&self, rank: usize, bytes: &[u8]) -> Result<()> {
        self.check_open().map(|()| self.transport.send(rank, Channel::Control, bytes))
    }

    pub(super) fn receive_bytes(&self, rank: usize) -> Result<Vec<u8>> {
        self.wait_for(rank, Channel::Control)
    }

    pub fn send_value(&self, rank: usize, value: &impl Serialize) -> Result<()> {
        self.send_bytes(rank, &encode(value))
    }

    pub fn receive_value<T: DeserializeOwned>(&self, rank: usize) -> Result<T> {
        postcard::from_bytes(&self.receive_bytes(rank)?).map_err(|_| out_of_step(rank))
    }

    /// Sends a value to every other rank.
    pub fn broadcast(&self, value: &impl Serialize) -> Result<()> {
        let bytes = encode(value);
        self.peers().try_for_each(|peer| self.send_bytes(peer, &bytes))
    }

    /// Every rank's value, in the order of the ranks. All of them must call it.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, own: T) -> Result<Vec<T>> {
        self.broadcast(&own)?;
        let mut values = self.peers().map(|peer| self.receive_value(peer)).collect::<Result<Vec<_>>>()?;
        values.insert(self.rank, own);
        Ok(values)
    }
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("messages are plain data")
}

pub(super) fn out_of_step(rank: usize) -> Error {
    Error::Lost(format!("rank {rank} sent a message that this rank did not expect; all ranks must run one build"))
}

impl Link for Communicator {
    fn rank(&self) -> usize {
        self.rank
    }

    fn ranks(&self) -> usize {
        self.ranks
    }

    fn send(&self, rank: usize, tag: usize, bytes: &[u8]) -> Result<()> {
        self.check_open().map(|()| self.transport.send(rank, Channel::Rows(tag), bytes))
    }

    fn receive(&self, rank: usize, tag: usize, bytes: &mut [u8]) -> Result<()> {
        let message = self.wait_for(rank, Channel::Rows(tag))?;
        // In an all-gather, the sender is waiting for this rank's rows, which would stall once this rank computes.
        self.transport.flush(rank);
        (message.len() == bytes.len()).then(|| bytes.copy_from_slice(&message)).ok_or_else(|| out_of_step(rank))
    }

    fn on_failure(&self, listener: Box<dyn FnOnce() + Send>) {
        self.mailbox.on_failure(listener);
    }
}
