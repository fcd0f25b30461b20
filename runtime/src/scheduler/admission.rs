//! Admission and preemption: moves requests between the queue and the running batch, as the KV cache allows.

use std::collections::{HashMap, HashSet};

use tensorweld_graph::PAGE_TOKENS;

use super::task::{SnapshotPoint, Task};
use super::{Scheduler, Update};
use crate::Result;
use crate::kv_cache::{CacheScope, PrefixMatch, Sequence};

/// The snapshot after a request's last message must spare a later prompt at least this many tokens.
const MIN_SNAPSHOT_GAIN: usize = 16;

impl Scheduler {
    /// Gives each running request room for its next token. If the prefix cache has nothing left to evict, the newest
    /// requests are preempted, and later recompute whatever of their state is lost meanwhile.
    pub(super) fn reserve_or_preempt(&mut self) {
        let mut index = 0;
        while let Some(task) = self.running.get_mut(index) {
            let length = task.tokens().len();
            let Err(error) = self.prefix_cache.reserve(&mut self.runner, &mut task.sequence, length) else {
                index += 1;
                continue;
            };
            let newest = self.running.len() - 1;
            if newest == 0 {
                let only = self.running.remove(0);
                return self.end(only, Err(error));
            }
            tracing::debug!("a request of {} tokens is preempted: {error}", self.running[newest].tokens().len());
            self.preempt(newest);
        }
    }

    /// Starts waiting requests while there is room. Returns true if that gave any request an update.
    pub(super) fn admit(&mut self) -> bool {
        let earlier_updates = self.updates.len();
        while let Some((queue_index, mut task)) = self.take_next() {
            match self.resume(&mut task) {
                Ok(true) => {
                    if !task.has_started {
                        task.has_started = true;
                        let started = Update::Started { cached: task.computed(), length: task.tokens().len() };
                        self.updates.push((task.id(), started));
                    }
                    self.running.push(task);
                }
                Err(error) if self.running.is_empty() => self.end(task, Err(error)),
                Ok(false) | Err(_) => {
                    self.waiting.insert(queue_index, task);
                    break;
                }
            }
        }
        self.updates.len() > earlier_updates
    }

    /// Takes the waiting request whose turn it is, with its index in the queue, if it may run now.
    ///
    /// That is the first of those whose groups have the fewest running. If the batch is full, a group that has two more
    /// gives up its newest. Requests that wait for the vision tower fill at most half of the batch.
    fn take_next(&mut self) -> Option<(usize, Task)> {
        if self.waiting.is_empty() {
            return None;
        }
        let mut running_by_group = HashMap::<usize, usize>::new();
        for task in &self.running {
            *running_by_group.entry(task.request.group.id()).or_default() += 1;
        }
        let running_in_group = |task: &Task| running_by_group.get(&task.request.group.id()).copied().unwrap_or(0);

        let with_images = self.running.iter().filter(|task| task.has_images_ahead()).count();
        let may_start = |task: &Task| !task.has_images_ahead() || with_images < self.policy.parallel.div_ceil(2);
        let candidates = self.waiting.iter().enumerate().filter(|(_, task)| may_start(task));
        let (mut queue_index, next) = candidates.min_by_key(|(_, task)| running_in_group(task))?;
        if self.running.len() >= self.policy.parallel {
            let (victim_index, victim) =
                self.running.iter().enumerate().max_by_key(|(_, task)| running_in_group(task))?;
            if running_in_group(victim) < running_in_group(next) + 2 {
                return None;
            }
            self.preempt(victim_index);
            // The victim has gone to the head of the queue.
            queue_index += 1;
        }
        Some((queue_index, self.waiting.remove(queue_index)?))
    }

