//! The folder of a captured run: `NAME.npy` for each value, and an index.

use std::path::{Path, PathBuf};
use std::{fmt, fs};

use anyhow::{Context, Result, bail, ensure};
use npyz::Order;
use serde::{Deserialize, Serialize};
use tensorweld::Captured;

use crate::cli::arrays::{self, ArrayWriter};
use crate::cli::output::Files;
use crate::cli::streams;

const INDEX_FILE: &str = "capture.json";
const INDEX_VERSION: u32 = 1;

/// One value of a run.
pub struct Array {
    pub shape: Vec<usize>,
    pub elements: Elements,
}

/// The elements of an array, last axis fastest.
pub enum Elements {
    Floats(Vec<f32>),
    Indices(Vec<u32>),
}

impl From<Captured> for Array {
    fn from(captured: Captured) -> Self {
        let elements = if captured.is_indices {
            Elements::Indices(captured.values.into_iter().map(f32::to_bits).collect())
        } else {
            Elements::Floats(captured.values)
        };
        Self { shape: captured.shape, elements }
    }
}

/// What the latest run wrote to a folder.
#[derive(Serialize, Deserialize)]
pub struct Index {
    version: u32,
    tokens: Vec<u32>,
    /// The names of the values, in order.
    pub values: Vec<String>,
}

impl Index {
    pub fn new(tokens: Vec<u32>, values: Vec<String>) -> Self {
        Self { version: INDEX_VERSION, tokens, values }
    }

    fn read(path: &Path) -> Result<Self> {
        let index = serde_json::from_str::<Self>(&streams::read_text(path)?);
        let index = index.with_context(|| format!("{} is not the index of a capture", path.display()))?;
        let version = index.version;
        ensure!(version == INDEX_VERSION, "capture version {version} is unknown; this build reads {INDEX_VERSION}");
        Ok(index)
    }
}

fn array_path(folder: &Path, name: &str) -> PathBuf {
    folder.join(format!("{}.npy", name.replace(['/', '\\', ':'], "_")))
}

/// Writes an array for each of the index's values, and then the index. Returns the paths of the arrays.
pub fn write(folder: &Path, index: &Index, arrays: &[Array], mut files: Files) -> Result<Vec<PathBuf>> {
    streams::make_folder(folder)?;
    let index_output = files.create(&folder.join(INDEX_FILE))?;
    let paths = Vec::from_iter(index.values.iter().map(|name| array_path(folder, name)));
    for (path, Array { shape, elements }) in paths.iter().zip(arrays) {
        let output = files.create(path)?;
        match elements {
            Elements::Floats(floats) => ArrayWriter::write_all(output, shape, floats)?,
            Elements::Indices(indices) => ArrayWriter::write_all(output, shape, indices)?,
        }
    }
    index_output.finish(&serde_json::to_vec(index)?)?;
    Ok(paths)
}

/// A run that `capture` saved, or a folder in which another program put arrays under the same names.
pub struct SavedRun {
    folder: PathBuf,
    /// The names of its values.
    pub names: Vec<String>,
    tokens: Option<Vec<u32>>,
}

impl SavedRun {
    /// Opens a run by its folder or by its index.
    pub fn open(path: &Path) -> Result<Self> {
        let index_path = if path.is_dir() { path.join(INDEX_FILE) } else { path.to_owned() };
        if path.is_dir() && !index_path.exists() {
            let entries = fs::read_dir(path).with_context(|| format!("cannot read {}", path.display()))?;
            let name = |entry: fs::DirEntry| Some(entry.file_name().to_str()?.strip_suffix(".npy")?.to_owned());
            let mut names = Vec::from_iter(entries.flatten().filter_map(name));
            ensure!(!names.is_empty(), "{} holds no .npy file", path.display());
            names.sort();
            return Ok(Self { folder: path.to_owned(), names, tokens: None });
        }
        let index = Index::read(&index_path)?;
        let folder = index_path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
        Ok(Self { folder: folder.to_owned(), names: index.values, tokens: Some(index.tokens) })
    }

    /// The run's token ids, unless another program saved it.
    pub fn tokens(&self) -> Option<&[u32]> {
        self.tokens.as_deref()
    }

    /// Refuses tokens that are known not to be the run's.
    pub fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        let Some(own) = self.tokens().filter(|&own| own != tokens) else { return Ok(()) };
        let common = own.iter().zip(tokens).take_while(|(own, other)| own == other).count();
        bail!("{self} was captured on another prompt, which parts from this one at token {common}")
    }

    /// The files that belong to the run.
    pub fn paths(&self) -> impl Iterator<Item = PathBuf> {
        self.names.iter().map(|name| array_path(&self.folder, name)).chain([self.folder.join(INDEX_FILE)])
    }

    pub fn has(&self, name: &str) -> bool {
        self.names.iter().any(|own| own == name)
    }

    pub fn read(&self, name: &str) -> Result<Array> {
        let path = array_path(&self.folder, name);
        let array = arrays::open(&path)?;
        let expected = || format!("{} must hold float32 or uint32, row after row", path.display());
        ensure!(array.order() == Order::C, expected());
        let shape = Vec::from_iter(array.shape().iter().map(|&axis| axis as usize));
        // A damaged header may claim any length, so memory is taken only as elements arrive.
        let elements = match array.try_data::<f32>() {
            Ok(floats) => floats.collect::<Result<_, _>>().map(Elements::Floats),
            Err(array) => array.data::<u32>().with_context(expected)?.collect::<Result<_, _>>().map(Elements::Indices),
        };
        Ok(Array { shape, elements: elements.with_context(|| format!("cannot read {}", path.display()))? })
    }
}

impl fmt::Display for SavedRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.folder.display().fmt(f)
    }
}
