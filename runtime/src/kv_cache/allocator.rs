//! Hands out the numbers of slots and of pages, and counts the references to each.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::{Duration, Instant};

use crate::Error;

/// How long a [`Refusal`] is believed.
const REFUSAL_LIFETIME: Duration = Duration::from_secs(30);

/// A number of slots, each for one sequence or snapshot, and a number of pages of KV cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Capacity {
    pub slots: usize,
    pub pages: usize,
}

/// A growth of the state that the device refused, although the budget allowed it.
///
/// A full prefix cache asks for growth at every new page, and on a GPU each attempt takes as long as many forward
/// passes.
pub(crate) struct Refusal {
    pub capacity: Capacity,
    pub time: Instant,
    pub error: Error,
}

impl Refusal {
    /// Whether it is not worth asking for this capacity yet.
    pub fn rules_out(&self, wanted: Capacity) -> bool {
        wanted.slots >= self.capacity.slots
            && wanted.pages >= self.capacity.pages
            && self.time.elapsed() < REFUSAL_LIFETIME
    }
}

/// Allocates the lowest free number first, so that storage grows only with the peak in use.
#[derive(Default)]
pub(crate) struct Allocator {
    free: BinaryHeap<Reverse<u32>>,
    reference_counts: Vec<u32>,
}

impl Allocator {
    /// Returns a free number, with one reference.
    pub fn allocate(&mut self) -> u32 {
        let Reverse(id) = self.free.pop().unwrap_or_else(|| {
            self.reference_counts.push(0);
            Reverse(self.reference_counts.len() as u32 - 1)
        });
        self.reference_counts[id as usize] = 1;
        id
    }

    /// Adds a reference to each of these numbers.
    pub fn share(&mut self, ids: &[u32]) {
        for &id in ids {
            self.reference_counts[id as usize] += 1;
        }
    }

    /// Drops a reference to each of these numbers. One that has none left is free.
    pub fn release(&mut self, ids: impl IntoIterator<Item = u32>) {
        for id in ids {
            self.reference_counts[id as usize] -= 1;
            if self.reference_counts[id as usize] == 0 {
                self.free.push(Reverse(id));
            }
        }
    }

    /// How many numbers have a reference.
    pub fn in_use(&self) -> usize {
        self.reference_counts.len() - self.free.len()
    }
}
