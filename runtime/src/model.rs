//! A loaded model.

use std::io::ErrorKind::StorageFull;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;

use tensorweld_codegen::offload::ExpertCounters;
use tensorweld_models::{Pooler, Pooling};

use crate::adapters::AdapterChoices;
use crate::device::Machine;
use crate::generate::Worker;
use crate::kv_cache::{PrefixCache, Spill, fingerprint};
use crate::load::{Loaded, ProgressListener, follow};
use crate::runner::StepLayout;
use crate::scheduler::{Policy, Scheduler};
use crate::speculative::Speculator;
use crate::vision::{PromptImages, VisionConfig};
use crate::{Error, ExpertUsage, Image, LoadOptions, LoadProgress, ModelFile, Result, Status};

const DEFAULT_SPILL_BYTES: u64 = 16 << 30;
const DEFAULT_QUEUE: usize = 256;

/// A model in memory, ready to [`generate`](Self::generate) for any number of threads and tasks at once.
///
/// Requests share forward passes by continuous batching. The model keeps a prefix cache, so a prompt that begins like
/// an earlier one resumes from there.
///
/// Clones share the one model. Dropping the last of them and of its [`Generation`](crate::Generation)s saves that cache
/// if there is a [folder](LoadOptions::spill_dir) for it, ends its threads and frees its memory.
#[derive(Clone)]
pub struct Model {
    pub(crate) file: ModelFile,
    pub(crate) worker: Arc<Worker>,
    pub(crate) layout: Arc<StepLayout>,
    context: usize,
    vocabulary: usize,
    /// The most rows of logits that a forward pass can give.
    pub(crate) max_logit_rows: usize,
    pub(crate) family: &'static str,
    /// Present if the model gives embeddings or relevance scores, and no logits.
    pub(crate) pooler: Option<Arc<Pooler>>,
    /// The number of values in a row of the graph's output.
    pub(crate) output_width: usize,
    /// Whether every token of a sequence sees all the others.
    pub(crate) is_bidirectional: bool,
    pub(crate) adapters: Arc<AdapterChoices>,
    vision: Option<VisionConfig>,
    device: String,
    device_reason: Option<String>,
    expert_counters: Vec<Arc<ExpertCounters>>,
}

impl ModelFile {
    /// Chooses the device, compiles the plans and loads the weights.
    pub fn load(self, options: &LoadOptions) -> Result<Model> {
        self.load_with_progress(options, |_| ControlFlow::Continue(()))
    }

    /// Loads the model as [`load`](Self::load) does, and reports progress, possibly from several threads. If `progress`
    /// breaks, the load ends with [`Error::Cancelled`], and what it had taken is freed.
    pub fn load_with_progress(
        self,
        options: &LoadOptions,
        progress: impl Fn(LoadProgress) -> ControlFlow<()> + Sync,
    ) -> Result<Model> {
        Model::load(self, options, &Machine::this(), &progress)
    }

    /// Holds this rank's part of the model, and computes it for rank 0 until that [leaves](crate::Cluster::leave).
    ///
    /// The options must have the [cluster](LoadOptions::cluster). They give this rank's devices, memory, threads and
    /// files. Rank 0's options decide the rest.
    pub fn follow(&self, options: &LoadOptions) -> Result<()> {
        let cluster = options.cluster.as_ref().filter(|cluster| cluster.rank() != 0);
        let cluster =
            cluster.ok_or_else(|| Error::InvalidOption("only a cluster's ranks above 0 follow".to_owned()))?;
        follow(&cluster.communicator, self.checkpoint(), options)
    }
}

