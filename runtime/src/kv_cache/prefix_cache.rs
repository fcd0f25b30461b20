//! Prefix caching: keeps the state of sequences that have been computed, for prompts that begin the same way.
//!
//! Eviction is GreedyDual: an entry's priority is a clock plus its length, the lowest goes first, and the clock then
//! rises to it. So a long conversation outlasts many short requests, and still ages out once it is over.

use super::entries::{Entries, Entry, Lineage};
use super::prefix_index::{EntryId, PageHashes};
use super::{CacheScope, Sequence, Spill};
use crate::Result;
use crate::request::RequestId;
use crate::runner::ModelRunner;

/// The most tokens in all entries, where shared ones count each time. It keeps their bookkeeping, which is not in the
/// memory budget, to about 300 MB.
const MAX_INDEXED_TOKENS: usize = 64 << 20;
/// The most entries that their conversations have left two turns behind. They serve only a prompt that edits its
/// history, and without a limit one long conversation would take all the memory.
const MAX_SUPERSEDED: usize = 8;

/// What bounds the cache besides the slots and pages of the memory budget.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct CacheLimits {
    /// The most snapshots of recurrent state that may lie in the host's memory, once the device has no slot for them.
    pub host_slots: usize,
    /// The most entries, where there is no budget to bound them.
    pub max_entries: Option<usize>,
}

/// The best that the cache in memory has for a prompt.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct PrefixMatch {
    entry: Option<EntryId>,
    /// The number of tokens that need not be computed again.
    pub cached: usize,
    /// The most tokens that any entry has in common with the prompt, whether or not there is state for that position.
    pub common: usize,
}

/// The retired sequences that are kept for their prefixes.
#[derive(Default)]
pub(crate) struct PrefixCache {
    entries: Entries,
    /// The highest priority that has been evicted.
    clock: usize,
    pub limits: CacheLimits,
    /// Where evicted entries go, if anywhere.
    pub spill: Option<Spill>,
}

impl PrefixCache {
    pub fn new(limits: CacheLimits, spill: Option<Spill>) -> Self {
        Self { limits, spill, ..Self::default() }
    }

    /// Finds the longest prefix of `tokens` that can be resumed. With recurrent state, that must be a whole entry.
    pub fn find(&self, runner: &ModelRunner, scope: CacheScope, tokens: &[u32]) -> PrefixMatch {
        let Some(hashes) = PageHashes::new(scope, tokens) else { return PrefixMatch::default() };
        let index = self.entries.index();
        let common = index.longest_common_prefix(&hashes, tokens);
        let resumable = if runner.can_truncate { common } else { index.prefixes(&hashes, tokens).next() };
        PrefixMatch {
            entry: resumable.map(|(_, id)| id),
            cached: resumable.map_or(0, |(length, _)| length),
            common: common.map_or(0, |(length, _)| length),
        }
    }

    /// The sequence that stays allocated while a match is resumed.
    pub fn source(&self, found: PrefixMatch) -> Option<&Sequence> {
        found.entry.map(|id| &self.entries[id].sequence)
    }

    /// Returns a sequence that goes on from a match, with room for `capacity` tokens, and the request of the turn
    /// before.
    ///
    /// If there is no room for both and no other sequence is running, the entry itself becomes the sequence.
    pub fn resume(
        &mut self,
        runner: &mut ModelRunner,
        found: PrefixMatch,
        capacity: usize,
        is_alone: bool,
    ) -> Result<(Sequence, Option<RequestId>)> {
        let Some(id) = found.entry else {
            let mut sequence = Sequence::default();
            self.reserve(runner, &mut sequence, capacity)?;
            return Ok((sequence, None));
        };
        self.raise_priority(id, self.clock + found.cached);
        let entry = &self.entries[id];
        // Neither a short prefix in common nor a long system prompt says that a conversation goes on.
        let half = entry.sequence.tokens().len().div_ceil(2);
        let lineage = entry.lineage.filter(|lineage| found.cached >= lineage.messages_end.max(half));
        if let Some(two_turns_ago) = lineage.and_then(|lineage| lineage.parent) {
            self.supersede(runner, two_turns_ago);
        }
        let parent = lineage.map(|lineage| lineage.request);
        loop {
            match runner.fork(&self.entries[id].sequence, found.cached, capacity) {
                Ok(sequence) => return Ok((sequence, parent)),
                Err(_) if self.make_room(runner, |_, other| other != id) => {}
                Err(error) if !is_alone => return Err(error),
                Err(_) => {
                    self.spill_entry(runner, id);
                    let mut sequence = self.entries.remove(id).sequence;
                    runner.truncate(&mut sequence, found.cached);
                    let sequence = runner.prepare_or_free(sequence, |runner, own| runner.revive(own, capacity))?;
                    return Ok((sequence, parent));
                }
            }
        }
    }

    /// Reserves room for a sequence to reach `length` tokens, evicting as much as that takes.
    pub fn reserve(&mut self, runner: &mut ModelRunner, sequence: &mut Sequence, length: usize) -> Result<()> {
        loop {
            match runner.reserve(sequence, length) {
                Err(_) if self.make_room(runner, |_, _| true) => {}
                outcome => return outcome,
            }
        }
    }

    /// Returns a sequence that goes on from the end of `source`, with room for `length` tokens. It evicts what is in the
    /// way.
    pub fn fork(&mut self, runner: &mut ModelRunner, source: &Sequence, length: usize) -> Result<Sequence> {
        loop {
            match runner.fork(source, source.tokens().len(), length) {
                Err(_) if self.make_room(runner, |_, _| true) => {}
                outcome => return outcome,
            }
        }
    }

