//! Runs a program along all of its paths at once, one character at a time.
//!
//! The threads are kept in order of preference. Between two characters each rests in front of an instruction that needs
//! the next one, so the actions that follow a character have been performed by the time that it has been read.

use std::cell::Cell;

use rustc_hash::FxHashSet;

use super::output::Log;
use super::program::Instruction;
use super::scene::{MAX_WORK_PER_CHARACTER, Position, Scene};
use super::thread::Thread;
use super::{Channel, Context, Control};

/// A place in a grammar. A clone is cheap.
#[derive(Clone)]
pub(crate) struct Machine {
    threads: Vec<Thread>,
    position: Position,
    /// The work of the last character, in instructions.
    pub(super) cost: usize,
}

impl Machine {
    /// At the start of a text.
    pub fn new(context: &Context) -> Self {
        let mut machine = Self { threads: vec![Thread::default()], position: Position::default(), cost: 0 };
        machine.run(context, Input::Nothing, false, None);
        machine
    }

    /// Reads a character, and adds what that makes certain to `log`. After `false` the machine is of no further use.
    pub fn read(&mut self, context: &Context, character: char, is_steered: bool, log: &mut Log) -> bool {
        let is_alive = self.run(context, Input::Char(character), is_steered, Some(log));
        if is_alive && self.threads.iter().all(|thread| thread.output == self.threads[0].output) {
            log.settle(self.threads.iter().map(|thread| thread.output));
            self.threads.iter_mut().for_each(|thread| thread.output = None);
        }
        is_alive
    }

    /// Ends the text, and settles on the preferred reading that may end here. If none may, the text was cut off, and only
    /// what all readings agree on is kept.
    pub fn finish(mut self, context: &Context, log: &mut Log) {
        let unfinished = Vec::from_iter(self.real_threads().map(|thread| thread.output));
        match self.run(context, Input::End, false, Some(log)) {
            true => log.settle(self.real_threads().take(1).map(|thread| thread.output)),
            false => log.settle(unfinished.into_iter()),
        }
    }

    /// Reads a character without writing anything. After `false` the machine is of no further use.
    pub(super) fn try_read(&mut self, context: &Context, character: char, is_steered: bool) -> bool {
        self.run(context, Input::Char(character), is_steered, None)
    }

    /// False only if it certainly cannot read `character`. That is much quicker to find than trying.
    pub(super) fn may_read(&self, context: &Context, character: char) -> bool {
        self.real_threads().any(|thread| context.program.may_read(thread.place, Some(character)))
    }

    pub(super) fn may_end(mut self, context: &Context, is_steered: bool) -> bool {
        self.run(context, Input::End, is_steered, None)
    }

    /// Whether the last character failed for want of work, and not because the grammar forbids it.
    pub fn is_overwhelmed(&self) -> bool {
        self.cost > MAX_WORK_PER_CHARACTER
    }

    /// Where the text goes if all that is still tentative comes to nothing.
    pub fn channel(&self) -> Option<Channel> {
        self.real_threads().last().map(|thread| thread.channel)
    }

    fn real_threads(&self) -> impl Iterator<Item = &Thread> {
        self.threads.iter().filter(|thread| !thread.is_ghost)
    }

