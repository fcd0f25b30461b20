//! A model that is loaded on a GPU: its kernels, its buffers, and a recording of each bucket's launches.

use tensorweld_codegen::offload::Offload;
use tensorweld_codegen::{Bucket, Constants, Error, LoadSettings, Observation, ProgressFn, Result};
use tensorweld_driver::{Binding, Dispatch, Driver, KernelId, MatrixUnit, RecordingId};
use tensorweld_formats::Checkpoint;
use tensorweld_graph::{Batch, NodeId, PAGE_TOKENS, Rows};

use super::buffers::Buffers;
use super::offload::{Offloader, Pass, calibrate};
use super::ranks::RankLinks;
use crate::compiled::{BucketPlan, Compiled, MAX_GRAPH_TOKENS};
use crate::device_error;
use crate::kernels::batch_table;
use crate::kernels::sample::{Sampler, SamplerRecordings};
use crate::lowering::state::Capacity;
use crate::lowering::{KernelRegistry, Launch};

/// The pages of KV cache that are allocated at load.
const INITIAL_PAGES: usize = 32;

/// A model that is loaded on a GPU.
///
/// A forward pass is one write of its inputs and one run of a recording, which CUDA replays as a CUDA graph if the
/// batch is small. It allocates and compiles nothing. Each offloaded step ends a recording, and is finished by the
/// [`Offloader`].
pub struct Gpu {
    pub(super) driver: Box<dyn Driver>,
    pub(super) compiled: Compiled,
    /// The compiled kernels, in the registry's order.
    kernels: Vec<KernelId>,
    pub(super) buffers: Buffers,
    /// The slots and pages that are allocated.
    pub(super) capacity: Capacity,
    /// The launches of each pipeline stage, as `[bucket, stage]`.
    pub(super) recordings: Vec<Vec<Span>>,
    pub(super) ranks: RankLinks,
    offloader: Option<Offloader>,
    pub(super) sampler: Option<Sampler>,
    /// The sampler's launches, as `[entry point, bucket]`.
    pub(super) sampler_recordings: Vec<SamplerRecordings>,
    /// The launch that gives a forward pass the tokens of the last sampling.
    pub(super) feed_recording: Option<RecordingId>,
    /// The most state that is allocated before it is asked for.
    pub(super) max_capacity: Capacity,
    /// The index of the bucket that the last forward pass used.
    pub(super) last_bucket: usize,
    /// The rows of the last forward pass, as the driver takes them: its tokens, and its outputs.
    pub(super) last_rows: [u32; 2],
    /// The host's copy of the output that was last read.
    pub(super) output: Vec<f32>,
    /// What is to be captured or timed in the next forward pass.
    pub(super) observation: Option<Observation>,
}

/// Launches that the device runs without the host, and the step after them that the host runs.
#[derive(Debug, Clone, Copy)]
pub(super) struct Span {
    /// `None` if there is nothing to launch.
    pub recording: Option<RecordingId>,
    /// `None` in the last span of a stage.
    pub host_step: Option<usize>,
}

impl Compiled {
    /// Compiles the kernels for the device, and then uploads the weights.
    pub fn load(self, driver: Box<dyn Driver>, checkpoint: &Checkpoint, settings: LoadSettings<'_>) -> Result<Gpu> {
        Gpu::load(self, driver, checkpoint, settings)
    }
}

impl Gpu {
    fn load(
        mut compiled: Compiled,
        mut driver: Box<dyn Driver>,
        checkpoint: &Checkpoint,
        settings: LoadSettings<'_>,
    ) -> Result<Self> {
        let LoadSettings { max_slots, max_pages, on_kernels, on_weights, rank } = settings;
        let max_capacity = Capacity { slots: max_slots, pages: max_pages };
        compiled.plan_wide_layout(max_capacity)?;
        let kernels = match compile(&mut *driver, &compiled, on_kernels) {
            Err(Error::Device(cause)) if compiled.settings.target.matrix == Some(MatrixUnit::Simdgroup) => {
                tracing::warn!("prompts will be slower, as the GPU's matrix instructions cannot be used: {cause}");
                compiled.settings.target.matrix = None;
                compiled.registry = KernelRegistry::default();
                compiled.lower()?;
                compiled.plan_wide_layout(max_capacity)?;
                compile(&mut *driver, &compiled, on_kernels)
            }
            outcome => outcome,
        }?;
        let ranks = RankLinks::connect(&mut *driver, &compiled, rank)?;
        let constants = Constants::evaluate(&compiled.fused.graph, checkpoint)?;
        let weights = compiled.store.upload(&mut *driver, checkpoint, &constants, on_weights)?;
        let load_experts =
            |offload: &Offload| offload.host.load(on_weights).map(|experts| Offloader::new(offload, experts));
        let offloader = compiled.offload.as_ref().map(load_experts).transpose()?;
        let buffers = Buffers::new(&mut *driver, &compiled, weights).map_err(device_error)?;

        let full_context = Capacity::for_full_context(compiled.settings);
        let mut gpu = Self {
            driver,
            compiled,
            kernels,
            buffers,
            capacity: Capacity::default(),
            recordings: Vec::new(),
            ranks,
            offloader,
            sampler: None,
            sampler_recordings: Vec::new(),
            feed_recording: None,
            max_capacity,
            last_bucket: 0,
            last_rows: [0; 2],
            output: Vec::new(),
            observation: None,
        };
        gpu.prepare_sampling().map_err(device_error)?;
        gpu.grow(Capacity { pages: full_context.pages.min(INITIAL_PAGES), ..full_context })?;
        if let Some(offloader) = &mut gpu.offloader {
            calibrate(offloader, &mut *gpu.driver, &gpu.compiled, &mut gpu.buffers, &gpu.kernels)?;
        }
        gpu.driver.finish().map_err(device_error)?;
        Ok(gpu)
    }

