//! One view of a model's files, whatever their container.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::gguf::split::ModelFiles;
use crate::locate::{Location, drafters_beside, locate, projectors_beside};
use crate::tensor::Tensors;
use crate::{Blocks, Bytes, Hadamard, Metadata, Result, TensorInfo, gguf, mla, safetensors};

/// The kind of file that holds a model. It decides the names of keys and tensors, and some of their conventions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Container {
    /// A GGUF file, perhaps in parts, with its settings and tokenizer inside.
    Gguf,
    /// A folder with `config.json` and one or more safetensors files.
    Safetensors,
}

impl fmt::Display for Container {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Gguf => "GGUF",
            Self::Safetensors => "safetensors",
        })
    }
}

/// Whether `start`, the beginning of a GGUF or safetensors file, is enough to read its header or to refuse it.
pub fn has_whole_header(start: &[u8]) -> bool {
    match start.split_first_chunk() {
        None => false,
        Some(_) if start.starts_with(gguf::MAGIC) => !gguf::is_cut_off(start),
        Some((length, rest)) => u64::from_le_bytes(*length) <= rest.len() as u64,
    }
}

/// A model's settings and mapped tensors.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    path: PathBuf,
    container: Container,
    architecture: String,
    metadata: Arc<Metadata>,
    tensors: Tensors,
    hadamard: Option<Arc<Hadamard>>,
}

impl Checkpoint {
    /// Opens a GGUF file or any part of a split one, a folder that holds either, a safetensors folder, or a file in it.
    ///
    /// This reads and checks the headers, the Hadamard contract included, and leaves the weights on disk. The one
    /// exception is a look at the first few kilobytes of a legacy Q2_0 file, whose header is ambiguous.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_at(locate(path)?)
    }

    pub(crate) fn open_at(location: Location) -> Result<Self> {
        let (container, ModelFiles { metadata, tensors, path }) = match location {
            Location::Gguf(file) => (Container::Gguf, gguf::split::read_all_parts(&file)?),
            Location::Safetensors { folder, weights } => {
                let (metadata, tensors) = safetensors::read(&folder, &weights)?;
                (Container::Safetensors, ModelFiles { metadata, tensors, path: folder })
            }
        };
        let architecture_key = match container {
            Container::Gguf => "general.architecture",
            Container::Safetensors if metadata.contains("speculators_model_type") => "speculators_model_type",
            Container::Safetensors => "model_type",
        };
        let architecture = metadata.require::<&str>(architecture_key)?.to_owned();
        let (hadamard, tensors) = match container {
            Container::Gguf => (
                Hadamard::read(&architecture, &metadata, &tensors)?,
                mla::split_in_gguf(&architecture, &metadata, tensors)?,
            ),
            Container::Safetensors => Hadamard::read_folder(&path, &metadata, tensors)?,
        };
        Ok(Self { path, container, architecture, metadata: metadata.into(), tensors, hadamard: hadamard.map(Arc::new) })
    }

    /// Returns this checkpoint with another's tensors added, each with `prefix` in front of its name.
    pub fn joined(&self, prefix: &str, other: &Self) -> Result<Self> {
        let renamed = |tensor: &TensorInfo| TensorInfo { name: format!("{prefix}{}", tensor.name), ..tensor.clone() };
        self.with_tensors(other.tensors().map(renamed))
    }

    /// Returns this checkpoint with more tensors.
    pub fn with_tensors(&self, more: impl IntoIterator<Item = TensorInfo>) -> Result<Self> {
        let mut all = self.clone();
        for tensor in more {
            all.tensors.push(&self.path, tensor)?;
        }
        Ok(all)
    }

    /// Returns this checkpoint with the matrix `name` transposed, for one that a file holds as `[inputs, outputs]`. A
    /// tensor that is missing, or is no such matrix, is left for its reader to refuse.
    pub fn with_transposed(&self, name: &str) -> Result<Self> {
        let mut tensors = Tensors::default();
        for tensor in self.tensors() {
            let transposed = if tensor.name == name { tensor.transposed() } else { None };
            tensors.push(&self.path, transposed.unwrap_or_else(|| tensor.clone()))?;
        }
        Ok(Self { tensors, ..self.clone() })
    }

    /// Returns this checkpoint with other settings and tensors.
    pub(crate) fn with_contents(&self, metadata: Metadata, tensors: Tensors) -> Self {
        Self { metadata: metadata.into(), tensors, ..self.clone() }
    }

    /// The GGUF file or its first part, or the safetensors folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The files beside the model that may be its vision projector (`mmproj`), likeliest first.
    pub fn projectors(&self) -> Vec<PathBuf> {
        projectors_beside(&self.path)
    }

    /// The files and folders beside the model that are named as its MTP head or its assistant, likeliest first.
    pub fn drafters(&self) -> Vec<PathBuf> {
        drafters_beside(&self.path)
    }

    /// The kind of file.
    pub fn container(&self) -> Container {
        self.container
    }

    /// GGUF's `general.architecture`, or the top-level `model_type` of `config.json`.
    pub fn architecture(&self) -> &str {
        &self.architecture
    }

    /// The model's settings.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// The tensor with this name in the file.
    pub fn tensor(&self, name: &str) -> Option<&TensorInfo> {
        self.tensors.get(name)
    }

    /// Every tensor, in file order.
    pub fn tensors(&self) -> impl Iterator<Item = &TensorInfo> {
        self.tensors.iter()
    }

    /// A tensor's weights, row after row.
    pub fn blocks(&self, tensor: &TensorInfo) -> Blocks {
        tensor.blocks.clone()
    }

    /// A tensor's weights as contiguous bytes, which are a copy if the file keeps codes and scales apart.
    pub fn bytes(&self, tensor: &TensorInfo) -> Bytes {
        tensor.blocks.to_bytes()
    }

    /// Adds a tensor from memory, which may have a format that the container lacks.
    #[cfg(feature = "testing")]
    pub fn add(&mut self, name: &str, shape: &[usize], format: crate::Format, bytes: Vec<u8>) -> Result<()> {
        self.tensors.push(&self.path, TensorInfo::new(name.to_owned(), shape.to_vec(), format, bytes.into()))
    }

    /// The transform in which the weights are stored, if the file declares one.
    pub fn hadamard(&self) -> Option<&Hadamard> {
        self.hadamard.as_deref()
    }
}
