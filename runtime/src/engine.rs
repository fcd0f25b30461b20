//! A loaded model and the state of its sequences. It packs their tokens into steps.

mod blueprint;
mod ids;
mod load;

pub(crate) use blueprint::{Blueprint, Settings, default_threads};
use ids::IdPool;
use tensorweld_codegen::{Bounds, Executor};
use tensorweld_formats::Checkpoint;
use tensorweld_graph::{Batch, PAGE_TOKENS, Rows, StateKind};
use tensorweld_ops::sampling::Draw;

use crate::device::Machine;
use crate::placement::{Budget, Placement};
use crate::{Error, LoadOptions, LoadProgress, Result};

/// A text that the model has read, and the state that it left.
pub(crate) struct Sequence {
    slot: u32,
    pages: Vec<u32>,
    tokens: Vec<u32>,
}

impl Sequence {
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }
}

/// Which of a feed's tokens need logits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Logits {
    None,
    Last,
    All,
}

/// One sequence's part in a step.
pub(crate) struct Feed<'a> {
    pub sequence: &'a mut Sequence,
    pub tokens: &'a [u32],
    pub logits: Logits,
}

pub(crate) struct Engine {
    executor: Box<dyn Executor>,
    device: String,
    device_reason: Option<String>,
    context: usize,
    budget: Budget,
    /// The largest step, which a device may keep below the batch that was asked for.
    limit: Bounds,
    vocabulary: usize,
    /// Whether all state is paged, so that cutting a sequence short is enough to go back.
    can_truncate: bool,
    slots: IdPool,
    pages: IdPool,
    /// What the executor has room for. A request that it refused does not count, so smaller ones can follow.
    reserved_slots: usize,
    reserved_pages: usize,
    batch: Batch,
    drawn: Vec<Option<u32>>,
}

impl Engine {
    pub fn load(
        checkpoint: &Checkpoint,
        options: &LoadOptions,
        machine: &Machine,
        progress: &(dyn Fn(LoadProgress) + Sync),
    ) -> Result<Self> {
        let blueprint = Blueprint::new(checkpoint, options)?;
        let placement = Placement::for_loading(&blueprint, options, machine)?;
        placement.notes().iter().for_each(|note| tracing::info!("{note}"));
        let executor = load::executor(&blueprint, &placement, progress)?;
        Ok(Self::new(&blueprint, placement, executor))
    }

    fn new(blueprint: &Blueprint, placement: Placement, executor: Box<dyn Executor>) -> Self {
        let can_truncate =
            blueprint.model.graph.states().all(|(_, state)| matches!(state.kind, StateKind::Paged { .. }));
        let batch = placement.settings.cpu.batch;
        Self {
            limit: executor.limit().unwrap_or(Bounds { tokens: batch, outputs: batch }),
            executor,
            device: placement.label(),
            device_reason: placement.reason,
            context: placement.settings.context,
            budget: placement.budget,
            vocabulary: blueprint.model.vocabulary,
            can_truncate,
            slots: IdPool::default(),
            pages: IdPool::default(),
            reserved_slots: 0,
            reserved_pages: 0,
            batch: Batch::default(),
            drawn: Vec::new(),
        }
    }

    /// The most tokens in a sequence.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The most tokens in a step.
    pub fn batch(&self) -> usize {
        self.limit.tokens
    }

    /// The most tokens in a step that asks for the logits of each.
    pub fn outputs(&self) -> usize {
        self.limit.outputs.min(self.limit.tokens)
    }

    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    pub fn device(&self) -> String {
        self.device.clone()
    }

    pub fn device_reason(&self) -> Option<&str> {
        self.device_reason.as_deref()
    }

    /// An empty sequence. Its memory is taken by the steps that need it.
    pub fn open(&mut self) -> Sequence {
        Sequence { slot: self.slots.take(), pages: Vec::new(), tokens: Vec::new() }
    }

    pub fn close(&mut self, sequence: Sequence) {
        self.slots.give_back([sequence.slot]);
        self.pages.give_back(sequence.pages);
    }

