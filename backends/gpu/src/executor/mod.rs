//! Loads a compiled model onto a device, and runs its plans.

mod buffers;
mod profile;
mod stages;

use buffers::Buffers;
pub use profile::Timing;
use tensorweld_codegen::sampling::SamplingParams;
use tensorweld_codegen::{
    Bucket, Ceilings, Constants, Error, Executor, Fused, NO_PROGRESS, Observation, ProgressFn, Result, StateItem,
    TransferBuffer, take_state,
};
use tensorweld_driver::{Binding, Dispatch, Driver, KernelId, MatrixUnit, RecordingId};
use tensorweld_formats::Checkpoint;
use tensorweld_graph::{Batch, NodeId, PAGE_TOKENS, Rows};

use crate::compiled::{MAX_REPLAYED_TOKENS, Rung};
use crate::kernels::sample::Sampler;
use crate::kernels::table;
use crate::lowering::state::{Room, StateLayout};
use crate::lowering::{Catalogue, Launch};
use crate::{Compiled, failed};

/// The pages that exist from the start.
const FIRST_PAGES: usize = 32;

/// A loaded model on a GPU. A step is one write and one recording: it allocates and compiles nothing.
pub struct Gpu {
    driver: Box<dyn Driver>,
    compiled: Compiled,
    /// In the catalogue's order.
    kernels: Vec<KernelId>,
    buffers: Buffers,
    room: Room,
    /// One for each stage of each rung.
    recordings: Vec<RecordingId>,
    /// With a recording for each rung of each output.
    sampling: Option<(Sampler, Vec<RecordingId>)>,
    /// The most pages that it takes ahead of need.
    most_pages: usize,
    /// The last step's rung, and its tokens and outputs.
    last: (usize, [u32; 2]),
    output: Vec<f32>,
    watch: Option<Observation>,
}

impl Gpu {
    pub(crate) fn load(
        mut compiled: Compiled,
        mut driver: Box<dyn Driver>,
        checkpoint: &Checkpoint,
        progress: ProgressFn<'_>,
        uploaded: ProgressFn<'_>,
    ) -> Result<Self> {
        let kernels = match compile(&mut *driver, &compiled, 0, progress) {
            Err(Error::Device(cause)) if compiled.settings.target.matrix == Some(MatrixUnit::Simdgroup) => {
                tracing::warn!("prompts will be slower, as the GPU's matrix instructions cannot be used: {cause}");
                (compiled.settings.target.matrix, compiled.catalogue) = (None, Catalogue::default());
                compiled.lower()?;
                compile(&mut *driver, &compiled, 0, progress)
            }
            outcome => outcome,
        }?;
        let constants = Constants::evaluate(&compiled.fused.graph, checkpoint)?;
        let weights = compiled.store.upload(&mut *driver, checkpoint, &constants, uploaded)?;
        let buffers = Buffers::new(&mut *driver, &compiled, weights).map_err(failed)?;

        let first = Room::of_context(compiled.settings);
        let (room, recordings, sampling, last, output) = Default::default();
        let mut gpu = Self {
            driver,
            compiled,
            kernels,
            buffers,
            room,
            recordings,
            sampling,
            most_pages: usize::MAX,
            last,
            output,
            watch: None,
        };
        gpu.grow(Room { pages: first.pages.min(FIRST_PAGES), ..first })?;
        gpu.prepare_sampling().map_err(failed)?;
        gpu.driver.finish().map_err(failed)?;
        Ok(gpu)
    }

    /// Keeps the cache from growing past this many pages before they are asked for.
    pub fn within(self, most_pages: usize) -> Self {
        Self { most_pages, ..self }
    }

    /// The steps that it runs.
    pub fn fused(&self) -> &Fused {
        &self.compiled.fused
    }

    /// The arena never moves, so these recordings last.
    fn prepare_sampling(&mut self) -> tensorweld_driver::Result<()> {
        let Some((logits, kernels)) = &self.compiled.sampling else { return Ok(()) };
        let (driver, vocabulary) = (&mut *self.driver, self.compiled.fused.graph[logits[0]].ty.width());
        let sampler = Sampler::new(driver, vocabulary, kernels.map(|kernel| self.kernels[kernel]))?;
        let mut recordings = Vec::new();
        for &id in logits {
            for Rung { plan, .. } in &self.compiled.rungs {
                recordings.push(sampler.record(driver, self.buffers.value(&self.compiled, plan, id))?);
            }
        }
        self.sampling = Some((sampler, recordings));
        Ok(())
    }

