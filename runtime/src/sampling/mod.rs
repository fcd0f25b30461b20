//! Sampling on the host's side: a request's settings and penalties, a model's own defaults, and log-probabilities.
//!
//! The executor samples each token on its device, with the parameters that a [`SamplerState`] gives.

mod generation_config;
mod score;
mod settings;
mod state;

pub(crate) use generation_config::GenerationConfig;
pub use score::Score;
pub use settings::Sampling;
pub(crate) use state::SamplerState;
