//! A loaded model and the state of its sequences. It runs the steps that it is given.

mod blueprint;
mod encoder;
pub(crate) mod gpu;
mod ids;
mod load;
mod projector;
mod row_check;
mod sequence;
mod watch;

use std::collections::HashMap;

pub(crate) use blueprint::{Blueprint, GPU_BATCH, Settings, default_threads};
use encoder::Encoder;
pub(crate) use encoder::Encoding;
use ids::IdPool;
#[cfg(feature = "testing")]
pub(crate) use load::executor;
pub(crate) use load::{Loaded, Progress};
pub(crate) use projector::Projector;
pub(crate) use sequence::{Sequence, common_length};
use tensorweld_codegen::sampling::SamplingParams;
use tensorweld_codegen::{Bucket, Executor};
use tensorweld_graph::{Batch, DRAFT_ENTRY, EntryId, PAGE_TOKENS, Rows};
use tensorweld_models::{DFlash, DRAFT_LOGITS, LOGITS, Model};
pub(crate) use watch::{Layout, Watched};

use crate::pictures::{Sight, is_stand_in};
use crate::placement::Capacity;
use crate::prefix::Scope;
use crate::{Error, Result};

/// Which of a feed's tokens need logits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Logits {
    None,
    Last,
    All,
    /// As `All`. The tokens after the first are drafts, which join the sequence only if it [accepts](Sequence::accept).
    Drafts,
}

/// One sequence's part in a step.
pub(crate) struct Feed<'a> {
    pub sequence: &'a mut Sequence,
    pub tokens: &'a [u32],
    pub logits: Logits,
}

impl Feed<'_> {
    pub fn outputs(&self) -> usize {
        match self.logits {
            Logits::None => 0,
            Logits::Last => 1,
            Logits::All | Logits::Drafts => self.tokens.len(),
        }
    }

    fn tentative(&self) -> usize {
        if self.logits == Logits::Drafts { self.tokens.len() - 1 } else { 0 }
    }

    fn settle(&mut self) {
        self.sequence.tokens.extend(&self.tokens[..self.tokens.len() - self.tentative()]);
        self.sequence.replay = 0;
    }
}

/// One sequence's part in a drafting step: a token, or DFlash's block, at or past its end. It has room for that.
pub(crate) struct Guess<'a> {
    pub sequence: &'a Sequence,
    pub position: usize,
    pub tokens: &'a [u32],
}

pub(crate) struct Engine {
    executor: Box<dyn Executor>,
    /// The most tokens in a sequence.
    pub context: usize,
    pub vocabulary: usize,
    /// Whether all of the trunk's state lies in pages, so that cutting a sequence short is enough to go back.
    pub can_truncate: bool,
    pub has_draft_block: bool,
    /// If that is DFlash.
    pub dflash: Option<DFlash>,
    draft_entry: Option<EntryId>,
    encoder: Option<Encoder>,
    /// What the memory budget has room for.
    pub capacity: Capacity,
    /// What the executor has room for. A request that it refused does not count, so smaller ones can follow.
    reserved: Capacity,
    /// The largest step, which a device may keep below the batch that was asked for.
    limit: Bucket,
    slots: IdPool,
    /// For each slot, the scope of the last sequence that ran in it.
    slot_scopes: HashMap<u32, Scope>,
    pages: IdPool,
    batch: Batch,
    /// One feed's tokens, as the model knows them.
    known: Vec<u32>,
    drawn: Vec<Option<u32>>,
}

impl Engine {
    fn new(model: &Model, executor: Box<dyn Executor>, settings: Settings, capacity: Capacity) -> Self {
        let (graph, batch) = (&model.graph, settings.cpu.batch);
        // A draft block's stale state can spoil only its guesses.
        let can_truncate = graph.states().all(|(id, state)| state.grows() || graph.is_draft_state(id));
        Self {
            limit: executor.limit().unwrap_or(Bucket { tokens: batch, outputs: batch }),
            executor,
            context: settings.context.min(model.context_length),
            vocabulary: model.vocabulary,
            can_truncate,
            has_draft_block: model.has_draft_block(),
            dflash: model.dflash.clone(),
            draft_entry: graph.entry(DRAFT_ENTRY),
            encoder: None,
            capacity,
            reserved: Capacity { slots: 0, pages: 0 },
            slots: IdPool::default(),
            slot_scopes: HashMap::new(),
            pages: IdPool::default(),
            batch: Batch::with_vectors(graph.vector_width()),
            known: Vec::new(),
            drawn: Vec::new(),
        }
    }

    /// The most tokens in a step.
    pub fn batch(&self) -> usize {
        self.limit.tokens
    }

    /// The most tokens in a step that asks for the logits of each.
    pub fn outputs(&self) -> usize {
        self.limit.outputs.min(self.limit.tokens)
    }

