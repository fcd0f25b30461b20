//! What all threads share while they read one character.

use std::cell::Cell;

use super::{CompiledGrammar, Log};

/// The maximum number of instructions that one character may take, on the thread that runs the model. Only a highly
/// ambiguous grammar or schema needs more.
pub(super) const MAX_WORK_PER_CHARACTER: usize = 50_000;
/// The longest run of white space between two parts of a value or a call.
const MAX_SPACES: usize = 1024;
/// Canonical white space is a single character, or a newline and at most this much indentation.
const MAX_CANONICAL_INDENT: usize = 32;

/// A point in the text, which is the same for every thread.
#[derive(Clone, Copy, Default)]
pub(super) struct Position {
    /// The number of characters that have been read.
    pub count: usize,
    /// The character that was read last.
    pub last: Option<char>,
    /// The length of the run of white space that ends here.
    spaces: usize,
    /// Whether that run is a newline and indentation.
    is_indent: bool,
}

impl Position {
    /// Whether the run of white space that ends here is short enough.
    pub fn is_space_run_allowed(self, canonical_only: bool) -> bool {
        let is_tidy = self.spaces == 1 || (self.is_indent && self.spaces <= 1 + MAX_CANONICAL_INDENT);
        if canonical_only { is_tidy } else { self.spaces <= MAX_SPACES }
    }

    /// The position after one more character.
    pub fn after(self, character: char) -> Self {
        let is_space = matches!(character, ' ' | '\t' | '\r' | '\n');
        let is_indent = if self.spaces == 0 { character == '\n' } else { self.is_indent && character != '\n' };
        Self {
            count: self.count + 1,
            last: Some(character),
            spaces: if is_space { self.spaces + 1 } else { 0 },
            is_indent,
        }
    }
}

/// What a thread's actions work with, besides the thread itself.
pub(super) struct Environment<'a> {
    pub grammar: &'a CompiledGrammar,
    pub position: Position,
    /// Whether only canonical spellings are allowed.
    pub canonical_only: bool,
    /// Where output is written. It is `None` while a text is only being tried.
    pub log: Option<&'a mut Log>,
    /// The work on this character so far, in instructions.
    pub work: &'a Cell<usize>,
}

impl Environment<'_> {
    /// Adds to the work on this character, and returns whether that is still within its limit.
    pub fn spend(&self, instructions: usize) -> bool {
        self.work.update(|work| work + instructions);
        self.work.get() <= MAX_WORK_PER_CHARACTER
    }

    /// This environment without its log, so that nothing is written.
    pub fn trial(&self) -> Environment<'_> {
        Environment { log: None, ..*self }
    }
}
