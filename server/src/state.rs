//! What all requests share.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::Settings;
use crate::activity::Activity;
use crate::api::responses::Store;
use crate::api_error::ApiError;
use crate::budget::{Budget, SizeClass};
use crate::metrics::Metrics;
use crate::models::{ModelSpec, Models};
use crate::workers::WorkerPools;

/// A server is stalled if one forward pass of a model has taken longer than clients wait for a reply.
const MAX_FORWARD_PASS_TIME: Duration = Duration::from_secs(300);
/// A server is also stalled if it has begun no light request for this long, because others are still being prepared.
const MAX_JAM_TIME: Duration = Duration::from_secs(10);
/// Clients choose what is warned about, so the list must not grow without end.
const MAX_WARNINGS: usize = 64;

/// The stages of a server's life. It passes through them in order, though it may skip some.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Loading,
    Ready,
    /// The server finishes its requests, and takes no more.
    Draining,
    /// The server breaks off its remaining requests.
    Stopping,
}

impl Phase {
    pub fn name(self) -> &'static str {
        match self {
            Self::Loading => "loading",
            Self::Ready => "ok",
            Self::Draining | Self::Stopping => "draining",
        }
    }
}

pub struct State {
    pub settings: Settings,
    pub is_loopback: bool,
    pub models: Arc<Models>,
    pub phase: watch::Sender<Phase>,
    /// Why the model cannot go on.
    pub failure: OnceLock<String>,
    pub budget: Arc<Budget>,
    pub workers: WorkerPools,
    pub activity: Activity,
    pub metrics: Metrics,
    pub store: Store,
    pub started: Instant,
    pub started_at: Timestamp,
    warned: Mutex<HashSet<String>>,
}

impl State {
    pub fn new(settings: Settings, models: Vec<ModelSpec>, is_loopback: bool) -> Self {
        Self {
            budget: Budget::new(settings.request_bytes),
            settings,
            is_loopback,
            models: Models::new(models).into(),
            phase: watch::Sender::new(Phase::Loading),
            failure: OnceLock::new(),
            workers: WorkerPools::default(),
            activity: Activity::default(),
            metrics: Metrics::default(),
            store: Store::default(),
            started: Instant::now(),
            started_at: Timestamp::now(),
            warned: Mutex::default(),
        }
    }

    pub fn phase(&self) -> Phase {
        *self.phase.borrow()
    }

    pub fn enter(&self, phase: Phase) {
        self.phase.send_modify(|now| *now = phase.max(*now));
    }

    /// Waits for this phase or a later one.
    pub async fn reaches(&self, phase: Phase) {
        // The sender is this very state's, so it cannot have gone.
        let _ = self.phase.subscribe().wait_for(|now| *now >= phase).await;
    }

    /// Fails unless the server takes requests.
    pub fn ready(&self) -> Result<(), ApiError> {
        if self.phase() == Phase::Ready { Ok(()) } else { Err(self.unavailable()) }
    }

    /// Waits for some work on a request that has not reached its model, unless the server begins to stop first.
    pub async fn unless_stopping<T>(&self, work: impl Future<Output = Result<T, ApiError>>) -> Result<T, ApiError> {
        tokio::select! {
            biased;
            outcome = work => outcome,
            () = self.reaches(Phase::Draining) => Err(self.unavailable()),
        }
    }

    pub fn unavailable(&self) -> ApiError {
        ApiError::unavailable(if self.phase() == Phase::Loading {
            "the model is loading"
        } else {
            "the server is stopping"
        })
    }

    /// Why even a small request would not be answered, though the server takes it.
    pub fn stall(&self) -> Option<String> {
        let forward_pass = Duration::from_millis(self.models.status().step_milliseconds);
        let jam = self.workers.preparing(SizeClass::Light).jammed_for();
        if forward_pass > MAX_FORWARD_PASS_TIME {
            Some(format!("the model has been in one forward pass for {} seconds", forward_pass.as_secs()))
        } else {
            (jam > MAX_JAM_TIME).then(|| format!("no request has been read for {} seconds", jam.as_secs()))
        }
    }

    /// Stops the server with an error, so that its supervisor starts it again.
    pub fn fail(&self, why: String) {
        self.failure.get_or_init(|| why);
        self.enter(Phase::Stopping);
    }

    /// Logs, the first time, what is done with something that a client sent and the model cannot use.
    pub fn warn(&self, what: &str, kind: &str, consequence: &str) {
        let message = format!("{what} {:?} {consequence}", String::from_iter(kind.chars().take(40)));
        let mut warned = self.warned.lock();
        if warned.len() < MAX_WARNINGS && warned.insert(message.clone()) {
            tracing::warn!("{message}");
        }
    }
}
