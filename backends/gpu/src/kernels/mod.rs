//! The kernels. Each says in which order it sums, and no order depends on the number of rows.
//!
//! A cube's first axis counts blocks of rows. A launch may have more of them than the step has rows, so every kernel
//! takes the real count from the step's table, which is its first buffer.

#![allow(
    clippy::explicit_counter_loop,
    clippy::manual_is_multiple_of,
    clippy::needless_range_loop,
    clippy::too_many_arguments,
    reason = "kernels are in cubecl's subset of Rust, which has no iterator adapters and passes constants as arguments"
)]

pub(crate) mod attention;
pub(crate) mod banks;
pub(crate) mod blocks;
pub(crate) mod conv;
pub(crate) mod fetch;
mod math;
pub(crate) mod matmul;
mod mma;
mod prefix;
pub(crate) mod probe;
mod quads;
pub(crate) mod routing;
pub(crate) mod rows;
pub(crate) mod sample;
pub(crate) mod scan;
pub(crate) mod table;
pub(crate) mod team;
