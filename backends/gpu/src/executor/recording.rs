//! Records a pipeline stage's launches, in as many spans as the steps that need the host cut it into.

use std::ops::Range;
use std::time::Instant;

use tensorweld_codegen::Result;
use tensorweld_driver::{Exchange, RecordingId};

use super::gpu::{Gpu, Span, graph_rows};
use crate::compiled::offloaded_steps;
use crate::device_error;

impl Gpu {
    /// Whether the host runs the fused step of this index between two recordings, or finishes it there.
    fn is_host_step(&self, step: usize) -> bool {
        self.compiled.fused.steps[step].is_offloaded() || !self.ranks.is_direct && self.message(step).is_some()
    }

    /// Records consecutive fused steps, for the bucket of this index.
    pub(super) fn record_spans(&mut self, bucket: usize, steps: Range<usize>) -> tensorweld_driver::Result<Vec<Span>> {
        let host_steps = Vec::from_iter(steps.clone().filter(|&step| self.is_host_step(step)).map(Some));
        let mut start = steps.start;
        let mut spans = Vec::new();
        for host_step in host_steps.into_iter().chain([None]) {
            let end = host_step.unwrap_or(steps.end);
            // An offloaded step has launches that prepare its rows.
            let is_offloaded = host_step.is_some_and(|step| self.compiled.fused.steps[step].is_offloaded());
            let recording = self.record_span(bucket, start..end + usize::from(is_offloaded))?;
            spans.push(Span { recording, host_step });
            start = end + 1;
        }
        Ok(spans)
    }

    fn record_span(&mut self, bucket: usize, steps: Range<usize>) -> tensorweld_driver::Result<Option<RecordingId>> {
        let bucket = &self.compiled.buckets[bucket];
        let mut dispatches = Vec::new();
        let mut exchanges = Vec::<Exchange>::new();
        let mut last_tag = None;
        for step in steps {
            dispatches.extend(self.dispatches(bucket, step));
            let Some(message) = self.message(step) else { continue };
            let copies = self.peer_copies(bucket, message);
            // An all-gather is a send and the receives behind it, which must go together or would wait for each other.
            match exchanges.last_mut().filter(|_| last_tag == Some(message.tag())) {
                Some(exchange) => exchange.copies.extend(copies),
                None => exchanges.push(Exchange { after: dispatches.len(), copies }),
            }
            last_tag = Some(message.tag());
        }
        let graph_rows = graph_rows(bucket.plan.bucket);
        match (dispatches.is_empty(), exchanges.is_empty()) {
            (true, true) => Ok(None),
            (false, true) => self.driver.record(dispatches, graph_rows).map(Some),
            (_, false) => {
                let graph_rows = graph_rows.filter(|_| !self.ranks.forbids_graphs);
                self.driver.record_with_exchanges(dispatches, exchanges, graph_rows).map(Some)
            }
        }
    }

    /// Runs the spans at this index of [`recordings`](Self::recordings).
    pub(super) fn run_spans(&mut self, index: usize) -> Result<()> {
        for span in 0..self.recordings[index].len() {
            let Span { recording, host_step } = self.recordings[index][span];
            if let Some(recording) = recording {
                self.driver.run(recording, self.last_rows).map_err(device_error)?;
            }
            match host_step {
                Some(step) if self.compiled.fused.steps[step].is_offloaded() => self.finish_offloaded(step)?,
                Some(step) => self.relay(step)?,
                None => {}
            }
        }
        Ok(())
    }

    /// Multiplies the prepared rows of an offloaded fused step. Its time depends on the experts that were really chosen,
    /// so a profile takes it here.
    pub(super) fn finish_offloaded(&mut self, step: usize) -> Result<()> {
        let nth = offloaded_steps(&self.compiled.offload).partition_point(|offloaded| offloaded.index < step);
        if !self.observation.as_ref().is_some_and(|observation| observation.is_timed) {
            return self.with_offloader(|offloader, pass| offloader.run(pass, nth));
        }
        self.driver.finish().map_err(device_error)?;
        let mut clock = Instant::now();
        self.with_offloader(|offloader, pass| offloader.run(pass, nth))?;
        self.driver.finish().map_err(device_error)?;
        self.observation.iter_mut().for_each(|observation| observation.lap(step, &mut clock));
        Ok(())
    }
}
