//! Storage in system memory, shared by the CPU and the reference backends.

mod buffer;
mod constants;
mod fallback;
pub(crate) mod log;
mod page;
mod state;

pub(crate) use buffer::Buffer;
pub use constants::Constants;
pub(crate) use fallback::Fallback;
pub use page::CacheType;
pub(crate) use page::{Coded, HeadLayout, TILE};
pub use state::StateLayout;
pub(crate) use state::{HostState, Pages, StateView};
