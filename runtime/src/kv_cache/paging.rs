//! Allocates, forks, truncates and saves the state of sequences.
//!
//! Sequences may share pages. Only the one that allocated a page writes to it, and only past the end of all that share
//! it.

use std::time::Instant;

use tensorweld_codegen::StateItem;
use tensorweld_graph::PAGE_TOKENS;

use super::{Capacity, Refusal, Sequence, StatePart};
use crate::runner::ModelRunner;
use crate::vision::PromptImages;
use crate::{Error, Result};

impl ModelRunner {
    /// The slots and pages that sequences hold.
    pub fn in_use(&self) -> Capacity {
        Capacity { slots: self.slots.in_use(), pages: self.pages.in_use() }
    }

    /// Releases a sequence's slot and pages.
    pub fn free(&mut self, sequence: Sequence) {
        self.slots.release(sequence.slot);
        self.pages.release(sequence.pages);
    }

    /// Allocates all the state that a sequence needs to reach `length` tokens, or none of it.
    ///
    /// Forward passes do this as they go. Doing it ahead spares a GPU from growing its KV cache several times, and
    /// finds a lack of memory before any work is done.
    pub fn reserve(&mut self, sequence: &mut Sequence, length: usize) -> Result<()> {
        let old_pages = sequence.pages.len();
        let had_slot = sequence.slot.is_some();
        let slot = *sequence.slot.get_or_insert_with(|| self.slots.allocate());
        sequence.pages.resize_with(length.div_ceil(PAGE_TOKENS).max(old_pages), || self.pages.allocate());

        let highest_page = sequence.pages[old_pages..].iter().max();
        let needed = Capacity { slots: slot as usize + 1, pages: highest_page.map_or(0, |&page| page as usize + 1) };
        let outcome = self.grow_to(needed);
        if outcome.is_err() {
            self.pages.release(sequence.pages.drain(old_pages..));
            self.slots.release(sequence.slot.take_if(|_| !had_slot));
        }
        outcome
    }

    /// Has the executor allocate storage for at least this many slots and pages, if the memory budget allows.
    fn grow_to(&mut self, needed: Capacity) -> Result<()> {
        if needed.slots > self.capacity.slots || needed.pages > self.capacity.pages {
            return Err(Error::Resources(format!(
                "the memory budget holds at most {} sequences and {} tokens; use fewer or shorter ones, or raise it",
                self.capacity.slots,
                self.capacity.pages.saturating_mul(PAGE_TOKENS),
            )));
        }
        let grown =
            Capacity { slots: needed.slots.max(self.reserved.slots), pages: needed.pages.max(self.reserved.pages) };
        if let Some(refusal) = self.refusal.as_ref().filter(|refusal| refusal.rules_out(grown)) {
            return Err(refusal.error.duplicate());
        }
        // A pipeline's devices must each be between two passes in order to grow, so they grow in larger steps.
        if grown.pages > self.reserved.pages && self.pipeline_depth() > 1 {
            let roomy = Capacity { pages: (grown.pages + grown.pages / 8).min(self.capacity.pages), ..grown };
            if self.refusal.is_none() && self.executor.reserve(roomy.slots, roomy.pages).is_ok() {
                self.reserved = roomy;
                return Ok(());
            }
        }
        if let Err(error) = self.executor.reserve(grown.slots, grown.pages).map_err(Error::from_backend) {
            self.refusal = Some(Refusal { capacity: grown, time: Instant::now(), error: error.duplicate() });
            return Err(error);
        }
        self.reserved = grown;
        Ok(())
    }

    /// Keeps at most `length` tokens, and returns how many. Recurrent state cannot go back, so it keeps all or none.
    ///
    /// If the sequence is to go on from there, no other may share its last page.
    pub fn truncate(&mut self, sequence: &mut Sequence, length: usize) -> usize {
        if length < sequence.tokens.len() {
            sequence.tokens.truncate(if self.can_truncate { length } else { 0 });
            sequence.replay = 0;
            self.release_spare_pages(sequence);
        }
        sequence.tokens.len()
    }

    /// Releases all that a sequence needs only in order to go on. It can still be [forked](Self::fork).
    pub fn retire(&mut self, sequence: &mut Sequence) {
        self.release_spare_pages(sequence);
        self.slots.release(sequence.slot.take_if(|_| self.can_truncate));
        sequence.images = PromptImages::default();
    }

    /// Moves a retired sequence's recurrent state to the host's memory, and releases its slot.
    pub fn offload(&mut self, sequence: &mut Sequence) -> Result<()> {
        let mut state = Vec::new();
        self.save(sequence, StatePart::Slot, &mut state)?;
        state.shrink_to_fit();
        sequence.offloaded_slot = Some(state);
        self.slots.release(sequence.slot.take());
        Ok(())
    }

