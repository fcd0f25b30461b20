//! Hands out the numbers of slots and pages.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// The lowest free number comes first, so storage grows only with the peak in use.
#[derive(Default)]
pub(super) struct IdPool {
    free: BinaryHeap<Reverse<u32>>,
    issued: u32,
}

impl IdPool {
    pub fn take(&mut self) -> u32 {
        if let Some(Reverse(id)) = self.free.pop() {
            return id;
        }
        self.issued += 1;
        self.issued - 1
    }

    pub fn give_back(&mut self, ids: impl IntoIterator<Item = u32>) {
        self.free.extend(ids.into_iter().map(Reverse));
    }

    /// One more than the highest number ever taken.
    #[cfg(test)]
    pub fn issued(&self) -> usize {
        self.issued as usize
    }
}
