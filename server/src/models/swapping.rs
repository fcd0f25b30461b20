//! The thread that loads and unloads models.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use tensorweld_runtime::Model;

use super::{Models, Presence, Residency, Slot, add_counters, eviction};
use crate::api_error::ApiError;
use crate::warm_up::warm_up;

/// While a model drains, the thread looks this often whether the requests that wait for its memory have left.
const DRAIN_POLL: Duration = Duration::from_millis(100);

type Locked<'a> = MutexGuard<'a, Residency>;

impl Models {
    /// Loads the first model, before any request is taken, and says in words how it runs.
    pub fn load_first(&self) -> Result<String, String> {
        self.load(0, &mut self.residency.lock())
    }

    /// Serves the requests that wait for a model, until [`close`](Self::close).
    pub fn swap_on_demand(self: &Arc<Self>) {
        let mut residency = self.residency.lock();
        while !residency.is_closed {
            let wanted = residency.longest_awaited();
            let victims = wanted.map(|wanted| self.victims(wanted, &residency)).unwrap_or_default();
            for (index, slot) in residency.slots.iter_mut().enumerate() {
                slot.set_draining(victims.contains(&index));
            }
            if self.admit_waiters(&mut residency) {
                continue;
            }
            if let Some(&idle) = victims.iter().find(|&&victim| residency.slots[victim].leases == 0) {
                self.unload(idle, &mut residency);
            } else if !victims.is_empty() {
                self.changed.wait_for(&mut residency, DRAIN_POLL);
            } else if let Some(wanted) = wanted {
                self.load_for_waiters(wanted, &mut residency);
            } else {
                self.changed.wait(&mut residency);
            }
        }
    }

    /// Ends the swapping, and saves the prefix cache of each model. A load that is under way is not waited for.
    pub fn close(&self) {
        let mut residency = self.residency.lock();
        residency.is_closed = true;
        self.changed.notify_all();
        let is_saving = |slot: &Slot| matches!(slot.presence, Presence::Unloading);
        self.changed.wait_while(&mut residency, |residency| residency.slots.iter().any(is_saving));
        let take = |slot: &mut Slot| mem::replace(&mut slot.presence, Presence::Unloaded);
        let presences = Vec::from_iter(residency.slots.iter_mut().map(take));
        drop(residency);
        // A thread that is still preparing a request may keep a model from being dropped, which would have saved it.
        presences.iter().filter_map(Presence::model).for_each(Model::save_cache);
    }

    /// The models to unload for this one: idle ones before busy ones, and the least recently used first.
    fn victims(&self, wanted: usize, residency: &Residency) -> Vec<usize> {
        let slots = &residency.slots;
        let mut residents = Vec::from_iter((0..slots.len()).filter(|&index| slots[index].presence.model().is_some()));
        // A model that has begun to drain stays the choice among busy ones, or none might ever finish.
        residents.sort_by_key(|&index| {
            let slot = &slots[index];
            (slot.leases > 0, !matches!(slot.presence, Presence::Draining(_)), slot.last_used)
        });
        let reservations = Vec::from_iter(residents.iter().map(|&index| &*self.specs[index].reservations));
        let chosen = eviction::choose(&self.specs[wanted].reservations, &reservations);
        chosen.into_iter().map(|nth| residents[nth]).collect()
    }

    /// Gives a lease to each request that waits for a loaded model, and returns whether there was any.
    fn admit_waiters(self: &Arc<Self>, residency: &mut Locked) -> bool {
        let mut admitted = Vec::new();
        for (index, slot) in residency.slots.iter_mut().enumerate() {
            while !slot.waiters.is_empty()
                && let Some(lease) = self.grant(index, slot)
            {
                admitted.extend(slot.waiters.pop_front().map(|(_, waiter)| (waiter, lease)));
            }
        }
        if admitted.is_empty() {
            return false;
        }
        // The lease of a request that has left is dropped here, which takes the lock.
        MutexGuard::unlocked(residency, || admitted.into_iter().for_each(|(waiter, lease)| _ = waiter.send(Ok(lease))));
        true
    }

    /// Loads a model, and gives it or the failure to all who wait for it. A later request tries again.
    fn load_for_waiters(self: &Arc<Self>, index: usize, residency: &mut Locked) {
        match self.load(index, residency) {
            Ok(how) => tracing::info!("loaded {how}"),
            Err(why) => {
                let message = format!("cannot load {}: {why}", self.specs[index].names[0]);
                tracing::warn!("{message}");
                for (_, waiter) in residency.slots[index].waiters.drain(..) {
                    _ = waiter.send(Err(ApiError::unavailable(&message)));
                }
            }
        }
        // They get their turn before the model can be chosen to make room for another.
        self.admit_waiters(residency);
    }

    /// Loads a model, and says in words how it runs.
    fn load(&self, index: usize, residency: &mut Locked) -> Result<String, String> {
        let spec = &self.specs[index];
        residency.slots[index].presence = Presence::Loading;
        let outcome = MutexGuard::unlocked(residency, || {
            let loading = catch_unwind(AssertUnwindSafe(|| (spec.load)().and_then(warm_up)));
            loading.unwrap_or_else(|_| Err("loading the model has panicked".into()))
        });
        let slot = &mut residency.slots[index];
        slot.presence = Presence::Unloaded;
        let model = outcome?;
        let name = &spec.names[0];
        let device = model.device();
        let context = model.context();
        let parallel = model.status().parallel;
        let how = format!("{name} on {device}, with a context of {context} tokens and --parallel {parallel}");
        slot.presence = Presence::Loaded(model);
        slot.last_used = Instant::now();
        slot.loads += 1;
        Ok(how)
    }

    fn unload(&self, index: usize, residency: &mut Locked) {
        let presence = mem::replace(&mut residency.slots[index].presence, Presence::Unloading);
        if let Some(model) = presence.model() {
            add_counters(&mut residency.past, &model.status());
        }
        MutexGuard::unlocked(residency, || drop(presence));
        tracing::info!("unloaded {}", self.specs[index].names[0]);
        residency.slots[index].presence = Presence::Unloaded;
        self.changed.notify_all();
    }
}

impl Residency {
    /// Forgets the requests that have left, and returns the unloaded model for which one has waited longest.
    fn longest_awaited(&mut self) -> Option<usize> {
        for slot in &mut self.slots {
            slot.waiters.retain(|(_, waiter)| !waiter.is_closed());
        }
        let unloaded = self.slots.iter().enumerate().filter(|(_, slot)| matches!(slot.presence, Presence::Unloaded));
        unloaded.filter_map(|(index, slot)| Some((slot.waiters.front()?.0, index))).min().map(|(_, index)| index)
    }
}

impl Slot {
    fn set_draining(&mut self, is_draining: bool) {
        self.presence = match mem::replace(&mut self.presence, Presence::Unloaded) {
            Presence::Loaded(model) if is_draining => Presence::Draining(model),
            Presence::Draining(model) if !is_draining => Presence::Loaded(model),
            unchanged => unchanged,
        };
    }
}