    /// Runs one step, and returns the requested logits as `[rows, vocabulary]`, in the order of the feeds.
    ///
    /// If it is refused, every sequence holds the tokens that it held before.
    pub fn step(&mut self, feeds: &mut [Feed<'_>]) -> Result<&[f32]> {
        self.start(feeds)?;
        self.logits()
    }

    /// As [`step`](Self::step), but the logits stay on the device, where each row gives a token by its own draw. A row
    /// that holds NaN, or no finite highest logit, gives `None`.
    pub fn step_and_draw(&mut self, feeds: &mut [Feed<'_>], draws: &[SamplingParams]) -> Result<&[Option<u32>]> {
        self.start(feeds)?;
        self.draw(draws)
    }

    /// Continues one sequence by a step, and returns the token that `draw` takes from its last logits.
    pub fn extend(
        &mut self,
        sequence: &mut Sequence,
        tokens: &[u32],
        draw: Option<SamplingParams>,
    ) -> Result<Option<u32>> {
        let logits = if draw.is_some() { Logits::Last } else { Logits::None };
        let drawn = self.step_and_draw(&mut [Feed { sequence, tokens, logits }], draw.as_slice())?;
        Ok(drawn.first().copied().flatten())
    }

    /// How it sees images, if it does.
    pub fn sight(&self) -> Option<Sight> {
        self.encoder.as_ref().map(|encoder| encoder.sight)
    }

    /// Runs a drafting step. A guess of one token has a row of logits for the token after it, and a block has one for each
    /// mask.
    pub fn guess<'s>(&mut self, guesses: impl Iterator<Item = Guess<'s>>) -> Result<()> {
        self.batch.clear();
        self.batch.entry = self.draft_entry.expect("only a model with a built-in drafter drafts");
        for Guess { sequence, position, tokens } in guesses {
            self.push(sequence, position, tokens, (tokens.len() - 1).max(1));
            sequence.pictures.locate(position, self.batch.coordinates_mut());
        }
        self.executor.run(&self.batch).map_err(Error::compiling)
    }

    /// For each mask of the last step, what [`DFlash::scores`] reads.
    pub fn candidates(&mut self) -> Result<&[f32]> {
        self.executor.output(DFlash::OUTPUT).map_err(Error::compiling)
    }

    fn logits_name(&self) -> &'static str {
        if self.batch.entry == EntryId::MAIN { LOGITS } else { DRAFT_LOGITS }
    }

    /// The last step's logits.
    pub fn logits(&mut self) -> Result<&[f32]> {
        self.executor.output(self.logits_name()).map_err(Error::compiling)
    }

    /// A token from each row of the last step's logits.
    pub fn draw(&mut self, draws: &[SamplingParams]) -> Result<&[Option<u32>]> {
        assert_eq!(draws.len(), self.batch.rows(Rows::Outputs), "each requested row needs a draw");
        self.drawn.resize(draws.len(), None);
        self.executor.sample(self.logits_name(), draws, &mut self.drawn).map_err(Error::compiling)?;
        Ok(&self.drawn)
    }

    /// Waits for steps that asked for nothing, and so may still be running.
    pub fn finish(&mut self) -> Result<()> {
        self.executor.finish().map_err(Error::compiling)
    }

    /// Takes steps of at most this many tokens, which must be no more than it was loaded for.
    #[cfg(test)]
    pub fn limit_batch(&mut self, tokens: usize) {
        self.limit.tokens = tokens;
    }

    /// The slots and pages that sequences hold.
    pub fn in_use(&self) -> Capacity {
        Capacity { slots: self.slots.in_use(), pages: self.pages.in_use() }
    }

    /// A device may still be working when this returns.
    fn start(&mut self, feeds: &mut [Feed<'_>]) -> Result<()> {
        self.check(feeds)?;
        self.batch.clear();
        self.batch.entry = EntryId::MAIN;
        for feed in feeds.iter_mut().filter(|feed| !feed.tokens.is_empty()) {
            let (position, length) = (feed.sequence.tokens.len(), feed.sequence.tokens.len() + feed.tokens.len());
            self.reserve(feed.sequence, length)?;
            self.claim_slot(feed.sequence)?;
            self.encode_images(feed.sequence, feed.tokens.len())?;
            self.push(feed.sequence, position, feed.tokens, feed.outputs());
            encoder::show(&mut self.batch, &feed.sequence.pictures);
            self.batch.speculate(feed.sequence.replay, feed.tentative());
        }
        self.executor.run(&self.batch).map_err(Error::compiling)?;
        feeds.iter_mut().filter(|feed| !feed.tokens.is_empty()).for_each(Feed::settle);
        Ok(())
    }

    /// To a draft model, which has no pictures, an image's places are all token 0.
    fn push(&mut self, sequence: &Sequence, position: usize, tokens: &[u32], outputs: usize) {
        self.known.clear();
        self.known.extend(tokens.iter().map(|&id| sequence.pictures.token(id)));
        let pages = &sequence.pages[..(position + tokens.len()).div_ceil(PAGE_TOKENS)];
        self.batch.push(sequence.slot() as usize, position, &self.known, pages, outputs);
    }

    /// Refuses a text of `needed` tokens before any of it is computed.
    pub fn check_fits(&self, needed: usize) -> Result<()> {
        if needed > self.context { Err(Error::ContextOverflow { needed, context: self.context }) } else { Ok(()) }
    }

    fn check(&self, feeds: &[Feed<'_>]) -> Result<()> {
        for feed in feeds {
            self.check_fits(feed.sequence.tokens.len() + feed.tokens.len())?;
            Error::check_known(feed.tokens.iter().filter(|&&id| !is_stand_in(id)), self.vocabulary)?;
        }
        let limit = self.limit.tokens;
        match feeds.iter().map(|feed| feed.tokens.len()).sum() {
            tokens if limit < tokens => Err(Error::InvalidOption(format!("a step takes {limit} tokens, not {tokens}"))),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
pub(crate) mod tests;