    /// Allocates the sampler and records its launches. The arena never moves, so these recordings are never made again.
    fn prepare_sampling(&mut self) -> tensorweld_driver::Result<()> {
        let Some(sampling) = &self.compiled.sampling else { return Ok(()) };
        let driver = &mut *self.driver;
        let sampler = Sampler::new(driver, sampling.shape, sampling.kernels.map(|kernel| self.kernels[kernel]))?;
        for &id in &sampling.logits {
            for BucketPlan { plan, .. } in &self.compiled.buckets {
                let logits = self.buffers.value(&self.compiled, plan, id);
                self.sampler_recordings.push(sampler.record(driver, logits)?);
            }
        }
        self.sampler = Some(sampler);
        Ok(())
    }

    /// The launches of one fused step, with their kernels and buffers resolved.
    pub(super) fn dispatches(&self, bucket: &BucketPlan, step: usize) -> Vec<Dispatch> {
        let launches = &bucket.launches.steps[step];
        let work = self.compiled.row_work(step, launches.len());
        let dispatch = |launch: &Launch| {
            let bindings = self.buffers.bind(&self.compiled, &bucket.plan, &launch.operands);
            Dispatch { kernel: self.kernels[launch.kernel], bindings, grid: launch.grid, work }
        };
        launches.iter().map(dispatch).collect()
    }

    /// The bytes that a value of floats or indices fills in the last forward pass.
    pub(super) fn filled_binding(&self, id: NodeId) -> Binding {
        let ty = self.compiled.fused.graph[id].ty;
        let rows = self.last_rows[usize::from(ty.rows == Rows::Outputs)] as usize;
        let mut binding = self.buffers.value(&self.compiled, &self.compiled.buckets[self.last_bucket].plan, id);
        binding.bytes.end = binding.bytes.start + 4 * rows * ty.width();
        binding
    }

    /// Calls the offloader, if there is one, in the forward pass that has begun.
    pub(super) fn with_offloader(
        &mut self,
        call: impl FnOnce(&mut Offloader, &mut Pass<'_>) -> Result<()>,
    ) -> Result<()> {
        let Self { offloader: Some(offloader), driver, compiled, buffers, kernels, .. } = self else { return Ok(()) };
        let bucket = &compiled.buckets[self.last_bucket];
        call(offloader, &mut Pass { driver: &mut **driver, compiled, buffers, kernels, bucket, rows: self.last_rows })
    }

    /// Begins a forward pass.
    pub(super) fn begin_batch(&mut self, batch: &Batch) -> Result<()> {
        self.send_batch(batch)?;
        self.with_offloader(|offloader, pass| offloader.begin(pass, batch.entry))
    }

    /// Chooses a batch's bucket and sends its inputs to the device, after checking all that kernels take on trust.
    pub(super) fn send_batch(&mut self, batch: &Batch) -> Result<()> {
        let rows = [Rows::Tokens, Rows::Outputs].map(|axis| batch.rows(axis) as u32);
        let refuse = |what: &str| tensorweld_graph::Error(format!("a batch of {} tokens {what}", rows[0]));
        let recorded = self.recordings.len() / self.compiled.fused.stages.len();
        let admitting = self.compiled.buckets.iter().take(recorded).position(|bucket| bucket.plan.bucket.admits(batch));
        let bucket = admitting.ok_or_else(|| refuse("fits no plan"))?;
        let has_state = batch.segments().iter().all(|segment| {
            segment.slot < self.capacity.slots
                && batch.pages(segment).iter().all(|&page| (page as usize) < self.capacity.pages)
        });
        let max_pages = self.capacity.pages.min(Capacity::for_full_context(self.compiled.settings).pages);
        if !has_state || batch_table::max_pages(batch) > max_pages {
            return Err(refuse("lies outside the state that was reserved").into());
        }
        self.last_bucket = bucket;
        self.last_rows = rows;
        self.driver.set_context(batch_table::max_pages(batch) * PAGE_TOKENS);
        let is_observed = self.observation.as_ref().is_some_and(|observation| !observation.wanted.is_empty());
        self.buffers
            .write_batch(&mut *self.driver, self.compiled.buckets[bucket].plan.bucket, batch, is_observed)
            .map_err(device_error)?;
        if batch.has_sampled_tokens() {
            let feed = self.feed_recording.ok_or_else(|| refuse("takes sampled tokens from a model without logits"))?;
            self.driver.run(feed, rows).map_err(device_error)?;
        }
        Ok(())
    }
}

/// The row counts of a bucket's CUDA graph, if the bucket is small enough to have one.
pub(super) fn graph_rows(Bucket { tokens, outputs }: Bucket) -> Option<[u32; 2]> {
    (tokens <= MAX_GRAPH_TOKENS).then_some([tokens as u32, outputs as u32])
}

/// Compiles the registry's kernels.
fn compile(driver: &mut dyn Driver, compiled: &Compiled, progress: ProgressFn<'_>) -> Result<Vec<KernelId>> {
    let total = compiled.registry.len() as u64;
    let report = |done: usize| progress(done as u64, total);
    report(0).continue_value().ok_or(Error::Cancelled)?;
    let sources = compiled.registry.sources((0..compiled.registry.len()).collect(), compiled.settings.target)?;
    // A driver cannot be stopped while it compiles.
    let kernels =
        driver.compile(&sources.iter().collect::<Vec<_>>(), &|done| _ = report(done)).map_err(device_error)?;
    report(sources.len()).continue_value().map(|()| kernels).ok_or(Error::Cancelled)
}
