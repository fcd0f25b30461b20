//! Pipeline parallelism, as the runtime decides it: which device gets which layers.
//!
//! The compiler's `placement` module then cuts the steps into stages, and runs microbatches through them.

mod assignment;
mod split;

pub(crate) use assignment::DeviceAssignment;
pub(crate) use split::{DeviceMemory, split_by_memory, split_by_shares};
