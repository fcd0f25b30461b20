//! The grammar matcher, which runs a program along all of its paths at once, one character at a time.
//!
//! Each path is a thread, and the threads are kept in order of preference. Between two characters, every thread waits
//! in front of an instruction that needs the next one. So the actions that follow a character have been performed by
//! the time that it has been read.

use std::cell::Cell;

use rustc_hash::FxHashSet;

use super::environment::{Environment, MAX_WORK_PER_CHARACTER, Position};
use super::output::Log;
use super::program::Instruction;
use super::thread::Thread;
use super::{Channel, CompiledGrammar, Control};

/// The state of matching a text against a grammar. Cloning it is cheap.
#[derive(Clone)]
pub(crate) struct Matcher {
    /// The live threads, with the most preferred first.
    threads: Vec<Thread>,
    position: Position,
    /// The work that the last character took, in instructions.
    pub(super) cost: usize,
}

impl Matcher {
    /// A matcher at the start of a text.
    pub fn new(grammar: &CompiledGrammar) -> Self {
        let mut matcher = Self { threads: vec![Thread::default()], position: Position::default(), cost: 0 };
        matcher.run(grammar, Input::Nothing, false, None);
        matcher
    }

    /// Reads a character, and adds the output that has become certain to `log`. It returns false if the character is
    /// rejected, and the matcher is then of no further use.
    pub fn read(&mut self, grammar: &CompiledGrammar, character: char, canonical_only: bool, log: &mut Log) -> bool {
        let is_alive = self.run(grammar, Input::Char(character), canonical_only, Some(log));
        if is_alive && self.threads.iter().all(|thread| thread.output == self.threads[0].output) {
            log.settle(self.threads.iter().map(|thread| thread.output));
            for thread in &mut self.threads {
                thread.output = None;
            }
        }
        is_alive
    }

    /// Ends the text, and keeps the output of the most preferred thread that may end here. If none may, the text was
    /// cut off, and only the output that all threads agree on is kept.
    pub fn finish(mut self, grammar: &CompiledGrammar, log: &mut Log) {
        let unfinished = Vec::from_iter(self.valid_threads().map(|thread| thread.output));
        match self.run(grammar, Input::End, false, Some(log)) {
            true => log.settle(self.valid_threads().take(1).map(|thread| thread.output)),
            false => log.settle(unfinished.into_iter()),
        }
    }

    /// Like [`read`](Self::read), but writes no output.
    pub(super) fn try_read(&mut self, grammar: &CompiledGrammar, character: char, canonical_only: bool) -> bool {
        self.run(grammar, Input::Char(character), canonical_only, None)
    }

    /// A quick filter, which is false only if `character` is certain to be rejected.
    pub(super) fn may_read(&self, grammar: &CompiledGrammar, character: char) -> bool {
        self.valid_threads().any(|thread| grammar.program.may_read(thread.pc, Some(character)))
    }

    /// Whether the text may end here.
    pub(super) fn may_end(mut self, grammar: &CompiledGrammar, canonical_only: bool) -> bool {
        self.run(grammar, Input::End, canonical_only, None)
    }

    /// Whether the last character failed because it took too much work, and not because the grammar forbids it.
    pub fn exceeded_work_limit(&self) -> bool {
        self.cost > MAX_WORK_PER_CHARACTER
    }

    /// The channel of the least preferred thread: where the text goes if nothing that has begun turns out to be a tag
    /// or a call.
    pub fn channel(&self) -> Option<Channel> {
        self.valid_threads().last().map(|thread| thread.channel)
    }

    /// The threads that the schema has not rejected.
    fn valid_threads(&self) -> impl Iterator<Item = &Thread> {
        self.threads.iter().filter(|thread| !thread.is_rejected)
    }

    /// Advances every thread over one input, and returns whether any survives.
    fn run(&mut self, grammar: &CompiledGrammar, input: Input, canonical_only: bool, log: Option<&mut Log>) -> bool {
        let before = self.position;
        let after = if let Input::Char(character) = input { before.after(character) } else { before };
        let mut pending = std::mem::take(&mut self.threads);
        pending.reverse();
        let work = Cell::new(0);
        let env = Environment { grammar, position: before, canonical_only, log, work: &work };
        let mut round = Round { env, input, before, after, pending, waiting: Vec::new(), seen: FxHashSet::default() };
        while let Some(thread) = round.pending.pop() {
            round.advance(thread);
        }
        self.position = after;
        self.cost = work.get();
        if self.exceeded_work_limit() {
            return false;
        }
        self.threads = round.waiting;
        if self.threads.iter().any(|thread| thread.is_rejected) {
            let open_values = Vec::from_iter(self.valid_threads().map(|thread| thread.value));
            self.threads.retain(|thread| open_values.contains(&thread.value));
        }
        !self.threads.is_empty()
    }
}

