//! All ranks as one executor, on rank 0.

use std::borrow::Cow;
use std::sync::Arc;

use tensorweld_codegen::sampling::{Sample, SamplingParams};
use tensorweld_codegen::{Bucket, Ceilings, Error, Executor, Observation, Result, StateItem, take_state};
use tensorweld_graph::{Batch, Input};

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
    reserved_slots: usize,
    reserved_pages: usize,
    /// Keeps the other ranks alive, if they are threads.
    _followers: Arc<dyn Send + Sync>,
}

impl Leader {
    pub fn new(
        own: Box<dyn Executor>,
        communicator: Arc<Communicator>,
        limit: Bucket,
        followers: Arc<dyn Send + Sync>,
    ) -> Self {
        Self { own, communicator, limit, reserved_slots: 0, reserved_pages: 0, _followers: followers }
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
        self.communicator.broadcast(&Command::Run(Cow::Borrowed(batch)))?;
        for peer in self.communicator.peers().filter(|_| batch.has_vectors()) {
            self.communicator.send_bytes(peer, bytemuck::cast_slice(batch.input(Input::Vectors(0))))?;
        }
        vouch(&self.communicator, self.own.run(batch))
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
