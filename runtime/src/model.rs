//! A loaded model.

use crate::engine::{Engine, Feed, Logits, Sequence};
use crate::{Error, ModelFile, Result};

/// A model in memory, ready to [`generate`](Self::generate). Dropping it frees the weights.
///
/// It keeps the state of the last text that it read, and a prompt that begins the same way resumes from there.
pub struct Model {
    pub(crate) file: ModelFile,
    pub(crate) engine: Engine,
    pub(crate) sequence: Sequence,
}

impl Model {
    pub(crate) fn new(file: ModelFile, mut engine: Engine) -> Self {
        let sequence = engine.open();
        Self { file, engine, sequence }
    }

    /// The file that the model came from, with its tokenizer and template.
    pub fn file(&self) -> &ModelFile {
        &self.file
    }

    /// The most tokens that a prompt and its reply may have together.
    pub fn context(&self) -> usize {
        self.engine.context()
    }

    /// The number of logits in a row.
    pub fn vocabulary(&self) -> usize {
        self.engine.vocabulary()
    }

    /// Where the model runs, such as `cpu (avx2, 8 threads)` or `wgpu:0 (Apple M2, Metal)`. ` + ` joins several.
    pub fn device(&self) -> String {
        self.engine.device()
    }

    /// Why it runs there, if [`Device::Auto`](crate::Device::Auto) chose, or a warning about the device.
    pub fn device_reason(&self) -> Option<&str> {
        self.engine.device_reason()
    }

    /// Refuses a text of `needed` tokens before any of it is computed.
    pub(crate) fn check_fits(&self, needed: usize) -> Result<()> {
        let context = self.context();
        if needed > context { Err(Error::ContextOverflow { needed, context }) } else { Ok(()) }
    }
}

/// One step of a single sequence.
pub(crate) fn feed<'e>(
    engine: &'e mut Engine,
    sequence: &mut Sequence,
    tokens: &[u32],
    logits: Logits,
) -> Result<&'e [f32]> {
    engine.step(&mut [Feed { sequence, tokens, logits }])
}
