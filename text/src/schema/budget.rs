//! The limit on the work of compiling schemas. It counts operations and not time, so a schema has the same outcome on
//! every machine.

use super::Refusal;

/// The units of work that remain. A unit is about one small allocation or one lookup in a map.
#[derive(Clone, Copy, Debug)]
pub(super) struct Budget(usize);

impl Budget {
    pub const FOR_A_REQUEST: Self = Self(4_000_000);

    /// Takes `units` from the budget, or fails if they exhaust it.
    pub fn spend(&mut self, units: usize) -> Result<(), Refusal> {
        let is_affordable = units < self.0;
        self.0 = self.0.saturating_sub(units);
        if is_affordable { Ok(()) } else { Err(Refusal::too_complex()) }
    }

    /// Runs `job` with half of what remains, so that a job which runs out leaves enough for the others.
    pub fn share<T>(&mut self, job: impl FnOnce(&mut Self) -> T) -> T {
        let mut half = Self(self.0 / 2);
        self.0 -= half.0;
        let outcome = job(&mut half);
        self.0 += half.0;
        outcome
    }
}
