//! The open connections. Those that are idle or still sending a request cost their clients nothing, so the oldest of
//! them makes way when there are too many, or when the process has no descriptor left.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::AbortHandle;
use tokio::time::Instant;

/// The most connections on which no request is being answered.
const MAX_UNSERVED: usize = 1024;
/// A connection gets this long to send its request before it may be closed.
const MIN_AGE: Duration = Duration::from_millis(200);

/// One connection, as the requests on it know it.
pub struct Connection {
    /// When it was opened, or last began a request.
    last_used: Mutex<Instant>,
    /// Counts the requests that are being answered, each of which holds a clone in its [`ServingGuard`].
    served: Arc<()>,
}

/// Keeps a connection from being closed to make way for another.
pub struct ServingGuard(#[expect(dead_code, reason = "it counts by existing")] Arc<()>);

impl Connection {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { last_used: Instant::now().into(), served: Arc::default() })
    }

    pub fn touch(&self) {
        *self.last_used.lock() = Instant::now();
    }

    pub fn serve(&self) -> ServingGuard {
        ServingGuard(self.served.clone())
    }

    fn is_served(&self) -> bool {
        Arc::strong_count(&self.served) > 1
    }
}

/// All open connections, each with the task that serves it.
#[derive(Default)]
pub struct Connections {
    open: BTreeMap<u64, (Weak<Connection>, AbortHandle)>,
    issued: u64,
}

impl Connections {
    /// Registers a connection, and closes old idle ones if there are too many. `task` serves the connection, and owns
    /// its socket.
    pub fn add(&mut self, connection: &Arc<Connection>, task: AbortHandle) {
        self.open.retain(|_, (_, task)| !task.is_finished());
        while self.open.len() >= MAX_UNSERVED && self.unserved().count() >= MAX_UNSERVED && self.close_oldest() {}
        self.issued += 1;
        self.open.insert(self.issued, (Arc::downgrade(connection), task));
    }

    /// Closes the connection that has been idle for longest. Returns false if every connection is being served, or is
    /// new.
    pub fn close_oldest(&mut self) -> bool {
        let oldest = self.unserved().min().filter(|(last_used, _)| last_used.elapsed() >= MIN_AGE);
        let Some((_, task)) = oldest.and_then(|(_, id)| self.open.remove(&id)) else { return false };
        task.abort();
        true
    }

    fn unserved(&self) -> impl Iterator<Item = (Instant, u64)> {
        self.open.iter().filter_map(|(&id, (connection, _))| {
            let connection = connection.upgrade().filter(|connection| !connection.is_served())?;
            let last_used = *connection.last_used.lock();
            Some((last_used, id))
        })
    }
}
