//! A loaded model with the slots and pages of its sequences.

use std::collections::HashMap;

use tensorweld_codegen::sampling::{Sample, SamplingParams};
use tensorweld_codegen::{Bucket, CompileOptions, Executor};
use tensorweld_graph::{Batch, DRAFT_ENTRY, EntryId, Graph, PAGE_TOKENS, SAMPLED_TOKEN_BIT};
use tensorweld_models::{DFlash, DRAFT_LOGITS, Model};
use tensorweld_ops::Attend;

use super::{DraftInput, LogitsFor, SequenceInput};
use crate::kv_cache::{Allocator, CacheScope, Capacity, Refusal, Sequence};
use crate::vision::{VisionConfig, VisionEncoder, is_placeholder};
use crate::{Error, Result};

/// See [`ModelRunner::can_truncate`]. A drafter's stale state can spoil only its drafts, so that does not count.
pub(crate) fn can_truncate(graph: &Graph) -> bool {
    graph.states().all(|(id, state)| state.grows() || graph.is_draft_state(id))
}

/// Runs the forward passes that it is given. It makes no choices of its own: those are the scheduler's.
///
/// Its methods that allocate, fork and save sequences are in `kv_cache/paging.rs`.
pub(crate) struct ModelRunner {
    pub executor: Box<dyn Executor>,
    /// The most tokens in a sequence.
    pub context: usize,
    pub vocabulary: usize,
    /// The name of the main entry point's output. Here, an embedding model's or a reranker's rows count as logits too.
    output: &'static str,
    /// The number of values in a row of that output.
    pub output_width: usize,
    /// Whether every token of a sequence sees all the others, so that they must share a forward pass.
    pub is_bidirectional: bool,
    /// Whether all of the model's state lies in pages, so that a sequence can go back to any earlier token. Recurrent
    /// state and sliding windows cannot.
    pub can_truncate: bool,
    /// The entry point of the drafter that is built into the graph, if there is one.
    draft_entry: Option<EntryId>,
    /// Whether that drafter reads the model's KV cache. See [`Attend::lags`].
    drafter_lags: bool,
    /// The settings of the built-in drafter, if that is DFlash.
    pub dflash: Option<DFlash>,
    pub vision: Option<VisionEncoder>,
    /// What the memory budget has room for.
    pub capacity: Capacity,
    /// What the executor has allocated. A request that it refused does not count, so smaller ones can follow.
    pub reserved: Capacity,
    /// The last growth that the executor refused.
    pub refusal: Option<Refusal>,
    pub slots: Allocator,
    pub pages: Allocator,
    /// For each slot, the cache scope of the last sequence that ran in it.
    pub slot_scopes: HashMap<u32, CacheScope>,
    /// The largest batch, which a device may keep below the one that was asked for.
    pub(super) limit: Bucket,
    /// The batch of the last forward pass. This and the two buffers below are reused, so that decoding allocates
    /// nothing.
    pub(super) batch: Batch,
    /// One sequence's token ids, with a real token in place of each placeholder.
    model_tokens: Vec<u32>,
    pub(super) samples: Vec<Sample>,
}

impl ModelRunner {
    pub fn new(model: &Model, executor: Box<dyn Executor>, options: CompileOptions, capacity: Capacity) -> Self {
        let graph = &model.graph;
        let capacity = Capacity { pages: capacity.pages.min(executor.max_pages()), ..capacity };
        Self {
            limit: executor.limit().unwrap_or(Bucket { tokens: options.batch, outputs: options.batch }),
            executor,
            context: options.context.min(model.context_length),
            vocabulary: model.vocabulary,
            output: model.output(),
            output_width: graph.output(model.output()).map_or(model.vocabulary, |id| graph[id].ty.width()),
            is_bidirectional: model.is_bidirectional(),
            can_truncate: can_truncate(graph),
            draft_entry: graph.entry(DRAFT_ENTRY).filter(|_| graph.output(DRAFT_LOGITS).is_ok()),
            drafter_lags: graph.ids().any(|id| graph[id].op.anchor::<Attend>().is_some_and(|attend| attend.lags)),
            dflash: model.dflash.clone(),
            vision: None,
            capacity,
            reserved: Capacity { slots: 0, pages: 0 },
            refusal: None,
            slots: Allocator::default(),
            pages: Allocator::default(),
            slot_scopes: HashMap::new(),
            batch: Batch::with_vectors(graph.vector_width()),
            model_tokens: Vec::new(),
            samples: Vec::new(),
        }
    }

