//! The KV cache and other sequence state in system memory, shared by the reference and CPU backends.

mod fallback;
pub mod log;
mod page;
mod state;

pub use fallback::Fallback;
pub use page::{HeadLayout, QuantisedLayout, TILE};
pub use state::{HostState, Pages, StateLayout, StateView};
