//! Runs tokens on a model's devices, and then lets the reference work from the values that they wrote.

use std::collections::{HashMap, HashSet};

use tensorweld_codegen::sampling::{Noise, Sample, SamplingParams};
use tensorweld_codegen::{Executor, Observation};
use tensorweld_graph::{Batch, DType, NodeId, PAGE_TOKENS};
use tensorweld_reference::{Reference, Sampler};

use crate::kv_cache::Sequence;
use crate::runner::{LogitsFor, ModelRunner, SequenceInput};
use crate::scheduler::Scheduler;
use crate::{Error, Model, Result};

/// What the devices computed for a token sequence.
#[derive(Default)]
pub(super) struct Recording {
    /// The wanted values, each with a row for every token.
    pub values: HashMap<NodeId, Vec<f32>>,
    /// The number of rows from which a device sampled another token than the host does from the same logits.
    pub missampled: usize,
}

impl Recording {
    /// Runs and records one forward pass.
    fn add(
        &mut self,
        runner: &mut ModelRunner,
        sequence: &mut Sequence,
        tokens: &[u32],
        request: &Observation,
    ) -> Result<()> {
        let row_params = |row| SamplingParams {
            temperature: 0.8,
            top_k: 40,
            top_p: 0.9,
            noise: Noise::new(0, row),
            ..SamplingParams::GREEDY
        };
        let params = Vec::from_iter((0..tokens.len()).map(row_params));
        let observed = runner.observe(SequenceInput { sequence, tokens, logits: LogitsFor::All }, &params, request)?;
        // A value that crosses between devices is written on both, and must count once.
        let values: HashMap<_, _> = observed.devices.into_iter().flat_map(|device| device.values).collect();
        for (id, rows) in values {
            self.values.entry(id).or_default().extend(rows);
        }
        let mut expected = vec![Sample::default(); params.len()];
        Sampler::default().sample_rows(runner.logits()?, &params, &mut expected);
        self.missampled += expected.iter().zip(&observed.sampled).filter(|(a, b)| a != b).count();
        Ok(())
    }
}

impl Model {
    /// The values that can be read back from a device. Int8 has each backend's own layout, and state is no value.
    pub(super) fn readable_values(&self) -> HashSet<NodeId> {
        let written = self.layout.steps().flat_map(|located| &located.step.writes).copied();
        written.filter(|&id| matches!(self.layout.graph()[id].ty.dtype, DType::F32 | DType::U32)).collect()
    }

    /// Runs `tokens` as one sequence, and records the `wanted` values. The last two forward passes have three tokens
    /// and one, so that the kernels for prefill, for a small batch and for decode all run.
    pub(super) fn record(&self, tokens: &[u32], wanted: HashSet<NodeId>) -> Result<Recording> {
        if self.layout.is_sharded {
            return Err(Error::InvalidOption(
                "values cannot be checked or captured over several ranks; their bits are those of one device, so use one, \
                 or split by layers without mpiexec"
                    .to_owned(),
            ));
        }
        let Scheduler { runner, prefix_cache, .. } = &mut *self.worker.lock();
        runner.check_fits(tokens.len())?;
        Error::check_known(tokens, runner.vocabulary)?;
        let mut sequence = Sequence::default();
        prefix_cache.reserve(runner, &mut sequence, tokens.len())?;

        let request = Observation { wanted, ..Observation::default() };
        // An encoder's tokens must share a forward pass.
        let (prefill, last_four) =
            tokens.split_at(tokens.len().saturating_sub(if self.is_bidirectional { 0 } else { 4 }));
        let max_rows = runner.max_logit_rows();
        let mut chunks = prefill.chunks(max_rows).chain(last_four.chunks(max_rows.min(3)));
        let mut recording = Recording::default();
        let outcome = chunks.try_for_each(|chunk| recording.add(runner, &mut sequence, chunk, &request));
        runner.free(sequence);
        outcome.map(|()| recording)
    }

    /// Loads the model on the reference backend, and makes one batch of all of `tokens` for it.
    pub(super) fn load_reference(&self, tokens: &[u32]) -> Result<(Reference, Batch)> {
        let layout = &self.layout;
        let pages = Vec::from_iter(0..tokens.len().div_ceil(PAGE_TOKENS) as u32);
        let mut batch = Batch::with_vectors(layout.graph().vector_width());
        batch.push(0, 0, tokens, &pages, tokens.len());
        let mut reference = Reference::load(layout.graph().clone(), &layout.checkpoint, layout.kv_cache, tokens.len())
            .map_err(Error::from_backend)?;
        reference.reserve(1, pages.len()).map_err(Error::from_backend)?;
        Ok((reference, batch))
    }
}
