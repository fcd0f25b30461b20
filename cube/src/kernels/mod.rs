//! The kernels. Each says in which order it sums, and no order depends on the number of rows.

pub(crate) mod team;
