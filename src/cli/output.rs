//! The files that commands write. None replaces an input, and each appears whole or not at all.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Once;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use same_file::Handle;
use tempfile::TempPath;

/// The names of the files besides weights that are read from a model's folder begin or end with one of these.
const MODEL_FILE_STARTS: [&str; 6] =
    ["tokenizer", "chat_template", "special_tokens", "added_tokens", "vocab.", "merges."];
const MODEL_FILE_ENDS: [&str; 5] = ["config.json", ".index.json", ".jinja", ".safetensors", ".gguf"];

/// Files that are being written, for Ctrl-C to remove.
static PARTIAL_FILES: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// What one command reads, and what it has begun to write.
#[derive(Default)]
pub struct Files {
    inputs: Vec<PathBuf>,
    outputs: Vec<PathBuf>,
}

impl Files {
    /// Adds inputs. A folder stands for the files of a model in it, and so does a safetensors file.
    pub fn reading(mut self, paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Self {
        for path in paths {
            let path = std::path::absolute(&path).unwrap_or_else(|_| path.as_ref().to_owned());
            let folder = path.parent().filter(|_| is_named_safetensors(&path)).unwrap_or(&path);
            let within = fs::read_dir(folder).into_iter().flatten().flatten();
            self.inputs.extend(within.filter(|entry| is_model_file(&entry.file_name())).map(|entry| entry.path()));
            self.inputs.push(path);
        }
        self
    }

    /// Begins an output, which also finds out early whether it can be written.
    pub fn create(&mut self, path: &Path) -> Result<Output> {
        let failure = format!("cannot write {}", path.display());
        self.begin(path, failure.clone()).context(failure)
    }

    fn begin(&mut self, path: &Path, failure: String) -> Result<Output> {
        let existing = fs::metadata(path).ok();
        if existing.as_ref().is_some_and(fs::Metadata::is_file) {
            self.check_may_replace(path)?;
        }
        // A pipe, a device or the file that stdout leads to must stay what it is.
        if existing.as_ref().is_some_and(|metadata| !metadata.is_file() || is_same(path, Handle::stdout())) {
            return Ok(Output { file: File::options().append(true).open(path)?, renaming: None, failure });
        }
        ensure!(existing.as_ref().is_none_or(|metadata| !metadata.permissions().readonly()), "it is read-only");
        let target = resolve(path)?;
        ensure!(!self.outputs.contains(&target), "it is given for two outputs");
        self.outputs.push(target.clone());

        let mut builder = tempfile::Builder::new();
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        let folder = target.parent().context("it names no file")?;
        let (file, partial) = builder.prefix("tensorweld-").suffix(".partial").tempfile_in(folder)?.into_parts();
        remove_on_interrupt(&partial);
        existing.map(|existing| file.set_permissions(existing.permissions())).transpose()?;
        Ok(Output { file, renaming: Some(Rename { partial, target }), failure })
    }

    fn check_may_replace(&self, path: &Path) -> Result<()> {
        let is_this_file = |input: &&PathBuf| input.is_file() && is_same(input, Handle::from_path(path));
        if let Some(input) = self.inputs.iter().find(is_this_file) {
            bail!("it is the input {}", input.display());
        }
        // The other parts of a model, and the projector beside it, are inputs under any name.
        let mut magic = [0; 4];
        let is_gguf = File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok() && magic == *b"GGUF";
        let is_safetensors = is_named_safetensors(path) || is_named_safetensors(&resolve(path)?);
        ensure!(!is_gguf && !is_safetensors, "it holds a model's weights, which may be an input");
        Ok(())
    }
}

fn is_model_file(name: &OsStr) -> bool {
    let name = name.to_string_lossy().to_lowercase();
    MODEL_FILE_STARTS.iter().any(|start| name.starts_with(start))
        || MODEL_FILE_ENDS.iter().any(|end| name.ends_with(end))
}

fn is_named_safetensors(path: &Path) -> bool {
    ending(path) == "safetensors"
}

/// The ending of a file's name, in lower case and without its dot. It is empty if there is none.
pub fn ending(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Whether a path leads to an open file, through any links. The path must not be a pipe's, since it is opened.
pub fn is_same(path: &Path, other: io::Result<Handle>) -> bool {
    matches!((Handle::from_path(path), other), (Ok(own), Ok(other)) if own == other)
}

/// Where writing to a path would put the file, which need not exist yet.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    let path = std::path::absolute(path)?;
    match (path.canonicalize(), path.parent().zip(path.file_name())) {
        (Err(why), Some((folder, name))) if why.kind() == io::ErrorKind::NotFound => match fs::read_link(&path) {
            Ok(target) => resolve(&folder.join(target)),
            Err(_) => Ok(folder.canonicalize()?.join(name)),
        },
        (outcome, _) => outcome,
    }
}

fn remove_on_interrupt(partial: &Path) {
    static HANDLER: Once = Once::new();
    PARTIAL_FILES.lock().push(partial.to_owned());
    HANDLER.call_once(|| {
        // Without the handler, Ctrl-C only leaves the partial files behind.
        let _ = ctrlc::set_handler(|| {
            for path in PARTIAL_FILES.lock().iter() {
                _ = fs::remove_file(path);
            }
            std::process::exit(super::exit::INTERRUPTED.into());
        });
    });
}

/// An output that is written to a temporary file beside its target. If it is dropped before it is finished, nothing has
/// changed.
pub struct Output {
    file: File,
    /// The rename that puts the file in its place, or `None` if it is written in place.
    renaming: Option<Rename>,
    /// What to say if it cannot be written.
    pub failure: String,
}

struct Rename {
    partial: TempPath,
    target: PathBuf,
}

impl Output {
    /// Another handle to the file.
    pub fn file(&self) -> io::Result<File> {
        self.file.try_clone()
    }

    /// Adds the last bytes, and puts the file in its place.
    pub fn finish(self, rest: &[u8]) -> Result<()> {
        let Self { mut file, renaming, failure } = self;
        let finish = || {
            file.write_all(rest)?;
            let Some(Rename { partial, target }) = renaming else { return Ok(()) };
            file.sync_data()?;
            drop(file);
            partial.persist(target).map_err(io::Error::from)
        };
        finish().context(failure)
    }
}
