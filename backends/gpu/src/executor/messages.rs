//! The steps that pass rows between ranks: as copies from GPU to GPU within a recording, or else through the host.

use std::time::Instant;

use tensorweld_codegen::{Message, Result};
use tensorweld_driver::PeerCopy;
use tensorweld_graph::Rows;

use super::gpu::Gpu;
use super::ranks::RankLinks;
use crate::compiled::BucketPlan;
use crate::device_error;

impl Gpu {
    /// The message that the fused step of this index is, if it is one.
    pub(super) fn message(&self, step: usize) -> Option<Message<'_>> {
        Message::of(&self.compiled.fused.graph, &self.compiled.fused.steps[step])
    }

    /// A message as copies from GPU to GPU.
    pub(super) fn peer_copies(&self, bucket: &BucketPlan, message: Message<'_>) -> Vec<PeerCopy> {
        let ty = self.compiled.fused.graph[message.node()].ty;
        let copy = |&rank: &usize| PeerCopy {
            rank,
            is_send: matches!(message, Message::Send(..)),
            rows: self.buffers.value(&self.compiled, &bucket.plan, message.node()),
            row_bytes: 4 * ty.width(),
            row_count_index: usize::from(ty.rows == Rows::Outputs),
        };
        message.peers().iter().map(copy).collect()
    }

    /// Passes the rows of the message at this fused step through the host.
    pub(super) fn relay(&mut self, step: usize) -> Result<()> {
        let fused = &self.compiled.fused;
        let Some(message) = Message::of(&fused.graph, &fused.steps[step]) else { return Ok(()) };
        let binding = self.filled_binding(message.node());
        if binding.bytes.is_empty() {
            return Ok(());
        }
        if self.observation.is_some() {
            self.driver.finish().map_err(device_error)?;
        }
        let mut clock = Instant::now();
        let RankLinks { host, staging, .. } = &mut self.ranks;
        staging.resize(binding.bytes.len(), 0);
        if let Message::Send(..) = message {
            self.driver.read(&binding, staging).map_err(device_error)?;
        }
        message.pass(host.as_deref(), staging)?;
        if let Message::Receive(..) = message {
            self.driver.write(binding.buffer, binding.bytes.start, staging).map_err(device_error)?;
        }
        if let Some(observation) = &mut self.observation {
            observation.lap(step, &mut clock);
        }
        Ok(())
    }
}
