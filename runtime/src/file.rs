//! A model on disk, before its weights are loaded.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use tensorweld_formats::Checkpoint;
use tensorweld_models::Families;
use tensorweld_text::{ChatTemplate, Tokenizer};

use crate::load::drafter::is_built_in;
use crate::sampling::GenerationConfig;
use crate::{Error, Result, Sampling};

/// A model whose headers have been read and checked. Opening one is quick whatever its size.
///
/// The tokenizer and the chat template are built on first use, so a model that lacks them still gives logits.
#[derive(Clone)]
pub struct ModelFile {
    checkpoint: Arc<Checkpoint>,
    tokenizer: Arc<OnceLock<Tokenizer>>,
    template: Arc<OnceLock<ChatTemplate>>,
    generation_config: Arc<OnceLock<Arc<GenerationConfig>>>,
}

impl ModelFile {
    /// Opens a GGUF file, any part or the folder of a split one, or a safetensors folder.
    ///
    /// This never uses the network; the `hub` module finds models by id.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self::of(Checkpoint::open(path.as_ref())?))
    }

    fn of(checkpoint: Checkpoint) -> Self {
        Self {
            checkpoint: checkpoint.into(),
            tokenizer: Arc::default(),
            template: Arc::default(),
            generation_config: Arc::default(),
        }
    }

    /// The GGUF file or its first part, or the safetensors folder.
    pub fn path(&self) -> &Path {
        self.checkpoint.path()
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        let tokenizer = get_or_build(&self.tokenizer, || Tokenizer::open(&self.checkpoint));
        tokenizer.map_err(|why| Families::check_is_model(&self.checkpoint).map_or_else(Error::from_family, |()| why))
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

    /// The name of the file or folder, for titles.
    pub(crate) fn name(&self) -> String {
        self.path().file_name().unwrap_or(self.path().as_os_str()).to_string_lossy().into_owned()
    }

    /// What the publisher asks of every reply, whatever its sampling.
    pub(crate) fn generation_config(&self) -> Result<&Arc<GenerationConfig>> {
        get_or_build(&self.generation_config, || GenerationConfig::read(&self.checkpoint).map(Arc::new))
    }

    pub(crate) fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// Refuses a drafter with another tokenizer. A draft model's ids must mean what this model's do. Either may have
    /// special tokens that the other lacks.
    pub(crate) fn check_drafter(&self, path: &Path) -> Result<()> {
        /// Different vocabularies part long before this.
        const COMPARED: u32 = 32_000;
        let drafter = Self::of(Checkpoint::open_drafter(path)?);
        // A drafter that is not a whole model need not have a tokenizer.
        if is_built_in(&drafter.checkpoint) && !drafter.checkpoint.metadata().contains("tokenizer.ggml.tokens") {
            return Ok(());
        }
        let ours = self.tokenizer()?;
        let theirs = drafter.tokenizer()?;
        let differs = |&id: &u32| {
            let our_bytes = ours.bytes(id);
            let their_bytes = theirs.bytes(id);
            our_bytes != their_bytes && !our_bytes.is_empty() && !their_bytes.is_empty()
        };
        (0..COMPARED).find(differs).map_or(Ok(()), |id| {
            let path = drafter.path().display();
            Err(Error::InvalidOption(format!("{path} cannot draft for this model: their tokenizers differ at id {id}")))
        })
    }
}

/// The value of a cell, which is built on first use. A failure is not kept.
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
