//! The entries of the prefix cache, with the orders in which they are looked up and evicted.

use std::collections::{BTreeSet, HashMap};

use tensorweld_graph::PAGE_TOKENS;

use super::Sequence;
use super::prefix_index::{EntryId, PageHashes, PrefixIndex};
use crate::request::RequestId;
use crate::runner::ModelRunner;

/// What an entry's bookkeeping takes besides its tokens, in units of what a token's takes.
const ENTRY_OVERHEAD_TOKENS: usize = 256;

/// Where an entry stands in its conversation.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Lineage {
    /// The request that computed the entry.
    pub request: RequestId,
    /// Where its last message ends. A prompt that parts from it sooner is of another conversation, or edits this one.
    pub messages_end: usize,
    /// The request of the turn before, from whose entry this one resumed.
    pub parent: Option<RequestId>,
}

/// A retired sequence that is kept for its prefixes.
pub(super) struct Entry {
    pub sequence: Sequence,
    pub hashes: PageHashes,
    /// The entry with the lowest is evicted first. It is zero once the conversation has gone on by two turns.
    pub priority: usize,
    /// `None` for a system prompt, which many conversations may open with.
    pub lineage: Option<Lineage>,
    pub is_on_disk: bool,
}

/// All entries. No operation takes longer because there are more of them, but for the depth of a B-tree.
#[derive(Default)]
pub(super) struct Entries {
    all: HashMap<EntryId, Entry>,
    last_id: EntryId,
    index: PrefixIndex,
    by_priority: BTreeSet<(usize, EntryId)>,
    /// The entries whose recurrent state takes a slot on the device, by priority.
    with_slot: BTreeSet<(usize, EntryId)>,
    by_request: BTreeSet<(RequestId, EntryId)>,
    offloaded: usize,
    indexed_tokens: usize,
}

impl std::ops::Index<EntryId> for Entries {
    type Output = Entry;

    fn index(&self, id: EntryId) -> &Entry {
        &self.all[&id]
    }
}

impl Entries {
    pub fn index(&self) -> &PrefixIndex {
        &self.index
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    /// The priorities and ids of all entries, lowest priority first, and of equal ones the oldest.
    pub fn by_priority(&self) -> impl Iterator<Item = (usize, EntryId)> {
        self.by_priority.iter().copied()
    }

    /// The entry of the lowest priority among those that hold a slot.
    pub fn lowest_with_slot(&self) -> Option<EntryId> {
        self.with_slot.first().map(|&(_, id)| id)
    }

    /// The entries that a request computed.
    pub fn of_request(&self, request: RequestId) -> Vec<EntryId> {
        self.by_request.range((request, 0)..=(request, EntryId::MAX)).map(|&(_, id)| id).collect()
    }

    /// The number of entries whose recurrent state lies in the host's memory.
    pub fn offloaded(&self) -> usize {
        self.offloaded
    }

    /// The size of the bookkeeping, in tokens. Each takes about five bytes, even if its page is shared.
    pub fn indexed_tokens(&self) -> usize {
        self.indexed_tokens
    }

    pub fn insert(&mut self, entry: Entry) {
        self.last_id += 1;
        self.index.insert(self.last_id, &entry.hashes, entry.sequence.tokens());
        self.attach(self.last_id, entry);
    }

    pub fn remove(&mut self, id: EntryId) -> Entry {
        let entry = self.detach(id);
        self.index.remove(id, &entry.hashes, entry.sequence.tokens());
        entry
    }

    /// Changes anything of an entry but its tokens.
    pub fn update<T>(&mut self, id: EntryId, change: impl FnOnce(&mut Entry) -> T) -> T {
        let mut entry = self.detach(id);
        let outcome = change(&mut entry);
        self.attach(id, entry);
        outcome
    }

    /// Frees an entry's last page, unless what would be left is empty or in another entry too. Returns whether it did.
    pub fn shorten(&mut self, runner: &mut ModelRunner, id: EntryId) -> bool {
        let Entry { sequence, hashes, .. } = &self.all[&id];
        let length = (sequence.tokens().len() - 1) / PAGE_TOKENS * PAGE_TOKENS;
        let is_shortened = self.index.shorten(id, hashes, sequence.tokens());
        if is_shortened {
            self.update(id, |entry| runner.truncate(&mut entry.sequence, length));
        }
        is_shortened
    }

    /// Adds an entry to everything but the index.
    fn attach(&mut self, id: EntryId, entry: Entry) {
        self.by_priority.insert((entry.priority, id));
        self.with_slot.extend(entry.sequence.slot.map(|_| (entry.priority, id)));
        self.by_request.extend(entry.lineage.map(|lineage| (lineage.request, id)));
        self.offloaded += usize::from(entry.sequence.offloaded_slot.is_some());
        self.indexed_tokens += entry.sequence.tokens().len() + ENTRY_OVERHEAD_TOKENS;
        self.all.insert(id, entry);
    }

    /// Undoes [`attach`](Self::attach).
    fn detach(&mut self, id: EntryId) -> Entry {
        let entry = self.all.remove(&id).expect("the entry is cached");
        self.by_priority.remove(&(entry.priority, id));
        self.with_slot.remove(&(entry.priority, id));
        if let Some(lineage) = entry.lineage {
            self.by_request.remove(&(lineage.request, id));
        }
        self.offloaded -= usize::from(entry.sequence.offloaded_slot.is_some());
        self.indexed_tokens -= entry.sequence.tokens().len() + ENTRY_OVERHEAD_TOKENS;
        entry
    }
}