    /// Takes the memory for a sequence to reach `length` tokens. Steps do this as they go; doing it ahead spares a GPU
    /// from growing its cache several times, and finds a lack of memory before any work is done.
    pub fn reserve(&mut self, sequence: &mut Sequence, length: usize) -> Result<()> {
        let (held, needed) = (sequence.pages.len(), length.div_ceil(PAGE_TOKENS));
        sequence.pages.resize_with(needed.max(held), || self.pages.take());
        let slots = self.reserved_slots.max(sequence.slot as usize + 1);
        let pages = sequence.pages[held..].iter().fold(self.reserved_pages, |most, &page| most.max(page as usize + 1));
        let allowed = self.budget.check(slots, pages);
        if let Err(error) = allowed.and_then(|()| self.executor.reserve(slots, pages).map_err(Error::compiling)) {
            self.pages.give_back(sequence.pages.drain(held..));
            return Err(error);
        }
        (self.reserved_slots, self.reserved_pages) = (slots, pages);
        Ok(())
    }

    /// Keeps at most `length` tokens, and returns how many. Recurrent state cannot go back, so it keeps all or none.
    pub fn rewind(&mut self, sequence: &mut Sequence, length: usize) -> usize {
        if length < sequence.tokens.len() {
            sequence.tokens.truncate(if self.can_truncate { length } else { 0 });
            self.pages.give_back(sequence.pages.drain(sequence.tokens.len().div_ceil(PAGE_TOKENS)..));
        }
        sequence.tokens.len()
    }

    /// Runs one step, and returns the requested logits as `[rows, vocabulary]`, in the order of the feeds.
    ///
    /// After an error, every sequence holds the tokens that it held before.
    pub fn step(&mut self, feeds: &mut [Feed<'_>]) -> Result<&[f32]> {
        self.start(feeds)?;
        let logits = self.executor.output(0).map_err(Error::compiling)?;
        feeds.iter_mut().for_each(|feed| feed.sequence.tokens.extend(feed.tokens));
        Ok(logits)
    }

    /// As [`step`](Self::step), but the logits stay on the device, where each row gives a token by its own draw. A row
    /// that holds NaN, or no finite highest logit, gives `None`.
    pub fn step_and_draw(&mut self, feeds: &mut [Feed<'_>], draws: &[Draw]) -> Result<&[Option<u32>]> {
        self.start(feeds)?;
        assert_eq!(draws.len(), self.batch.rows(Rows::Outputs), "each requested row needs a draw");
        self.drawn.resize(draws.len(), None);
        self.executor.sample(draws, &mut self.drawn).map_err(Error::compiling)?;
        feeds.iter_mut().for_each(|feed| feed.sequence.tokens.extend(feed.tokens));
        Ok(&self.drawn)
    }

    /// Continues one sequence by a step, and returns the token that `draw` takes from its last logits.
    pub fn extend(&mut self, sequence: &mut Sequence, tokens: &[u32], draw: Option<Draw>) -> Result<Option<u32>> {
        let logits = if draw.is_some() { Logits::Last } else { Logits::None };
        let drawn = self.step_and_draw(&mut [Feed { sequence, tokens, logits }], draw.as_slice())?;
        Ok(drawn.first().copied().flatten())
    }

    /// Waits for steps that asked for nothing, and so may still be running.
    pub fn finish(&mut self) -> Result<()> {
        self.executor.finish().map_err(Error::compiling)
    }

    /// A device may still be working when this returns.
    fn start(&mut self, feeds: &mut [Feed<'_>]) -> Result<()> {
        self.check(feeds)?;
        self.batch.clear();
        for Feed { sequence, tokens, logits } in feeds.iter_mut().filter(|feed| !feed.tokens.is_empty()) {
            let length = sequence.tokens.len() + tokens.len();
            self.reserve(sequence, length)?;
            let outputs = match logits {
                Logits::None => 0,
                Logits::Last => 1,
                Logits::All => tokens.len(),
            };
            let pages = &sequence.pages[..length.div_ceil(PAGE_TOKENS)];
            self.batch.push(sequence.slot as usize, sequence.tokens.len(), tokens, pages, outputs);
        }
        self.executor.run(&self.batch).map_err(Error::compiling)
    }

    fn check(&self, feeds: &[Feed<'_>]) -> Result<()> {
        let Self { context, vocabulary, limit: Bounds { tokens: limit, .. }, .. } = *self;
        for feed in feeds {
            let needed = feed.sequence.tokens.len() + feed.tokens.len();
            if needed > context {
                return Err(Error::ContextOverflow { needed, context });
            }
            if let Some(&token) = feed.tokens.iter().find(|&&token| token as usize >= vocabulary) {
                return Err(Error::UnknownToken { token, vocabulary });
            }
        }
        match feeds.iter().map(|feed| feed.tokens.len()).sum() {
            tokens if limit < tokens => Err(Error::InvalidOption(format!("a step takes {limit} tokens, not {tokens}"))),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests;