impl Model {
    pub(crate) fn load(
        file: ModelFile,
        options: &LoadOptions,
        machine: &Machine,
        progress: ProgressListener,
    ) -> Result<Self> {
        // Whatever can be found wrong should not wait for the weights.
        let mut policy = Policy::new(options)?;
        let folder = spill_folder(options)?;
        if let Some(path) = options.drafter.as_ref().filter(|_| !options.no_drafts) {
            file.check_drafter(path)?;
        }
        let loaded = Loaded::new(file.checkpoint(), options, machine, progress)?;
        let Loaded { runner, draft_model, device, device_reason, numerics, companions, layout, .. } = loaded;
        policy.parallel = loaded.parallel;
        policy.prefers_whole_batches = loaded.has_experts;

        let limit = options.spill_bytes.unwrap_or(DEFAULT_SPILL_BYTES);
        let files = [file.checkpoint()].into_iter().chain(&companions);
        let spill = folder.map(|folder| Spill::open(folder, fingerprint(files, &numerics), limit)).transpose();
        let spill =
            spill.map_err(|why| Error::Resources(format!("cannot start the thread for spilled prefixes: {why}")))?;
        let speculator = if options.no_drafts { Speculator::default() } else { Speculator::new(&runner, draft_model) };
        let pooling = loaded.pooler.as_ref().map(|pooler| pooler.pooling);
        let context = match (runner.is_bidirectional, pooling) {
            // An input lies in one forward pass, which a device may keep below the context.
            (true, Some(Pooling::Mean)) => runner.context.min(runner.max_logit_rows()),
            (true, _) => runner.context.min(runner.max_batch_tokens()),
            (false, _) => runner.context,
        };
        let output_width = runner.output_width;
        let is_bidirectional = runner.is_bidirectional;
        let vocabulary = runner.vocabulary;
        let max_logit_rows = runner.max_logit_rows();
        let vision = runner.vision_config();
        let scheduler = Scheduler::new(runner, speculator, PrefixCache::new(loaded.cache_limits, spill), policy);
        if let Some(wanted) = options.parallel.filter(|&wanted| wanted > scheduler.parallel()) {
            tracing::warn!("{}", scheduler.why_fewer_than(wanted));
        }
        let worker = Worker::start(scheduler, options.queue.unwrap_or(DEFAULT_QUEUE))?.into();
        Ok(Self {
            file,
            worker,
            layout: layout.into(),
            context,
            vocabulary,
            max_logit_rows,
            family: loaded.family,
            pooler: loaded.pooler.map(Arc::new),
            output_width,
            is_bidirectional,
            adapters: loaded.adapters.into(),
            vision,
            device,
            device_reason,
            expert_counters: loaded.expert_counters,
        })
    }

    /// Where offloaded experts have been multiplied so far, or `None` if no experts are offloaded.
    pub fn expert_usage(&self) -> Option<ExpertUsage> {
        ExpertUsage::of(&self.expert_counters)
    }

    /// The file that the model came from, with its tokenizer and template.
    pub fn file(&self) -> &ModelFile {
        &self.file
    }

    /// The most tokens that a prompt and its reply may have together, or an input to embed or to rerank.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The number of valid token ids, which is also the number of logits in a row.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// Whether the model generates and gives logits. If not, it is an embedding model or a reranker.
    pub fn generates(&self) -> bool {
        self.pooler.is_none()
    }

    /// Refuses `action` unless the model [generates](Self::generates).
    pub(crate) fn check_generates(&self, action: &str) -> Result<()> {
        if self.generates() { Ok(()) } else { Err(self.cannot(action)) }
    }

    /// The error for an `action` that is not for this kind of model.
    pub(crate) fn cannot(&self, action: &str) -> Error {
        let kind = match self.pooler.as_deref().map(Pooler::is_reranker) {
            None => "language model",
            Some(false) => "embedding model",
            Some(true) => "classifier",
        };
        Error::InvalidOption(format!("this is a {} {kind}, which cannot {action}", self.family))
    }

    /// The names of the [adapters](LoadOptions::adapters) that requests can choose.
    pub fn adapters(&self) -> &[String] {
        &self.adapters.names
    }

    /// Whether the model has a vision tower.
    pub fn sees_images(&self) -> bool {
        self.vision.is_some()
    }

    /// Gives each image its positions among a prompt's tokens. See [`PromptImages::expand`].
    pub(crate) fn expand_images(
        &self,
        images: &[Image],
        tokens: &mut Vec<u32>,
        boundaries: &mut [usize],
    ) -> Result<PromptImages> {
        if images.is_empty() {
            return Ok(PromptImages::default());
        }
        let config = self.vision.ok_or_else(Error::no_vision_tower)?;
        PromptImages::expand(config, self.file.tokenizer()?.image_token()?, images, tokens, boundaries, self.context)
    }

    /// Where the model runs, such as `cpu (avx2, 8 threads)` or `wgpu:0 (Apple M2, Metal)`. ` + ` joins several.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// Why the model runs on that device, if [`Device::Auto`](crate::Device::Auto) chose, or a warning about the
    /// device.
    pub fn device_reason(&self) -> Option<&str> {
        self.device_reason.as_deref()
    }

    /// Moves the prefix cache to its [folder](LoadOptions::spill_dir), if it has one, as dropping the model would.
    /// Replies that are under way are saved too, and then go on.
    pub fn save_cache(&self) {
        self.worker.lock().save_cache();
    }

    /// What the model is doing and has done. This never waits for a forward pass.
    pub fn status(&self) -> Status {
        self.worker.status()
    }
}

/// Prepares the folder for spilled prefixes, if one is named. A full disk is only a warning.
fn spill_folder(options: &LoadOptions) -> Result<Option<PathBuf>> {
    let Some(parent) = &options.spill_dir else { return Ok(None) };
    match Spill::prepare(parent) {
        Ok(folder) => Ok(Some(folder)),
        Err(why) if why.kind() == StorageFull => {
            tracing::warn!("no prefix will be saved in {}: {why}", parent.display());
            Ok(None)
        }
        Err(why) => Err(Error::InvalidOption(format!("cannot keep prefixes in {}: {why}", parent.display()))),
    }
}
