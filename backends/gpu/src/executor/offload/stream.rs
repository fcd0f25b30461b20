//! Streams all experts through the device in a long forward pass.
//!
//! Each stack is cut into *chunks* of whole experts, which pass through a ring of buffers in the order of their use. A
//! buffer's next upload is queued right behind the launch that reads it, so the copies run as far ahead of the
//! arithmetic as the ring is long, and through attention too. Experts that the cache has are copied from there.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;

use tensorweld_codegen::Result;
use tensorweld_codegen::offload::OffloadedStep;
use tensorweld_driver::{Binding, Driver, UploadId};
use tensorweld_graph::EntryId;

use super::cache::StepCache;
use super::pass::{Pass, PlacedExperts};
use super::weights::{ExpertCopy, HostWeights, allocate, await_upload, slot_table};
use crate::device_error;

/// The largest chunk of several experts. One of this size still fills any device.
const MAX_CHUNK_BYTES: usize = 256 << 20;

/// Consecutive experts of one stack.
struct Chunk {
    /// The index among the offloaded steps.
    step: usize,
    stack: usize,
    experts: Range<usize>,
    slots: Binding,
}

struct RingBuffer {
    weights: Binding,
    upload: Option<UploadId>,
}

pub(super) struct Stream {
    ring: Vec<RingBuffer>,
    /// The chunks of each entry point, in the order of their use. Chunk `n` takes buffer `n` modulo the ring's length.
    chunks: HashMap<EntryId, Vec<Chunk>>,
    /// The entry point of the forward pass that is streaming, if one is.
    entry: Option<EntryId>,
    /// The number of its chunks that have been multiplied.
    multiplied: usize,
}

/// A step that is worth streaming.
pub(super) struct StreamedStep<'a> {
    /// The index among the offloaded steps.
    pub index: usize,
    pub step: &'a OffloadedStep,
    pub entry: EntryId,
}

impl Stream {
    /// Allocates a ring of at most `bytes`. It gives `None` if that has no room for two experts.
    pub fn new(driver: &mut dyn Driver, steps: &[StreamedStep<'_>], bytes: usize) -> Result<Option<Self>> {
        let stacks = || {
            steps
                .iter()
                .flat_map(|streamed| streamed.step.stacks.iter().enumerate().map(move |stack| (streamed, stack)))
        };
        let largest_expert = stacks().map(|(_, (_, stack))| stack.expert_bytes).fold(0, usize::max);
        let max_chunk_bytes = MAX_CHUNK_BYTES.max(largest_expert).min(bytes / 2).min(driver.target().buffer_bytes);
        if !(1..=max_chunk_bytes).contains(&largest_expert) {
            return Ok(None);
        }
        let mut chunks = HashMap::<EntryId, Vec<Chunk>>::new();
        let mut tables = HashMap::new();
        let mut buffer_bytes = 0;
        for (streamed, (stack, matrices)) in stacks() {
            let all = streamed.step.experts;
            let length = all.div_ceil(all.div_ceil(max_chunk_bytes / matrices.expert_bytes));
            buffer_bytes = buffer_bytes.max(length * matrices.expert_bytes);
            for experts in (0..all).step_by(length).map(|first| first..all.min(first + length)) {
                let slots = match tables.entry((experts.clone(), all)) {
                    Entry::Occupied(known) => Binding::clone(known.get()),
                    Entry::Vacant(new) => new.insert(slot_table(driver, experts.clone(), all)?).clone(),
                };
                chunks.entry(streamed.entry).or_default().push(Chunk { step: streamed.index, stack, experts, slots });
            }
        }
        let buffer = |_| Ok(RingBuffer { weights: allocate(driver, buffer_bytes, "streamed experts")?, upload: None });
        let ring = (0..bytes / buffer_bytes).map(buffer).collect::<Result<_>>()?;
        Ok(Some(Self { ring, chunks, entry: None, multiplied: 0 }))
    }

    /// Begins a forward pass, which streams if its `entry` is given. Returns the bytes that it has begun to upload.
    pub fn begin(
        &mut self,
        pass: &mut Pass<'_>,
        host: &mut HostWeights,
        caches: &[StepCache],
        entry: Option<EntryId>,
    ) -> Result<usize> {
        // The last pass may have been left unfinished.
        self.ring.iter_mut().try_for_each(|buffer| await_upload(pass.driver, &mut buffer.upload))?;
        self.entry = entry;
        self.multiplied = 0;
        (0..self.ring.len()).map(|nth| self.upload(pass, host, caches, nth)).sum()
    }

    /// Whether the experts of this step are the next to arrive.
    pub fn is_at(&self, step: usize) -> bool {
        chunk(&self.chunks, self.entry, self.multiplied).is_some_and(|chunk| chunk.step == step)
    }

    /// Queues the step's matmuls, and the uploads that follow them. Returns the bytes of those.
    pub fn multiply(
        &mut self,
        pass: &mut Pass<'_>,
        host: &mut HostWeights,
        caches: &mut [StepCache],
        step: usize,
    ) -> Result<usize> {
        let cached = caches[step].ready(pass.driver)?;
        let length = self.ring.len();
        let mut bytes = 0;
        while let Some(chunk) = chunk(&self.chunks, self.entry, self.multiplied).filter(|chunk| chunk.step == step) {
            let buffer = &mut self.ring[self.multiplied % length];
            await_upload(pass.driver, &mut buffer.upload)?;
            let size = pass.offloaded(step).stacks[chunk.stack].expert_bytes;
            let occupants = caches[step].policy.occupants.iter().enumerate();
            for (slot, expert) in occupants.filter(|(_, expert)| chunk.experts.contains(expert)) {
                let from = Binding { bytes: slot * size..(slot + 1) * size, ..cached[chunk.stack].weights };
                pass.driver
                    .copy(&from, buffer.weights.buffer, (expert - chunk.experts.start) * size)
                    .map_err(device_error)?;
            }
            let placed =
                PlacedExperts { stack: chunk.stack, slots: chunk.slots.clone(), weights: buffer.weights.clone() };
            pass.multiply(step, [placed]).map_err(device_error)?;
            bytes += self.upload(pass, host, caches, self.multiplied + length)?;
            self.multiplied += 1;
        }
        Ok(bytes)
    }

    /// Starts to upload the experts of the pass's `nth` chunk that are not cached, and returns their bytes.
    fn upload(
        &mut self,
        pass: &mut Pass<'_>,
        host: &mut HostWeights,
        caches: &[StepCache],
        nth: usize,
    ) -> Result<usize> {
        let Some(&Chunk { step, stack, ref experts, .. }) = chunk(&self.chunks, self.entry, nth) else { return Ok(0) };
        let length = self.ring.len();
        let RingBuffer { weights, upload } = &mut self.ring[nth % length];
        let missing = experts.clone().filter(|&expert| !caches[step].policy.is_cached[expert]);
        let copy = |expert| ExpertCopy { stack, expert, buffer: weights.buffer, slot: expert - experts.start };
        let offloaded = pass.offloaded(step);
        *upload = host.upload(pass.driver, step, offloaded, missing.clone().map(copy))?;
        Ok(missing.count() * offloaded.stacks[stack].expert_bytes)
    }
}

fn chunk(chunks: &HashMap<EntryId, Vec<Chunk>>, entry: Option<EntryId>, nth: usize) -> Option<&Chunk> {
    chunks.get(&entry?)?.get(nth)
}
