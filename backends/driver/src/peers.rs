//! What a driver needs of the other ranks of a sharded model.

use crate::Result;

/// The other ranks, as a driver needs them while it connects to their GPUs.
pub trait Peers {
    /// This rank's number, from 0.
    fn rank(&self) -> usize;

    /// Every rank's bytes, in the order of the ranks. All of them call it together, with equally many.
    fn all_gather(&self, own: &[u8]) -> Result<Vec<Vec<u8>>>;

    /// Calls `listener`, from any thread, once a rank has failed.
    fn on_failure(&self, listener: Box<dyn FnOnce() + Send>);
}
