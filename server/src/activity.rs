//! The list of active and recent requests that `/status` shows. Nothing here holds a request's text.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::Notify;

use crate::keys::Caller;

const MAX_RECENT: usize = 32;

/// What is known of a request. Its counts are sums over its choices.
#[derive(Clone, Default, Serialize)]
pub struct RequestStats {
    /// Who sent it, or `None` if it had no valid key.
    #[serde(skip)]
    pub caller: Option<Caller>,
    pub id: u64,
    pub route: String,
    /// One of `received`, `queued`, `prefill` and `decode`, or at the end why it ended.
    pub state: &'static str,
    /// The HTTP status, once it is known.
    pub status: Option<u16>,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    /// The prompt's tokens that are in the KV cache so far, whether they were cached or prefilled.
    #[serde(rename = "read_tokens")]
    pub prefilled_tokens: usize,
    pub generated_tokens: usize,
    pub drafted: usize,
    pub accepted: usize,
    pub seconds: f64,
    pub first_token_seconds: Option<f64>,
}

/// The POST requests that are under way, and the last few that ended.
#[derive(Default)]
pub struct Activity {
    issued: AtomicU64,
    active: Mutex<BTreeMap<u64, (Instant, RequestStats)>>,
    recent: Mutex<VecDeque<RequestStats>>,
    ended: Notify,
}

/// One caller's requests, as `/status` lists them.
pub struct Snapshot {
    pub active: Vec<RequestStats>,
    /// The last requests that ended, newest first.
    pub recent: Vec<RequestStats>,
}

impl Activity {
    /// Adds a request that has just arrived, and returns its id.
    pub fn begin(&self, arrived: Instant, caller: Option<Caller>, route: String) -> u64 {
        let id = self.issued.fetch_add(1, Ordering::Relaxed) + 1;
        let stats = RequestStats { caller, id, route, state: "received", ..RequestStats::default() };
        self.active.lock().insert(id, (arrived, stats));
        id
    }

    /// Changes the statistics of an active request.
    pub fn update(&self, id: u64, change: impl FnOnce(&mut RequestStats)) {
        let mut active = self.active.lock();
        let (_, stats) = active.get_mut(&id).expect("a request is active until its tracker is dropped");
        change(stats);
    }

    /// Takes a request off the list of active ones.
    pub fn remove(&self, id: u64) -> Option<RequestStats> {
        self.active.lock().remove(&id).map(|(_, stats)| stats)
    }

    /// Adds a request that has ended to the recent ones.
    pub fn record_ended(&self, stats: RequestStats) {
        let mut recent = self.recent.lock();
        recent.push_front(stats);
        recent.truncate(MAX_RECENT);
        self.ended.notify_one();
    }
    /// The number of active requests.
    pub fn count(&self) -> usize {
        self.active.lock().len()
    }

    /// Waits until no request is active.
    pub async fn idle(&self) {
        while self.count() > 0 {
            self.ended.notified().await;
        }
    }

    /// One caller's active and recent requests.
    pub fn snapshot(&self, caller: Caller) -> Snapshot {
        let is_own = |stats: &RequestStats| stats.caller == Some(caller);
        let now = |(arrived, stats): &(Instant, RequestStats)| RequestStats {
            seconds: arrived.elapsed().as_secs_f64(),
            ..stats.clone()
        };
        let active = self.active.lock().values().map(now).filter(is_own).collect();
        let recent = self.recent.lock().iter().filter(|stats| is_own(stats)).cloned().collect();
        Snapshot { active, recent }
    }
}
