//! Bounds on the size of a string, an array or an object.

/// Inclusive bounds on a number of characters, items or members.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Count {
    pub min: usize,
    pub max: usize,
}

impl Count {
    pub const ANY: Self = Self { min: 0, max: usize::MAX };

    pub fn exactly(count: usize) -> Self {
        Self { min: count, max: count }
    }

    pub fn and(self, other: Self) -> Self {
        Self { min: self.min.max(other.min), max: self.max.min(other.max) }
    }

    pub fn contains(self, count: usize) -> bool {
        (self.min..=self.max).contains(&count)
    }

    pub fn is_empty(self) -> bool {
        self.min > self.max
    }
}
