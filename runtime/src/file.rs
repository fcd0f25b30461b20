//! A model on disk, before its weights are loaded.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use tensorweld_formats::Checkpoint;
use tensorweld_models::{DFlash, Families};
use tensorweld_text::{ChatTemplate, Tokenizer};

use crate::device::Machine;
use crate::sampling::Rules;
use crate::{
    Dump, DumpOptions, Error, Info, KernelLanguage, KernelSource, LoadOptions, Model, Result, Sampling, inspect,
};

/// How far loading has got. A GPU's kernels come before the weights; the CPU has none to compile.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum LoadProgress {
    /// Kernels are being compiled, or read from the cache on disk.
    Kernels {
        /// Kernels that are ready.
        done: u64,
        /// Kernels in all.
        total: u64,
    },
    /// Weights are being read.
    Weights {
        /// Bytes that are in place.
        done: u64,
        /// Bytes in all.
        total: u64,
    },
}

/// A model whose headers have been read and checked. Opening one is quick whatever its size.
///
/// The tokenizer and the chat template are built on first use, so a model that lacks them still gives logits.
#[derive(Clone)]
pub struct ModelFile {
    checkpoint: Arc<Checkpoint>,
    tokenizer: Arc<OnceLock<Tokenizer>>,
    template: Arc<OnceLock<ChatTemplate>>,
    rules: Arc<OnceLock<Arc<Rules>>>,
}

impl ModelFile {
    /// Opens a GGUF file, any part or the folder of a split one, or a safetensors folder.
    ///
    /// This never uses the network; the `hub` module finds models by id.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self {
            checkpoint: Checkpoint::open(path.as_ref())?.into(),
            tokenizer: Arc::default(),
            template: Arc::default(),
            rules: Arc::default(),
        })
    }

    /// The GGUF file or its first part, or the safetensors folder.
    pub fn path(&self) -> &Path {
        self.checkpoint.path()
    }

    /// What the model is, and the memory it needs with these options.
    ///
    /// Here and in [`dump`](Self::dump), a typical GPU stands in for a named one that is missing.
    pub fn info(&self, options: &LoadOptions) -> Result<Info> {
        inspect::info(&self.checkpoint, options)
    }

    /// The model's graph or plan, as it would be compiled with these options.
    pub fn dump(&self, options: &LoadOptions, dump: &DumpOptions) -> Result<Dump> {
        inspect::dump(self, options, dump)
    }

    /// The source of every kernel that a typical GPU would run with these options. It needs no GPU.
    pub fn kernels(&self, options: &LoadOptions, language: KernelLanguage) -> Result<Vec<KernelSource>> {
        inspect::kernels(&self.checkpoint, options, language.typical_target())
    }

    /// As [`kernels`](Self::kernels) in CUDA, for the best-known card of an architecture such as `sm_89`.
    pub fn cuda_kernels(&self, options: &LoadOptions, architecture: &str) -> Result<Vec<KernelSource>> {
        inspect::kernels(&self.checkpoint, options, inspect::cuda_target(architecture)?)
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        let tokenizer = get_or_build(&self.tokenizer, || Tokenizer::open(&self.checkpoint));
        tokenizer.map_err(|why| Families::check_is_model(&self.checkpoint).map_or_else(Error::building, |()| why))
    }

    /// The template that turns conversations into prompts.
    pub fn chat_template(&self) -> Result<&ChatTemplate> {
        get_or_build(&self.template, || ChatTemplate::open(&self.checkpoint))
    }

    /// Replaces the model's own chat template.
    pub fn set_chat_template(&mut self, template: ChatTemplate) {
        self.template = Arc::new(template.into());
    }

    /// The sampling that the publisher recommends, with [`Sampling::default`] for whatever the files leave open.
    pub fn sampling(&self) -> Result<Sampling> {
        Sampling::recommended(&self.checkpoint)
    }

    /// Chooses the device, compiles the plans and loads the weights.
    pub fn load(self, options: &LoadOptions) -> Result<Model> {
        self.load_with_progress(options, |_| ControlFlow::Continue(()))
    }

    /// As [`load`](Self::load), reporting progress, possibly from several threads. If `progress` breaks, the
    /// load ends with [`Error::Cancelled`], and what it had taken is freed.
    pub fn load_with_progress(
        self,
        options: &LoadOptions,
        progress: impl Fn(LoadProgress) -> ControlFlow<()> + Sync,
    ) -> Result<Model> {
        Model::load(self, options, &Machine::this(), &progress)
    }

    pub(crate) fn name(&self) -> String {
        self.path().file_name().unwrap_or(self.path().as_os_str()).to_string_lossy().into_owned()
    }

    /// What the publisher asks of every reply, whatever its sampling.
    pub(crate) fn rules(&self) -> Result<&Arc<Rules>> {
        get_or_build(&self.rules, || Rules::read(&self.checkpoint).map(Arc::new))
    }

    pub(crate) fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// A draft model's ids must mean what this model's do. Either may have special tokens that the other lacks.
    pub(crate) fn check_drafter(&self, drafter: &Self) -> Result<()> {
        /// Different vocabularies part long before this.
        const COMPARED: u32 = 32_000;
        // A DFlash folder has no tokenizer.
        if DFlash::is_in(&drafter.checkpoint) && !drafter.checkpoint.metadata().contains("tokenizer.ggml.tokens") {
            return Ok(());
        }
        let (ours, theirs) = (self.tokenizer()?, drafter.tokenizer()?);
        let differs = |&id: &u32| matches!((ours.bytes(id), theirs.bytes(id)), (a, b) if a != b && !a.is_empty() && !b.is_empty());
        (0..COMPARED).find(differs).map_or(Ok(()), |id| {
            let path = drafter.path().display();
            Err(Error::InvalidOption(format!("{path} cannot draft for this model: their tokenizers differ at id {id}")))
        })
    }
}

fn get_or_build<T, E: Into<Error>>(
    cell: &OnceLock<T>,
    build: impl FnOnce() -> std::result::Result<T, E>,
) -> Result<&T> {
    if let Some(value) = cell.get() {
        return Ok(value);
    }
    let value = build().map_err(Into::into)?;
    Ok(cell.get_or_init(|| value))
}
