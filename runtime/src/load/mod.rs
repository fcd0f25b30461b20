//! From a model's files to a model runner.
//!
//! 1. `spec` builds the graphs of the model, of its drafter and of its vision tower, from headers alone.
//! 2. `planner` chooses the devices, gives each its layers and cuts the context to the memory `budget`. If the model
//!    cannot fit, `remedies` finds the options with which it would.
//! 3. `loader` compiles each device's part with the backend that `settings` gives, and reads the weights.
//! 4. `batch_invariance` checks, on GPUs whose compilers may reorder sums, that logits do not depend on the batch size.

mod batch_invariance;
mod budget;
mod concurrency;
pub(crate) mod drafter;
mod loader;
mod passes;
mod placement;
mod planner;
mod progress;
mod projector;
mod remedies;
mod settings;
mod spec;

pub(crate) use budget::Purpose;
pub(crate) use loader::Loaded;
#[cfg(feature = "testing")]
pub(crate) use loader::load_executor;
pub(crate) use placement::Placement;
pub use progress::LoadProgress;
pub(crate) use progress::ProgressListener;
pub(crate) use settings::{GPU_BATCH, Settings};
pub(crate) use spec::ModelSpec;

#[cfg(test)]
mod tests;
