//! The models of a server: which one a name means, which are in memory, and who is using them.
//!
//! A request holds a [`Lease`] on its model, which is never unloaded while there is one. A request for a model that is
//! not in memory waits while one thread makes room and loads it. That thread serves the longest wait first, and gives
//! no new leases on the models that are in its way, so a busy model cannot keep another out.

mod eviction;
mod spec;
mod swapping;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use axum::http::StatusCode;
use parking_lot::{Condvar, Mutex};
use tensorweld_runtime::{Model, Status};
use tokio::sync::oneshot;

pub use self::spec::{LoadModel, ModelSpec, Reservation};
use crate::api_error::{ApiError, Result};

/// The most characters of an unknown name that an error repeats.
const MAX_QUOTED_NAME: usize = 200;

/// A name that requests may give, and what it stands for.
pub struct Listing {
    pub name: String,
    /// The index of the model that serves it.
    pub model: usize,
    /// Whether it is the name of one of that model's adapters.
    pub is_adapter: bool,
}

/// The registry of models. Models are known by their index, and the first is the default.
pub struct Models {
    pub specs: Vec<ModelSpec>,
    pub listings: Vec<Listing>,
    residency: Mutex<Residency>,
    /// Tells the swapping thread that a request has begun to wait, or that a lease has ended.
    changed: Condvar,
}

struct Residency {
    slots: Vec<Slot>,
    /// The counters of the models that have been unloaded.
    past: Status,
    is_closed: bool,
}

/// The present state of one model.
struct Slot {
    presence: Presence,
    leases: usize,
    last_used: Instant,
    /// The requests that wait for a lease, with their times of arrival.
    waiters: VecDeque<(Instant, oneshot::Sender<Result<Lease>>)>,
    /// How many times it has been loaded.
    loads: u64,
}

enum Presence {
    Unloaded,
    Loading,
    Loaded(Model),
    /// It finishes its requests and takes no more, since another model needs its memory.
    Draining(Model),
    Unloading,
}

impl Presence {
    fn model(&self) -> Option<&Model> {
        match self {
            Self::Loaded(model) | Self::Draining(model) => Some(model),
            Self::Unloaded | Self::Loading | Self::Unloading => None,
        }
    }

    fn name(&self) -> &'static str {
        match self {
            Self::Unloaded => "unloaded",
            Self::Loading => "loading",
            Self::Loaded(_) => "loaded",
            Self::Draining(_) => "draining",
            Self::Unloading => "unloading",
        }
    }
}

/// What is known of a model without using it.
pub struct Report {
    pub state: &'static str,
    pub loads: u64,
    /// Its context, or the one that it will have.
    pub context: Option<usize>,
    pub device: Option<String>,
    pub status: Option<Status>,
}

/// The use of a model, which stays in memory until this is dropped.
pub struct Lease {
    // It is dropped before the count falls, so that the swapping thread has the last handle.
    pub model: Model,
    _count: LeaseCount,
}

struct LeaseCount {
    models: Arc<Models>,
    index: usize,
}

impl Drop for LeaseCount {
    fn drop(&mut self) {
        let slot = &mut self.models.residency.lock().slots[self.index];
        slot.leases -= 1;
        slot.last_used = Instant::now();
        self.models.changed.notify_all();
    }
}

impl Models {
    pub fn new(specs: Vec<ModelSpec>) -> Self {
        let mut listings = Vec::new();
        for (model, spec) in specs.iter().enumerate() {
            for (names, is_adapter) in [(&spec.names, false), (&spec.adapters, true)] {
                listings.extend(names.iter().map(|name| Listing { name: name.clone(), model, is_adapter }));
            }
        }
        let slot = |_| Slot {
            presence: Presence::Unloaded,
            leases: 0,
            last_used: Instant::now(),
            waiters: VecDeque::new(),
            loads: 0,
        };
        let residency =
            Residency { slots: specs.iter().map(slot).collect(), past: Status::default(), is_closed: false };
        Self { specs, listings, residency: residency.into(), changed: Condvar::new() }
    }

    /// What a request's `model` means. No name means the first model, and so does any name if there is no other model
    /// and no adapter.
    pub fn find(&self, name: Option<&str>) -> Result<&Listing> {
        let Some(name) = name.filter(|name| !name.is_empty()) else { return Ok(&self.listings[0]) };
        let listed = self.listings.iter().find(|listing| listing.name == name);
        let is_alone = matches!(&self.specs[..], [only] if only.adapters.is_empty());
        listed.or(self.listings.first().filter(|_| is_alone)).ok_or_else(|| {
            let name = String::from_iter(name.chars().take(MAX_QUOTED_NAME));
            let known = Vec::from_iter(self.listings.iter().map(|listing| &*listing.name)).join(", ");
            ApiError::new(StatusCode::NOT_FOUND, format!("there is no model {name:?}; this server has {known}"))
                .with_param("model")
                .with_code("model_not_found")
        })
    }

    /// A lease on a model, if that needs no wait.
    pub fn try_lease(self: &Arc<Self>, index: usize) -> Option<Lease> {
        self.grant(index, &mut self.residency.lock().slots[index])
    }

    /// Waits until a model is in memory, and takes a lease on it.
    pub async fn lease(self: &Arc<Self>, index: usize) -> Result<Lease> {
        let (sender, receiver) = oneshot::channel();
        self.residency.lock().slots[index].waiters.push_back((Instant::now(), sender));
        self.changed.notify_all();
        receiver.await.unwrap_or_else(|_| Err(ApiError::unavailable("the server is stopping")))
    }

    fn grant(self: &Arc<Self>, index: usize, slot: &mut Slot) -> Option<Lease> {
        let Presence::Loaded(model) = &slot.presence else { return None };
        slot.leases += 1;
        Some(Lease { model: model.clone(), _count: LeaseCount { models: self.clone(), index } })
    }

    pub fn report(&self, index: usize) -> Report {
        let slot = &self.residency.lock().slots[index];
        let model = slot.presence.model();
        Report {
            state: slot.presence.name(),
            loads: slot.loads,
            context: model.map(Model::context).or(self.specs[index].context),
            device: model.map(|model| model.device().to_owned()),
            status: model.map(Model::status),
        }
    }

    /// The status of all models together. Its counters include the models that have been unloaded, and requests that
    /// wait for a model count as waiting.
    pub fn status(&self) -> Status {
        let residency = self.residency.lock();
        let mut total = residency.past.clone();
        for slot in &residency.slots {
            total.waiting += slot.waiters.len();
            let Some(status) = slot.presence.model().map(Model::status) else { continue };
            add_counters(&mut total, &status);
            total.running += status.running;
            total.waiting += status.waiting;
            total.parallel += status.parallel;
            total.queue = total.queue.saturating_add(status.queue);
            total.cache_tokens += status.cache_tokens;
            total.cache_capacity = total.cache_capacity.saturating_add(status.cache_capacity);
            total.step_milliseconds = total.step_milliseconds.max(status.step_milliseconds);
        }
        total
    }
}

fn add_counters(total: &mut Status, status: &Status) {
    total.prompt_tokens += status.prompt_tokens;
    total.cached_tokens += status.cached_tokens;
    total.generated_tokens += status.generated_tokens;
    total.drafted_tokens += status.drafted_tokens;
    total.accepted_tokens += status.accepted_tokens;
}
