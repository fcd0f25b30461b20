//! LoRA adapters, as PEFT's folders and as GGUF files.

mod gguf;
mod low_rank;
mod module;
mod peft;

use std::path::{Path, PathBuf};

pub use low_rank::{LowRank, Term};
use module::{Contents, Module};

use crate::error::{invalid, quoted};
use crate::{Container, Error, Result, TensorInfo};

/// A LoRA adapter's mapped tensors, by the module of the base model that each pair of them changes.
///
/// A module has the name of the base's weight without `.weight`: `blk.0.attn_q` in GGUF, and
/// `model.layers.0.self_attn.q_proj` in PEFT.
#[derive(Debug, Clone)]
pub struct Adapter {
    path: PathBuf,
    contents: Contents,
}

impl Adapter {
    /// Opens a GGUF adapter, a PEFT folder, or one of PEFT's files in such a folder.
    ///
    /// It refuses every option and tensor that does more than add a low-rank product to a matrix.
    pub fn open(path: &Path) -> Result<Self> {
        std::fs::metadata(path).map_err(|cause| Error::io(path, cause))?;
        let folder = peft::folder_of(path);
        let contents = folder.map_or_else(|| gguf::read(path), peft::read)?;
        if contents.modules.is_empty() {
            invalid!(path, "this adapter has no LoRA tensors");
        }
        Ok(Self { path: folder.unwrap_or(path).to_owned(), contents })
    }

    /// The name of the adapter at `path`: that of its PEFT folder, or that of its GGUF file without the ending.
    pub fn name_of(path: &Path) -> String {
        let name = match peft::folder_of(path) {
            // A path such as `.` does not spell its folder's name.
            Some(folder) if folder.file_name().is_none() => {
                folder.canonicalize().ok().and_then(|whole| Some(whole.file_name()?.to_owned()))
            }
            Some(folder) => folder.file_name().map(ToOwned::to_owned),
            None => path.file_stem().map(ToOwned::to_owned),
        };
        name.unwrap_or_default().to_string_lossy().into_owned()
    }

    /// The GGUF file or the PEFT folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The kind of file, which decides the names of modules and the order of some rows.
    pub fn container(&self) -> Container {
        if self.contents.architecture.is_some() { Container::Gguf } else { Container::Safetensors }
    }

    /// The GGUF architecture of the base model, if the adapter is GGUF.
    pub fn architecture(&self) -> Option<&str> {
        self.contents.architecture.as_deref()
    }

    /// The names of the modules that it changes, in alphabetical order.
    pub fn modules(&self) -> impl Iterator<Item = &str> {
        self.contents.modules.keys().map(String::as_str)
    }

    /// The name that the file gives to a module's `A`.
    pub fn tensor_name(&self, module: &str) -> &str {
        &self.contents.modules[module].a.name
    }

    /// Reads what it adds to a module, or gives `None` if it leaves that alone.
    pub fn update(&self, module: &str) -> Result<Option<LowRank>> {
        let Some(module) = self.contents.modules.get(module) else { return Ok(None) };
        let update = module.decode();
        let terms = update.matrices.iter().flatten();
        if !terms.flat_map(|term| term.a.iter().chain(&term.b)).all(|value| value.is_finite()) {
            invalid!(
                self.path,
                "{} or {} holds a value that is not finite",
                quoted(&module.a.name),
                quoted(&module.b.name)
            );
        }
        Ok(Some(update))
    }

    /// The frozen weights that PEFT saves beside an adapted embedding or head, each named as its module.
    pub fn base_copies(&self) -> &[TensorInfo] {
        &self.contents.base_copies
    }

    /// Passes all that decides its updates to `sink`, for hashing.
    pub fn canonical(&self, mut sink: impl FnMut(&[u8])) {
        for Module { a, b, scale, layout } in self.contents.modules.values() {
            sink(format!("{scale} {layout:?}").as_bytes());
            for tensor in [a, b] {
                sink(format!("{} {} {:?}", tensor.name, tensor.format, tensor.shape).as_bytes());
                sink(&tensor.blocks.to_bytes());
                tensor.blocks.release();
            }
        }
    }
}