    /// If memory runs out, the sequences that there was room for can go on.
    fn grow(&mut self, room: Room) -> Result<()> {
        if !self.compiled.state.holds(room) {
            self.add_banks(room)?;
        }
        self.recordings.drain(..).for_each(|recording| self.driver.forget(recording));
        let grown = self.buffers.grow(&mut *self.driver, &self.compiled, room);
        if grown.is_ok() {
            self.room = room;
        } else {
            self.buffers.grow(&mut *self.driver, &self.compiled, self.room).map_err(failed)?;
        }
        for rung in &self.compiled.rungs {
            for stage in &self.compiled.fused.stages {
                let dispatches = stage.clone().flat_map(|step| self.dispatches(rung, step)).collect();
                self.recordings.push(self.driver.record(dispatches, replay(rung.plan.bucket)).map_err(failed)?);
            }
        }
        grown.map_err(failed)
    }

    /// Only several long sequences together can outgrow the banks that the kernels were made for.
    fn add_banks(&mut self, room: Room) -> Result<()> {
        let Self { driver, compiled, kernels, .. } = self;
        let context = Room::of_context(compiled.settings);
        let room = Room { pages: room.pages.max(context.pages), ..room };
        let mut state = StateLayout::new(&compiled.fused, compiled.settings, room)?;
        let catalogued = compiled.catalogue.len();
        std::mem::swap(&mut compiled.state, &mut state);
        match compiled.lower().and_then(|()| compile(&mut **driver, compiled, kernels.len(), NO_PROGRESS)) {
            Ok(added) => {
                kernels.extend(added);
                Ok(())
            }
            Err(cause) => {
                compiled.state = state;
                compiled.catalogue.truncate(catalogued);
                compiled.lower().and(Err(cause))
            }
        }
    }

    /// The launches of one fused step, which are taken to share its work equally.
    fn dispatches(&self, rung: &Rung, step: usize) -> Vec<Dispatch> {
        let launches = &rung.launches.steps[step];
        let work = self.compiled.row_work(step, launches.len());
        let dispatch = |launch: &Launch| {
            let bindings = self.buffers.bind(&self.compiled, &rung.plan, &launch.operands);
            Dispatch { kernel: self.kernels[launch.kernel], bindings, grid: launch.grid, work }
        };
        launches.iter().map(dispatch).collect()
    }

    /// The rows of floats or indices that a value has in the last step.
    fn filled(&self, id: NodeId) -> Binding {
        let (ty, (rung, rows)) = (self.compiled.fused.graph[id].ty, self.last);
        let mut binding = self.buffers.value(&self.compiled, &self.compiled.rungs[rung].plan, id);
        binding.bytes.end = binding.bytes.start + 4 * rows[usize::from(ty.rows == Rows::Outputs)] as usize * ty.width();
        binding
    }

    /// Sends a batch to the device, after checking all that kernels take on trust.
    fn begin(&mut self, batch: &Batch) -> Result<()> {
        let rows = [Rows::Tokens, Rows::Outputs].map(|axis| batch.rows(axis) as u32);
        let refuse = |what: &str| tensorweld_graph::Error(format!("a step of {} tokens {what}", rows[0]));
        let recorded = self.recordings.len() / self.compiled.fused.stages.len();
        let admitting = self.compiled.rungs.iter().take(recorded).position(|it| it.plan.bucket.admits(batch));
        let rung = admitting.ok_or_else(|| refuse("fits no plan"))?;
        let has_state = batch.segments().iter().all(|segment| {
            segment.slot < self.room.slots && batch.pages(segment).iter().all(|&page| (page as usize) < self.room.pages)
        });
        if !has_state || table::longest(batch) > self.room.pages.min(Room::of_context(self.compiled.settings).pages) {
            return Err(refuse("lies outside the state that was reserved").into());
        }
        self.last = (rung, rows);
        self.driver.set_context(table::longest(batch) * PAGE_TOKENS);
        let is_watched = self.watch.as_ref().is_some_and(|watch| !watch.wanted.is_empty());
        self.buffers
            .write_step(&mut *self.driver, self.compiled.rungs[rung].plan.bucket, batch, is_watched)
            .map_err(failed)
    }
}

/// Small steps are replayed as graphs.
fn replay(Bucket { tokens, outputs }: Bucket) -> Option<[u32; 2]> {
    (tokens <= MAX_REPLAYED_TOKENS).then_some([tokens as u32, outputs as u32])
}

/// Compiles the catalogue's kernels from `first` on.
fn compile(
    driver: &mut dyn Driver,
    compiled: &Compiled,
    first: usize,
    progress: ProgressFn<'_>,
) -> Result<Vec<KernelId>> {
    let total = (compiled.catalogue.len() - first) as u64;
    let report = |done: usize| progress(done as u64, total);
    report(0).continue_value().ok_or(Error::Cancelled)?;
    let sources = compiled.catalogue.sources((first..compiled.catalogue.len()).collect(), compiled.settings.target)?;
    // A driver cannot be stopped while it compiles.
    let kernels = driver.compile(&sources.iter().collect::<Vec<_>>(), &|done| _ = report(done)).map_err(failed)?;
    report(sources.len()).continue_value().map(|()| kernels).ok_or(Error::Cancelled)
}

