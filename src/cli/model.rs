//! The arguments that name a model and say how to run it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use clap::{ArgAction, Args};
use tensorweld::{
    Activations, ChatTemplate, Cluster, Device, ExpertStreaming, InstructionSet, KvDtype, LoadOptions, Model,
    ModelFile, Registry, SplitMode,
};

use super::output::Files;
use super::{progress, streams};

#[derive(Args)]
pub struct Source {
    /// A GGUF file, any part or the folder of a split one, a safetensors folder, a hub id like
    /// owner/repo[@revision][:quant] or its URL, or the short name of a cached model. It may also follow -m
    model: PathBuf,
}

impl From<PathBuf> for Source {
    fn from(model: PathBuf) -> Self {
        Self { model }
    }
}

impl Source {
    /// Opens the model's headers, downloading it first if it is a hub id that is not cached.
    pub fn open(&self) -> Result<ModelFile> {
        Ok(ModelFile::open(local(&self.model)?)?)
    }

    /// The path, if it is not a model's but that of a dump or a profile.
    pub fn stored(&self) -> Option<&Path> {
        self.model.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")).then_some(&self.model)
    }

    /// The model's default id in the server: a hub id as it was given, or the name of its file or folder.
    #[cfg(feature = "server")]
    pub fn name(&self) -> String {
        let canonical = self.model.canonicalize().ok();
        let path = canonical.map(|canonical| if self.model.is_file() { self.model.clone() } else { canonical });
        let name = path.as_deref().and_then(Path::file_name).unwrap_or(self.model.as_os_str());
        name.to_string_lossy().trim_end_matches(".gguf").to_owned()
    }

    /// Describes the model. Of a hub id that is not cached, only the headers are downloaded.
    pub fn info(&self, options: &LoadOptions) -> Result<tensorweld::Info> {
        #[cfg(feature = "hub")]
        return Ok(tensorweld::hub::info(&self.model, options)?);
        #[cfg(not(feature = "hub"))]
        Ok(self.open()?.info(options)?)
    }
}

/// The path of a model, which is downloaded first if it is a hub id that is not cached.
fn local(model: &Path) -> Result<PathBuf> {
    #[cfg(feature = "hub")]
    return Ok(tensorweld::hub::resolve(model, progress::downloads())?);
    #[cfg(not(feature = "hub"))]
    Ok(model.to_owned())
}

#[derive(Args)]
#[command(next_help_heading = "Model options")]
pub struct ModelArgs {
    /// Where to run: auto, cpu, cuda[:N], wgpu[:N] or reference; a comma list splits the model. See
    /// `tensorweld devices`
    #[arg(long, default_value = "auto", env = "TENSORWELD_DEVICE", value_delimiter = ',', action = ArgAction::Set)]
    #[allow(rustdoc::broken_intra_doc_links, reason = "this is help text")]
    device: Vec<Device>,
    /// How several devices, or the ranks of mpiexec, share the model: each has whole layers, or a part of every tensor
    #[arg(long, value_name = "layer|tensor", default_value_t)]
    split_mode: SplitMode,
    /// Each device's or rank's share, such as 30,30,18 [default: layers in proportion to memory, and tensors equally]
    #[arg(long, value_name = "SHARES", value_delimiter = ',', value_parser = share, action = ArgAction::Set)]
    split: Vec<f64>,
    /// Keep the routed MoE experts of this many layers, or of all, on the CPU
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = count_or_all)]
    cpu_experts: usize,
    /// Memory on each GPU for recently used ones of those experts, such as 8GB, or 0 [default: what is free]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    expert_cache: Option<u64>,
    /// Stream those experts to the GPU in prefill: auto (when that measures quicker), always or never
    #[arg(long, value_name = "WHEN", default_value_t)]
    stream_experts: ExpertStreaming,
    /// Memory that a device may use, such as 24GB or 20GiB; a comma list gives each its own [default: what is free]
    #[arg(long, value_name = "SIZE", value_delimiter = ',', value_parser = size, action = ArgAction::Set)]
    memory_limit: Vec<u64>,
    /// CPU threads [default: one for each physical core]
    #[arg(short = 't', long, value_name = "N")]
    threads: Option<usize>,
    /// Most tokens in a prompt and its reply together [default: the model's own limit, cut to what fits]
    #[arg(short = 'c', long, alias = "ctx-size", value_name = "N")]
    context: Option<usize>,
    /// Most tokens in one forward pass [default: 2048 on one GPU that has room, up to 4096 with --cpu-experts, otherwise 512]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
    /// Type of the KV cache: f16, f32, int8 or int4
    #[arg(long, value_name = "TYPE", default_value_t)]
    kv_dtype: KvDtype,
    /// auto rounds activations to int8 or 16 bits; fp8 also to FP8 in front of FP8 weights; f32 never rounds them
    #[arg(long, value_name = "TYPE", default_value_t)]
    activations: Activations,
    /// Use no CPU instructions beyond: portable, neon, avx2, avx-vnni, avx512 or avx512-vnni
    #[arg(long, value_name = "SET", env = "TENSORWELD_INSTRUCTION_SET")]
    instruction_set: Option<InstructionSet>,
    /// A Jinja file that replaces the model's chat template
    #[arg(long, value_name = "FILE")]
    pub chat_template: Option<PathBuf>,
    /// Turn off speculative decoding; the reply is the same
    #[arg(long)]
    no_drafts: bool,
    /// A drafter for speculative decoding: an MTP head, an assistant, EAGLE-3, DFlash, or a smaller model with the same
    /// tokenizer [default: the model's own MTP head, or a head or an assistant beside it]
    #[arg(long, value_name = "MODEL")]
    drafter: Option<PathBuf>,
    /// A LoRA adapter: a PEFT folder or a GGUF file. Several add up, but in the server each is a model name of its own
    #[arg(long, value_name = "PATH")]
    lora: Vec<PathBuf>,
    /// A vision projector [default: the model's own vision tower, or an mmproj file beside it]
    #[arg(long, value_name = "FILE")]
    mmproj: Option<PathBuf>,
    /// Load no projector
    #[arg(long, conflicts_with = "mmproj")]
    no_mmproj: bool,
    /// Run the projector on the CPU, which leaves a GPU's memory to the model
    #[arg(long)]
    mmproj_cpu: bool,
    /// Scale images down to this many tokens [default: the publisher's limit; at most 4096 on a GPU]
    #[arg(long, value_name = "N")]
    image_tokens: Option<usize>,
    /// Share of the time that decode has to itself while another request is being prefilled [default: 0.25]
    #[arg(long, value_name = "SHARE")]
    decode_share: Option<f64>,
    /// Keep cached prefixes in this folder when they are evicted and at exit, and reuse them after a restart
    #[arg(long, value_name = "DIR")]
    spill_dir: Option<PathBuf>,
    /// Most GiB in that folder [default: 16]
    #[arg(long, value_name = "GIB", requires = "spill_dir", value_parser = gibibytes)]
    spill_gib: Option<u64>,
    #[arg(skip)]
    pub registry: Registry,
    #[arg(skip)]
    pub cluster: Option<Cluster>,
}

