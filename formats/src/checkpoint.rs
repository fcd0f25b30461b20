//! One view of a model's files, whatever their container.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::locate::{Location, locate};
use crate::tensor::Tensors;
use crate::{Bytes, Hadamard, Metadata, Result, TensorInfo, gguf, safetensors};

/// The kind of file that holds a model. It decides the names of keys and tensors, and some of their conventions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Container {
    /// One GGUF file, with its settings and tokenizer inside.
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

/// A model's settings and mapped tensors.
#[derive(Debug)]
pub struct Checkpoint {
    path: PathBuf,
    container: Container,
    architecture: String,
    metadata: Metadata,
    tensors: Tensors,
    hadamard: Option<Hadamard>,
}

impl Checkpoint {
    /// Opens a GGUF file, a folder that holds one, a safetensors folder, or a safetensors file inside such a folder.
    ///
    /// This reads and checks the headers, the Hadamard contract included, and leaves the weights on disk. The one
    /// exception is a look at the first few kilobytes of a legacy Q2_0 file, whose header is ambiguous.
    pub fn open(path: &Path) -> Result<Self> {
        let (container, architecture_key, (metadata, tensors), path) = match locate(path)? {
            Location::Gguf(file) => (Container::Gguf, "general.architecture", gguf::read(&file)?, file),
            Location::Safetensors { folder, weights } => {
                (Container::Safetensors, "model_type", safetensors::read(&folder, &weights)?, folder)
            }
        };
        let architecture = metadata.require::<&str>(architecture_key)?.to_owned();
        let hadamard = Hadamard::read(&architecture, &metadata, &tensors)?;
        Ok(Self { path, container, architecture, metadata, tensors, hadamard })
    }

    /// The GGUF file, or the safetensors folder.
    pub fn path(&self) -> &Path {
        &self.path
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

    /// A tensor's weights, row after row, as the file holds them.
    pub fn bytes(&self, tensor: &TensorInfo) -> Bytes {
        tensor.bytes.clone()
    }

    /// The transform in which the weights are stored, if the file declares one.
    pub fn hadamard(&self) -> Option<&Hadamard> {
        self.hadamard.as_ref()
    }
}
