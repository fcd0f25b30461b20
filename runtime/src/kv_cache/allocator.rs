//! Hands out the numbers of slots and of pages, and counts the references to each.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// A number of slots, each for one sequence or snapshot, and a number of pages of KV cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Capacity {
    pub slots: usize,
    pub pages: usize,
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