/// What the threads are advanced over.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Input {
    /// Threads only go as far as they can without a character.
    Nothing,
    Char(char),
    /// The end of the text.
    End,
}

/// The state of advancing all threads over one input.
struct Round<'a> {
    env: Environment<'a>,
    input: Input,
    before: Position,
    after: Position,
    /// The threads that have yet to read the input, with the most preferred last.
    pending: Vec<Thread>,
    /// The threads that have read the input and wait for the next, with the most preferred first.
    waiting: Vec<Thread>,
    /// The identities of the threads that have forked or begun to wait, each with whether it had read the input.
    seen: FxHashSet<(u64, bool)>,
}

impl Round<'_> {
    /// Runs a thread until it has read the character and needs another, or fails.
    fn advance(&mut self, mut thread: Thread) {
        let program = &self.env.grammar.program;
        let next = if let Input::Char(character) = self.input { Some(character) } else { None };
        let mut has_read = self.input == Input::Nothing;
        self.env.position = self.before;
        while self.env.spend(1) {
            let instruction = &program.instructions[thread.pc];
            let needs_input = matches!(
                instruction,
                Instruction::Char(_) | Instruction::Before { .. } | Instruction::Fork(..) | Instruction::Accept
            );
            if has_read && needs_input {
                if self.seen.insert((thread.identity(), true)) {
                    self.waiting.push(thread);
                }
                return;
            }
            let identity = matches!(instruction, Instruction::Fork(..)).then(|| thread.identity());
            thread.pc += 1;
            let goes_on = match *instruction {
                Instruction::Char(ref set) => match next.filter(|&next| set.contains(next)) {
                    Some(character) => {
                        has_read = true;
                        self.env.position = self.after;
                        thread.read(character, &mut self.env);
                        true
                    }
                    None => false,
                },
                Instruction::Before { next: ref set, or_end } => next.map_or(or_end, |next| set.contains(next)),
                Instruction::After(ref set) => self.env.position.last.is_none_or(|last| set.contains(last)),
                Instruction::Act(action) => thread.act(action, &mut self.env),
                Instruction::Control(control) => self.perform(control, &mut thread),
                Instruction::Fork(preferred, other) => {
                    let is_new = identity.is_some_and(|identity| self.seen.insert((identity, false)));
                    let takes_preferred = is_new && program.may_read(preferred, next);
                    let takes_other = is_new && program.may_read(other, next);
                    if takes_preferred && takes_other {
                        thread.pc = other;
                        self.pending.push(thread.clone());
                    }
                    thread.pc = if takes_preferred { preferred } else { other };
                    takes_preferred || takes_other
                }
                Instruction::Jump(target) => {
                    thread.pc = target;
                    true
                }
                Instruction::Call(entry) => thread.call(entry),
                Instruction::Return => {
                    thread.leave_rule();
                    true
                }
                Instruction::Fail => false,
                Instruction::Accept => return self.waiting.extend(next.is_none().then_some(thread)),
            };
            if !goes_on {
                return;
            }
        }
    }

    /// Performs a [`Control`], and returns whether the thread goes on.
    fn perform(&mut self, control: Control, thread: &mut Thread) -> bool {
        let is_sibling = |other: &Thread| other.value == thread.value;
        match control {
            Control::CommitIfDeclared if thread.tool.is_none() => {}
            Control::Commit | Control::CommitIfDeclared => self.pending.clear(),
            Control::CommitExclusively => {
                self.pending.clear();
                self.waiting.clear();
            }
            Control::Refuse => {
                self.pending.clear();
                return false;
            }
            Control::ClosingIsCertain
                if thread.is_rejected && (self.env.canonical_only || thread.is_strict(self.env.grammar)) =>
            {
                // If this string could not end here, a longer one that is closing now may be the only way out.
                self.pending.retain(|other| !is_sibling(other) || (other.is_closing && thread.is_string_refused));
                return false;
            }
            Control::ClosingIsCertain => {}
            Control::EndValue => {
                let has_valid_sibling = self.pending.iter().any(|other| is_sibling(other) && !other.is_rejected);
                self.pending.retain(|other| !is_sibling(other));
                let may_go_on = !thread.is_rejected || (has_valid_sibling && !thread.is_strict(self.env.grammar));
                thread.value = 0;
                thread.is_closing = false;
                thread.is_rejected = false;
                thread.is_string_refused = false;
                return may_go_on;
            }
        }
        true
    }
}
