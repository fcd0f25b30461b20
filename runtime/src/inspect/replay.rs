//! Runs tokens on a model's devices, and then lets the reference work from the values that they wrote.

use std::collections::{HashMap, HashSet};

use tensorweld_codegen::sampling::{Noise, SamplingParams};
use tensorweld_codegen::{Executor, Observation};
use tensorweld_graph::{Batch, DType, NodeId, PAGE_TOKENS};
use tensorweld_reference::Reference;
use tensorweld_reference::Sampler;

use crate::engine::{Feed, Logits, Sequence};
use crate::scheduler::Scheduler;
use crate::{Error, Model, Result};

/// What the devices made of a text.
#[derive(Default)]
pub(super) struct Recording {
    /// A row for each token.
    pub values: HashMap<NodeId, Vec<f32>>,
    /// The rows of which a device drew another token than the host does from the same logits.
    pub misdrawn: usize,
}

impl Model {
    /// The values that can be read from a device. Int8 has each backend's own layout, and state is no value.
    pub(super) fn readable(&self) -> HashSet<NodeId> {
        let written = self.layout.steps().flat_map(|(.., step)| &step.writes).copied();
        written.filter(|&id| matches!(self.layout.graph()[id].ty.dtype, DType::F32 | DType::U32)).collect()
    }

    /// The last steps have three rows and one, so that the kernels for many, few and one all run.
    pub(super) fn record(&self, tokens: &[u32], wanted: HashSet<NodeId>) -> Result<Recording> {
        let Scheduler { engine, cache, .. } = &mut *self.worker.lock();
        engine.check_fits(tokens.len())?;
        Error::check_known(tokens, engine.vocabulary)?;
        let (mut sequence, mut recording, watch) =
            (Sequence::default(), Recording::default(), Observation { wanted, ..Observation::default() });
        cache.reserve(engine, &mut sequence, tokens.len())?;
        let (many, few) = tokens.split_at(tokens.len().saturating_sub(4));
        let outcome = many.chunks(engine.outputs()).chain(few.chunks(engine.outputs().min(3))).try_for_each(|tokens| {
            let draw = |row| SamplingParams {
                temperature: 0.8,
                top_k: 40,
                top_p: 0.9,
                noise: Noise::new(0, row),
                ..SamplingParams::GREEDY
            };
            let draws = Vec::from_iter((0..tokens.len()).map(draw));
            let watched =
                engine.watch(Feed { sequence: &mut sequence, tokens, logits: Logits::All }, &draws, &watch)?;
            // A value that crosses between devices is written on both.
            let values: HashMap<_, _> = watched.seen.into_iter().flat_map(|seen| seen.values).collect();
            values.into_iter().for_each(|(id, rows)| recording.values.entry(id).or_default().extend(rows));
            let mut expected = vec![None; draws.len()];
            Sampler::default().sample_rows(engine.logits()?, &draws, &mut expected);
            recording.misdrawn += expected.iter().zip(&watched.drawn).filter(|(a, b)| a != b).count();
            Ok(())
        });
        engine.close(sequence);
        outcome.map(|()| recording)
    }

    /// The reference, and the whole text as one step for it.
    pub(super) fn reference(&self, tokens: &[u32]) -> Result<(Reference, Batch)> {
        let pages = Vec::from_iter(0..tokens.len().div_ceil(PAGE_TOKENS) as u32);
        let mut batch = Batch::with_vectors(self.layout.graph().vector_width());
        batch.push(0, 0, tokens, &pages, tokens.len());
        let reference =
            Reference::load(self.layout.graph().clone(), &self.layout.checkpoint, self.layout.cache, tokens.len());
        let mut reference = reference.map_err(Error::compiling)?;
        reference.reserve(1, pages.len()).map_err(Error::compiling)?;
        Ok((reference, batch))
    }
}
