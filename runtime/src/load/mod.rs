//! From a model's files to a model runner.
//!
//! 1. `spec` builds the graphs of the model, of its drafter and of its vision tower, from headers alone.
//! 2. `planner` chooses the devices, gives each its layers and cuts the context to the memory `budget`. If the model
//!    cannot fit, `remedies` finds the options with which it would. `automatic` tries devices for `--device auto`, and
//!    `experts` sizes the expert cache.
//! 3. `loader` compiles each device's part with the backend that `settings` gives, and reads the weights.
//! 4. `batch_invariance` checks, on GPUs whose compilers may reorder sums, that logits do not depend on the batch size.
//!
//! With several `ranks`, a `handshake` and `sharding` first leave each with the spec of its own part.

mod automatic;
mod batch_invariance;
mod budget;
mod concurrency;
pub(crate) mod drafter;
mod executor;
mod experts;
mod handshake;
mod inspection;
mod loader;
mod passes;
mod placement;
mod planner;
mod progress;
mod projector;
mod ranks;
mod remedies;
mod settings;
mod sharding;
mod spec;

pub(crate) use budget::Purpose;
#[cfg(any(test, feature = "testing"))]
pub(crate) use executor::load_executor;
pub(crate) use experts::offloaded_bytes;
pub(crate) use inspection::InspectedRank;
pub(crate) use loader::Loaded;
pub(crate) use placement::Placement;
pub use progress::LoadProgress;
pub(crate) use progress::ProgressListener;
pub(crate) use ranks::follow;
pub(crate) use settings::{GPU_BATCH, Settings};
pub(crate) use spec::ModelSpec;

#[cfg(test)]
mod tests;
