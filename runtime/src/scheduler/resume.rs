//! Gives a request that leaves the queue the longest prefix that memory or the disk has for it.

use std::collections::HashSet;
use std::time::Duration;

use tensorweld_graph::PAGE_TOKENS;

use super::task::{MIN_SNAPSHOT_GAIN, SnapshotPoint, Task, Wait};
use super::{Scheduler, Update};
use crate::Result;
use crate::kv_cache::{LoadState, PrefixMatch, Sequence, SpillLoad};

impl Scheduler {
    /// Gives a task room for its tokens, and its cached prefix or else a load of that from disk. Returns false if it
    /// must wait for room.
    pub(super) fn resume(&mut self, task: &mut Task) -> Result<bool> {
        let scope = task.request.scope;
        let length = task.tokens().len();
        let found = self.prefix_cache.find(&self.runner, scope, task.reusable());
        if !self.has_room(found, length) {
            return Ok(false);
        }
        task.common = found.common;
        if let Some(load) = self.find_spilled(task, found.cached)
            && self.prefix_cache.reserve(&mut self.runner, &mut task.sequence, length).is_ok()
        {
            task.wait = Some(Wait::Disk(load));
            return Ok(true);
        }
        // Trying to make room for a spilled prefix may have evicted the match.
        let found = self.prefix_cache.find(&self.runner, scope, task.reusable());
        let (sequence, parent) = self.prefix_cache.resume(&mut self.runner, found, length, self.running.is_empty())?;
        task.sequence = sequence;
        if !task.has_started {
            task.lineage.parent = parent;
        }
        self.updates.extend(task.start(self.runner.can_truncate).map(|started| (task.id(), started)));
        Ok(true)
    }

    /// Takes what the disk has read for the running request of this index, waiting up to `patience` for some of it.
    pub(super) fn continue_spill_load(&mut self, index: usize, patience: Duration) {
        let task = &mut self.running[index];
        let (Some(Wait::Disk(load)), Some(spill)) = (&mut task.wait, &mut self.prefix_cache.spill) else { return };
        match spill.continue_load(&mut self.runner, load, task.request.sampler.tokens(), &mut task.sequence, patience) {
            LoadState::Reading => {}
            LoadState::Done => {
                task.wait = None;
                self.updates.extend(task.start(self.runner.can_truncate).map(|started| (task.id(), started)));
            }
            // The damaged block has been removed, so the next search finds a shorter chain.
            LoadState::Failed => self.preempt(index),
        }
    }

    /// Whether evicting the rest of the prefix cache would make room for a sequence of `length` tokens that resumes
    /// from a match. If not, nothing should be evicted for it.
    fn has_room(&self, found: PrefixMatch, length: usize) -> bool {
        let source = self.prefix_cache.source(found);
        let capacity = self.runner.capacity;
        let new_pages = length.div_ceil(PAGE_TOKENS) - found.cached / PAGE_TOKENS;
        let pinned_pages = || {
            let sequences = self.running.iter().map(|task| &task.sequence).chain(source);
            sequences.flat_map(Sequence::pages).collect::<HashSet<_>>().len()
        };
        let fits = |pages: usize| pages + new_pages <= capacity.pages;
        let slots = self.running.len() + 1 + usize::from(source.is_some_and(Sequence::has_slot));
        self.running.is_empty()
            || (slots <= capacity.slots && (fits(self.runner.in_use().pages) || fits(pinned_pages())))
    }

    /// The load of a task's prefix from disk, if that has clearly more than the `in_memory` tokens that are cached
    /// already.
    fn find_spilled(&self, task: &Task, in_memory: usize) -> Option<SpillLoad> {
        let chain =
            self.prefix_cache.spill.as_ref()?.find(task.request.scope, task.reusable(), self.runner.can_truncate);
        let is_worthwhile =
            chain.length > in_memory + in_memory / 16 && self.has_room(PrefixMatch::default(), task.tokens().len());
        is_worthwhile.then(|| SpillLoad::new(chain))
    }
}

impl Task {
    /// Readies a task whose sequence has its cached prefix. Returns the update for its caller, unless it has run
    /// before.
    fn start(&mut self, can_truncate: bool) -> Option<Update> {
        self.sequence.scope = self.request.scope;
        self.sequence.adapter = self.request.adapter;
        self.sequence.images = self.request.images.clone();
        let cached = self.computed();
        if self.common > cached {
            tracing::debug!(
                "{} tokens match a cached prefix, but its recurrent state was kept at {cached}",
                self.common
            );
        }
        if !can_truncate {
            self.plan_snapshots();
        }
        let has_started = std::mem::replace(&mut self.has_started, true);
        (!has_started).then(|| Update::Started { cached, length: self.tokens().len() })
    }

    /// Chooses where its recurrent state is to be cached.
    ///
    /// Such state can be resumed only where it was kept. That is done at the request's boundaries, and where it parts
    /// from a cached sequence, since the next request may part there too.
    fn plan_snapshots(&mut self) {
        let [system_end, messages_end] = self.request.boundaries.map(|position| position.min(self.tokens().len() - 1));
        let mut candidates = [
            SnapshotPoint { position: system_end, is_shared_opening: true },
            SnapshotPoint { position: self.common, is_shared_opening: true },
            SnapshotPoint { position: messages_end, is_shared_opening: false },
        ];
        for point in &mut candidates {
            point.position = self.request.images.last_break(point.position);
        }
        candidates.sort_unstable();

        let mut previous = self.computed();
        // Other requests may have asked for snapshots while its prefix was read from disk.
        self.snapshots.retain(|point| point.position > previous);
        for point in candidates {
            // The snapshot after the last message is the one that must not be missed.
            let min_gain = if point.is_shared_opening { PAGE_TOKENS } else { MIN_SNAPSHOT_GAIN };
            if (previous + min_gain..=messages_end).contains(&point.position) {
                previous = point.position;
                self.add_snapshot(point);
            }
        }
    }
}
