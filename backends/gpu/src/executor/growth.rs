//! Grows a loaded model's state as sequences need it. No kernel is compiled for that, and on CUDA nothing is copied.

use tensorweld_codegen::Result;

use super::gpu::Gpu;
use crate::device_error;
use crate::lowering::state::Capacity;

impl Gpu {
    /// Makes the state hold at least `needed`.
    pub(super) fn reserve_state(&mut self, needed: Capacity) -> Result<()> {
        let present = self.capacity;
        let needed = Capacity { slots: needed.slots.max(present.slots), pages: needed.pages.max(present.pages) };
        if needed == present {
            return Ok(());
        }
        if !self.compiled.state.max_capacity().holds(needed) {
            self.compiled.use_wide_layout(needed)?;
            self.buffers.has_moved = true;
        }
        // Each growth calls the driver for every layer, so whatever is short grows by half, if the budget allows.
        let limit = self.max_capacity.min(self.compiled.state.max_capacity());
        let grown = |present: usize, needed: usize, limit: usize| {
            if needed > present { (present * 3 / 2).min(limit).max(needed) } else { present }
        };
        let with_headroom = Capacity {
            slots: grown(present.slots, needed.slots, limit.slots),
            pages: grown(present.pages, needed.pages, limit.pages),
        };
        if with_headroom != needed && self.grow(with_headroom).is_ok() {
            return Ok(());
        }
        self.grow(needed)
    }

    /// Grows the state to `capacity`. If memory runs out, the old capacity stays usable.
    pub(super) fn grow(&mut self, capacity: Capacity) -> Result<()> {
        let Self { driver, compiled, buffers, max_capacity, .. } = self;
        let grown = buffers.grow(&mut **driver, compiled, capacity, *max_capacity);
        if grown.is_ok() {
            self.capacity = capacity;
        } else {
            // Every bank must exist, even an empty one.
            buffers.grow(&mut **driver, compiled, self.capacity, *max_capacity).map_err(device_error)?;
        }
        if self.buffers.has_moved {
            self.record_launches().map_err(device_error)?;
            self.buffers.has_moved = false;
        }
        grown.map_err(device_error)
    }

    /// Records every bucket's launches, in place of any earlier recordings.
    fn record_launches(&mut self) -> tensorweld_driver::Result<()> {
        let spans = self.recordings.drain(..).flatten();
        for recording in spans.filter_map(|span| span.recording).chain(self.feed_recording.take()) {
            self.driver.forget(recording);
        }
        for bucket in 0..self.compiled.buckets.len() {
            for stage in self.compiled.fused.stages.clone() {
                let spans = self.record_spans(bucket, stage)?;
                self.recordings.push(spans);
            }
        }
        let token_ids = self.buffers.token_ids(self.compiled.max_bucket());
        let feed = self.sampler.as_ref().map(|sampler| sampler.record_feed(&mut *self.driver, &token_ids));
        self.feed_recording = feed.transpose()?;
        Ok(())
    }
}