impl Executor for Gpu {
    fn reserve(&mut self, slots: usize, pages: usize) -> Result<()> {
        let needed = Room { slots: slots.max(self.room.slots), pages: pages.max(self.room.pages) };
        if needed == self.room {
            return Ok(());
        }
        // Growing copies the cache, so it takes half as much again, up to what these sequences can ever fill.
        let most = self.most_pages.min(needed.slots * Room::of_context(self.compiled.settings).pages);
        let ample = Room { pages: (self.room.pages * 3 / 2).min(most).max(needed.pages), ..needed };
        if pages > self.room.pages && ample != needed && self.compiled.state.holds(ample) && self.grow(ample).is_ok() {
            return Ok(());
        }
        self.grow(needed)
    }

    fn run(&mut self, batch: &Batch) -> Result<()> {
        self.begin(batch)?;
        for stage in 0..self.compiled.fused.stages.len() {
            if self.compiled.fused.entry(stage) == batch.entry {
                self.launch(stage).map_err(failed)?;
            }
        }
        Ok(())
    }

    fn run_stage(&mut self, batch: &Batch, stage: usize, transfers: &mut TransferBuffer<'_>) -> Result<()> {
        self.run_with_transfers(batch, stage, transfers)
    }

    fn finish(&mut self) -> Result<()> {
        self.driver.finish().map_err(failed)
    }

    fn output(&mut self, name: &str) -> Result<&[f32]> {
        let binding = self.filled(self.compiled.fused.graph.output(name)?);
        let floats = binding.bytes.len() / 4;
        self.output.resize(floats, 0.0);
        match floats {
            0 => self.driver.finish(),
            _ => self.driver.read(&binding, bytemuck::cast_slice_mut(&mut self.output)),
        }
        .map_err(failed)?;
        Ok(&self.output)
    }

    fn sample(&mut self, output: &str, draws: &[SamplingParams], tokens: &mut [Option<u32>]) -> Result<()> {
        let (rung, [_, outputs]) = self.last;
        let id = self.compiled.fused.graph.output(output)?;
        let sampled = self.compiled.sampling.as_ref().and_then(|(logits, _)| logits.iter().position(|&own| own == id));
        let sampling = self.sampling.as_mut().zip(sampled).filter(|_| draws.len() == outputs as usize);
        let ((sampler, recordings), output) = sampling
            .ok_or_else(|| tensorweld_graph::Error(format!("the step has no logits for {} draws", draws.len())))?;
        sampler
            .sample(&mut *self.driver, recordings[output * self.compiled.rungs.len() + rung], draws, tokens)
            .map_err(failed)
    }

    fn observe(&mut self, watch: &Observation) -> Result<()> {
        self.watch = Some(watch.clone());
        Ok(())
    }

    fn take_observations(&mut self, batch: &Batch) -> Result<Vec<Observation>> {
        let mut watch = self.watch.take().unwrap_or_default();
        for Timing { steps, seconds, .. } in
            watch.is_timed.then(|| self.profile(batch)).transpose()?.unwrap_or_default()
        {
            watch.seconds.extend(steps.iter().map(|&step| (step, seconds / steps.len() as f64)));
        }
        watch.multipliers.extend(self.compiled.multipliers());
        Ok(vec![watch])
    }

    fn ceilings(&mut self) -> Result<Vec<Ceilings>> {
        Ok(vec![crate::ceilings(&mut *self.driver)?])
    }

    fn copy_state(&mut self, from: StateItem, to: usize) -> Result<()> {
        self.buffers.copy(&mut *self.driver, &self.compiled, from, to).map_err(failed)
    }

    fn read_state(&mut self, item: StateItem, out: &mut Vec<u8>) -> Result<()> {
        for part in self.buffers.parts(&self.compiled, item) {
            let start = out.len();
            out.resize(start + part.bytes.len(), 0);
            self.driver.read(&part, &mut out[start..]).map_err(failed)?;
        }
        Ok(())
    }

    fn write_state(&mut self, item: StateItem, bytes: &mut &[u8]) -> Result<()> {
        for part in self.buffers.parts(&self.compiled, item) {
            self.driver.write(part.buffer, part.bytes.start, take_state(bytes, part.bytes.len())?).map_err(failed)?;
        }
        Ok(())
    }

    fn limit(&self) -> Option<Bucket> {
        self.compiled.rungs.last().map(|rung| rung.plan.bucket)
    }
}
