//! Storage in system memory, shared by the CPU and the reference backends.

mod buffer;
mod constants;
mod fallback;
mod state;

pub(crate) use buffer::Buffer;
pub use constants::Constants;
pub(crate) use fallback::Fallback;
pub use state::{CacheType, StateLayout};
pub(crate) use state::{HeadLayout, HostState, StateView, TILE};
