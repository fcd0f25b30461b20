//! Replies that belong together.

use super::Canceller;

/// Replies that were asked for together, such as the choices of one HTTP request. Clones are the same group.
///
/// Groups share the places of [`parallel`](crate::LoadOptions::parallel) equally, so a large one keeps nobody waiting. A
/// reply without a group is one by itself.
#[derive(Clone, Debug, Default)]
pub struct Group(Canceller);

impl Group {
    /// Cancels all of its replies. A call to [`generate`](crate::Model::generate) for one of them that is under way, or
    /// comes later, gives up with [`Error::Cancelled`](crate::Error::Cancelled).
    pub fn cancel(&self) {
        self.0.cancel();
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.0.is_cancelled()
    }

    /// Tells it from every other group that exists.
    pub(crate) fn id(&self) -> usize {
        self.0.address()
    }
}