    fn run(&mut self, context: &Context, input: Input, is_steered: bool, log: Option<&mut Log>) -> bool {
        let before = self.position;
        let after = if let Input::Char(character) = input { before.after(character) } else { before };
        let mut pending = std::mem::take(&mut self.threads);
        pending.reverse();
        let work = Cell::new(0);
        let scene = Scene { context, position: before, is_steered, log, work: &work };
        let mut round = Round { scene, input, before, after, pending, resting: Vec::new(), seen: FxHashSet::default() };
        while let Some(thread) = round.pending.pop() {
            round.advance(thread);
        }
        self.position = after;
        self.cost = work.get();
        if self.is_overwhelmed() {
            return false;
        }
        self.threads = round.resting;
        if self.threads.iter().any(|thread| thread.is_ghost) {
            let open_values = Vec::from_iter(self.real_threads().map(|thread| thread.value));
            self.threads.retain(|thread| open_values.contains(&thread.value));
        }
        !self.threads.is_empty()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Input {
    /// Threads only go as far as they can without a character.
    Nothing,
    Char(char),
    End,
}

/// The work of one character.
struct Round<'a> {
    scene: Scene<'a>,
    input: Input,
    before: Position,
    after: Position,
    /// The threads that have yet to read it, with the most preferred last.
    pending: Vec<Thread>,
    /// Those that have read it, with the most preferred first.
    resting: Vec<Thread>,
    /// The identities of the threads that have forked or come to rest, each with whether it had read the character.
    seen: FxHashSet<(u64, bool)>,
}

impl Round<'_> {
    /// Runs a thread until it has read the character and needs another, or fails.
    fn advance(&mut self, mut thread: Thread) {
        let program = &self.scene.context.program;
        let next = if let Input::Char(character) = self.input { Some(character) } else { None };
        let mut has_read = self.input == Input::Nothing;
        self.scene.position = self.before;
        while self.scene.spend(1) {
            let instruction = &program.instructions[thread.place];
            let needs_input = matches!(
                instruction,
                Instruction::Char(_) | Instruction::Before { .. } | Instruction::Fork(..) | Instruction::Accept
            );
            if has_read && needs_input {
                if self.seen.insert((thread.identity(), true)) {
                    self.resting.push(thread);
                }
                return;
            }
            let identity = matches!(instruction, Instruction::Fork(..)).then(|| thread.identity());
            thread.place += 1;
            let goes_on = match *instruction {
                Instruction::Char(ref set) => match next.filter(|&next| set.contains(next)) {
                    Some(character) => {
                        has_read = true;
                        self.scene.position = self.after;
                        thread.read(character, &mut self.scene);
                        true
                    }
                    None => false,
                },
                Instruction::Before { next: ref set, or_end } => next.map_or(or_end, |next| set.contains(next)),
                Instruction::After(ref set) => self.scene.position.last.is_none_or(|last| set.contains(last)),
                Instruction::Act(action) => thread.act(action, &mut self.scene),
                Instruction::Control(control) => self.settle(control, &mut thread),
                Instruction::Fork(preferred, other) => {
                    let is_new = identity.is_some_and(|identity| self.seen.insert((identity, false)));
                    let [takes_preferred, takes_other] =
                        [preferred, other].map(|it| is_new && program.may_read(it, next));
                    if takes_preferred && takes_other {
                        thread.place = other;
                        self.pending.push(thread.clone());
                    }
                    thread.place = if takes_preferred { preferred } else { other };
                    takes_preferred || takes_other
                }
                Instruction::Jump(target) => {
                    thread.place = target;
                    true
                }
                Instruction::Call(entry) => thread.call(entry),
                Instruction::Return => {
                    thread.leave_rule();
                    true
                }
                Instruction::Fail => false,
                Instruction::Accept => return self.resting.extend(next.is_none().then_some(thread)),
            };
            if !goes_on {
                return;
            }
        }
    }

    /// Performs a [`Control`]. After `false`, the thread has ended.
    fn settle(&mut self, control: Control, thread: &mut Thread) -> bool {
        let is_sibling = |other: &Thread| other.value == thread.value;
        match control {
            Control::CommitIfDeclared if thread.tool.is_none() => {}
            Control::Commit | Control::CommitIfDeclared => self.pending.clear(),
            Control::Prevail => {
                self.pending.clear();
                self.resting.clear();
            }
            Control::Refuse => {
                self.pending.clear();
                return false;
            }
            Control::Fence if thread.is_ghost && (self.scene.is_steered || thread.is_strict(self.scene.context)) => {
                // If this string could not end here, a longer one that is closing now may be the only way out.
                self.pending.retain(|other| !is_sibling(other) || (other.is_closing && thread.is_string_refused));
                return false;
            }
            Control::Fence => {}
            Control::EndValue => {
                let has_real_sibling = self.pending.iter().any(|other| is_sibling(other) && !other.is_ghost);
                self.pending.retain(|other| !is_sibling(other));
                let may_go_on = !thread.is_ghost || (has_real_sibling && !thread.is_strict(self.scene.context));
                thread.value = 0;
                thread.is_closing = false;
                thread.is_ghost = false;
                thread.is_string_refused = false;
                return may_go_on;
            }
        }
        true
    }
}