    /// Lets a retired sequence go on, with room to reach `capacity` tokens.
    pub fn revive(&mut self, sequence: &mut Sequence, capacity: usize) -> Result<()> {
        self.reserve(sequence, capacity)?;
        let offloaded = sequence.offloaded_slot.take();
        offloaded.map_or(Ok(()), |state| self.restore(sequence, StatePart::Slot, &mut &state[..]))
    }

    /// Returns a retired sequence that stays as `source` is now. It shares every page, and copies any recurrent state.
    pub fn snapshot(&mut self, source: &Sequence) -> Result<Sequence> {
        let length = source.tokens.len();
        let snapshot = self.share_prefix(source, length, length.div_ceil(PAGE_TOKENS));
        self.prepare_or_free(snapshot, |runner, snapshot| {
            if !runner.can_truncate {
                runner.reserve(snapshot, 0)?;
                runner.copy(source, snapshot, StatePart::Slot)?;
            }
            Ok(())
        })
    }

    /// Returns a sequence that goes on from the first `length` tokens of `source`, with room to reach `capacity`
    /// tokens. It shares the full pages, and copies the last. If there is recurrent state, `length` must be all of the
    /// tokens.
    pub fn fork(&mut self, source: &Sequence, length: usize, capacity: usize) -> Result<Sequence> {
        let full_pages = length / PAGE_TOKENS;
        let fork = self.share_prefix(source, length, full_pages);
        self.prepare_or_free(fork, |runner, fork| {
            runner.reserve(fork, capacity)?;
            if !length.is_multiple_of(PAGE_TOKENS) {
                runner.copy(source, fork, StatePart::Page(full_pages))?;
            }
            if !runner.can_truncate {
                runner.copy(source, fork, StatePart::Slot)?;
            }
            Ok(())
        })
    }

    /// Appends the bytes of a part of a sequence's state to `out`.
    pub fn save(&mut self, sequence: &Sequence, part: StatePart, out: &mut Vec<u8>) -> Result<()> {
        if let (StatePart::Slot, Some(state)) = (part, &sequence.offloaded_slot) {
            out.extend_from_slice(state);
            return Ok(());
        }
        self.executor.read_state(sequence.item(part), out).map_err(Error::from_backend)
    }

    /// Fills a part of a sequence's state from the front of `bytes`, which [`save`](Self::save) wrote.
    pub fn restore(&mut self, sequence: &Sequence, part: StatePart, bytes: &mut &[u8]) -> Result<()> {
        self.executor.write_state(sequence.item(part), bytes).map_err(Error::from_backend)
    }

    /// Makes a slot safe for the sequence that is about to run in it.
    ///
    /// A sequence that resumes from pages alone finds in its slot what the drafter kept for the slot's last user. That
    /// steers its drafts, whose acceptance is reported, so the slot is zeroed if that user had another cache scope.
    pub fn claim_slot(&mut self, sequence: &Sequence) -> Result<()> {
        let last_scope = self.slot_scopes.get(&sequence.slot());
        let is_foreign = last_scope.is_some_and(|&scope| scope != sequence.scope);
        if is_foreign && self.can_truncate && self.has_builtin_drafter() && !sequence.tokens.is_empty() {
            let mut state = Vec::new();
            self.save(sequence, StatePart::Slot, &mut state)?;
            state.fill(0);
            self.restore(sequence, StatePart::Slot, &mut &state[..])?;
        }
        self.slot_scopes.insert(sequence.slot(), sequence.scope);
        Ok(())
    }

    /// Returns the sequence if `prepare` succeeds on it, and otherwise frees it.
    pub fn prepare_or_free(
        &mut self,
        mut sequence: Sequence,
        prepare: impl FnOnce(&mut Self, &mut Sequence) -> Result<()>,
    ) -> Result<Sequence> {
        if let Err(error) = prepare(self, &mut sequence) {
            self.free(sequence);
            return Err(error);
        }
        Ok(sequence)
    }

    fn release_spare_pages(&mut self, sequence: &mut Sequence) {
        self.pages.release(sequence.pages.drain(sequence.tokens.len().div_ceil(PAGE_TOKENS)..));
    }

    /// A sequence without a slot that has the first `tokens` tokens of `source`, and shares its first `pages` pages.
    fn share_prefix(&mut self, source: &Sequence, tokens: usize, pages: usize) -> Sequence {
        self.pages.share(&source.pages[..pages]);
        Sequence {
            pages: source.pages[..pages].to_vec(),
            tokens: source.tokens[..tokens].to_vec(),
            replay: if self.can_truncate { 0 } else { source.replay },
            scope: source.scope,
            adapter: source.adapter,
            ..Sequence::default()
        }
    }

    fn copy(&mut self, from: &Sequence, to: &Sequence, part: StatePart) -> Result<()> {
        if let (StatePart::Slot, Some(state)) = (part, &from.offloaded_slot) {
            return self.restore(to, part, &mut &state[..]);
        }
        let (StateItem::Slot(target) | StateItem::Page(target)) = to.item(part);
        self.executor.copy_state(from.item(part), target).map_err(Error::from_backend)
    }
}
