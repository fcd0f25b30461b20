//! The embedding API of tensorweld, and behind it loading, state and generation.
//!
//! [`ModelFile`] opens a model's headers, and loads it as a [`Model`], which generates.

mod bench;
mod device;
mod drafting;
mod engine;
mod error;
pub mod extend;
mod file;
mod generate;
#[cfg(feature = "hub")]
pub mod hub;
mod inspect;
mod logits;
mod model;
mod options;
mod pictures;
mod placement;
mod prefix;
mod sampling;
mod scheduler;
#[cfg(feature = "testing")]
pub mod testing;
mod units;

pub use bench::{BenchOptions, BenchReport};
pub use device::{Device, DeviceInfo, DeviceKind, Devices, devices};
pub use error::{Error, Result};
pub use extend::Registry;
pub use file::{LoadProgress, ModelFile};
pub use generate::{Canceller, Event, Finish, GenerateOptions, Generation, Group, Prompt, Reply, Status};
pub use inspect::{
    Captured, CheckOptions, CheckReport, DeviceCeilings, DeviceShare, Dump, DumpFormat, DumpOptions, Info,
    KernelLanguage, KernelSource, Profile, ProfileOptions, Stage, StepCheck, StepProfile, StepShape,
};
pub use logits::LogitRows;
pub use model::Model;
pub use options::{Activations, InstructionSet, KvDtype, LoadOptions};
pub use sampling::{Sampling, Score};
pub use tensorweld_formats::Error as FileError;
#[cfg(feature = "unstable-kernels")]
pub use tensorweld_gpu::custom as kernels;
pub use tensorweld_images::{Error as ImageError, Image};
pub use tensorweld_text::{
    Chat, ChatPrompt, ChatTemplate, Effort, Error as TextError, Grammar, JsonFormat, Message, Role, Tokenizer, Tool,
    ToolCall, ToolChoice,
};
