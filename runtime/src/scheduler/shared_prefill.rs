//! Lets requests that arrive together with one prefix, such as the choices of `n`, prefill it once.
//!
//! The first is the *leader*. The others stay in the queue until it has computed what they share, and then resume from
//! the prefix cache like any other request.

use super::Scheduler;
use super::task::{Leader, MIN_SNAPSHOT_GAIN, SnapshotPoint, Task};
use crate::kv_cache::common_prefix_len;

impl Scheduler {
    /// Returns the leader that the waiting request of this index should wait for, if there is one. If a leader has
    /// computed the prefix already, that is cached now.
    pub(super) fn find_leader(&mut self, queue_index: usize) -> Option<Leader> {
        let task = &self.waiting[queue_index];
        let scope = task.request.scope;
        let can_truncate = self.runner.can_truncate;
        let in_prompt =
            |other: &&mut Task| other.request.sampler.reply_len() == 0 && scope.shares_with(other.request.scope);
        let shared = self.running.iter_mut().filter(in_prompt).filter_map(|other| {
            let common = other.request.images.last_break(common_prefix_len(other.tokens(), task.reusable()));
            // Recurrent state cannot go back to a position that it has passed.
            (common >= MIN_SNAPSHOT_GAIN && (can_truncate || common > other.computed())).then_some((common, other))
        });
        let (common, leader) = shared.max_by_key(|(common, other)| (*common, other.computed()))?;
        if common < self.prefix_cache.find(&self.runner, scope, task.reusable()).cached + MIN_SNAPSHOT_GAIN {
            return None;
        }

        if can_truncate && leader.computed() >= common {
            self.prefix_cache.snapshot(&mut self.runner, &leader.sequence, Some(leader.lineage));
            return None;
        }
        let position = if can_truncate { common } else { leader.snapshot_near(common) };
        Some(Leader { id: leader.id(), position })
    }
}

impl Task {
    /// Makes sure that its state will be cached at `position` or just before, and returns where.
    fn snapshot_near(&mut self, position: usize) -> usize {
        let is_near =
            |point: &&mut SnapshotPoint| (point.position..point.position + MIN_SNAPSHOT_GAIN).contains(&position);
        if let Some(point) = self.snapshots.iter_mut().find(is_near) {
            return point.position;
        }
        self.add_snapshot(SnapshotPoint { position, is_shared_opening: true });
        position
    }
}