    /// Caches the present state of a running sequence, unless that would push out an entry of a higher priority.
    pub fn snapshot(&mut self, runner: &mut ModelRunner, sequence: &Sequence, lineage: Option<Lineage>) {
        if sequence.scope == CacheScope::Uncached {
            return;
        }
        let priority = self.clock + sequence.tokens().len();
        loop {
            match runner.snapshot(sequence) {
                Ok(copy) => return self.insert(runner, copy, lineage),
                Err(_) if self.make_room(runner, |other_priority, _| other_priority <= priority) => {}
                Err(why) => return tracing::debug!("no snapshot at {} tokens: {why}", sequence.tokens().len()),
            }
        }
    }

    /// Takes over a sequence that has stopped. An entry that another one makes redundant is freed.
    pub fn insert(&mut self, runner: &mut ModelRunner, mut sequence: Sequence, lineage: Option<Lineage>) {
        runner.retire(&mut sequence);
        let tokens = sequence.tokens();
        let Some(hashes) = PageHashes::new(sequence.scope, tokens).filter(|_| !tokens.is_empty()) else {
            return runner.free(sequence);
        };
        let priority = self.clock + tokens.len();
        let index = self.entries.index();
        let prefixes = Vec::from_iter(index.prefixes(&hashes, tokens));
        let best =
            if runner.can_truncate { index.longest_common_prefix(&hashes, tokens) } else { prefixes.first().copied() };
        if let Some((_, covering)) = best.filter(|&(length, _)| length == tokens.len()) {
            self.raise_priority(covering, priority);
            return runner.free(sequence);
        }
        if runner.can_truncate {
            for (_, redundant) in prefixes {
                runner.free(self.entries.remove(redundant).sequence);
            }
        }
        self.entries.insert(Entry { sequence, hashes, priority, lineage, is_on_disk: false });
        while self.is_over_limits() && self.evict(runner, |_, _| true) {}
    }

    fn is_over_limits(&self) -> bool {
        self.entries.indexed_tokens() > MAX_INDEXED_TOKENS
            || self.limits.max_entries.is_some_and(|max| self.entries.len() > max)
    }

    /// Frees every entry, after spilling it if there is a folder for that. It returns once the files are written.
    pub fn clear(&mut self, runner: &mut ModelRunner) {
        while let Some(id) = self.lowest_priority(|_, _| true) {
            self.remove(runner, id);
        }
        if let Some(spill) = &mut self.spill {
            spill.flush();
        }
    }

    /// Frees every entry without spilling it, after a failure that may have left any of them wrong.
    pub fn discard(&mut self, runner: &mut ModelRunner) {
        while let Some(id) = self.lowest_priority(|_, _| true) {
            runner.free(self.entries.remove(id).sequence);
        }
    }

    fn raise_priority(&mut self, id: EntryId, priority: usize) {
        self.entries.update(id, |entry| entry.priority = entry.priority.max(priority));
    }

    /// Makes a request's entries the first to be evicted.
    fn supersede(&mut self, runner: &mut ModelRunner, request: RequestId) {
        for id in self.entries.of_request(request) {
            self.entries.update(id, |entry| entry.priority = 0);
        }
        let superseded = Vec::from_iter(self.entries.by_priority().take_while(|&(priority, _)| priority == 0));
        for &(_, id) in superseded.iter().rev().skip(MAX_SUPERSEDED) {
            self.remove(runner, id);
        }
    }

    /// The first entry to evict, among those whose priority and id `may_evict` accepts. It may refuse one entry, or all
    /// from some priority on, so two are enough to try.
    fn lowest_priority(&self, may_evict: impl Fn(usize, EntryId) -> bool) -> Option<EntryId> {
        self.entries.by_priority().take(2).find(|&(priority, id)| may_evict(priority, id)).map(|(_, id)| id)
    }

    /// Frees a slot by moving its state to the host, if slots are short and the host has room, and otherwise evicts.
    /// Returns false if it could do neither.
    fn make_room(&mut self, runner: &mut ModelRunner, may_evict: impl Fn(usize, EntryId) -> bool) -> bool {
        let may_offload =
            runner.in_use().slots >= runner.capacity.slots && self.entries.offloaded() < self.limits.host_slots;
        let resident = self.entries.lowest_with_slot().filter(|&id| may_offload && self.entries[id].priority > 0);
        let is_offloaded =
            resident.is_some_and(|id| self.entries.update(id, |entry| runner.offload(&mut entry.sequence)).is_ok());
        is_offloaded || self.evict(runner, may_evict)
    }

    /// Frees the last page of the entry with the lowest priority, or all of it if it cannot be truncated. Returns false
    /// if no entry may be evicted.
    fn evict(&mut self, runner: &mut ModelRunner, may_evict: impl Fn(usize, EntryId) -> bool) -> bool {
        let Some(id) = self.lowest_priority(may_evict) else { return false };
        self.spill_entry(runner, id);
        if !(runner.can_truncate && self.entries.shorten(runner, id)) {
            self.remove(runner, id);
        }
        true
    }

    fn remove(&mut self, runner: &mut ModelRunner, id: EntryId) {
        self.spill_entry(runner, id);
        let entry = self.entries.remove(id);
        self.clock = self.clock.max(entry.priority);
        runner.free(entry.sequence);
    }

    /// Writes an entry to disk, unless it is there already or its conversation has left it behind.
    fn spill_entry(&mut self, runner: &mut ModelRunner, id: EntryId) {
        let entry = &self.entries[id];
        if let Some(spill) = self.spill.as_mut().filter(|_| !entry.is_on_disk && entry.priority > 0) {
            spill.save(runner, &entry.sequence);
            self.entries.update(id, |entry| entry.is_on_disk = true);
        }
    }
}
