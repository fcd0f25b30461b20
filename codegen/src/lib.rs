//! The compiler, which knows no device: passes, fusion, the memory plan, dumps, and the backends' interface.
//!
//! [`lower`] rewrites a model's graph so that weights are plain stored matrices. [`fuse`] groups its nodes into steps,
//! which are plain data. A [`Backend`] chooses a kernel for each step and places the results in one arena with a
//! [`Plan`], which gives a [`CompiledModel`]. Loading that gives an [`Executor`].
//!
//! For pipeline parallelism, [`place`] deals the steps out to devices, and a [`Pipeline`] joins their executors.
//! Before fusion, [`shard_tensors`] or [`shard_layers`] may give each of several ranks a graph of its own.

mod arena;
mod backend;
mod bucket;
mod constants;
pub mod dump;
mod error;
mod executor;
mod fusion;
mod host_buffer;
mod kv_cache;
mod memory;
mod observation;
pub mod offload;
mod passes;
mod placement;
pub mod sampling;
mod sharding;

pub use arena::{ArenaLayout, FirstFit, group_words, row_words};
pub use backend::{Backend, CompileOptions, CompiledModel, KernelSource, LoadSettings, NO_PROGRESS, ProgressFn};
pub use bucket::Bucket;
pub use constants::Constants;
pub use error::{Error, Result};
pub use executor::{Executor, PassQueue, PassResults, PassSampling, RunAhead, StateItem, take_state};
pub use fusion::{Fused, Instruction, Matmul, MatmulGroup, Matrices, Program, Step, Work, fuse, is_computed};
pub use host_buffer::Buffer;
pub use kv_cache::KvCacheType;
pub use memory::{Memory, Plan};
pub use observation::{Ceilings, ComputeType, Observation, ThreadUsage};
pub use passes::{Rounding, lower, lower_weights, rotate_cache};
pub use placement::{LayerBytes, Pipeline, PipelineSchedule, PipelineStage, Placed, Role, TransferBuffer, place};
pub use sharding::{Link, Message, RankSettings, rank_of_stage, shard_layers, shard_tensors};
