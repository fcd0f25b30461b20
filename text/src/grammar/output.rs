//! What the threads of a machine have written, until they agree on it.

use super::Channel;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    Char(Channel, char),
    /// A call names its tool. Its arguments may have come already.
    Name(Box<str>),
    EndCall,
}

/// The place of an event in a [`Log`]. The default is that of no event.
pub(super) type Entry = Option<u32>;

/// A tree of events, in which each thread holds a leaf.
#[derive(Clone, Default)]
pub(crate) struct Log {
    /// Each with the one before it.
    events: Vec<(Entry, Event)>,
    /// The events that are certain, for the caller to take.
    pub certain: Vec<Event>,
}

impl Log {
    /// Threads that write the same thing one after the other keep one leaf.
    pub(super) fn append(&mut self, previous: Entry, event: Event) -> Entry {
        let entry = (previous, event);
        if self.events.last() != Some(&entry) {
            self.events.push(entry);
        }
        Some(self.events.len() as u32 - 1)
    }

    /// Makes the events that lead to all of `leaves` certain, and forgets the others.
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
