//! A loaded model.

use std::io::ErrorKind::StorageFull;
use std::path::PathBuf;
use std::sync::Arc;

use crate::device::Machine;
use crate::drafting::Drafting;
use crate::engine::{Layout, Loaded, Progress};
use crate::generate::Worker;
use crate::pictures::{Pictures, Sight};
use crate::prefix::{self, PrefixCache, Spill};
use crate::scheduler::Scheduler;
use crate::{Error, Image, LoadOptions, ModelFile, Result, Status};

const DEFAULT_SPILL_BYTES: u64 = 16 << 30;

/// A model in memory, ready to [`generate`](Self::generate) for any number of threads and tasks at once.
///
/// It caches the state of the texts that it has read, and a prompt that begins like one resumes from there.
///
/// Clones share the one model. Dropping the last of them and of its [`Generation`](crate::Generation)s saves that cache
/// if there is a [folder](LoadOptions::spill_dir) for it, ends its threads and frees its memory.
#[derive(Clone)]
pub struct Model {
    pub(crate) file: ModelFile,
    pub(crate) worker: Arc<Worker>,
    pub(crate) layout: Arc<Layout>,
    context: usize,
    vocabulary: usize,
    sight: Option<Sight>,
    device: String,
    device_reason: Option<String>,
}

impl Model {
    pub(crate) fn load(file: ModelFile, options: &LoadOptions, machine: &Machine, progress: Progress) -> Result<Self> {
        // Whatever can be found wrong should not wait for the weights.
        let (mut policy, folder) = (options.policy()?, spill_folder(options)?);
        if let Some(path) = options.drafter.as_ref().filter(|_| !options.no_drafts) {
            file.check_drafter(&ModelFile::open(path)?)?;
        }
        let loaded = Loaded::new(file.checkpoint(), options, machine, progress)?;
        let Loaded { engine, drafter, device, device_reason, numerics, companions, has_experts, layout } = loaded;
        policy.prefers_whole_batches = has_experts;

        let limit = options.spill_bytes.unwrap_or(DEFAULT_SPILL_BYTES);
        let files = [file.checkpoint()].into_iter().chain(&companions);
        let spill = folder.map(|folder| Spill::open(folder, prefix::key(files, &numerics), limit));
        let drafting = if options.no_drafts { Drafting::default() } else { Drafting::new(&engine, drafter) };
        let (context, vocabulary, sight) = (engine.context, engine.vocabulary, engine.sight());
        let scheduler = Scheduler::new(engine, drafting, PrefixCache::new(spill), policy);
        if let Some(wanted) = options.parallel.filter(|&wanted| wanted > scheduler.parallel()) {
            tracing::warn!("{}", scheduler.why_fewer_than(wanted));
        }
        let worker = Worker::start(scheduler, options.queue_length())?.into();
        Ok(Self { file, worker, layout: layout.into(), context, vocabulary, sight, device, device_reason })
    }

    /// The file that the model came from, with its tokenizer and template.
    pub fn file(&self) -> &ModelFile {
        &self.file
    }

    /// The most tokens that a prompt and its reply may have together.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The number of logits in a row.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// Whether it has a vision tower.
    pub fn sees_images(&self) -> bool {
        self.sight.is_some()
    }

    /// See [`Pictures::place`].
    pub(crate) fn place(&self, images: &[Image], tokens: &mut Vec<u32>, marks: &mut [usize]) -> Result<Pictures> {
        if images.is_empty() {
            return Ok(Pictures::default());
        }
        let sight = self.sight.ok_or_else(Error::blind)?;
        Pictures::place((sight, self.file.tokenizer()?.image_token()?), images, tokens, marks, self.context)
    }

    /// Where the model runs, such as `cpu (avx2, 8 threads)` or `wgpu:0 (Apple M2, Metal)`. ` + ` joins several.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// Why it runs there, if [`Device::Auto`](crate::Device::Auto) chose, or a warning about the device.
    pub fn device_reason(&self) -> Option<&str> {
        self.device_reason.as_deref()
    }

    /// Moves the prefix cache to its [folder](LoadOptions::spill_dir), if it has one, as dropping the model would. Replies
    /// that are under way are saved too, and then go on.
    pub fn save_cache(&self) {
        self.worker.lock().save_cache();
    }

    /// What it is doing and has done. This never waits for a step.
    pub fn status(&self) -> Status {
        self.worker.status()
    }
}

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
