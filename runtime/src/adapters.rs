//! The LoRA adapters of a model, and a request's choice among them.

use std::path::{Path, PathBuf};

use tensorweld_formats::Adapter;

use crate::{Error, LoadOptions, Result};

/// The name by which requests choose the adapter at `path`: that of its folder, or that of its file without the ending.
pub fn adapter_name(path: impl AsRef<Path>) -> String {
    Adapter::name_of(path.as_ref())
}

/// The opened files of a model's adapters.
#[derive(Default)]
pub(crate) struct AdapterFiles {
    /// Those of [`LoadOptions::lora`].
    pub constant: Vec<Adapter>,
    /// Those of [`LoadOptions::adapters`].
    pub optional: Vec<Adapter>,
    /// The name of each of those.
    names: Vec<String>,
}

/// The adapters that requests can choose, in the order that the model's graph has them.
#[derive(Clone, Default)]
pub(crate) struct AdapterChoices {
    pub names: Vec<String>,
    digests: Vec<[u8; 32]>,
}

/// The adapter that a request has chosen, if any.
#[derive(Clone, Copy, Default)]
pub(crate) struct AdapterChoice {
    /// See [`Segment::adapter`](tensorweld_graph::Segment::adapter).
    pub index: usize,
    /// The hash of its weights, which is the same whatever its name and whichever others are loaded.
    pub digest: Option<[u8; 32]>,
}

impl AdapterFiles {
    pub fn open(options: &LoadOptions) -> Result<Self> {
        let names = Vec::from_iter(options.adapters.iter().map(adapter_name));
        if let Some((_, name)) = names.iter().enumerate().find(|&(index, name)| names[..index].contains(name)) {
            return Err(Error::InvalidOption(format!("two adapters are named {name}; rename a file or a folder")));
        }
        let open = |paths: &[PathBuf]| paths.iter().map(|path| Ok(Adapter::open(path)?)).collect::<Result<_>>();
        Ok(Self { constant: open(&options.lora)?, optional: open(&options.adapters)?, names })
    }

    /// Describes the adapters that change every result, for the key of spilled prefixes.
    pub fn describe_constant(&self) -> impl Iterator<Item = String> {
        self.constant.iter().map(|adapter| format!("adapter {}", digest(adapter)))
    }

    pub fn choices(&self) -> AdapterChoices {
        let digests = self.optional.iter().map(|adapter| digest(adapter).into()).collect();
        AdapterChoices { names: self.names.clone(), digests }
    }
}

impl AdapterChoices {
    pub fn choose(&self, name: Option<&str>) -> Result<AdapterChoice> {
        let Some(name) = name else { return Ok(AdapterChoice::default()) };
        let position = self.names.iter().position(|known| known == name).ok_or_else(|| {
            Error::InvalidOption(format!("the model has no adapter named {name:?}; its adapters are {:?}", self.names))
        })?;
        Ok(AdapterChoice { index: position + 1, digest: Some(self.digests[position]) })
    }
}

/// Every byte counts, since two checkpoints of one training run may differ anywhere.
fn digest(adapter: &Adapter) -> blake3::Hash {
    let mut hasher = blake3::Hasher::new();
    adapter.canonical(|bytes| _ = hasher.update(&(bytes.len() as u64).to_le_bytes()).update(bytes));
    hasher.finalize()
}
