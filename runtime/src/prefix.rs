//! Keeps the state of texts that have been read, for prompts that begin the same way.
//!
//! Eviction is GreedyDual: an entry is worth a clock plus its length, the least worth goes first, and the clock then
//! rises to it. So a long conversation outlasts many short requests, and still ages out once it is over.

mod block;
mod build;
mod key;
mod scope;
mod spill;

pub(crate) use key::key;
pub(crate) use scope::Scope;
pub(crate) use spill::Spill;
use tensorweld_graph::PAGE_TOKENS;

use crate::Result;
use crate::engine::{Engine, Sequence, common_length};
use crate::scheduler::RequestId;

/// This bounds a lookup's time, and the memory that many short requests leave behind.
const MAX_ENTRIES: usize = 48;

/// The request that an entry is from, and the one whose entry that had resumed.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Lineage {
    pub request: RequestId,
    pub parent: Option<RequestId>,
}

struct Entry {
    id: u64,
    sequence: Sequence,
    /// Zero once its conversation has gone on by two turns.
    worth: usize,
    /// `None` for instructions, which many conversations may open with.
    lineage: Option<Lineage>,
    is_on_disk: bool,
}

/// The best that memory has for a text.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Found {
    entry: Option<u64>,
    /// The tokens that need not be read again.
    pub length: usize,
    /// The most tokens that any entry has in common with it, whether or not there is state for that point.
    pub common: usize,
}

#[derive(Default)]
pub(crate) struct PrefixCache {
    entries: Vec<Entry>,
    clock: usize,
    issued: u64,
    pub spill: Option<Spill>,
}

impl PrefixCache {
    pub fn new(spill: Option<Spill>) -> Self {
        Self { spill, ..Self::default() }
    }

    pub fn find(&self, engine: &Engine, scope: Scope, text: &[u32]) -> Found {
        let visible = self.entries.iter().filter(|entry| scope.shares_with(entry.sequence.scope));
        visible.fold(Found::default(), |best, Entry { id, sequence, .. }| {
            let length = common_length(sequence.tokens(), text);
            let (is_usable, common) =
                (engine.can_truncate || length == sequence.tokens().len(), best.common.max(length));
            if is_usable && length > best.length {
                Found { entry: Some(*id), length, common }
            } else {
                Found { common, ..best }
            }
        })
    }

    /// The pages that stay taken while `found` is resumed.
    pub fn pages(&self, found: Found) -> &[u32] {
        self.index(found).map_or(&[], |at| self.entries[at].sequence.pages())
    }

    fn index(&self, found: Found) -> Option<usize> {
        self.entries.iter().position(|entry| Some(entry.id) == found.entry)
    }

    /// A sequence that goes on from `found`, with room for `room` tokens, and the request whose entry that was.
    ///
    /// If there is no room for both and no other sequence is running, the entry itself becomes the sequence.
    pub fn resume(
        &mut self,
        engine: &mut Engine,
        found: Found,
        room: usize,
        is_alone: bool,
    ) -> Result<(Sequence, Option<RequestId>)> {
        let Some(at) = self.index(found) else {
            let mut sequence = Sequence::default();
            return self.reserve(engine, &mut sequence, room).map(|()| (sequence, None));
        };
        let entry = &mut self.entries[at];
        // A short beginning in common says nothing about whether a conversation goes on.
        let lineage = entry.lineage.filter(|_| 2 * found.length >= entry.sequence.tokens().len());
        entry.worth = entry.worth.max(self.clock + found.length);
        if let Some(past) = lineage.and_then(|lineage| lineage.parent) {
            let is_past = |entry: &&mut Entry| entry.lineage.is_some_and(|lineage| lineage.request == past);
            self.entries.iter_mut().filter(is_past).for_each(|entry| entry.worth = 0);
        }
        let parent = lineage.map(|lineage| lineage.request);
        loop {
            let at = self.index(found).expect("it is spared");
            match engine.fork(&self.entries[at].sequence, found.length, room) {
                Ok(sequence) => return Ok((sequence, parent)),
                Err(_) if self.evict(engine, |entry| Some(entry.id) != found.entry) => {}
                Err(error) if !is_alone => return Err(error),
                Err(_) => {
                    self.save(engine, at);
                    let mut sequence = self.entries.remove(at).sequence;
                    engine.rewind(&mut sequence, found.length);
                    let reserved = engine.reserve(&mut sequence, room);
                    return engine.unless_failed(sequence, reserved).map(|sequence| (sequence, parent));
                }
            }
        }
    }

