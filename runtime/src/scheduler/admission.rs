//! Moves requests between the queue and the model, as memory allows.

use std::collections::HashSet;

use tensorweld_graph::PAGE_TOKENS;

use super::{Scheduler, Task, Update};
use crate::Result;
use crate::engine::Sequence;
use crate::prefix::{Found, Scope};

/// A snapshot must spare a later prompt at least this many tokens, beyond the one before it.
const LEAST_GAIN: usize = 16;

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
            let mut newest = self.running.pop().expect("one is running");
            if self.running.is_empty() {
                return self.end(newest, Err(error));
            }
            tracing::debug!("a request of {} tokens is preempted: {error}", newest.text().len());
            self.cache.insert(&mut self.engine, std::mem::take(&mut newest.sequence), Some(newest.lineage));
            self.waiting.push_front(newest);
        }
    }

    /// Starts waiting requests in their order. True if there is news of any.
    pub(super) fn admit(&mut self) -> bool {
        let known = self.updates.len();
        while self.running.len() < self.policy.parallel
            && let Some(mut task) = self.waiting.pop_front()
        {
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
                    self.waiting.push_front(task);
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
        if let Some(sequence) = self.load(scope, wanted, found.length) {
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

    /// A sequence from the disk, if that has clearly more of `wanted` than memory has.
    fn load(&mut self, scope: Scope, wanted: &[u32], in_memory: usize) -> Option<Sequence> {
        let find = |this: &Self| {
            let chain = this.cache.spill.as_ref()?.find(scope, wanted, this.engine.can_truncate);
            (chain.length > in_memory + in_memory / 16).then_some(chain)
        };
        find(self).filter(|_| self.has_room(Found::default(), wanted.len() + 1))?;
        let mut sequence = Sequence::default();
        self.cache.reserve(&mut self.engine, &mut sequence, wanted.len() + 1).ok()?;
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
            let gain = if is_opening { PAGE_TOKENS } else { LEAST_GAIN };
            let is_kept = !self.engine.can_truncate && at >= last + gain && at <= messages;
            last = if is_kept { at } else { last };
            is_kept
        };
        let mut kept: Vec<_> = places.into_iter().filter(is_worth_it).collect();
        kept.reverse();
        kept
    }
}
