//! Moves requests between the queue and the model, as memory allows.

use std::collections::{HashMap, HashSet};

use tensorweld_graph::PAGE_TOKENS;

use super::{Scheduler, Task, Update};
use crate::Result;
use crate::engine::Sequence;
use crate::prefix::{Found, Scope};

/// A snapshot must spare a later prompt at least this many tokens, beyond the one before it.
const MIN_GAIN: usize = 16;

impl Scheduler {
    /// Gives each running request room for its next token. If the cache has nothing left to evict, the newest requests
    /// go back to the queue, and later recompute whatever of their state is lost meanwhile.
    pub(super) fn find_room(&mut self) {
        let mut at = 0;
        while let Some(task) = self.running.get_mut(at) {
            let length = task.text().len();
            let Err(error) = self.cache.reserve(&mut self.engine, &mut task.sequence, length) else {
                at += 1;
                continue;
            };
            let newest = self.running.len() - 1;
            if newest == 0 {
                let alone = self.running.remove(0);
                return self.end(alone, Err(error));
            }
            tracing::debug!("a request of {} tokens is preempted: {error}", self.running[newest].text().len());
            self.preempt(newest);
        }
    }

    /// Puts a running request back at the head of the queue, and its state in the cache.
    pub(super) fn preempt(&mut self, at: usize) {
        let mut task = self.running.remove(at);
        self.cache.insert(&mut self.engine, std::mem::take(&mut task.sequence), Some(task.lineage));
        self.waiting.push_front(task);
    }

    /// Takes the waiting request whose turn it is, with its place in the queue, if it may run now.
    ///
    /// That is the first of those whose groups have the fewest running. If every place is taken, a group that has two
    /// more gives up its newest. Requests that wait for the vision tower hold at most half of the places.
    fn take_next(&mut self) -> Option<(usize, Task)> {
        self.waiting.front()?;
        let mut counts = HashMap::<usize, usize>::new();
        self.running.iter().for_each(|task| *counts.entry(task.request.group.id()).or_default() += 1);
        let running_in_group = |task: &Task| counts.get(&task.request.group.id()).copied().unwrap_or(0);

        let with_images = self.running.iter().filter(|task| task.has_images_ahead()).count();
        let may_start = |task: &Task| !task.has_images_ahead() || with_images < self.policy.parallel.div_ceil(2);
        let candidates = self.waiting.iter().enumerate().filter(|(_, task)| may_start(task));
        let (place, next) = candidates.min_by_key(|(_, task)| running_in_group(task))?;
        if self.running.len() < self.policy.parallel {
            return Some((place, self.waiting.remove(place)?));
        }
        let (yielding, task) = self.running.iter().enumerate().max_by_key(|(_, task)| running_in_group(task))?;
        if running_in_group(task) < running_in_group(next) + 2 {
            return None;
        }
        self.preempt(yielding);
        Some((place + 1, self.waiting.remove(place + 1)?))
    }

    /// Starts waiting requests while there is room. True if there is news of any.
    pub(super) fn admit(&mut self) -> bool {
        let known = self.updates.len();
        while let Some((place, mut task)) = self.take_next() {
            match self.resume(&mut task) {
                Ok(true) => {
                    if !std::mem::replace(&mut task.has_started, true) {
                        let (cached, length) = (task.sequence.tokens().len(), task.text().len());
                        self.updates.push((task.lineage.request, Update::Started { cached, length }));
                    }
                    self.running.push(task);
                }
                Err(error) if self.running.is_empty() => self.end(task, Err(error)),
                Ok(false) | Err(_) => {
                    self.waiting.insert(place, task);
                    break;
                }
            }
        }
        self.updates.len() > known
    }

    /// Gives a task the longest prefix that memory or the disk has, and room for its text. False if it must wait.
    fn resume(&mut self, task: &mut Task) -> Result<bool> {
        let text = task.request.drawer.text();
        // The last token is always read again, for its logits, and so is each that a score needs.
        let wanted = &text[..text.len() - 1 - task.unscored()];
        let scope = task.request.scope;
        let found = self.cache.find(&self.engine, scope, wanted);
        if !self.has_room(found, text.len()) {
            return Ok(false);
        }
        if let Some(sequence) = self.load(scope, wanted, found.length, text.len()) {
            task.sequence = sequence;
        } else {
            let found = self.cache.find(&self.engine, scope, wanted);
            let (sequence, parent) = self.cache.resume(&mut self.engine, found, text.len(), self.running.is_empty())?;
            task.sequence = sequence;
            task.lineage.parent = if task.has_started { task.lineage.parent } else { parent };
        }
        task.sequence.scope = scope;
        task.sequence.pictures = task.request.pictures.clone();
        let cached = task.sequence.tokens().len();
        if found.common > cached {
            tracing::debug!(
                "{} tokens match a cached text, but its recurrent state was kept at {cached}",
                found.common
            );
        }
        task.snapshots = self.snapshots(task, found.common);
        Ok(true)
    }

    /// Whether evicting the rest of the cache would make room. If not, nothing should be evicted for it.
    fn has_room(&self, found: Found, length: usize) -> bool {
        let running = self.running.iter().flat_map(|task| task.sequence.pages());
        let taken = running.chain(self.cache.pages(found)).collect::<HashSet<_>>().len();
        let pages = taken + length.div_ceil(PAGE_TOKENS) - found.length / PAGE_TOKENS;
        let slots = self.running.len() + 1 + usize::from(found.length > 0 && !self.engine.can_truncate);
        self.running.is_empty() || (pages <= self.engine.capacity.pages && slots <= self.engine.capacity.slots)
    }

    /// A sequence from the disk, if that has clearly more of `wanted` than memory has. It has room for `room` tokens.
    fn load(&mut self, scope: Scope, wanted: &[u32], in_memory: usize, room: usize) -> Option<Sequence> {
        let find = |this: &Self| {
            let chain = this.cache.spill.as_ref()?.find(scope, wanted, this.engine.can_truncate);
            (chain.length > in_memory + in_memory / 16).then_some(chain)
        };
        find(self).filter(|_| self.has_room(Found::default(), room))?;
        let mut sequence = Sequence::default();
        self.cache.reserve(&mut self.engine, &mut sequence, room).ok()?;
        while let Some(chain) = find(self) {
            if self
                .cache
                .spill
                .as_mut()
                .is_some_and(|spill| spill.load(&mut self.engine, &chain, wanted, &mut sequence))
            {
                return Some(sequence);
            }
        }
        self.engine.close(sequence);
        None
    }

    /// Recurrent state can be resumed only where it was kept: at a request's boundaries, and where it parts from a cached
    /// text, since the next may part there too.
    fn snapshots(&self, task: &Task, common: usize) -> Vec<(usize, bool)> {
        let [instructions, messages] = task.request.boundaries.map(|at| at.min(task.text().len() - 1));
        let mut places = [(instructions, true), (common, true), (messages, false)];
        places.sort_unstable();
        let mut last = task.sequence.tokens().len();
        let is_worth_it = |&(at, is_opening): &(usize, bool)| {
            // The last message's is the one that must not be missed.
            let gain = if is_opening { PAGE_TOKENS } else { MIN_GAIN };
            let is_kept = !self.engine.can_truncate && at >= last + gain && at <= messages;
            last = if is_kept { at } else { last };
            is_kept
        };
        let mut kept: Vec<_> = places.into_iter().filter(is_worth_it).collect();
        kept.reverse();
        kept
    }
}
