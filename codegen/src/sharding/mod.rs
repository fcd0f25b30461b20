//! Sharding: gives each rank a graph of its own, with anchors that send rows to the other ranks and receive theirs.
//!
//! A rank is a process or a thread with its own device. Its graph is fused, planned and loaded as a whole model is.
//! Rank 0 has the outputs. Ranks only copy rows and never add up each other's, so the outputs have the bits of one
//! device for any number of ranks.
//!
//! [`shard_tensors`] makes three passes over a lowered graph:
//!
//! 1. `cuts` goes forward, and finds where a value that the ranks compute in parts must be gathered.
//! 2. `demands` goes backward, and finds the part of each value that each rank needs, by the rules in `operands`.
//! 3. `tensors` goes forward, and writes each rank's graph.

mod cuts;
mod demands;
mod layers;
mod link;
mod operands;
mod part;
mod rank_graph;
mod tensors;

pub use layers::{rank_of_stage, shard_layers};
pub use link::{Link, Message, RankSettings};
pub use tensors::shard_tensors;
