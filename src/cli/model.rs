//! The arguments that name a model and say how to run it.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use tensorweld::{Activations, ChatTemplate, Device, InstructionSet, KvDtype, LoadOptions, Model, ModelFile};

use super::{progress, streams};

#[derive(Args)]
pub struct Source {
    /// A GGUF file, any part or the folder of a split one, a safetensors folder, or a hub id like owner/repo[:quant]
    model: PathBuf,
}

impl Source {
    /// Opens the model's headers, downloading it first if it is a hub id that is not cached.
    pub fn open(&self) -> Result<ModelFile> {
        let path = &self.model;
        #[cfg(feature = "hub")]
        let path = tensorweld::hub::resolve(path, progress::downloads())?;
        Ok(ModelFile::open(path)?)
    }

    /// Describes the model. Of a hub id that is not cached, only the headers are downloaded.
    pub fn info(&self, options: &LoadOptions) -> Result<tensorweld::Info> {
        #[cfg(feature = "hub")]
        return Ok(tensorweld::hub::info(&self.model, options)?);
        #[cfg(not(feature = "hub"))]
        Ok(self.open()?.info(options)?)
    }
}

#[derive(Args)]
#[command(next_help_heading = "Model options")]
pub struct ModelArgs {
    /// Where to run: auto, cpu, cuda[:N], wgpu[:N] or reference; `tensorweld devices` lists them
    #[arg(long, default_value_t, env = "TENSORWELD_DEVICE")]
    #[allow(rustdoc::broken_intra_doc_links, reason = "this is help text")]
    device: Device,
    /// CPU threads [default: one for each physical core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Most tokens in a prompt and its reply together [default: the model's own limit]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// Most tokens in one step [default: 512]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
    /// Type of the attention cache: f16 or f32
    #[arg(long, value_name = "TYPE", default_value_t)]
    kv_dtype: KvDtype,
    /// auto rounds activations to int8 in front of quantised weights; f32 never does
    #[arg(long, value_name = "TYPE", default_value_t)]
    activations: Activations,
    /// Use no CPU instructions beyond: portable, neon, avx2, avx-vnni or avx512
    #[arg(long, value_name = "SET", env = "TENSORWELD_INSTRUCTION_SET")]
    instruction_set: Option<InstructionSet>,
    /// A Jinja file that replaces the model's chat template
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// Decode one token at a time, which is all that this version does
    #[arg(long)]
    no_drafts: bool,
}

impl ModelArgs {
    pub fn options(&self) -> LoadOptions {
        let mut options = LoadOptions::default();
        options.device = self.device;
        options.threads = self.threads;
        options.context = self.context;
        options.batch = self.batch;
        options.kv_dtype = self.kv_dtype;
        options.activations = self.activations;
        options.instruction_set = self.instruction_set;
        options
    }

    /// Opens the model's headers, with the replacement template if there is one.
    pub fn open(&self, source: &Source) -> Result<ModelFile> {
        let template = self
            .chat_template
            .as_deref()
            .map(|path| ChatTemplate::new(&streams::read_text(path)?).with_context(|| path.display().to_string()));
        let template = template.transpose()?;
        let mut file = source.open()?;
        if let Some(template) = template {
            file.set_chat_template(template);
        }
        Ok(file)
    }

    pub fn load(&self, file: ModelFile) -> Result<Model> {
        Ok(file.load_with_progress(&self.options(), progress::loading())?)
    }
}
