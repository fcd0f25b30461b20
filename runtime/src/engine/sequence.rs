//! Sequences, and the slots and pages that hold their state.
//!
//! Sequences may share pages. Only the one that took a page writes to it, and only past the end of all that share it.

use tensorweld_codegen::StateItem;
use tensorweld_graph::PAGE_TOKENS;

use super::Engine;
use crate::pictures::Pictures;
use crate::prefix::Scope;
use crate::{Error, Result};

/// A text that the model has read, and the state that it left. It must go back to its engine.
#[derive(Default)]
pub(crate) struct Sequence {
    pub(super) slot: Option<u32>,
    pub(super) pages: Vec<u32>,
    pub(super) tokens: Vec<u32>,
    /// How many of its last tokens its recurrent state has only logged.
    pub(super) replay: usize,
    /// Those of the text that it is reading.
    pub pictures: Pictures,
    /// Who may reuse its state.
    pub scope: Scope,
}

impl Sequence {
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn pages(&self) -> &[u32] {
        &self.pages
    }

    pub fn replay(&self) -> usize {
        self.replay
    }

    /// How many more tokens it can read before it reaches an image that has no vectors yet.
    pub fn readable(&self) -> usize {
        let done = self.tokens.len();
        let missing = self.pictures.all.iter().find(|it| it.places.end > done && it.vectors.is_empty());
        missing.map_or(usize::MAX, |picture| picture.places.start.saturating_sub(done))
    }

    /// Keeps the first tentative tokens of its last step, which are these.
    pub fn accept(&mut self, tokens: &[u32]) {
        self.tokens.extend(tokens);
        self.replay = tokens.len();
    }

    /// Declares what the state that was loaded into it stands for.
    pub fn assume(&mut self, tokens: &[u32], replay: usize) {
        (self.tokens, self.replay) = (tokens.to_vec(), replay);
    }

    /// The state of its `nth` page or, with none, its slot.
    fn item(&self, nth: Option<usize>) -> StateItem {
        nth.map_or_else(|| StateItem::Slot(self.slot() as usize), |nth| StateItem::Page(self.pages[nth] as usize))
    }

    pub(super) fn slot(&self) -> u32 {
        self.slot.expect("it has been reserved")
    }
}

