//! A grammar compiled to a flat list of instructions.

use std::collections::BTreeSet;

use super::{Action, CharSet, Control, Rule};

/// The maximum length of a program, in which every counted repetition is unrolled.
const MAX_INSTRUCTIONS: usize = 400_000;

/// One instruction of a program. Those without a comment do what the [`Rule`] of the same name does.
#[derive(Debug)]
pub(super) enum Instruction {
    Char(CharSet),
    Before {
        next: CharSet,
        or_end: bool,
    },
    After(CharSet),
    Act(Action),
    Control(Control),
    /// Continues at both addresses, and prefers the first.
    Fork(usize, usize),
    /// Continues at this address.
    Jump(usize),
    /// Enters the rule at this address. Before linking, the operand is the rule's index.
    Call(usize),
    /// Leaves the rule that was last entered.
    Return,
    /// Ends the thread.
    Fail,
    /// The text may end here.
    Accept,
}

/// A compiled grammar, which starts at its first instruction.
pub(crate) struct Program {
    pub(super) instructions: Vec<Instruction>,
    /// For each instruction, a [summary](CharSet::summary) that includes every character which can be read next. It
    /// saves trying paths that are bound to fail.
    first_characters: Vec<u128>,
}

impl Program {
    /// Compiles `start`, and the `rules` that it may call by index.
    pub fn compile(start: &Rule, rules: &[Rule]) -> Result<Self, String> {
        let mut assembler = Assembler { instructions: Vec::new(), rules_visited: 0 };
        assembler.emit(start)?;
        assembler.push(Instruction::Accept);
        let mut entries = Vec::new();
        for rule in rules {
            entries.push(assembler.instructions.len());
            assembler.emit(rule)?;
            assembler.push(Instruction::Return);
        }
        let mut instructions = assembler.instructions;
        link(&mut instructions, &entries);
        Ok(Self { first_characters: first_characters(&instructions), instructions })
    }

    /// False only if a thread at `pc` certainly cannot read `next`.
    pub(super) fn may_read(&self, pc: usize, next: Option<char>) -> bool {
        next.is_none_or(|next| self.first_characters[pc] >> u32::from(next).min(0x7f) & 1 == 1)
    }

    /// The characters beyond ASCII that the program treats differently from the one before them.
    pub(super) fn boundaries(&self) -> impl Iterator<Item = char> {
        let mut shared = BTreeSet::new();
        let sets = self.instructions.iter().filter_map(|instruction| match instruction {
            Instruction::Char(set) => Some(set.wide_ranges()),
            _ => None,
        });
        let ranges = sets.filter(move |ranges| shared.insert(ranges.as_ptr())).flat_map(|ranges| ranges.iter());
        ranges.flat_map(|&(first, last)| [Some(first), (last..=char::MAX).nth(1)]).flatten()
    }
}

/// Emits the instructions of rules.
struct Assembler {
    instructions: Vec<Instruction>,
    /// The number of rules so far. It is limited too, because a rule may emit nothing and yet be repeated a billion
    /// times.
    rules_visited: usize,
}

impl Assembler {
    fn push(&mut self, instruction: Instruction) -> usize {
        self.instructions.push(instruction);
        self.instructions.len() - 1
    }

    fn emit(&mut self, rule: &Rule) -> Result<(), String> {
        self.rules_visited += 1;
        if self.rules_visited.max(self.instructions.len()) > MAX_INSTRUCTIONS {
            return Err(format!("with its repetitions written out, it has more than {MAX_INSTRUCTIONS} parts"));
        }
        let instruction = match rule {
            Rule::Char(set) => Instruction::Char(set.clone()),
            Rule::Before { next, or_end } => Instruction::Before { next: next.clone(), or_end: *or_end },
            Rule::After(set) => Instruction::After(set.clone()),
            Rule::Act(action) => Instruction::Act(*action),
            Rule::Control(control) => Instruction::Control(*control),
            Rule::Call(index) => Instruction::Call(*index),
            Rule::Sequence(rules) => return rules.iter().try_for_each(|rule| self.emit(rule)),
            Rule::Choice(rules) => return self.emit_choice(rules),
            Rule::Repeat { body, min, max, is_lazy } => return self.emit_repeat(body, *min, *max, *is_lazy),
        };
        self.push(instruction);
        Ok(())
    }

    fn emit_choice(&mut self, rules: &[Rule]) -> Result<(), String> {
        let Some((last, others)) = rules.split_last() else {
            self.push(Instruction::Fail);
            return Ok(());
        };
        let mut exits = Vec::new();
        for rule in others {
            // Each `Fail` is a placeholder, until its target is known.
            let fork = self.push(Instruction::Fail);
            self.emit(rule)?;
            exits.push(self.push(Instruction::Fail));
            self.instructions[fork] = Instruction::Fork(fork + 1, self.instructions.len());
        }
        self.emit(last)?;
        let end = self.instructions.len();
        for exit in exits {
            self.instructions[exit] = Instruction::Jump(end);
        }
        Ok(())
    }

    fn emit_repeat(&mut self, body: &Rule, min: u32, max: Option<u32>, is_lazy: bool) -> Result<(), String> {
        (0..min).try_for_each(|_| self.emit(body))?;
        let mut forks = Vec::new();
        for _ in 0..max.map_or(1, |max| max.saturating_sub(min)) {
            forks.push(self.push(Instruction::Fail));
            self.emit(body)?;
        }
        if max.is_none() {
            self.push(Instruction::Jump(forks[0]));
        }
        let end = self.instructions.len();
        for fork in forks {
            self.instructions[fork] =
                if is_lazy { Instruction::Fork(end, fork + 1) } else { Instruction::Fork(fork + 1, end) };
        }
        Ok(())
    }
}

/// Replaces the rule index in each call with that rule's address. A tail call becomes a jump, so right recursion needs
/// no stack.
fn link(instructions: &mut [Instruction], entries: &[usize]) {
    for pc in (0..instructions.len()).rev() {
        match instructions[pc] {
            Instruction::Jump(target) if matches!(instructions[target], Instruction::Return) => {
                instructions[pc] = Instruction::Return;
            }
            Instruction::Call(rule) if matches!(instructions[pc + 1], Instruction::Return) => {
                instructions[pc] = Instruction::Jump(entries[rule]);
            }
            Instruction::Call(rule) => instructions[pc] = Instruction::Call(entries[rule]),
            _ => {}
        }
    }
}

/// The FIRST set of each instruction. It starts from every character and narrows that down, so the result is safe after
/// any number of iterations.
fn first_characters(instructions: &[Instruction]) -> Vec<u128> {
    let mut first = vec![u128::MAX; instructions.len()];
    for _ in 0..3 {
        for (pc, instruction) in instructions.iter().enumerate().rev() {
            first[pc] = match *instruction {
                Instruction::Char(ref set) => set.summary(),
                Instruction::Before { ref next, .. } => next.summary() & first[pc + 1],
                // A thread must reach a `Control`, which affects the others, even if it fails afterwards.
                Instruction::Control(_) | Instruction::Return => u128::MAX,
                Instruction::After(_) | Instruction::Act(_) => first[pc + 1],
                Instruction::Fork(preferred, other) => first[preferred] | first[other],
                Instruction::Jump(target) | Instruction::Call(target) => first[target],
                Instruction::Fail | Instruction::Accept => 0,
            };
        }
    }
    first
}
