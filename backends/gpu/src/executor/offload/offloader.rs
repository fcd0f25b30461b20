//! Finishes an offloaded step whose rows have been prepared.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{cast_slice, cast_slice_mut};
use tensorweld_codegen::Result;
use tensorweld_codegen::offload::{ExpertCounters, HostExperts, Offload};
use tensorweld_driver::{Binding, ReadId};
use tensorweld_graph::{EntryId, NodeId};

use super::cache::StepCache;
use super::pass::Pass;
use super::stream::Stream;
use super::weights::HostWeights;
use crate::device_error;

/// The offloaded experts of a loaded model. A `step` is an index among the offloaded steps.
pub(crate) struct Offloader {
    pub(super) host: HostWeights,
    /// Each step's part of the expert cache.
    pub(super) caches: Vec<StepCache>,
    pub(super) stream: Option<Stream>,
    /// The fewest tokens for which a forward pass streams.
    pub(super) min_streamed_tokens: usize,
    counters: Arc<ExpertCounters>,
    /// The router's choice that has last been read in this forward pass, if any has. A layer's steps share it.
    chosen_node: Option<NodeId>,
    chosen: Vec<u32>,
    /// The host's copy of a step's packed inputs.
    inputs: Vec<Vec<u32>>,
}

impl Offloader {
    /// Takes the loaded experts. It cannot run a step until it has been [calibrated](super::calibrate).
    pub fn new(offload: &Offload, experts: Box<dyn HostExperts>) -> Self {
        Self {
            host: HostWeights::new(experts),
            caches: Vec::new(),
            stream: None,
            min_streamed_tokens: usize::MAX,
            counters: offload.counters.clone(),
            chosen_node: None,
            chosen: Vec::new(),
            inputs: Vec::new(),
        }
    }

    /// Begins a forward pass. If it is long, its first experts set out at once.
    pub fn begin(&mut self, pass: &mut Pass<'_>, entry: EntryId) -> Result<()> {
        self.chosen_node = None;
        let Some(stream) = &mut self.stream else { return Ok(()) };
        let streamed = (pass.rows[0] as usize >= self.min_streamed_tokens).then_some(entry);
        let bytes = stream.begin(pass, &mut self.host, &self.caches, streamed)?;
        self.counters.streamed_bytes.fetch_add(bytes as u64, Relaxed);
        Ok(())
    }

    /// Queues all that gives the step's results.
    pub fn run(&mut self, pass: &mut Pass<'_>, step: usize) -> Result<()> {
        let products = pass.rows(step) * pass.offloaded(step).top_k;
        if let Some(stream) = self.stream.as_mut().filter(|stream| stream.is_at(step)) {
            let bytes = stream.multiply(pass, &mut self.host, &mut self.caches, step)?;
            self.counters.streamed_bytes.fetch_add(bytes as u64, Relaxed);
        } else if products > 0 {
            let misses = self.run_beside_cpu(pass, step)?;
            self.counters.hits.fetch_add((products - misses) as u64, Relaxed);
            self.counters.misses.fetch_add(misses as u64, Relaxed);
        }
        Ok(())
    }

    /// Multiplies by the cached experts on the GPU, and meanwhile by the others on the CPU. Returns the CPU's products.
    fn run_beside_cpu(&mut self, pass: &mut Pass<'_>, step: usize) -> Result<usize> {
        let offloaded = pass.offloaded(step);
        // The reads are queued first, so that they do not wait for the GPU's share of the work.
        let reads = self.start_reads(pass, step)?;
        let cached = self.caches[step].ready(pass.driver)?;
        if !cached.is_empty() {
            pass.multiply(step, cached).map_err(device_error)?;
        }
        if self.caches[step].is_complete() {
            return Ok(0);
        }
        self.finish_reads(pass, step, reads)?;

        // The GPU's launch has the cache as it was, and so must the CPU. The admissions arrive while the CPU works.
        let cache = &mut self.caches[step];
        let was_cached = cache.policy.is_cached.clone();
        let admissions = cache.policy.record(&self.chosen, pass.rows(step));
        cache.start_admitting(pass.driver, &mut self.host, step, offloaded, &admissions)?;
        self.counters.admitted_bytes.fetch_add((admissions.len() * offloaded.expert_bytes()) as u64, Relaxed);
        let is_miss = |&expert: &u32| !was_cached[expert as usize];
        let misses = self.chosen.iter().filter(|expert| is_miss(expert)).count();
        if misses == 0 {
            return Ok(0);
        }

        let results = self.host.experts.multiply(step, &self.chosen, &was_cached, &self.inputs);
        for ((stack, results), &id) in offloaded.stacks.iter().zip(results).zip(&pass.fused(step).writes) {
            let Binding { buffer, bytes } = pass.value(step, id);
            let mut start = 0;
            for run in self.chosen.chunk_by(|a, b| is_miss(a) == is_miss(b)) {
                let floats = &results[start..][..run.len() * stack.outputs];
                if is_miss(&run[0]) {
                    pass.driver.write(buffer, bytes.start + 4 * start, cast_slice(floats)).map_err(device_error)?;
                }
                start += floats.len();
            }
        }
        Ok(misses)
    }

    /// Queues the reads of what the CPU needs: the router's choice unless it is known, and the inputs unless that
    /// choice is known to have no miss.
    fn start_reads(&mut self, pass: &mut Pass<'_>, step: usize) -> Result<Reads> {
        let cache = &self.caches[step];
        let knows_choice = self.chosen_node == Some(pass.chosen(step));
        let mut reads = Reads { chosen: None, inputs: Vec::new() };
        if cache.is_complete()
            || knows_choice && self.chosen.iter().all(|&expert| cache.policy.is_cached[expert as usize])
        {
            return Ok(reads);
        }
        if !knows_choice {
            reads.chosen = Some(pass.driver.start_read(&pass.value(step, pass.chosen(step))).map_err(device_error)?);
        }
        for binding in pass.packed_inputs(step) {
            reads.inputs.push(pass.driver.start_read(&binding).map_err(device_error)?);
        }
        Ok(reads)
    }

    fn finish_reads(&mut self, pass: &mut Pass<'_>, step: usize, reads: Reads) -> Result<()> {
        let offloaded = pass.offloaded(step);
        let rows = pass.rows(step);
        if let Some(read) = reads.chosen {
            self.chosen.resize(rows * offloaded.top_k, 0);
            pass.driver.finish_read(read, cast_slice_mut(&mut self.chosen)).map_err(device_error)?;
            // An index past the end means the last expert.
            self.chosen.iter_mut().for_each(|expert| *expert = (*expert).min(offloaded.experts as u32 - 1));
            self.chosen_node = Some(pass.chosen(step));
        }
        self.inputs.resize(self.inputs.len().max(offloaded.inputs.len()), Vec::new());
        for ((read, input), words) in reads.inputs.into_iter().zip(&offloaded.inputs).zip(&mut self.inputs) {
            words.resize(rows * input.row_words(), 0);
            pass.driver.finish_read(read, cast_slice_mut(words)).map_err(device_error)?;
        }
        Ok(())
    }
}

/// The reads that have been started for one step.
struct Reads {
    chosen: Option<ReadId>,
    inputs: Vec<ReadId>,
}