fn share(text: &str) -> Result<f64> {
    text.trim().parse().context("expected a number")
}

fn count_or_all(text: &str) -> Result<usize> {
    if text.eq_ignore_ascii_case("all") { Ok(usize::MAX) } else { text.parse().context("expected a count, or all") }
}

/// Parses a size in bytes, such as `24GB`.
pub fn size(text: &str) -> Result<u64> {
    text.trim().parse().map(|ByteSize(bytes)| bytes).ok().context("expected a size such as 24GB, 20GiB or 500MB")
}

fn gibibytes(text: &str) -> Result<u64> {
    let count = text.trim().parse().ok().filter(|count: &f64| count.is_finite() && *count > 0.0);
    Ok((count.context("expected a number above zero")? * f64::from(1 << 30)) as u64)
}

impl ModelArgs {
    pub fn options(&self) -> Result<LoadOptions> {
        let mut options = LoadOptions::default();
        options.devices = self.device.clone();
        options.split_mode = self.split_mode;
        options.cluster = self.cluster.clone();
        options.split = self.split.clone();
        options.cpu_experts = self.cpu_experts;
        options.expert_cache = self.expert_cache;
        options.stream_experts = self.stream_experts;
        options.memory_limits = self.memory_limit.clone();
        options.threads = self.threads;
        options.context = self.context;
        options.batch = self.batch;
        options.kv_dtype = self.kv_dtype;
        options.activations = self.activations;
        options.instruction_set = self.instruction_set;
        options.no_drafts = self.no_drafts;
        options.drafter = self.drafter.as_deref().filter(|_| !self.no_drafts).map(local).transpose()?;
        options.lora = self.lora.clone();
        options.projector = self.mmproj.clone();
        options.no_images = self.no_mmproj;
        options.projector_on_cpu = self.mmproj_cpu;
        options.image_tokens = self.image_tokens;
        options.decode_share = self.decode_share;
        options.spill_dir = self.spill_dir.clone();
        options.spill_bytes = self.spill_gib;
        options.registry = self.registry.clone();
        Ok(options)
    }

    /// Opens the model's headers, with the replacement template if there is one.
    pub fn open(&self, source: &Source) -> Result<ModelFile> {
        let read_template =
            |path: &Path| ChatTemplate::new(&streams::read_text(path)?).with_context(|| path.display().to_string());
        let template = self.chat_template.as_deref().map(read_template).transpose()?;
        let mut file = source.open()?;
        if let Some(template) = template {
            file.set_chat_template(template);
        }
        Ok(file)
    }

    /// The files that a command reads for this model, or for the stored dump or profile at `path`.
    pub fn files(&self, path: &Path) -> Result<Files> {
        let others = [self.options()?.drafter, self.mmproj.clone(), self.chat_template.clone()];
        Ok(Files::default().reading([path]).reading(others.iter().flatten()).reading(&self.lora))
    }

    /// Loads the model, after `adjust` has set the options that the command itself decides. Unless `has_images` is set,
    /// it looks for no vision projector. It runs one request at a time unless `adjust` says otherwise.
    pub fn load(&self, file: ModelFile, has_images: bool, adjust: impl FnOnce(&mut LoadOptions)) -> Result<Model> {
        let mut options = self.options()?;
        options.no_images |= !has_images && self.mmproj.is_none();
        options.parallel = Some(1);
        adjust(&mut options);
        Ok(file.load_with_progress(&options, progress::loading())?)
    }
}
