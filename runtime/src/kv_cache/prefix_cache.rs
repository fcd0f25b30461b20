//! Prefix caching: keeps the state of sequences that have been computed, for prompts that begin the same way.
//!
//! Eviction is GreedyDual: an entry's priority is a clock plus its length, the lowest goes first, and the clock then rises
//! to it. So a long conversation outlasts many short requests, and still ages out once it is over.

use tensorweld_graph::PAGE_TOKENS;

use super::{CacheScope, Sequence, Spill, common_prefix_len};
use crate::Result;
use crate::request::RequestId;
use crate::runner::ModelRunner;

/// The most entries. This bounds a lookup's time, and the memory that many short requests leave behind.
const MAX_ENTRIES: usize = 48;

/// Where an entry stands in its conversation.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Lineage {
    /// The request that computed the entry.
    pub request: RequestId,
    /// The request of the turn before, from whose entry this one resumed.
    pub parent: Option<RequestId>,
}

struct Entry {
    id: u64,
    sequence: Sequence,
    /// The entry with the lowest is evicted first. It is zero once the conversation has gone on by two turns.
    priority: usize,
    /// `None` for a system prompt, which many conversations may open with.
    lineage: Option<Lineage>,
    is_on_disk: bool,
}

/// The best that the cache in memory has for a prompt.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct PrefixMatch {
    entry: Option<u64>,
    /// The number of tokens that need not be computed again.
    pub cached: usize,
    /// The most tokens that any entry has in common with the prompt, whether or not there is state for that position.
    pub common: usize,
}

/// The retired sequences that are kept for their prefixes.
#[derive(Default)]
pub(crate) struct PrefixCache {
    entries: Vec<Entry>,
    /// The highest priority that has been evicted.
    clock: usize,
    last_id: u64,
    /// Where evicted entries go, if anywhere.
    pub spill: Option<Spill>,
}

impl PrefixCache {
    pub fn new(spill: Option<Spill>) -> Self {
        Self { spill, ..Self::default() }
    }

    /// Finds the longest prefix of `tokens` that can be resumed. With recurrent state, that must be a whole entry.
    pub fn find(&self, runner: &ModelRunner, scope: CacheScope, tokens: &[u32]) -> PrefixMatch {
        let mut best = PrefixMatch::default();
        for Entry { id, sequence, .. } in self.entries.iter().filter(|entry| scope.shares_with(entry.sequence.scope)) {
            let common = common_prefix_len(sequence.tokens(), tokens);
            best.common = best.common.max(common);
            let can_resume = runner.can_truncate || common == sequence.tokens().len();
            if can_resume && common > best.cached {
                best.entry = Some(*id);
                best.cached = common;
            }
        }
        best
    }

    /// The pages that stay allocated while a match is resumed.
    pub fn pages(&self, found: PrefixMatch) -> &[u32] {
        self.index_of(found).map_or(&[], |index| self.entries[index].sequence.pages())
    }

    /// Returns a sequence that goes on from a match, with room for `capacity` tokens, and the request of the turn before.
    ///
    /// If there is no room for both and no other sequence is running, the entry itself becomes the sequence.
    pub fn resume(
        &mut self,
        runner: &mut ModelRunner,
        found: PrefixMatch,
        capacity: usize,
        is_alone: bool,
    ) -> Result<(Sequence, Option<RequestId>)> {
        let Some(index) = self.index_of(found) else {
            let mut sequence = Sequence::default();
            self.reserve(runner, &mut sequence, capacity)?;
            return Ok((sequence, None));
        };
        let entry = &mut self.entries[index];
        entry.priority = entry.priority.max(self.clock + found.cached);
        // A short prefix in common says nothing about whether a conversation goes on.
        let lineage = entry.lineage.filter(|_| 2 * found.cached >= entry.sequence.tokens().len());
        if let Some(two_turns_ago) = lineage.and_then(|lineage| lineage.parent) {
            for entry in &mut self.entries {
                if entry.lineage.is_some_and(|lineage| lineage.request == two_turns_ago) {
                    entry.priority = 0;
                }
            }
        }
        let parent = lineage.map(|lineage| lineage.request);
        loop {
            let index = self.index_of(found).expect("the matched entry is spared from eviction");
            match runner.fork(&self.entries[index].sequence, found.cached, capacity) {
                Ok(sequence) => return Ok((sequence, parent)),
                Err(_) if self.evict(runner, |entry| Some(entry.id) != found.entry) => {}
                Err(error) if !is_alone => return Err(error),
                Err(_) => {
                    self.spill_entry(runner, index);
                    let mut sequence = self.entries.remove(index).sequence;
                    runner.truncate(&mut sequence, found.cached);
                    let sequence = runner.prepare_or_free(sequence, |runner, own| runner.reserve(own, capacity))?;
                    return Ok((sequence, parent));
                }
            }
        }
    }