/// How many tokens two texts begin with alike.
pub(crate) fn common_length(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl Engine {
    pub fn close(&mut self, sequence: Sequence) {
        self.slots.give_back(sequence.slot);
        self.pages.give_back(sequence.pages);
    }

    /// Takes the memory for a sequence to reach `length` tokens, or none of it. Steps do this as they go; doing it ahead
    /// spares a GPU from growing its cache several times, and finds a lack of memory before any work is done.
    pub fn reserve(&mut self, sequence: &mut Sequence, length: usize) -> Result<()> {
        let (held, had_slot) = (sequence.pages.len(), sequence.slot.is_some());
        let slot = *sequence.slot.get_or_insert_with(|| self.slots.take());
        sequence.pages.resize_with(length.div_ceil(PAGE_TOKENS).max(held), || self.pages.take());
        let (slots, pages) =
            (slot as usize + 1, sequence.pages[held..].iter().max().map_or(0, |&page| page as usize + 1));
        let is_within_budget = slots <= self.capacity.slots && pages <= self.capacity.pages;
        let (slots, pages) = (slots.max(self.reserved.slots), pages.max(self.reserved.pages));
        let reserved = if !is_within_budget {
            Err(Error::Resources(format!(
                "the memory budget holds at most {} sequences and {} tokens; use fewer or shorter ones, or raise it",
                self.capacity.slots,
                self.capacity.pages.saturating_mul(PAGE_TOKENS),
            )))
        } else {
            self.executor.reserve(slots, pages).map_err(Error::compiling)
        };
        if reserved.is_ok() {
            (self.reserved.slots, self.reserved.pages) = (slots, pages);
        } else {
            self.pages.give_back(sequence.pages.drain(held..));
            self.slots.give_back(sequence.slot.take_if(|_| !had_slot));
        }
        reserved
    }

    /// Keeps at most `length` tokens, and returns how many. Recurrent state cannot go back, so it keeps all or none.
    ///
    /// If it is to go on from there, no other sequence may share its last page.
    pub fn rewind(&mut self, sequence: &mut Sequence, length: usize) -> usize {
        if length < sequence.tokens.len() {
            sequence.tokens.truncate(if self.can_truncate { length } else { 0 });
            sequence.replay = 0;
            self.pages.give_back(sequence.pages.drain(sequence.tokens.len().div_ceil(PAGE_TOKENS)..));
        }
        sequence.tokens.len()
    }

    /// Gives back all that a sequence needs only in order to go on. It can still be [forked](Self::fork).
    pub fn retire(&mut self, sequence: &mut Sequence) {
        self.pages.give_back(sequence.pages.drain(sequence.tokens.len().div_ceil(PAGE_TOKENS)..));
        self.slots.give_back(sequence.slot.take_if(|_| self.can_truncate));
        sequence.pictures = Pictures::default();
    }

    /// A retired sequence that stays as this one is now. It shares every page, and copies any recurrent state.
    pub fn snapshot(&mut self, source: &Sequence) -> Result<Sequence> {
        let mut copy = self.sharing(source, source.tokens.len(), source.tokens.len().div_ceil(PAGE_TOKENS));
        let copied = if self.can_truncate {
            Ok(())
        } else {
            self.reserve(&mut copy, 0).and_then(|()| self.copy(source, &copy, None))
        };
        self.unless_failed(copy, copied)
    }

    /// A sequence that goes on from the first `length` tokens of another, with room for `room`. If there is recurrent
    /// state, that must be all of them.
    pub fn fork(&mut self, source: &Sequence, length: usize, room: usize) -> Result<Sequence> {
        let whole = length / PAGE_TOKENS;
        let mut fork = self.sharing(source, length, whole);
        let mut copied = self.reserve(&mut fork, room);
        if !length.is_multiple_of(PAGE_TOKENS) {
            copied = copied.and_then(|()| self.copy(source, &fork, Some(whole)));
        }
        if !self.can_truncate {
            copied = copied.and_then(|()| self.copy(source, &fork, None));
        }
        self.unless_failed(fork, copied)
    }

    /// Appends the `nth` page of a sequence or, with none, its slot.
    pub fn save(&mut self, sequence: &Sequence, nth: Option<usize>, out: &mut Vec<u8>) -> Result<()> {
        self.executor.read_state(sequence.item(nth), out).map_err(Error::compiling)
    }

    /// Fills what [`save`](Self::save) read from the front of `bytes`.
    pub fn restore(&mut self, sequence: &Sequence, nth: Option<usize>, bytes: &mut &[u8]) -> Result<()> {
        self.executor.write_state(sequence.item(nth), bytes).map_err(Error::compiling)
    }

    /// A sequence that resumes from pages alone finds in its slot what the drafter kept for the slot's last user. That
    /// steers its drafts, whose acceptance is reported, so it is zeroed if it comes from another scope.
    pub(super) fn claim_slot(&mut self, sequence: &Sequence) -> Result<()> {
        let last_user = self.slot_scopes.get(&sequence.slot());
        let is_foreign = last_user.is_some_and(|&scope| scope != sequence.scope);
        if is_foreign && self.can_truncate && self.has_draft_block && !sequence.tokens.is_empty() {
            let mut state = Vec::new();
            self.save(sequence, None, &mut state)?;
            state.fill(0);
            self.restore(sequence, None, &mut &state[..])?;
        }
        self.slot_scopes.insert(sequence.slot(), sequence.scope);
        Ok(())
    }

    fn sharing(&mut self, source: &Sequence, tokens: usize, pages: usize) -> Sequence {
        self.pages.share(&source.pages[..pages]);
        let replay = if self.can_truncate { 0 } else { source.replay };
        let (pages, tokens) = (source.pages[..pages].to_vec(), source.tokens[..tokens].to_vec());
        Sequence { pages, tokens, replay, scope: source.scope, ..Sequence::default() }
    }

    fn copy(&mut self, from: &Sequence, to: &Sequence, nth: Option<usize>) -> Result<()> {
        let (StateItem::Slot(to) | StateItem::Page(to)) = to.item(nth);
        self.executor.copy_state(from.item(nth), to).map_err(Error::compiling)
    }

    /// Closes the sequence if what was to prepare it failed.
    pub fn unless_failed(&mut self, sequence: Sequence, outcome: Result<()>) -> Result<Sequence> {
        if let Err(error) = outcome {
            self.close(sequence);
            return Err(error);
        }
        Ok(sequence)
    }
}
