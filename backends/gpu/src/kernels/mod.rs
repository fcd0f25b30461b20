//! The GPU kernels. Each says in which order it sums, and no order depends on the number of rows, so results are
//! batch-invariant.
//!
//! The x axis of a grid counts blocks of rows. A launch is made for a whole bucket and may have more of them than the
//! batch has rows, so every kernel takes the real count from the [batch table](batch_table), which is its first buffer.

#![allow(
    clippy::explicit_counter_loop,
    clippy::manual_is_multiple_of,
    clippy::needless_range_loop,
    clippy::too_many_arguments,
    reason = "kernels are in cubecl's subset of Rust, which has no iterator adapters and passes constants as arguments"
)]

pub(crate) mod attention;
pub(crate) mod banks;
pub(crate) mod batch_table;
pub(crate) mod conv;
pub(crate) mod gather;
pub(crate) mod lora;
mod math;
pub(crate) mod matmul;
mod mma;
pub(crate) mod pool;
mod prefix_sum;
mod quads;
pub(crate) mod roofline;
pub(crate) mod routing;
pub(crate) mod rows;
pub(crate) mod sample;
pub(crate) mod scan;
mod subwarp;
