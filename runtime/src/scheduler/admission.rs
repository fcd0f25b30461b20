//! Admission and preemption: moves requests between the queue and the running batch, as the KV cache allows.

use std::collections::HashMap;

use super::Scheduler;
use super::task::Task;

impl Scheduler {
    /// Gives each running request room for its next token. If the prefix cache has nothing left to evict, the newest
    /// requests are preempted, and later recompute whatever of their state is lost meanwhile.
    pub(super) fn reserve_or_preempt(&mut self) {
        let mut index = 0;
        while let Some(task) = self.running.get_mut(index) {
            let length = task.tokens().len() + usize::from(task.can_run_ahead(self.runner.context));
            let Err(error) = self.prefix_cache.reserve(&mut self.runner, &mut task.sequence, length) else {
                index += 1;
                continue;
            };
            let newest = self.running.len() - 1;
            if self.has_uncommitted_pass() {
                self.settle();
                index = 0;
            } else if newest == 0 {
                let only = self.running.remove(0);
                self.end(only, Err(error));
            } else {
                tracing::debug!("a request of {} tokens is preempted: {error}", self.running[newest].tokens().len());
                self.preempt(newest);
            }
        }
    }

    /// Starts waiting requests while there is room.
    pub(super) fn admit(&mut self) {
        while let Some((queue_index, mut task)) = self.take_next() {
            match self.resume(&mut task) {
                Ok(true) => self.running.push(task),
                Err(error) if self.running.is_empty() => self.end(task, Err(error)),
                Ok(false) | Err(_) => return self.waiting.insert(queue_index, task),
            }
        }
    }

    /// Takes the waiting request whose turn it is, with its index in the queue, if it may run now.
    fn take_next(&mut self) -> Option<(usize, Task)> {
        loop {
            let Turn { mut queue_index, victim } = self.next_turn()?;
            let leader = self.find_leader(queue_index);
            self.waiting[queue_index].leader = leader;
            if leader.is_some() {
                continue;
            }
            if let Some(victim) = victim {
                if self.has_uncommitted_pass() {
                    self.settle();
                    continue;
                }
                self.preempt(victim);
                // The victim has gone to the head of the queue.
                queue_index += 1;
            }
            return Some((queue_index, self.waiting.remove(queue_index)?));
        }
    }

    /// Chooses the first waiting request of those whose groups have the fewest running.
    ///
    /// If the batch is full, a group that has two more gives up its newest. Requests that wait for the vision tower
    /// fill at most half of the batch, and those that wait for a leader are passed over.
    fn next_turn(&self) -> Option<Turn> {
        if self.waiting.is_empty() {
            return None;
        }
        let mut running_by_group = HashMap::<usize, usize>::new();
        let mut computed = HashMap::new();
        for task in &self.running {
            *running_by_group.entry(task.request.group.id()).or_default() += 1;
            computed.insert(task.id(), task.computed());
        }
        let running_in_group = |task: &Task| running_by_group.get(&task.request.group.id()).copied().unwrap_or(0);

        let with_images = self.running.iter().filter(|task| task.has_images_ahead()).count();
        let may_start = |task: &Task| {
            let follows =
                task.leader.is_some_and(|leader| computed.get(&leader.id).is_some_and(|&done| done < leader.position));
            !follows && (!task.has_images_ahead() || with_images < self.policy.parallel.div_ceil(2))
        };
        let candidates = self.waiting.iter().enumerate().filter(|(_, task)| may_start(task));
        let (queue_index, next) = candidates.min_by_key(|(_, task)| running_in_group(task))?;
        if self.running.len() < self.policy.parallel {
            return Some(Turn { queue_index, victim: None });
        }
        let (victim, task) = self.running.iter().enumerate().max_by_key(|(_, task)| running_in_group(task))?;
        (running_in_group(task) >= running_in_group(next) + 2).then_some(Turn { queue_index, victim: Some(victim) })
    }
}

/// The waiting request that is to run next.
struct Turn {
    queue_index: usize,
    /// The index of the running request that must give up its place, if the batch is full.
    victim: Option<usize>,
}
