//! The output that a matcher's threads have written, which is held until they agree on it.

use super::Channel;

/// One thing that a thread writes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum OutputEvent {
    Char(Channel, char),
    /// A call names its tool. Its arguments may have come already.
    Name(Box<str>),
    EndCall,
    BeginMessage,
}

/// The index of an event in a [`Log`], or `None` for a thread that has written nothing.
pub(super) type Entry = Option<u32>;

/// A tree of output events. Each thread points to a leaf, and its output is the path from the root to that leaf.
#[derive(Clone, Default)]
pub(crate) struct Log {
    /// Each event, with the entry of the one before it.
    events: Vec<(Entry, OutputEvent)>,
    /// The events that are certain, for the caller to take.
    pub certain: Vec<OutputEvent>,
}

impl Log {
    /// Adds an event after `previous`, and returns its entry. Threads that write the same event in turn share one
    /// entry.
    pub(super) fn append(&mut self, previous: Entry, event: OutputEvent) -> Entry {
        let entry = (previous, event);
        if self.events.last() != Some(&entry) {
            self.events.push(entry);
        }
        Some(self.events.len() as u32 - 1)
    }

    /// Moves the events that lead to all of `leaves` to `certain`, and forgets the others.
    pub(super) fn settle(&mut self, leaves: impl Iterator<Item = Entry>) {
        let mut entry = leaves.reduce(|first, second| self.common_ancestor(first, second)).flatten();
        let start = self.certain.len();
        while let Some(index) = entry {
            let (previous, event) = &self.events[index as usize];
            self.certain.push(event.clone());
            entry = *previous;
        }
        self.certain[start..].reverse();
        self.events.clear();
    }

    fn common_ancestor(&self, mut first: Entry, mut second: Entry) -> Entry {
        while first != second {
            let later = if first > second { &mut first } else { &mut second };
            *later = later.and_then(|index| self.events[index as usize].0);
        }
        first
    }
}