    /// As [`Engine::reserve`], evicting as much as that takes.
    pub fn reserve(&mut self, engine: &mut Engine, sequence: &mut Sequence, length: usize) -> Result<()> {
        loop {
            match engine.reserve(sequence, length) {
                Err(_) if self.evict(engine, |_| true) => {}
                outcome => return outcome,
            }
        }
    }

    /// Keeps the present state of a running sequence, unless that would push out something worth more.
    pub fn snapshot(&mut self, engine: &mut Engine, sequence: &Sequence, lineage: Option<Lineage>) {
        if sequence.scope == Scope::Uncached {
            return;
        }
        let worth = self.clock + sequence.tokens().len();
        loop {
            match engine.snapshot(sequence) {
                Ok(copy) => return self.insert(engine, copy, lineage),
                Err(_) if self.evict(engine, |entry| entry.worth <= worth) => {}
                Err(why) => return tracing::debug!("no snapshot at {} tokens: {why}", sequence.tokens().len()),
            }
        }
    }

    /// Takes over a sequence that has stopped.
    pub fn insert(&mut self, engine: &mut Engine, mut sequence: Sequence, lineage: Option<Lineage>) {
        engine.retire(&mut sequence);
        let (worth, can_truncate) = (self.clock + sequence.tokens().len(), engine.can_truncate);
        let covers = |a: &Sequence, b: &Sequence| {
            let has_text = if can_truncate { a.tokens().starts_with(b.tokens()) } else { a.tokens() == b.tokens() };
            a.scope == b.scope && has_text
        };
        if sequence.tokens().is_empty() || sequence.scope == Scope::Uncached {
            return engine.close(sequence);
        } else if let Some(entry) = self.entries.iter_mut().find(|entry| covers(&entry.sequence, &sequence)) {
            entry.worth = entry.worth.max(worth);
            return engine.close(sequence);
        }
        self.entries
            .extract_if(.., |entry| covers(&sequence, &entry.sequence))
            .for_each(|entry| engine.close(entry.sequence));
        self.issued += 1;
        self.entries.push(Entry { id: self.issued, sequence, worth, lineage, is_on_disk: false });
        if let Some(at) = self.least(|_| true).filter(|_| self.entries.len() > MAX_ENTRIES) {
            self.remove(engine, at);
        }
    }

    /// Moves every entry to the disk, if there is a folder for that, and frees it.
    pub fn clear(&mut self, engine: &mut Engine) {
        while let Some(at) = self.least(|_| true) {
            self.remove(engine, at);
        }
    }

    fn least(&self, may_go: impl Fn(&Entry) -> bool) -> Option<usize> {
        (0..self.entries.len()).filter(|&at| may_go(&self.entries[at])).min_by_key(|&at| self.entries[at].worth)
    }

    /// Frees a little of the entry that is worth least: its last page, if it can do without. False if none may go.
    fn evict(&mut self, engine: &mut Engine, may_go: impl Fn(&Entry) -> bool) -> bool {
        let Some(at) = self.least(may_go) else { return false };
        match self.entries[at].sequence.pages().len() {
            pages @ 2.. if engine.can_truncate => {
                self.save(engine, at);
                engine.rewind(&mut self.entries[at].sequence, (pages - 1) * PAGE_TOKENS);
            }
            _ => self.remove(engine, at),
        }
        true
    }

    fn remove(&mut self, engine: &mut Engine, at: usize) {
        self.save(engine, at);
        let entry = self.entries.remove(at);
        self.clock = self.clock.max(entry.worth);
        engine.close(entry.sequence);
    }

    fn save(&mut self, engine: &mut Engine, at: usize) {
        let entry = &mut self.entries[at];
        if let Some(spill) = self.spill.as_mut().filter(|_| !entry.is_on_disk && entry.worth > 0) {
            spill.save(engine, &entry.sequence);
            entry.is_on_disk = true;
        }
    }
}
