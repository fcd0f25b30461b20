//! Hands out the numbers of slots and pages.

/// Numbers that have been given back are used again before new ones, so storage grows only with the peak in use.
#[derive(Default)]
pub(super) struct IdPool {
    free: Vec<u32>,
    issued: u32,
}

impl IdPool {
    pub fn take(&mut self) -> u32 {
        self.free.pop().unwrap_or_else(|| {
            self.issued += 1;
            self.issued - 1
        })
    }

    pub fn give_back(&mut self, ids: impl IntoIterator<Item = u32>) {
        self.free.extend(ids);
    }

    /// One more than the highest number ever taken.
    pub fn issued(&self) -> usize {
        self.issued as usize
    }
}
