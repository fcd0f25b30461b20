//! The transport between processes, over MPI.
//!
//! MPI's own waits spin, and never end if a link is cut. So nothing here blocks in MPI: a rank that waits polls, ever
//! more rarely, and a thread keeps transfers moving and exchanges heartbeats with every other rank.

mod library;

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use library::{Mpi, Transfer};
use parking_lot::Mutex;

use super::communicator::Transport;
use super::mailbox::{Channel, Ending, Mailbox};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// A rank that is silent for this long is taken for dead.
const MAX_SILENCE: Duration = Duration::from_secs(15);
/// A rank that waits sleeps for this fraction of the time so far, which bounds what polling adds to any wait.
const PAUSE_DIVISOR: u32 = 50;
const MAX_PAUSE: Duration = Duration::from_millis(50);
/// How often the thread polls while a transfer is under way.
const BUSY_INTERVAL: Duration = Duration::from_millis(1);
/// How long a rank puts off its work until a peer has its rows.
const MAX_FLUSH: Duration = Duration::from_millis(20);
/// How long a rank that leaves waits for its last messages to go.
const MAX_LINGER: Duration = Duration::from_secs(1);

/// Every message ends with the number of its channel, since MPI need only have 32,768 tags.
type Trailer = [u8; 8];

pub(super) struct MpiTransport {
    pub rank: usize,
    pub ranks: usize,
    pub mailbox: Arc<Mailbox>,
    /// `None` once this rank has left. The lock lets one thread at a time into MPI.
    state: Mutex<Option<State>>,
    thread: OnceLock<Thread>,
}

struct State {
    mpi: Mpi,
    peers: Vec<Peer>,
}

/// What is under way between this rank and another.
struct Peer {
    sending: VecDeque<Transfer>,
    receiving: VecDeque<Transfer>,
    last_heard: Instant,
}

impl MpiTransport {
    /// Loads and initialises MPI, which waits for all ranks.
    pub fn start() -> Result<Arc<Self>, String> {
        let (mpi, rank, ranks) = Mpi::initialise()?;
        let peer = |_| Peer { sending: VecDeque::new(), receiving: VecDeque::new(), last_heard: Instant::now() };
        let state = Mutex::new(Some(State { mpi, peers: (0..ranks).map(peer).collect() }));
        let transport = Arc::new(Self { rank, ranks, mailbox: Arc::default(), state, thread: OnceLock::new() });
        let shared = transport.clone();
        let thread = thread::Builder::new().name("tensorweld-mpi".to_owned()).spawn(move || shared.keep_alive());
        let thread = thread.map_err(|why| format!("cannot start the thread for MPI: {why}"))?;
        transport.thread.get_or_init(|| thread.thread().clone());
        Ok(transport)
    }

    /// The thread's loop, until this rank leaves.
    fn keep_alive(&self) {
        let peers = || (0..self.ranks).filter(|&rank| rank != self.rank);
        let mut next_heartbeat = Instant::now();
        while self.state.lock().is_some() {
            self.poll();
            if Instant::now() >= next_heartbeat && self.mailbox.check_open().is_ok() {
                next_heartbeat = Instant::now() + HEARTBEAT_INTERVAL;
                peers().for_each(|peer| self.send(peer, Channel::Heartbeat, &[]));
                let is_silent = |state: &State, rank: usize| state.peers[rank].last_heard.elapsed() > MAX_SILENCE;
                let silent = self.state.lock().as_ref().and_then(|state| peers().find(|&rank| is_silent(state, rank)));
                if let Some(rank) = silent {
                    let seconds = MAX_SILENCE.as_secs();
                    self.fail(format!(
                        "rank {rank} has been silent for {seconds} s: it has stopped, or its link is cut"
                    ));
                }
            }
            thread::park_timeout(if self.is_busy() { BUSY_INTERVAL } else { HEARTBEAT_INTERVAL / 4 });
        }
    }

    fn fail(&self, reason: String) {
        self.mailbox.end(Ending::Failed(reason));
    }

    fn is_busy(&self) -> bool {
        let is_busy = |peer: &Peer| !peer.sending.is_empty() || !peer.receiving.is_empty();
        self.state.lock().as_ref().is_some_and(|state| state.peers.iter().any(is_busy))
    }

    /// Stops using MPI. It is finalised only if the job `has_finished`, since that waits for every rank.
    pub fn close(&self, has_finished: bool) {
        let start = Instant::now();
        while self.is_busy() && start.elapsed() < MAX_LINGER {
            self.poll();
            thread::sleep(BUSY_INTERVAL);
        }
        let state = self.state.lock().take();
        if let Some(state) = state.filter(|_| has_finished) {
            state.mpi.finalise();
        }
    }
}

impl State {
    /// Starts to receive whatever has been announced, and delivers each peer's finished messages in their order.
    fn progress(&mut self, mailbox: &Mailbox) -> Result<(), String> {
        while let Some((rank, transfer)) = self.mpi.start_receiving().map_err(|why| format!("MPI failed: {why}"))? {
            self.peers[rank].receiving.push_back(transfer);
        }
        for (rank, peer) in self.peers.iter_mut().enumerate() {
            let mut pop_finished = |transfers: &mut VecDeque<Transfer>| {
                let bytes = transfers.front_mut().map_or(Ok(None), |transfer| self.mpi.test(transfer));
                let bytes = bytes.map_err(|why| link_failure(rank, &why))?;
                Ok::<_, String>(bytes.inspect(|_| _ = transfers.pop_front()))
            };
            while pop_finished(&mut peer.sending)?.is_some() {}
            while let Some(mut bytes) = pop_finished(&mut peer.receiving)? {
                let trailer: Trailer =
                    *bytes.last_chunk().ok_or_else(|| link_failure(rank, "it runs another program"))?;
                bytes.truncate(bytes.len() - trailer.len());
                peer.last_heard = Instant::now();
                mailbox.deliver(rank, Channel::from_number(u64::from_le_bytes(trailer)), bytes);
            }
        }
        Ok(())
    }
}

fn link_failure(rank: usize, why: &str) -> String {
    format!("the link to rank {rank} has failed: {why}")
}

impl Transport for MpiTransport {
    fn send(&self, rank: usize, channel: Channel, bytes: &[u8]) {
        let trailer: Trailer = channel.number().to_le_bytes();
        let message = [bytes, &trailer].concat();
        if let Some(state) = &mut *self.state.lock() {
            match state.mpi.start_sending(rank, message) {
                Ok(transfer) => state.peers[rank].sending.push_back(transfer),
                Err(why) => self.fail(link_failure(rank, &why)),
            }
        }
        self.poll();
        // A long message moves only while MPI is polled, and this rank may now compute for a long time.
        if let Some(thread) = self.thread.get().filter(|_| self.is_busy()) {
            thread.unpark();
        }
    }

    fn poll(&self) {
        let outcome = self.state.lock().as_mut().map_or(Ok(()), |state| state.progress(&self.mailbox));
        outcome.unwrap_or_else(|reason| self.fail(reason));
    }

    fn flush(&self, rank: usize) {
        let start = Instant::now();
        let is_sending = || self.state.lock().as_ref().is_some_and(|state| !state.peers[rank].sending.is_empty());
        while is_sending() && start.elapsed() < MAX_FLUSH {
            self.poll();
            thread::yield_now();
        }
    }

    fn pause(&self, waited: Duration) -> Duration {
        (waited / PAUSE_DIVISOR).min(if self.is_busy() { BUSY_INTERVAL } else { MAX_PAUSE })
    }
}
