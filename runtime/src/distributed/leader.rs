//! All ranks as one executor, on rank 0.

use std::borrow::Cow;
use std::sync::Arc;

use tensorweld_codegen::sampling::{Sample, SamplingParams};
use tensorweld_codegen::{
    Bucket, Ceilings, Error, Executor, Observation, PassQueue, PassResults, PassSampling, Pipeline, Result, StateItem,
    take_state,
};
use tensorweld_graph::{Batch, EntryId, Input};

use super::command::Command;
use super::communicator::Communicator;

/// Rank 0's executor, whose calls the other ranks repeat. It has the outputs, and only its own steps are observed.
///
/// A forward pass that fails on any rank leaves the ranks' state at odds, so it ends the job.
pub(crate) struct Leader {
    own: Box<dyn Executor>,
    communicator: Arc<Communicator>,
    /// The largest batch that every rank runs.
    limit: Bucket,
    /// The number of forward passes that can be on their way through the ranks.
    depth: usize,
    reserved_slots: usize,
    reserved_pages: usize,
    /// Keeps the other ranks alive, if they are threads.
    _followers: Arc<dyn Send + Sync>,
}

impl Leader {
    /// With a `depth` above 1, rank 0's own part of each pass is queued, so that the other ranks can begin the next.
    /// A drafter's pass must then be rank 0's alone.
    pub fn new(
        own: Box<dyn Executor>,
        communicator: Arc<Communicator>,
        limit: Bucket,
        depth: usize,
        followers: Arc<dyn Send + Sync>,
    ) -> Result<Self> {
        let own = if depth > 1 { Box::new(Pipeline::around(own, depth, limit.tokens)?) } else { own };
        Ok(Self { own, communicator, limit, depth, reserved_slots: 0, reserved_pages: 0, _followers: followers })
    }

    /// Has the other ranks run their parts of a forward pass.
    fn announce(&self, batch: &Batch) -> Result<()> {
        self.communicator.broadcast(&Command::Run(Cow::Borrowed(batch)))?;
        for peer in self.communicator.peers().filter(|_| batch.has_vectors()) {
            self.communicator.send_bytes(peer, bytemuck::cast_slice(batch.input(Input::Vectors(0))))?;
        }
        Ok(())
    }

    fn own_queue(&mut self) -> &mut dyn PassQueue {
        self.own.pass_queue().expect("a leader offers a queue only if it has made one")
    }
}

/// Passes on what rank 0's own executor gave, unless the job has failed meanwhile, since a transfer that was broken off
/// leaves nonsense. An error ends the job.
fn vouch<T>(communicator: &Communicator, outcome: Result<T>) -> Result<T> {
    if let Err(cause) = &outcome {
        communicator.abort(cause);
    }
    communicator.check_open().and(outcome)
}

impl PassQueue for Leader {
    fn depth(&self) -> usize {
        self.depth
    }

    fn queue_pass(&mut self, batch: &Batch, sampling: PassSampling) -> Result<()> {
        self.announce(batch)?;
        let outcome = self.own_queue().queue_pass(batch, sampling);
        vouch(&self.communicator, outcome)
    }

    fn take_pass(&mut self) -> Result<PassResults> {
        let outcome = self.own_queue().take_pass();
        vouch(&self.communicator, outcome)
    }

    fn abandon_passes(&mut self) {
        self.own_queue().abandon_passes();
    }
}

impl Executor for Leader {
    fn reserve(&mut self, slots: usize, pages: usize) -> Result<()> {
        if slots <= self.reserved_slots && pages <= self.reserved_pages {
            return Ok(());
        }
        self.communicator.broadcast(&Command::Reserve { slots, pages })?;
        let mut outcome = self.own.reserve(slots, pages);
        for peer in self.communicator.peers() {
            if let Some(refusal) = self.communicator.receive_value::<Option<String>>(peer)? {
                outcome = outcome.and(Err(Error::Device(format!("rank {peer}: {refusal}").into())));
            }
        }
        outcome?;
        self.reserved_slots = self.reserved_slots.max(slots);
        self.reserved_pages = self.reserved_pages.max(pages);
        Ok(())
    }

    fn run(&mut self, batch: &Batch) -> Result<()> {
        if batch.entry == EntryId::MAIN || self.depth == 1 {
            self.announce(batch)?;
        }
        vouch(&self.communicator, self.own.run(batch))
    }

    fn pass_queue(&mut self) -> Option<&mut dyn PassQueue> {
        if self.depth > 1 { Some(self) } else { None }
    }

    fn finish(&mut self) -> Result<()> {
        vouch(&self.communicator, self.own.finish())
    }

    fn output(&mut self, name: &str) -> Result<&[f32]> {
        vouch(&self.communicator, self.own.output(name))
    }

    fn output_row(&mut self, name: &str, row: usize, out: &mut [f32]) -> Result<()> {
        vouch(&self.communicator, self.own.output_row(name, row, out))
    }

    fn sample(&mut self, output: &str, params: &[SamplingParams], samples: &mut [Sample]) -> Result<()> {
        vouch(&self.communicator, self.own.sample(output, params, samples))
    }

    fn copy_state(&mut self, from: StateItem, to: usize) -> Result<()> {
        self.communicator.broadcast(&Command::CopyState { from, to })?;
        vouch(&self.communicator, self.own.copy_state(from, to))
    }

    /// The other ranks' bytes come first, each behind its length.
    fn read_state(&mut self, item: StateItem, out: &mut Vec<u8>) -> Result<()> {
        self.communicator.broadcast(&Command::ReadState(item))?;
        for peer in self.communicator.peers() {
            let bytes = self.communicator.receive_bytes(peer)?;
            out.extend((bytes.len() as u64).to_le_bytes());
            out.extend(bytes);
        }
        vouch(&self.communicator, self.own.read_state(item, out))
    }

    fn write_state(&mut self, item: StateItem, bytes: &mut &[u8]) -> Result<()> {
        for peer in self.communicator.peers() {
            let length = u64::from_le(bytemuck::pod_read_unaligned(take_state(bytes, size_of::<u64>())?));
            let state = take_state(bytes, length as usize)?;
            self.communicator.send_value(peer, &Command::WriteState(item))?;
            self.communicator.send_bytes(peer, state)?;
        }
        self.own.write_state(item, bytes)
    }

    fn observe(&mut self, request: &Observation) -> Result<()> {
        self.own.observe(request)
    }

    fn take_observations(&mut self, batch: &Batch) -> Result<Vec<Observation>> {
        self.own.take_observations(batch)
    }

    fn ceilings(&mut self) -> Result<Vec<Ceilings>> {
        self.own.ceilings()
    }

    fn max_pages(&self) -> usize {
        self.own.max_pages()
    }

    fn limit(&self) -> Option<Bucket> {
        Some(self.limit)
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        // If either fails, the job has already ended.
        _ = self.finish();
        _ = self.communicator.broadcast(&Command::Unload);
    }
}
