//! A loaded model.

use std::collections::HashMap;
use std::io::ErrorKind::StorageFull;
use std::path::PathBuf;

use crate::device::Machine;
use crate::drafting::Drafting;
use crate::engine::Loaded;
use crate::generate::Stream;
use crate::prefix::{self, PrefixCache, Spill};
use crate::scheduler::Scheduler;
use crate::{Error, LoadOptions, LoadProgress, ModelFile, RequestId, Result};

const DEFAULT_SPILL_BYTES: u64 = 16 << 30;

/// A model in memory, ready to [`generate`](Self::generate), or to take many requests through [`submit`](Self::submit).
///
/// It caches the state of the texts that it has read, and a prompt that begins like one resumes from there. Dropping it
/// saves that cache if there is a [folder](LoadOptions::spill_dir) for it, and frees the weights.
pub struct Model {
    pub(crate) file: ModelFile,
    pub(crate) scheduler: Scheduler,
    /// The replies that are under way.
    pub(crate) streams: HashMap<RequestId, Stream>,
    pub(crate) submitted: u64,
    device: String,
    device_reason: Option<String>,
}

impl Model {
    pub(crate) fn load(
        file: ModelFile,
        options: &LoadOptions,
        machine: &Machine,
        progress: &(dyn Fn(LoadProgress) + Sync),
    ) -> Result<Self> {
        // Whatever can be found wrong should not wait for the weights.
        let (mut policy, folder) = (options.policy()?, spill_folder(options)?);
        if let Some(path) = options.drafter.as_ref().filter(|_| !options.no_drafts) {
            file.check_drafter(&ModelFile::open(path)?)?;
        }
        let loaded = Loaded::new(file.checkpoint(), options, machine, progress)?;
        let Loaded { engine, drafter, device, device_reason, numerics, has_experts } = loaded;
        policy.prefers_whole_batches = has_experts;

        let limit = options.spill_bytes.unwrap_or(DEFAULT_SPILL_BYTES);
        let spill = folder.map(|folder| Spill::open(folder, prefix::key(file.checkpoint(), &numerics), limit));
        let drafting = if options.no_drafts { Drafting::default() } else { Drafting::new(&engine, drafter) };
        let scheduler = Scheduler::new(engine, drafting, PrefixCache::new(spill), policy);
        Ok(Self { file, scheduler, streams: HashMap::new(), submitted: 0, device, device_reason })
    }

    /// The file that the model came from, with its tokenizer and template.
    pub fn file(&self) -> &ModelFile {
        &self.file
    }

    /// The most tokens that a prompt and its reply may have together.
    pub fn context(&self) -> usize {
        self.scheduler.engine.context
    }

    /// The number of logits in a row.
    pub fn vocabulary(&self) -> usize {
        self.scheduler.engine.vocabulary
    }

    /// Where the model runs, such as `cpu (avx2, 8 threads)` or `wgpu:0 (Apple M2, Metal)`. ` + ` joins several.
    pub fn device(&self) -> String {
        self.device.clone()
    }

    /// Why it runs there, if [`Device::Auto`](crate::Device::Auto) chose, or a warning about the device.
    pub fn device_reason(&self) -> Option<&str> {
        self.device_reason.as_deref()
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
