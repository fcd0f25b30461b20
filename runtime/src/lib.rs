//! The embedding API of tensorweld, and behind it loading, continuous batching, the KV cache and speculative decoding.
//!
//! [`ModelFile`] opens a model's headers, and loads it as a [`Model`], which generates. A request goes through these
//! modules in turn:
//!
//! - `generate` renders and tokenises it on the caller's thread, and streams its reply back.
//! - `retrieval` does the same for embeddings and reranking.
//! - `scheduler` batches it with the others, on the model's thread.
//! - `kv_cache` gives it pages, and the state of any prefix that was computed before.
//! - `speculative` drafts its next tokens.
//! - `runner` runs each forward pass on the executor that `load` built, with the parameters from `sampling`.

mod adapters;
mod bench;
mod device;
mod distributed;
mod error;
mod expert_usage;
pub mod extend;
mod file;
mod generate;
mod inspect;
mod kv_cache;
mod load;
mod logits;
mod model;
mod options;
mod request;
mod retrieval;
mod runner;
mod sampling;
mod scheduler;
mod speculative;
#[cfg(feature = "testing")]
pub mod testing;
mod units;
mod vision;

pub use adapters::adapter_name;
pub use bench::{BenchOptions, BenchReport};
pub use device::{Device, DeviceInfo, DeviceKind, Devices, devices};
pub use distributed::Cluster;
pub use error::{Error, Result};
pub use expert_usage::ExpertUsage;
pub use extend::Registry;
pub use file::ModelFile;
pub use generate::{Event, GenerateOptions, Generation, Prompt, Reply, Status};
pub use inspect::{
    Captured, CheckOptions, CheckReport, DeviceCeilings, DeviceShare, Dump, DumpFormat, DumpOptions, Info,
    KernelLanguage, KernelSource, PhasePrediction, Prediction, Profile, ProfileOptions, Stage, StepCheck, StepProfile,
    StepShape,
};
pub use load::LoadProgress;
pub use logits::LogitRows;
pub use model::Model;
pub use options::{Activations, ExpertStreaming, InstructionSet, KvDtype, LoadOptions, SplitMode};
pub use request::{Canceller, Finish, Group};
pub use retrieval::{EmbedOptions, Embeddings, Pending, Ranking, RerankOptions};
pub use sampling::{Sampling, Score};
pub use tensorweld_formats::Error as FileError;
#[cfg(feature = "unstable-kernels")]
pub use tensorweld_gpu::custom as kernels;
pub use tensorweld_images::{Error as ImageError, Image};
pub use tensorweld_text::{
    Chat, ChatPrompt, ChatTemplate, Effort, Error as TextError, Grammar, JsonFormat, Message, Role, Tokenizer, Tool,
    ToolCall, ToolChoice,
};