    /// Gives a task the longest cached prefix that memory or the disk has, and room for its tokens. Returns false if it
    /// must wait for room.
    fn resume(&mut self, task: &mut Task) -> Result<bool> {
        let tokens = task.request.sampler.tokens();
        // The last token is always computed again, for its logits, and so is each that a log-probability needs.
        let reusable = &tokens[..tokens.len() - 1 - task.unscored()];
        let scope = task.request.scope;
        let found = self.prefix_cache.find(&self.runner, scope, reusable);
        if !self.has_room(found, tokens.len()) {
            return Ok(false);
        }
        if let Some(sequence) = self.load_spilled(scope, reusable, found.cached, tokens.len()) {
            task.sequence = sequence;
        } else {
            // Making room for a spilled prefix that then failed to load may have evicted the match.
            let found = self.prefix_cache.find(&self.runner, scope, reusable);
            let is_alone = self.running.is_empty();
            let (sequence, parent) = self.prefix_cache.resume(&mut self.runner, found, tokens.len(), is_alone)?;
            task.sequence = sequence;
            if !task.has_started {
                task.lineage.parent = parent;
            }
        }
        task.sequence.scope = scope;
        task.sequence.images = task.request.images.clone();
        let cached = task.computed();
        if found.common > cached {
            tracing::debug!(
                "{} tokens match a cached prefix, but its recurrent state was kept at {cached}",
                found.common
            );
        }
        task.snapshots = self.snapshot_points(task, found.common);
        Ok(true)
    }

    /// Whether evicting the rest of the prefix cache would make room for a sequence of `length` tokens that resumes from a
    /// match. If not, nothing should be evicted for it.
    fn has_room(&self, found: PrefixMatch, length: usize) -> bool {
        let running_pages = self.running.iter().flat_map(|task| task.sequence.pages());
        let pinned_pages = running_pages.chain(self.prefix_cache.pages(found)).collect::<HashSet<_>>().len();
        let new_pages = length.div_ceil(PAGE_TOKENS) - found.cached / PAGE_TOKENS;
        let match_has_slot = found.cached > 0 && !self.runner.can_truncate;
        let slots = self.running.len() + 1 + usize::from(match_has_slot);
        let capacity = self.runner.capacity;
        self.running.is_empty() || (pinned_pages + new_pages <= capacity.pages && slots <= capacity.slots)
    }

    /// Loads a prefix of `tokens` from disk, if that has clearly more than the `in_memory` tokens that are cached already.
    /// The sequence has room for `capacity` tokens.
    fn load_spilled(
        &mut self,
        scope: CacheScope,
        tokens: &[u32],
        in_memory: usize,
        capacity: usize,
    ) -> Option<Sequence> {
        let find = |scheduler: &Self| {
            let chain = scheduler.prefix_cache.spill.as_ref()?.find(scope, tokens, scheduler.runner.can_truncate);
            (chain.length > in_memory + in_memory / 16).then_some(chain)
        };
        if find(self).is_none() || !self.has_room(PrefixMatch::default(), capacity) {
            return None;
        }
        let mut sequence = Sequence::default();
        self.prefix_cache.reserve(&mut self.runner, &mut sequence, capacity).ok()?;
        // A damaged block is removed when it fails to load, so the next search finds a shorter chain.
        while let Some(chain) = find(self) {
            if let Some(spill) = &mut self.prefix_cache.spill
                && spill.load(&mut self.runner, &chain, tokens, &mut sequence)
            {
                return Some(sequence);
            }
        }
        self.runner.free(sequence);
        None
    }

    /// Where a task's recurrent state is to be cached, last first.
    ///
    /// Such state can be resumed only where it was kept. That is done at the request's boundaries, and at `common`, where
    /// it parts from a cached sequence, since the next request may part there too.
    fn snapshot_points(&self, task: &Task, common: usize) -> Vec<SnapshotPoint> {
        if self.runner.can_truncate {
            return Vec::new();
        }
        let [system_end, messages_end] = task.request.boundaries.map(|position| position.min(task.tokens().len() - 1));
        let mut candidates = [
            SnapshotPoint { position: system_end, is_shared_opening: true },
            SnapshotPoint { position: common, is_shared_opening: true },
            SnapshotPoint { position: messages_end, is_shared_opening: false },
        ];
        candidates.sort_unstable();

        let mut points = Vec::new();
        let mut previous = task.computed();
        for point in candidates {
            // The snapshot after the last message is the one that must not be missed.
            let min_gain = if point.is_shared_opening { PAGE_TOKENS } else { MIN_SNAPSHOT_GAIN };
            if (previous + min_gain..=messages_end).contains(&point.position) {
                previous = point.position;
                points.insert(0, point);
            }
        }
        points
    }
}
