//! Hands out the numbers of slots and pages, and counts their holders.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// The lowest free number comes first, so storage grows only with the peak in use.
#[derive(Default)]
pub(super) struct IdPool {
    free: BinaryHeap<Reverse<u32>>,
    holders: Vec<u32>,
}

impl IdPool {
    pub fn take(&mut self) -> u32 {
        let Reverse(id) = self.free.pop().unwrap_or_else(|| {
            self.holders.push(0);
            Reverse(self.holders.len() as u32 - 1)
        });
        self.holders[id as usize] = 1;
        id
    }

    pub fn share(&mut self, ids: &[u32]) {
        ids.iter().for_each(|&id| self.holders[id as usize] += 1);
    }

    /// A number is free once all its holders have given it back.
    pub fn give_back(&mut self, ids: impl IntoIterator<Item = u32>) {
        for id in ids {
            self.holders[id as usize] -= 1;
            if self.holders[id as usize] == 0 {
                self.free.push(Reverse(id));
            }
        }
    }

    pub fn in_use(&self) -> usize {
        self.holders.len() - self.free.len()
    }
}
