//! The reference backend, which runs every op's plain definition, and all that other backends are tested against.
//!
//! [`Sampler`] defines sampling. With the `testing` feature, `testing::suite` has the cases that every backend must
//! pass. The CPU backend shares this one's storage for sequence state, in [`host`].

mod backend;
mod executor;
pub mod host;
mod sampler;
#[cfg(feature = "testing")]
pub mod testing;

pub use backend::ReferenceBackend;
pub use executor::Reference;
pub use sampler::Sampler;
