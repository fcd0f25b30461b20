//! Model files: GGUF, safetensors, the weight formats, and the keys that declare Hadamard-rotated weights.
//!
//! [`Checkpoint::open`] maps a model and checks its headers. What it returns can be trusted as far as the container
//! goes: every tensor has a known [`Format`], whole blocks in each row, and bytes of its own inside the file. Whether
//! those tensors make a model is for the model's definition to say.
//!
//! Each quantised format has a scalar decoder, [`Format::decode`], which defines it, and one [`unpack`], from which all
//! backends repack it.
//!
//! ```no_run
//! use tensorweld_formats::Checkpoint;
//!
//! let checkpoint = Checkpoint::open("model.gguf".as_ref())?;
//! let layers: usize = checkpoint.metadata().require("qwen35.block_count")?;
//! if let Some(norm) = checkpoint.tensor("output_norm.weight") {
//!     let mut values = vec![0.0; norm.elements() as usize];
//!     norm.format.decode(&checkpoint.bytes(norm), &mut values);
//! }
//! # Ok::<(), tensorweld_formats::Error>(())
//! ```

mod adapter;
mod blocks;
mod bytes;
mod checkpoint;
mod error;
mod files;
mod format;
mod gguf;
mod hadamard;
mod locate;
mod metadata;
mod mla;
mod mtp_head;
mod pages;
mod safetensors;
mod tensor;
#[cfg(feature = "testing")]
pub mod testing;
pub mod unpack;
mod value;

pub use adapter::{Adapter, LowRank, Term};
pub use blocks::Blocks;
pub use bytes::Bytes;
pub use checkpoint::{Checkpoint, Container, has_whole_header};
pub use error::{Error, Result};
pub use files::{read_json, read_text};
pub use format::{Affine, Codebook, Format, Offset, Trellis, codebooks};
pub use gguf::is_accessory;
pub use gguf::split::PartName;
pub use hadamard::{Hadamard, Regroup, Rotation};
pub use locate::is_projector;
pub use metadata::Metadata;
pub use tensor::TensorInfo;
pub use value::{FromValue, Value};