    /// Reserves room for a sequence to reach `length` tokens, evicting as much as that takes.
    pub fn reserve(&mut self, runner: &mut ModelRunner, sequence: &mut Sequence, length: usize) -> Result<()> {
        loop {
            match runner.reserve(sequence, length) {
                Err(_) if self.evict(runner, |_| true) => {}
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
                Err(_) if self.evict(runner, |entry| entry.priority <= priority) => {}
                Err(why) => return tracing::debug!("no snapshot at {} tokens: {why}", sequence.tokens().len()),
            }
        }
    }

    /// Takes over a sequence that has stopped. An entry that another one makes redundant is freed.
    pub fn insert(&mut self, runner: &mut ModelRunner, mut sequence: Sequence, lineage: Option<Lineage>) {
        runner.retire(&mut sequence);
        if sequence.tokens().is_empty() || sequence.scope == CacheScope::Uncached {
            return runner.free(sequence);
        }
        let priority = self.clock + sequence.tokens().len();
        let can_truncate = runner.can_truncate;
        let covers = |a: &Sequence, b: &Sequence| {
            let has_tokens = if can_truncate { a.tokens().starts_with(b.tokens()) } else { a.tokens() == b.tokens() };
            a.scope == b.scope && has_tokens
        };
        if let Some(entry) = self.entries.iter_mut().find(|entry| covers(&entry.sequence, &sequence)) {
            entry.priority = entry.priority.max(priority);
            return runner.free(sequence);
        }
        for redundant in self.entries.extract_if(.., |entry| covers(&sequence, &entry.sequence)) {
            runner.free(redundant.sequence);
        }
        self.last_id += 1;
        self.entries.push(Entry { id: self.last_id, sequence, priority, lineage, is_on_disk: false });
        if self.entries.len() > MAX_ENTRIES
            && let Some(index) = self.lowest_priority(|_| true)
        {
            self.remove(runner, index);
        }
    }

    /// Frees every entry, after spilling it if there is a folder for that.
    pub fn clear(&mut self, runner: &mut ModelRunner) {
        while let Some(index) = self.lowest_priority(|_| true) {
            self.remove(runner, index);
        }
    }

    fn index_of(&self, found: PrefixMatch) -> Option<usize> {
        self.entries.iter().position(|entry| Some(entry.id) == found.entry)
    }

    fn lowest_priority(&self, may_evict: impl Fn(&Entry) -> bool) -> Option<usize> {
        let candidates = self.entries.iter().enumerate().filter(|(_, entry)| may_evict(entry));
        candidates.min_by_key(|(_, entry)| entry.priority).map(|(index, _)| index)
    }

    /// Frees the last page of the entry with the lowest priority, or all of it if it cannot be truncated. Returns false if
    /// no entry may be evicted.
    fn evict(&mut self, runner: &mut ModelRunner, may_evict: impl Fn(&Entry) -> bool) -> bool {
        let Some(index) = self.lowest_priority(may_evict) else { return false };
        let pages = self.entries[index].sequence.pages().len();
        if pages > 1 && runner.can_truncate {
            self.spill_entry(runner, index);
            runner.truncate(&mut self.entries[index].sequence, (pages - 1) * PAGE_TOKENS);
        } else {
            self.remove(runner, index);
        }
        true
    }

    fn remove(&mut self, runner: &mut ModelRunner, index: usize) {
        self.spill_entry(runner, index);
        let entry = self.entries.remove(index);
        self.clock = self.clock.max(entry.priority);
        runner.free(entry.sequence);
    }

    /// Writes an entry to disk, unless it is there already or its conversation has left it behind.
    fn spill_entry(&mut self, runner: &mut ModelRunner, index: usize) {
        let entry = &mut self.entries[index];
        if let Some(spill) = self.spill.as_mut().filter(|_| !entry.is_on_disk && entry.priority > 0) {
            spill.save(runner, &entry.sequence);
            entry.is_on_disk = true;
        }
    }
}
