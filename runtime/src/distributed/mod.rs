//! A model on several devices or machines.
//!
//! In one process, devices can take consecutive layers: `split` says which, and the compiler's `placement` module runs
//! microbatches through them.
//!
//! Otherwise the model is sharded over *ranks*, which are threads for tensor parallelism on one machine, and processes
//! in a [`Cluster`]. Each has a graph and an executor of its own. Rank 0 has the scheduler: its `leader` repeats every
//! call of its executor as a `command` to the other ranks. A `communicator` carries those and the graphs' own messages.

mod assignment;
mod cluster;
mod command;
mod communicator;
mod leader;
mod mailbox;
mod mpi;
mod split;

pub(crate) use assignment::DeviceAssignment;
pub use cluster::Cluster;
pub(crate) use command::obey;
pub(crate) use communicator::Communicator;
pub(crate) use leader::Leader;
pub(crate) use split::{DeviceMemory, split_by_memory, split_by_shares};