    /// The most tokens in a forward pass: its token budget.
    pub fn max_batch_tokens(&self) -> usize {
        self.limit.tokens
    }

    /// The most rows of logits that a forward pass can give.
    pub fn max_logit_rows(&self) -> usize {
        self.limit.outputs.min(self.limit.tokens)
    }

    /// Lowers the token budget, or raises it again to no more than the model was loaded for.
    #[cfg(test)]
    pub fn limit_batch(&mut self, tokens: usize) {
        self.limit.tokens = tokens;
    }

    /// Whether the graph has an MTP head or a drafter from a second file.
    pub fn has_builtin_drafter(&self) -> bool {
        self.draft_entry.is_some()
    }

    /// How images become tokens, if the model has a vision tower.
    pub fn vision_config(&self) -> Option<VisionConfig> {
        self.vision.as_ref().map(|encoder| encoder.config)
    }

    /// Runs a forward pass, and returns the requested logits as `[rows, vocabulary]`, in the order of the inputs.
    ///
    /// If it fails, every sequence holds the tokens that it held before.
    pub fn forward(&mut self, inputs: &mut [SequenceInput<'_>]) -> Result<&[f32]> {
        self.submit(inputs)?;
        self.logits()
    }

    /// Runs a forward pass whose logits stay on the device, where each row is sampled with its own parameters.
    pub fn forward_and_sample(
        &mut self,
        inputs: &mut [SequenceInput<'_>],
        params: &[SamplingParams],
    ) -> Result<&[Sample]> {
        self.submit(inputs)?;
        self.sample(params)
    }

    /// Runs a forward pass of one sequence. Given parameters, it returns the token sampled from the last logits.
    pub fn extend(
        &mut self,
        sequence: &mut Sequence,
        tokens: &[u32],
        params: Option<SamplingParams>,
    ) -> Result<Option<u32>> {
        let logits = if params.is_some() { LogitsFor::Last } else { LogitsFor::None };
        let sampled = self.forward_and_sample(&mut [SequenceInput { sequence, tokens, logits }], params.as_slice())?;
        Ok(sampled.first().and_then(|sample| sample.token))
    }

    /// Starts a forward pass of the built-in drafter. One token gives a row of logits for the token after it, and a
    /// DFlash block gives a row for each mask.
    pub fn forward_drafter<'s>(&mut self, inputs: impl Iterator<Item = DraftInput<'s>>) -> Result<()> {
        self.batch.clear();
        self.batch.entry = self.draft_entry.expect("only a model with a built-in drafter drafts");
        for DraftInput { sequence, position, tokens } in inputs {
            self.push_segment(sequence, position, tokens, (tokens.len() - 1).max(1));
            // A drafter that lags behind stays at the first position that the model has not computed.
            let lag = if self.drafter_lags { position - sequence.tokens().len() } else { 0 };
            self.batch.speculate(lag, 0);
            let coordinates = self.batch.coordinates_mut();
            coordinates.iter_mut().flatten().for_each(|coordinate| *coordinate -= lag as f32);
            sequence.images.set_coordinates(position - lag, coordinates);
        }
        self.executor.run(&self.batch).map_err(Error::from_backend)
    }

    /// For each mask of the last DFlash pass, the row that [`DFlash::scores`] reads.
    pub fn dflash_candidates(&mut self) -> Result<&[f32]> {
        self.executor.output(DFlash::OUTPUT).map_err(Error::from_backend)
    }

    /// Reads the last forward pass's logits back from the device.
    pub fn logits(&mut self) -> Result<&[f32]> {
        self.executor.output(self.logits_name()).map_err(Error::from_backend)
    }

    /// Waits for forward passes that asked for no logits, and so may still be running.
    pub fn finish(&mut self) -> Result<()> {
        self.executor.finish().map_err(Error::from_backend)
    }

    /// Refuses a sequence of `needed` tokens if that is more than the context.
    pub fn check_fits(&self, needed: usize) -> Result<()> {
        if needed > self.context { Err(Error::ContextOverflow { needed, context: self.context }) } else { Ok(()) }
    }

    /// Has the images among a sequence's next `tokens` tokens encoded, without waiting. See
    /// [`VisionEncoder::prefetch`].
    pub fn prefetch_images(&self, sequence: &mut Sequence, tokens: usize) -> Result<()> {
        let start = sequence.tokens().len();
        self.vision.as_ref().map_or(Ok(()), |encoder| encoder.prefetch(&mut sequence.images, start..start + tokens))
    }

    /// Blocks until the images that were prefetched are encoded.
    pub fn wait_for_images(&self) {
        if let Some(encoder) = &self.vision {
            encoder.wait();
        }
    }

    /// Builds the batch and starts the forward pass. A device may still be working when this returns.
    pub fn submit(&mut self, inputs: &mut [SequenceInput<'_>]) -> Result<()> {
        self.submit_with(inputs, |executor, batch| executor.run(batch))
    }

    /// Builds the batch, and has `start` hand it to the executor.
    pub(super) fn submit_with(
        &mut self,
        inputs: &mut [SequenceInput<'_>],
        start: impl FnOnce(&mut dyn Executor, &Batch) -> tensorweld_codegen::Result<()>,
    ) -> Result<()> {
        self.validate(inputs)?;
        self.batch.clear();
        self.batch.entry = EntryId::MAIN;
        for input in inputs.iter_mut().filter(|input| !input.tokens.is_empty()) {
            let position = input.sequence.tokens().len();
            self.reserve(input.sequence, position + input.tokens.len())?;
            self.claim_slot(input.sequence)?;
            self.encode_images(input.sequence, input.tokens.len())?;
            self.push_segment(input.sequence, position, input.tokens, input.logit_rows());
            input.sequence.images.fill_last_segment(&mut self.batch);
            self.frame_last_segment(input.sequence);
            self.batch.speculate(input.sequence.replay(), input.draft_count());
        }
        start(&mut *self.executor, &self.batch).map_err(Error::from_backend)?;
        for input in inputs.iter_mut().filter(|input| !input.tokens.is_empty()) {
            input.commit();
        }
        Ok(())
    }

    pub(super) fn logits_name(&self) -> &'static str {
        if self.batch.entry == EntryId::MAIN { self.output } else { DRAFT_LOGITS }
    }

    /// Waits until the images among a sequence's next `tokens` tokens have their embeddings.
    fn encode_images(&self, sequence: &mut Sequence, tokens: usize) -> Result<()> {
        self.prefetch_images(sequence, tokens)?;
        if sequence.tokens_before_pending_image() < tokens {
            self.wait_for_images();
            self.prefetch_images(sequence, tokens)?;
        }
        Ok(())
    }

    /// Adds a segment to the batch. To a draft model, whose sequences have no images, every placeholder is token 0.
    fn push_segment(&mut self, sequence: &Sequence, position: usize, tokens: &[u32], logit_rows: usize) {
        self.model_tokens.clear();
        self.model_tokens.extend(tokens.iter().map(|&id| sequence.images.input_token(id)));
        let pages = &sequence.pages()[..(position + tokens.len()).div_ceil(PAGE_TOKENS)];
        self.batch.push(sequence.slot() as usize, position, &self.model_tokens, pages, logit_rows);
        self.batch.set_adapter(sequence.adapter);
    }

    /// Gives an encoder's segment its token types, and puts the token last whose output is wanted.
    fn frame_last_segment(&mut self, sequence: &Sequence) {
        if let Some(start) = sequence.second_type_start.filter(|_| self.is_bidirectional) {
            for nth in start..self.model_tokens.len() {
                if let [token_type, ..] = self.batch.vector_mut(nth) {
                    *token_type = 1.0;
                }
            }
        }
        if sequence.outputs_first_token {
            self.batch.move_first_token_last();
        }
    }

    fn validate(&self, inputs: &[SequenceInput<'_>]) -> Result<()> {
        for input in inputs {
            self.check_fits(input.sequence.tokens().len() + input.tokens.len())?;
            Error::check_known(
                input.tokens.iter().filter(|&&id| !is_placeholder(id) && id & SAMPLED_TOKEN_BIT == 0),
                self.vocabulary,
            )?;
        }
        let limit = self.limit.tokens;
        let tokens: usize = inputs.iter().map(|input| input.tokens.len()).sum();
        if tokens > limit {
            return Err(Error::InvalidOption(format!("a forward pass takes {limit} tokens, not {tokens}")));
        }
        Ok(())
    }
}
